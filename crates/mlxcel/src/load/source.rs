//! Where a model's files are: in a folder, or on the Hub.

use std::path::{Path, PathBuf};

use mlxcel_core::{Error, Result};
use mlxcel_hub::{HubName, Observer, Part, Snapshot, find_download};

use super::checkpoint::Checkpoint;
use super::options::LoadOptions;

/// Chooses the commit that a Hub id stands for.
type Open = fn(HubName, Option<Observer>) -> Result<Snapshot>;

/// The folders and Hub repositories of one load: the model's, and any draft model's.
pub(crate) struct Sources {
    on_download: Option<Observer>,
    open: Open,
    /// Each with the name that the user gave it.
    located: Vec<(PathBuf, Source)>,
}

impl Sources {
    /// A Hub id stands for the commit that the cache has, if it has one.
    pub fn new(options: &LoadOptions) -> Self {
        Self { on_download: options.on_download.clone(), open: Snapshot::open, located: Vec::new() }
    }

    /// A Hub id stands for its newest commit.
    pub fn newest(options: &LoadOptions) -> Self {
        Self { open: Snapshot::open_newest, ..Self::new(options) }
    }

    /// Nothing is downloaded.
    pub fn cached(options: &LoadOptions) -> Self {
        Self { open: Snapshot::open_cached, ..Self::new(options) }
    }

    /// The folder of the Hub model `id`, with its configs and its tokenizer but perhaps not its weights.
    pub fn tokenizer_of(&self, id: &str) -> Result<PathBuf> {
        let mut snapshot = (self.open)(HubName::parse(id)?, self.on_download.clone())?;
        snapshot.fetch_or_use_cached(&[Part::Tokenizer])?;
        Ok(snapshot.folder())
    }

    /// The folder of the model called `name`. For a Hub id, the first call downloads the configs.
    pub fn folder(&mut self, name: &Path) -> Result<PathBuf> {
        if let Some((_, source)) = self.located.iter().find(|(known, _)| known == name) {
            return Ok(source.folder());
        }
        let source = Source::locate(name, self.open, self.on_download.clone())?;
        let folder = source.folder();
        self.located.push((name.into(), source));
        Ok(folder)
    }

    pub fn checkpoint(&mut self, name: &Path) -> Result<Checkpoint> {
        Checkpoint::read(self.folder(name)?)
    }

    /// Runs `check`, and if that succeeds downloads `parts` of each model that it looked at.
    ///
    /// If a commit cannot be completed, an older one in the cache stands in for it. That changes
    /// the folder, so `check` then runs again.
    pub fn check_and_fetch<T>(
        &mut self,
        parts: &[Part],
        check: impl Fn(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let checked = check(self)?;
        let mut has_moved = false;
        for (_, source) in &mut self.located {
            if let Source::Hub(snapshot) = source {
                let folder = snapshot.folder();
                snapshot.fetch_or_use_cached(parts)?;
                has_moved |= snapshot.folder() != folder;
            }
        }
        if has_moved { check(self) } else { Ok(checked) }
    }

    /// Downloads everything, and lets no older commit stand in.
    pub fn fetch_exactly(&self) -> Result<()> {
        self.located.iter().try_for_each(|(_, source)| match source {
            Source::Folder(_) => Ok(()),
            Source::Hub(snapshot) => snapshot.fetch(&Part::ALL),
        })
    }
}

enum Source {
    Folder(PathBuf),
    Hub(Box<Snapshot>),
}

impl Source {
    /// `name` is a folder, a Hub id, or the part of a cached model's id after the slash.
    fn locate(name: &Path, open: Open, observer: Option<Observer>) -> Result<Self> {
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
        Ok(Self::Hub(open(name, observer)?.into()))
    }

    fn folder(&self) -> PathBuf {
        match self {
            Self::Folder(folder) => folder.clone(),
            Self::Hub(snapshot) => snapshot.folder(),
        }
    }
}
