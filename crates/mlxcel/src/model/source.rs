//! Where a model's files are: in a folder, or on the Hub.

use std::path::{Path, PathBuf};

use mlxcel_core::{Error, Layout, Result};
use mlxcel_hub::{HubName, Observer, Part, Snapshot, find_download};

use crate::engine::{Checkpoint, Measurement, Settings};

pub(crate) enum Source {
    Folder(PathBuf),
    Hub(Box<Snapshot>),
}

impl Source {
    /// `name` is a folder, a Hub id, or the part of a cached model's id after the slash.
    pub fn locate(name: &Path, observer: Option<Observer>) -> Result<Self> {
        if name.is_dir() {
            return Ok(Self::Folder(name.into()));
        }
        if name.exists() {
            let is_gguf = name.extension().is_some_and(|end| end == "gguf");
            return Err(Error::input(format!(
                "{} is a file{}; name the folder that holds config.json and the safetensors weights",
                name.display(),
                if is_gguf { " (GGUF is not supported)" } else { "" },
            )));
        }
        let name = name.to_string_lossy();
        let name = match HubName::parse(&name) {
            Ok(name) => name,
            Err(error) => HubName::parse(&find_download(&name)?.ok_or(error)?)?,
        };
        Ok(Self::Hub(Snapshot::open(name, observer)?.into()))
    }

    pub fn folder(&self) -> PathBuf {
        match self {
            Self::Folder(folder) => folder.clone(),
            Self::Hub(snapshot) => snapshot.folder(),
        }
    }

    /// This changes the folder if a new commit fails to arrive and an older one is in the cache.
    pub fn fetch(&mut self, parts: &[Part]) -> Result<()> {
        match self {
            Self::Folder(_) => Ok(()),
            Self::Hub(snapshot) => snapshot.fetch_or_use_cached(parts),
        }
    }

    /// Fetches everything, and lets no older commit stand in.
    pub fn download(self) -> Result<PathBuf> {
        if let Self::Hub(snapshot) = &self {
            snapshot.fetch(&Part::ALL)?;
        }
        Ok(self.folder())
    }
}

/// A checkpoint whose config is at hand and makes sense. The rest may still be on the Hub.
pub(crate) struct Located {
    pub checkpoint: Checkpoint,
    pub layout: Layout,
    pub weight_bytes: u64,
    source: Source,
}

impl Located {
    /// A model that cannot load is refused here, before its weights are downloaded.
    pub fn survey(source: Source, settings: &Settings) -> Result<Self> {
        Self::measure(Checkpoint::read(source.folder())?, source, settings)
    }

    /// The same for a checkpoint whose config may come from another folder than its weights.
    pub fn in_folder(checkpoint: Checkpoint, settings: &Settings) -> Result<Self> {
        let source = Source::Folder(checkpoint.folder.clone());
        Self::measure(checkpoint, source, settings)
    }

    fn measure(checkpoint: Checkpoint, source: Source, settings: &Settings) -> Result<Self> {
        let Measurement { layout, weight_bytes, loadable, .. } = checkpoint.measure(settings)?;
        loadable?;
        Ok(Self { checkpoint, layout, weight_bytes, source })
    }

    pub fn fetch(mut self, parts: &[Part], settings: &Settings) -> Result<Self> {
        self.source.fetch(parts)?;
        if self.source.folder() == self.checkpoint.folder {
            return Ok(self);
        }
        Self::survey(self.source, settings)
    }

    pub fn download(self) -> Result<PathBuf> {
        self.source.download()
    }
}
