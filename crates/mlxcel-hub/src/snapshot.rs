//! The files that a model needs, in the cache's folder for one commit.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use mlxcel_base::retrieval::MODULES_FILE;
use mlxcel_base::shards::{
    INDEX_FILE, MODELOPT_FILE, WHISPER_FILES, shard_files, shard_names, sidecar_names,
    whole_shard_set,
};
use mlxcel_base::{Error, ErrorKind, Result, describe_bytes, speech};

use crate::HubName;
use crate::cache::Repository;
use crate::client::{Client, Lookup, Metadata};
use crate::modules::{self, RETRIEVAL_CONFIGS};
use crate::name::{DEFAULT_REVISION, is_commit};
use crate::transfer::Transfer;

const CONFIG_FILE: &str = "config.json";
/// The optional files that configure a model's tokenizer, chat template, image processor and
/// sampling.
pub const OPTIONAL_CONFIGS: [&str; 9] = [
    "processor_config.json",
    "preprocessor_config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
];
/// Optional too. It is kept out of [`OPTIONAL_CONFIGS`], whose digest a batch's records store, so that
/// the batches of earlier releases still resume.
const VIDEO_CONFIG: &str = "video_preprocessor_config.json";
const LOCK_POLL: Duration = Duration::from_millis(50);

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// Bytes received.
    pub done: u64,
    /// The file's size, or 0 if the server does not say.
    pub total: u64,
}

/// A callback for the progress of downloads.
pub type Observer = Arc<dyn Fn(Download) + Send + Sync>;

/// A group of a model's files that are downloaded together.
#[derive(Clone, Copy)]
pub enum Part {
    /// `config.json`, and the other small files that say what the model is.
    Config,
    /// The vocabulary, and the [`OPTIONAL_CONFIGS`].
    Tokenizer,
    /// The safetensors files.
    Weights,
}

impl Part {
    /// Every part, in the order of their download.
    pub const ALL: [Self; 3] = [Self::Config, Self::Tokenizer, Self::Weights];
}

/// One commit of a model's repository.
///
/// Files are downloaded in a fixed order, the optional ones first. So a required file in the cache
/// proves that every optional file before it was asked for, and an interrupted download cannot pass
/// for a complete one.
///
/// A snapshot takes every file from its one commit, and asks the Hub only for what the cache lacks.
#[derive(Clone)]
pub struct Snapshot {
    name: HubName,
    repository: Repository,
    commit: String,
    /// Whether the Hub has just named this commit as the revision's.
    is_newest: bool,
    /// An error here says why nothing can be downloaded. The cache can still be used.
    client: Result<Client>,
    observer: Option<Observer>,
}

impl Snapshot {
    /// The commit that the cache has for the revision, with its [`Part::Config`]. The Hub is asked
    /// for the newest commit only if the cache has none.
    pub fn open(name: HubName, observer: Option<Observer>) -> Result<Self> {
        let mut snapshot = match Self::in_cache(&name, &observer) {
            Some(cached) => cached,
            None => Self::on_hub(Client::new(&name)?, name, observer)?,
        };
        snapshot.fetch_or_use_cached(&[Part::Config])?;
        Ok(snapshot)
    }

    /// The revision's newest commit, with its [`Part::Config`]. If the Hub cannot be asked which that
    /// is, this warns and takes the cached one.
    pub fn open_newest(name: HubName, observer: Option<Observer>) -> Result<Self> {
        let snapshot = match Self::in_cache(&name, &observer) {
            None => Self::on_hub(Client::new(&name)?, name, observer)?,
            Some(cached) if is_commit(&name.revision) => cached,
            Some(cached) => {
                let client = cached.clone().with_stand_in().client;
                client.and_then(|client| Self::on_hub(client, name, observer)).unwrap_or_else(
                    |error| {
                        tracing::warn!(
                            "cannot look for a newer commit of {}: {error}",
                            cached.name
                        );
                        Self { client: Err(error), ..cached }
                    },
                )
            }
        };
        snapshot.fetch(&[Part::Config])?;
        Ok(snapshot)
    }

    /// Like [`Self::open`], but nothing is downloaded, now or later.
    pub fn open_cached(name: HubName, observer: Option<Observer>) -> Result<Self> {
        let cached = Self::in_cache(&name, &observer).ok_or_else(only_the_cache)?;
        Ok(Self { client: Err(only_the_cache()), ..cached })
    }

