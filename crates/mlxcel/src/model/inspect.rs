//! A model's size and needs, from its config alone.

use mlxcel_core::distributed::Splitter;
use mlxcel_core::{KernelChoice, Precision, Result};
use serde::Serialize;

use super::kind::ModelKind;
use crate::engine::{self, Checkpoint, Settings, machine};

/// The context that [`Inspection::fits`] leaves room for, and that a loaded model can always hold.
pub(super) const WORKING_CONTEXT: usize = 4096;

/// What a model is, and how much memory it needs with the loader's settings.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The family.
    pub model_type: String,
    /// `generation`, `embedding` or `reranking`.
    pub purpose: String,
    /// The length of an embedding model's vectors.
    pub dimensions: Option<usize>,
    /// The number of weights, counting packed ones singly and a tied head once.
    pub parameters: u64,
    /// How the weights are quantised, if they are.
    pub quantization: Option<String>,
    /// The bits that a weight takes on average as it is stored, scales and unquantised modules
    /// included. `None` for an embedder or a reranker.
    pub bits_per_weight: Option<f64>,
    /// The type of activations and caches.
    pub dtype: String,
    /// The memory that the weights take.
    pub weight_bytes: u64,
    /// What each token adds to the cache, while no sliding window is full.
    pub cache_bytes_per_token: u64,
    /// The cache of a sequence that fills the context, recurrent state included.
    pub cache_bytes_at_full_context: u64,
    /// The most tokens that a sequence can have.
    pub context_length: usize,
    /// The memory limit: by default Metal's working set, or else the machine's or container's memory.
    pub memory_bytes: u64,
    /// Whether that holds the weights and a cache of 4096 tokens.
    pub fits: bool,
    /// How many machines with that memory would hold those, as [`Loader::hosts`](crate::Loader::hosts)
    /// splits them. `None` if no number would.
    pub machines: Option<usize>,
    /// Why the weights cannot be loaded as they are, if they cannot.
    pub load_error: Option<String>,
}

impl Inspection {
    pub(crate) fn new(
        checkpoint: &Checkpoint,
        settings: &Settings,
        memory_bytes: u64,
    ) -> Result<Self> {
        let measured = checkpoint.measure(settings)?;
        let layout = &measured.layout;
        let context_length = settings.context_length.unwrap_or(layout.context_length());
        let tokens = context_length.min(WORKING_CONTEXT);
        let fits = measured.weight_bytes.saturating_add(layout.cache_bytes(tokens)) <= memory_bytes;
        let splitter = Splitter::new(layout, measured.weight_bytes, tokens);
        Ok(Self {
            model_type: checkpoint.config.model_type()?,
            purpose: ModelKind::Language.purpose().into(),
            dimensions: None,
            parameters: measured.parameters,
            quantization: measured.quantization,
            bits_per_weight: Some(bits_per_weight(checkpoint, settings)?),
            dtype: machine::dtype_name(measured.dtype).into(),
            weight_bytes: measured.weight_bytes,
            cache_bytes_per_token: layout.cache_bytes(1) - layout.cache_bytes(0),
            cache_bytes_at_full_context: layout.cache_bytes(context_length),
            context_length,
            memory_bytes,
            fits,
            machines: fits.then_some(1).or_else(|| splitter?.hosts_needed(memory_bytes)),
            load_error: measured.loadable.err().map(|error| error.to_string()),
        })
    }
}

/// From the headers of the weights' files. Without those, it is what the config implies.
fn bits_per_weight(checkpoint: &Checkpoint, settings: &Settings) -> Result<f64> {
    // With these, every tensor keeps the type that it is stored in.
    let settings =
        Settings { precision: Precision::Auto, kernels: KernelChoice::Mlx, ..settings.clone() };
    let checkpoint = checkpoint.clone();
    let (bytes, parameters) = engine::run(move || match checkpoint.verify(&settings) {
        Ok(weights) => Ok((weights.bytes(), weights.parameters())),
        Err(_) => checkpoint.measure(&settings).map(|size| (size.weight_bytes, size.parameters)),
    })?;
    Ok(8.0 * bytes as f64 / parameters as f64)
}
