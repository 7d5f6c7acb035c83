//! From a folder or a Hub id to a model, a tokenizer or a description.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlxcel_core::{Config, Error, ErrorKind, KernelChoice, Precision, Result, device};

use crate::engine::{Engine, Settings};
use crate::hub::{Download, Observer, Snapshot};
use crate::{Inspection, Model, Tokenizer};

/// Loads a model, or a part of one, with settings other than the defaults.
#[derive(Clone)]
#[must_use]
pub struct Loader {
    source: PathBuf,
    precision: Precision,
    kernels: Option<KernelChoice>,
    threads: Option<NonZeroUsize>,
    context_length: Option<NonZeroUsize>,
    observer: Option<Observer>,
}

impl Loader {
    /// `source` is a folder, or else a Hub id such as `HuggingFaceTB/SmolLM2-135M-Instruct`.
    pub fn new(source: impl AsRef<Path>) -> Self {
        Self {
            source: source.as_ref().into(),
            precision: Precision::Auto,
            kernels: None,
            threads: None,
            context_length: None,
            observer: None,
        }
    }

    /// Sets the type of activations and caches.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Chooses the kernels, in place of the environment variable `MLXCEL_KERNELS`.
    pub fn kernels(self, kernels: KernelChoice) -> Self {
        Self { kernels: Some(kernels), ..self }
    }

    /// Sets the threads of the CPU kernels, for the whole process. Loading fails if the model would
    /// not use those kernels.
    pub fn threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Replaces the context length that the model's config states.
    pub fn context_length(self, tokens: NonZeroUsize) -> Self {
        Self { context_length: Some(tokens), ..self }
    }

    /// Calls `observer`, from any thread, as files download.
    pub fn on_download(self, observer: impl Fn(Download) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// Loads the model, downloading what the cache lacks.
    pub fn load(&self) -> Result<Model> {
        let settings = self.settings()?;
        let (folder, mut snapshot) = self.locate()?;
        let config = Config::read(folder.join("config.json"))?;
        // A model that cannot load is refused before its weights are downloaded.
        crate::inspect::measure(&config, &settings)?.1.check_loadable()?;
        if let Some(threads) = self.threads {
            if settings.kernels.threads().is_none() {
                return Err(Error::input(
                    "the thread count applies to mlxcel's CPU kernels only, and MLX's own operations are in use",
                ));
            }
            device::set_threads(threads);
        }
        if let Some(snapshot) = &mut snapshot {
            snapshot.fetch_tokenizer()?;
            snapshot.fetch_weights()?;
        }
        // Both take a while, so the tokenizer loads while the engine reads the weights.
        let starting = Engine::start(folder.clone(), config, settings)?;
        let tokenizer = Tokenizer::read(&folder);
        Ok(Model::new(starting.wait()?, tokenizer?))
    }

    /// Loads the tokenizer and the chat template. Needs no weights.
    pub fn load_tokenizer(&self) -> Result<Tokenizer> {
        let (folder, mut snapshot) = self.locate()?;
        snapshot.as_mut().map(Snapshot::fetch_tokenizer).transpose()?;
        Tokenizer::read(&folder)
    }

    /// Describes the model. Needs only its `config.json`.
    pub fn inspect(&self) -> Result<Inspection> {
        let (folder, _) = self.locate()?;
        Inspection::new(&Config::read(folder.join("config.json"))?, &self.settings()?)
    }

    fn settings(&self) -> Result<Settings> {
        let kernels = self.kernels.map_or_else(KernelChoice::from_env, Ok)?;
        Ok(Settings {
            precision: self.precision,
            kernels,
            context_length: self.context_length.map(NonZeroUsize::get),
        })
    }

    fn locate(&self) -> Result<(PathBuf, Option<Snapshot>)> {
        let source = self.source.display();
        if self.source.is_dir() {
            return Ok((self.source.clone(), None));
        }
        if self.source.exists() {
            return Err(Error::input(format!(
                "{source} is a file; name the folder that holds config.json and the safetensors weights"
            )));
        }
        let Some(id) = self.source.to_str().filter(|id| is_hub_id(id)) else {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("`{source}` is neither a folder nor a Hub id of the form owner/name"),
            ));
        };
        let snapshot = Snapshot::open(id, self.observer.clone())?;
        Ok((snapshot.folder.clone(), Some(snapshot)))
    }
}

fn is_hub_id(id: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && name
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
    };
    id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}