    fn in_cache(name: &HubName, observer: &Option<Observer>) -> Option<Self> {
        let repository = Repository::new(&name.id);
        let commit = repository.commit_of(&name.revision)?;
        repository.snapshot(&commit).join(CONFIG_FILE).exists().then(|| Self {
            name: name.clone(),
            repository,
            commit,
            is_newest: false,
            client: Client::new(name),
            observer: observer.clone(),
        })
    }

    fn on_hub(client: Client, name: HubName, observer: Option<Observer>) -> Result<Self> {
        let (repository, commit) = (Repository::new(&name.id), client.current_commit()?);
        Ok(Self { name, repository, commit, is_newest: true, client: Ok(client), observer })
    }

    /// A commit of `id` that is completely in the cache: `main`, or else the latest. No server is
    /// asked.
    pub fn whole_in_cache(id: &str) -> Option<Self> {
        let repository = Repository::new(id);
        let mut commits = Vec::from_iter(repository.commit_of(DEFAULT_REVISION));
        commits.extend(repository.commits());
        let snapshot = |commit| Self {
            name: HubName { id: id.into(), revision: DEFAULT_REVISION.into() },
            repository: repository.clone(),
            commit,
            is_newest: false,
            client: Err(only_the_cache()),
            observer: None,
        };
        commits.into_iter().map(snapshot).find(Self::is_whole)
    }

    /// The snapshot's folder in the cache, which a loader reads like any local model.
    pub fn folder(&self) -> PathBuf {
        self.repository.snapshot(&self.commit)
    }

    /// Downloads the files of `parts` that the cache lacks.
    pub fn fetch(&self, parts: &[Part]) -> Result<()> {
        parts.iter().try_for_each(|&part| self.fetch_part(part))?;
        // The cached revision moves to this commit only when this commit has every part that the
        // old one has, so that offline use keeps working.
        let replaces = |cached: Self| {
            cached.commit != self.commit
                && Part::ALL.into_iter().all(|part| self.holds(part) || !cached.holds(part))
        };
        if self.is_newest && self.cached().is_none_or(replaces) {
            // A read-only cache is still usable, so a failure here is ignored.
            _ = self.repository.set_commit(&self.name.revision, &self.commit);
        }
        Ok(())
    }

    /// Like [`Self::fetch`], but takes a whole model as it is. If a download fails and a cached commit
    /// has `parts`, this snapshot switches to that commit.
    pub fn fetch_or_use_cached(&mut self, parts: &[Part]) -> Result<()> {
        // Where absences are recorded, an optional file without a record was never asked for. Where
        // they are not, as after a download of a whole repository, nothing would ever settle that.
        if !self.is_newest && !self.repository.records_absences(&self.commit) && self.is_whole() {
            return Ok(());
        }
        let stand_in = self.stand_in(parts);
        let asking = if stand_in.is_some() { self.clone().with_stand_in() } else { self.clone() };
        let Err(error) = asking.fetch(parts) else {
            return Ok(());
        };
        let Some(cached) = stand_in else {
            return Err(error);
        };
        tracing::warn!(
            "using the cached copy of {}, commit {:.8}: {error}",
            self.name,
            cached.commit
        );
        *self = Self { client: Err(error), is_newest: false, ..cached };
        Ok(())
    }

    /// A cached commit of this revision that has `parts`.
    fn stand_in(&self, parts: &[Part]) -> Option<Self> {
        let mut candidates = Vec::from_iter(self.cached());
        // Python moves `main` to a commit as soon as it has that commit's config, so an older
        // commit may be the only complete one.
        if self.name.has_default_revision() && !candidates.is_empty() {
            let older = self.repository.unnamed_commits().into_iter();
            candidates.extend(older.map(|commit| Self { commit, ..self.clone() }));
        }
        candidates.into_iter().find(|snapshot| {
            snapshot.holds(Part::Config) && parts.iter().all(|&part| snapshot.holds(part))
        })
    }

    fn with_stand_in(mut self) -> Self {
        self.client.iter_mut().for_each(|client| client.has_stand_in = true);
        self
    }

