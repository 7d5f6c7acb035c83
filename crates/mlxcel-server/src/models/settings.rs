//! How a server's models are loaded and what their requests start from.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use mlxcel::{Chat, GenerateOptions, Loader, Model};

use super::folder::UpdateRoot;

/// Gives the options that a model's requests start from.
pub type Defaults = Arc<dyn Fn(&Model) -> GenerateOptions + Send + Sync>;

/// What each model may have its own of.
pub struct ModelSettings {
    /// How the model is loaded. The source is not used.
    pub loader: Loader,
    /// What is known of `defaults` before the model is loaded, to be checked then.
    pub options: GenerateOptions,
    /// The options that its requests start from.
    pub defaults: Defaults,
    /// The template and its variables, and a system message for chats that have none.
    pub chat: Chat,
    /// How long it stays in memory with no request.
    pub idle_timeout: Option<Duration>,
}

/// What holds for all the models of a server together.
pub struct PoolSettings {
    /// The settings of the models in the download cache. Their memory limit covers every model.
    pub common: Arc<ModelSettings>,
    /// Sequences that may wait, beyond a batch.
    pub max_queue: usize,
    /// Where new weights and adapters may come from.
    pub update_root: Option<UpdateRoot>,
    /// Set if the model is split over hosts. It could not be loaded a second time.
    pub is_split: bool,
}

/// A model that the server is given.
pub struct ModelSource {
    /// What requests and replies call it.
    pub name: String,
    /// A folder or a Hub id.
    pub path: PathBuf,
    /// Its own settings, or the common ones.
    pub settings: Arc<ModelSettings>,
    /// Where it was named, such as a line of a file, if errors should say so.
    pub origin: Option<String>,
}
