//! The models that a request can name. A name is only ever compared: it never becomes a path.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use axum::http::StatusCode;
use mlxcel::ErrorKind;
use mlxcel::serving::{LocalModel, ModelKind, SharedLoader};
use mlxcel_hub::whole_downloads;
use parking_lot::Mutex;

use super::settings::ModelSettings;
use crate::error::{ApiError, Result};
use crate::log;

#[derive(Clone)]
pub(crate) struct Entry {
    pub name: Arc<str>,
    pub model: LocalModel,
    pub settings: Arc<ModelSettings>,
}

/// The models that can be named at one moment.
#[derive(Clone, Default)]
pub(super) struct Listing {
    pub entries: Vec<Entry>,
    /// Downloads that cannot be served, each with the reason.
    pub left_out: Vec<(String, mlxcel::Error)>,
    /// Whether the models came from `--model`, and not from the download cache. If so, the first model
    /// of a kind serves requests that name none, and the only model of a kind answers to any name.
    pub is_given: bool,
    /// The names of the adapters, once the server has had any. From then on an unknown name is refused.
    pub adapters: Option<Vec<Arc<str>>>,
}

impl Listing {
    /// The model that `name` means on a route for this `kind`. Other kinds do not count as choices.
    pub fn find(&self, name: Option<&str>, kind: ModelKind) -> Result<Entry> {
        let named = self.entries.iter().find(|entry| Some(&*entry.name) == name);
        let fitting =
            Vec::from_iter(self.entries.iter().filter(|entry| entry.model.kind() == kind));
        // If no model is of this kind, choose among all, so that the error can name one.
        let choices = if fitting.is_empty() { self.entries.iter().collect() } else { fitting };
        let entry = self.choose(name, named.map_or(choices, |named| vec![named]))?;
        log::note_model(&entry.name);
        let routes = match entry.model.kind() {
            actual if actual == kind => return Ok(entry),
            ModelKind::Language => "/v1/chat/completions or /v1/completions",
            ModelKind::Embedding => "/v1/embeddings",
            ModelKind::Reranking => "/v1/rerank",
            ModelKind::Speech => "/v1/audio/transcriptions",
        };
        let name = &entry.name;
        let actual = entry.model.kind().describe();
        let wanted = kind.describe();
        let message = format!("this route needs {wanted}, but {name} is {actual}; use {routes}");
        Err(ApiError::new(StatusCode::BAD_REQUEST, message).because("the model is of another kind"))
    }

    /// The model that `name` means on a route that takes every kind.
    pub fn find_any(&self, name: Option<&str>) -> Result<Entry> {
        self.choose(name, self.entries.iter().collect())
    }

    fn choose(&self, name: Option<&str>, choices: Vec<&Entry>) -> Result<Entry> {
        let found = match (name, &choices[..]) {
            (_, [only]) if name.is_none() || self.is_given && self.adapters.is_none() => {
                Some(*only)
            }
            (Some(name), _) => choices.into_iter().find(|entry| *entry.name == *name),
            (None, _) if self.is_given => choices.first().copied(),
            (None, _) => {
                return Err(ApiError::invalid(
                    "model",
                    format!("is missing; {}", self.list_names()),
                ));
            }
        };
        found.cloned().ok_or_else(|| {
            let cause = match self.left_out.iter().find(|(id, _)| Some(id.as_str()) == name) {
                Some((id, error)) => format!("{id} is downloaded, but cannot be served: {error}"),
                None => "`model` names no model of this server".into(),
            };
            ApiError::new(StatusCode::NOT_FOUND, format!("{cause}; {}", self.list_names()))
                .with_code("model_not_found")
                .because("there is no such model")
        })
    }

    fn list_names(&self) -> String {
        if self.entries.is_empty() {
            return "the server has no model; download one with `mlxcel models pull HUB_ID`".into();
        }
        let models = self.entries.iter().map(|entry| &entry.name);
        let names =
            Vec::from_iter(models.chain(self.adapters.iter().flatten()).map(|name| &**name));
        format!("the models are {}", names.join(", "))
    }
}

/// The download cache, which may change while the server runs.
pub(super) struct Downloads {
    loader: SharedLoader,
    settings: Arc<ModelSettings>,
    /// The models that have been measured, by folder. Each commit has its own folder.
    measured: Mutex<HashMap<PathBuf, mlxcel::Result<LocalModel>>>,
}

impl Downloads {
    pub fn new(loader: SharedLoader, settings: Arc<ModelSettings>) -> Self {
        Self { loader, settings, measured: Mutex::default() }
    }

    /// Measures the downloads that are new since the last call. This blocks.
    pub fn list(&self) -> mlxcel::Result<Listing> {
        let mut measured = self.measured.lock();
        let mut listing = Listing::default();
        for (id, folder) in whole_downloads()? {
            let measure = |folder: &PathBuf| self.loader.measure(folder);
            match measured.entry(folder.clone()).or_insert_with_key(measure).clone() {
                Ok(model) => listing.entries.push(Entry {
                    name: id.into(),
                    model,
                    settings: self.settings.clone(),
                }),
                Err(error) => {
                    // Only these two errors are permanent. After any other, the next listing tries again.
                    if !matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::OutOfMemory) {
                        measured.remove(&folder);
                    }
                    listing.left_out.push((id, error));
                }
            }
        }
        Ok(listing)
    }
}