    /// The snapshot of the commit that the cache has recorded for this revision.
    fn cached(&self) -> Option<Self> {
        Some(Self { commit: self.repository.commit_of(&self.name.revision)?, ..self.clone() })
    }

    fn is_whole(&self) -> bool {
        Part::ALL.into_iter().all(|part| self.holds(part))
    }

    fn holds(&self, part: Part) -> bool {
        Self { client: Err(only_the_cache()), ..self.clone() }.fetch_part(part).is_ok()
    }

    fn fetch_part(&self, part: Part) -> Result<()> {
        match part {
            Part::Config => self.fetch_configs(),
            Part::Tokenizer => self.fetch_tokenizer(),
            Part::Weights => self.fetch_weights(),
        }
    }

    /// Fetches the small files that say what the model is.
    fn fetch_configs(&self) -> Result<()> {
        self.require(CONFIG_FILE)?;
        let folder = self.folder();
        // This spares the download of weights that would be refused.
        if shard_files(&folder).is_err() {
            self.fetch_file(MODELOPT_FILE)?;
        }
        if modules::may_have_modules(&folder) {
            self.fetch_file(MODULES_FILE)?;
        }
        if modules::is_for_retrieval(&folder) {
            for file in RETRIEVAL_CONFIGS {
                self.fetch_file(file)?;
            }
        }
        for file in modules::module_configs(&folder) {
            // Only the Hub can tell a folder that a converter dropped from one that is not downloaded yet.
            let is_dropped = |file: &str| {
                modules::may_lack_module_folders(&folder)
                    && (self.client.is_ok() || self.repository.is_known_absent(&self.commit, file))
            };
            if !self.fetch_file(&file)? && !is_dropped(&file) {
                return Err(self.lacks(&file, ""));
            }
        }
        Ok(())
    }

    fn fetch_tokenizer(&self) -> Result<()> {
        for file in OPTIONAL_CONFIGS.into_iter().chain([VIDEO_CONFIG]) {
            self.fetch_file(file)?;
        }
        let is_found = self.fetch_file("tokenizer.json")?
            || self.fetch_file("vocab.json")? && self.fetch_file("merges.txt")?
            || self.fetch_file("tokenizer.model")?
            || self.fetch_file("vocab.txt")?
            || self.fetch_file("tiktoken.model")?;
        // mlx-whisper's conversions have no tokenizer, and the loader takes the original's.
        if is_found || speech::is_in(&self.folder()) {
            return Ok(());
        }
        Err(self.lacks("tokenizer.json", ""))
    }

    fn fetch_weights(&self) -> Result<()> {
        if let Some(missing) = self.fetch_all(modules::module_weights(&self.folder()))? {
            return Err(self.lacks(&missing, "; PyTorch weights are not supported"));
        }
        self.fetch_shards()?;
        // The model runs without these, so one that the repository lacks is no error.
        sidecar_names(&self.folder())?.iter().try_for_each(|file| self.fetch_file(file).map(drop))
    }

    fn fetch_shards(&self) -> Result<()> {
        if shard_files(&self.folder()).is_ok() || self.fetch_file("model.safetensors")? {
            return Ok(());
        }
        for file in WHISPER_FILES {
            if speech::is_in(&self.folder()) && self.fetch_file(file)? {
                return Ok(());
            }
        }
        let mut missing = "model.safetensors".to_owned();
        if self.fetch_file(INDEX_FILE)? {
            match self.fetch_all(shard_names(&self.folder().join(INDEX_FILE))?)? {
                Some(shard) => missing = shard,
                None => return Ok(()),
            }
        }
        // Converted checkpoints often have a stale index or none, so the shards are taken from the
        // repository's list of files.
        let listing = self.client.as_ref().ok().and_then(|client| client.list(&self.commit).ok());
        match listing.and_then(|files| whole_shard_set(&files)) {
            Some(shards) => {
                self.fetch_all(shards)?.map_or(Ok(()), |shard| Err(self.lacks(&shard, "")))
            }
            None => Err(self.lacks(&missing, "; GGUF and PyTorch weights are not supported")),
        }
    }

