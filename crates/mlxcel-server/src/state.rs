//! What every request shares.

use std::sync::Arc;

use mlxcel::{Chat, GenerateOptions, Model};
use tokio::sync::Semaphore;

use crate::metrics::Metrics;
use crate::stamps::now;

pub struct Settings {
    /// What replies call the model.
    pub name: String,
    pub api_key: Option<String>,
    /// The web pages that may call the API; `*` is any.
    pub allowed_origins: Vec<String>,
    /// Sequences that may wait, beyond those that run.
    pub max_queue: usize,
    pub max_request_bytes: usize,
    /// The template and its variables, and a system message for chats that have none.
    pub chat: Chat,
    /// What requests start from.
    pub defaults: GenerateOptions,
}

pub(crate) struct Server {
    pub model: Model,
    pub settings: Settings,
    pub metrics: Metrics,
    /// A permit for each sequence that may run or wait.
    pub places: Arc<Semaphore>,
    pub capacity: usize,
    pub started: u64,
}

impl Server {
    pub fn new(model: Model, settings: Settings) -> Self {
        let capacity = model.batch_size().saturating_add(settings.max_queue).min(u32::MAX as usize);
        let places = Semaphore::new(capacity).into();
        Self { model, settings, metrics: Metrics::new(), places, capacity, started: now() }
    }
}
