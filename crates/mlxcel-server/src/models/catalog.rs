//! The models that a request can name. A name is only ever compared: it never becomes a path.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use axum::http::StatusCode;
use mlxcel::ErrorKind;
use mlxcel::tools::{LocalModel, SharedLoader, whole_downloads};

use crate::error::{ApiError, Result};

/// A model that the server is given.
pub struct Source {
    /// What requests and replies call it.
    pub name: String,
    /// A folder or a Hub id.
    pub path: PathBuf,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub name: Arc<str>,
    pub model: Arc<LocalModel>,
}

/// What there is at one moment.
#[derive(Clone, Default)]
pub(super) struct Listing {
    pub entries: Vec<Entry>,
    /// Downloads that cannot be served, each with the reason.
    pub left_out: Vec<(String, mlxcel::Error)>,
    /// Whether the first is for requests that name no model.
    pub has_default: bool,
    /// The names of the adapters, once the server has had any. Every name is then checked.
    pub adapters: Option<Vec<Arc<str>>>,
}

impl Listing {
    pub fn find(&self, name: Option<&str>) -> Result<Entry> {
        let found = match (name, &self.entries[..]) {
            (_, [only]) if name.is_none() || self.adapters.is_none() => Some(only),
            (Some(name), entries) => entries.iter().find(|entry| *entry.name == *name),
            (None, entries) if self.has_default => entries.first(),
            (None, _) => {
                return Err(ApiError::invalid("model", format!("is missing; {}", self.choices())));
            }
        };
        found.cloned().ok_or_else(|| {
            let cause = match self.left_out.iter().find(|(id, _)| Some(id.as_str()) == name) {
                Some((id, error)) => format!("{id} is downloaded, but cannot be served: {error}"),
                None => "`model` names no model of this server".into(),
            };
            ApiError::new(StatusCode::NOT_FOUND, format!("{cause}; {}", self.choices()))
                .with_code("model_not_found")
        })
    }

    fn choices(&self) -> String {
        if self.entries.is_empty() {
            return "the server has no model".into();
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
    /// By folder, which stands for one commit.
    measured: Mutex<HashMap<PathBuf, mlxcel::Result<Arc<LocalModel>>>>,
}

impl Downloads {
    pub fn new(loader: SharedLoader) -> Self {
        Self { loader, measured: Mutex::default() }
    }

    /// This blocks.
    pub fn list(&self) -> mlxcel::Result<Listing> {
        let mut measured = self.measured.lock().unwrap_or_else(PoisonError::into_inner);
        let mut listing = Listing::default();
        for (id, folder) in whole_downloads()? {
            let measure = |folder: &PathBuf| self.loader.fetch(folder).map(Arc::new);
            match measured.entry(folder.clone()).or_insert_with_key(measure).clone() {
                Ok(model) => listing.entries.push(Entry { name: id.into(), model }),
                Err(error) => {
                    // Any other fault may pass, or be repaired.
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
