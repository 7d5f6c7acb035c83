//! What a scheduler is started with.

use std::rc::Rc;

use super::{ImageEncoder, Limits};
use crate::distributed::Pipeline;
use crate::{DiskCache, KernelChoice, LanguageModel};

/// The settings that hold for every request to one model. The default runs one request at a time,
/// with no memory budget and no prefix cache.
#[derive(Default)]
pub struct SchedulerConfig {
    /// The batch size and the memory budgets.
    pub limits: Limits,
    /// The most memory that a layer's temporary arrays may take outside [`Limits::cache_bytes`].
    /// Batches and chunks that need more must find it within that budget.
    pub scratch_bytes: Option<u64>,
    /// Replaces the model's own context length.
    pub context_length: Option<usize>,
    /// The kernels that sample, which should be the ones that the model was loaded with.
    pub kernels: KernelChoice,
    /// A smaller model with the same vocabulary, or an assistant that was made for this model.
    pub draft_model: Option<Rc<dyn LanguageModel>>,
    /// Encodes the images of prompts. Without one, a prompt with images is refused.
    pub image_encoder: Option<Rc<dyn ImageEncoder>>,
    /// Keeps finished sequences on the disk too, and starts prompts from what is there.
    pub disk_cache: Option<DiskCache>,
    /// Set if the model is this pipeline, whose other hosts must follow the scheduler's cache.
    pub pipeline: Option<Rc<Pipeline>>,
    /// Called when the prefix cache has freed much memory, before anything takes its place.
    pub after_evictions: Option<fn()>,
}