    /// Fetches `files` in order. Stops at the first that the repository lacks, and returns its
    /// name.
    fn fetch_all(&self, files: impl IntoIterator<Item = String>) -> Result<Option<String>> {
        let files = Vec::from_iter(files);
        if files.len() > 1 {
            let sizes = files.iter().filter_map(|file| self.describe(file).transpose());
            self.check_room(&sizes.collect::<Result<Vec<_>>>()?)?;
        }
        for file in files {
            if !self.fetch_file(&file)? {
                return Ok(Some(file));
            }
        }
        Ok(None)
    }

    fn require(&self, file: &str) -> Result<()> {
        if self.fetch_file(file)? { Ok(()) } else { Err(self.lacks(file, "")) }
    }

    fn lacks(&self, file: &str, hint: &str) -> Error {
        match &self.client {
            Err(reason) => Error::new(ErrorKind::Download, format!("{file} is missing: {reason}")),
            Ok(_) => Error::new(ErrorKind::NotFound, format!("{} has no {file}{hint}", self.name)),
        }
    }

    /// Downloads `file` unless it is cached. Returns false if the repository lacks it, or cannot be
    /// asked.
    fn fetch_file(&self, file: &str) -> Result<bool> {
        if let (Ok(client), Some(metadata)) = (&self.client, self.describe(file)?) {
            self.download(client, file, &metadata)?;
        }
        Ok(self.folder().join(file).exists())
    }

    /// What the Hub says of `file`. `None` if it is cached, the repository lacks it, or nobody can be asked.
    fn describe(&self, file: &str) -> Result<Option<Metadata>> {
        let is_known = self.folder().join(file).exists()
            || self.repository.is_known_absent(&self.commit, file);
        let (Ok(client), false) = (&self.client, is_known) else {
            return Ok(None);
        };
        match client.look_up(&self.commit, file)? {
            Lookup::Found(metadata) => Ok(Some(metadata)),
            Lookup::Absent { commit } => {
                if commit.as_ref() == Some(&self.commit) {
                    _ = self.repository.mark_absent(&self.commit, file);
                }
                Ok(None)
            }
        }
    }

    /// Refuses to begin on `files` that the disk cannot hold together.
    fn check_room(&self, files: &[Metadata]) -> Result<()> {
        let missing =
            |file: &Metadata| self.repository.missing_bytes(&file.etag, file.size.unwrap_or(0));
        let needed = files.iter().map(missing).fold(0, u64::saturating_add);
        let Some(free) = self.repository.free_bytes().filter(|&free| free < needed) else {
            return Ok(());
        };
        let message = format!(
            "{} needs {} more on the disk of {}, which has {} free\nmake room, as with `mlxcel models rm`, \
             or set HF_HOME to a folder on another disk",
            self.name,
            describe_bytes(needed),
            self.repository.folder().display(),
            describe_bytes(free),
        );
        Err(Error::new(ErrorKind::Download, message))
    }

    fn download(&self, client: &Client, file: &str, metadata: &Metadata) -> Result<()> {
        let total = metadata.size.unwrap_or(0);
        let report = |done| {
            if let Some(observer) = &self.observer {
                observer(Download { file, done, total });
            }
        };
        self.repository.create()?;
        self.check_room(std::slice::from_ref(metadata))?;
        let _lock = self.lock(&metadata.etag, &report)?;
        let blob = self.repository.blob(&metadata.etag);
        if !blob.exists() {
            let partial = self.repository.partial(&metadata.etag);
            Transfer { client, file, metadata, partial: &partial, report: &report }.run()?;
            fs::rename(&partial, &blob).map_err(|error| Error::writing(&blob, error))?;
        }
        report(blob.metadata().map_or(total, |blob| blob.len()));
        if self.folder().join(file).exists() {
            return Ok(());
        }
        self.repository.publish(&metadata.etag, &self.commit, file)
    }

    /// Takes the blob's lock. While another process downloads the blob, this waits and reports that
    /// process's progress.
    fn lock(&self, etag: &str, report: &dyn Fn(u64)) -> Result<File> {
        loop {
            if let Some(lock) = self.repository.try_lock(etag)? {
                return Ok(lock);
            }
            report(self.repository.partial(etag).metadata().map_or(0, |partial| partial.len()));
            thread::sleep(LOCK_POLL);
        }
    }
}

fn only_the_cache() -> Error {
    Error::new(ErrorKind::Download, "only the cache is asked")
}
