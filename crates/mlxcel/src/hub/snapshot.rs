//! Models by Hub id, in the cache that Python's tools use.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, fs, thread};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use mlxcel_core::{Error, ErrorKind, Result, shard_names};

/// How long the first request may take before the network counts as absent.
const PATIENCE: Duration = Duration::from_secs(10);
const SETTINGS_FILES: [&str; 7] = [
    "processor_config.json",
    "preprocessor_config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];
const INDEX_FILE: &str = "model.safetensors.index.json";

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

pub(crate) type Observer = Arc<dyn Fn(Download) + Send + Sync>;

/// A model's repository, and the folder in the cache that mirrors its current revision.
///
/// Files arrive in a fixed order, the optional ones first. So if a required file is in the cache,
/// every optional one before it was asked for, and an interrupted download cannot pass for whole.
pub(crate) struct Snapshot {
    id: String,
    repository: HFRepositorySync<RepoTypeModel>,
    observer: Option<Observer>,
    pub folder: PathBuf,
    /// Why nothing more can be downloaded.
    offline: Option<String>,
}

impl Snapshot {
    /// Finds the current revision, and fetches its `config.json`.
    pub fn open(id: &str, observer: Option<Observer>) -> Result<Self> {
        let client = HFClient::builder()
            .retry_max_attempts(2)
            .build_sync()
            .map_err(|error| failed(id, &error))?;
        let (owner, name) = hf_hub::split_id(id);
        let repository = client.model(owner, name);
        let outcome = if is_offline() {
            Err(Error::new(
                ErrorKind::Download,
                format!("{id} is not wholly in the cache, and HF_HUB_OFFLINE is set"),
            ))
        } else {
            first_request(id, &repository)
        };
        let (config, offline) = match outcome {
            Ok(config) => (config, None),
            Err(error) => match repository
                .download_file()
                .filename("config.json")
                .local_files_only(true)
                .send()
            {
                Ok(config) => (config, Some(error.to_string())),
                Err(_) => return Err(error),
            },
        };
        Ok(Self {
            id: id.into(),
            repository,
            observer,
            folder: config.parent().unwrap_or(Path::new("")).into(),
            offline,
        })
    }

    pub fn fetch_tokenizer(&mut self) -> Result<()> {
        for file in SETTINGS_FILES {
            self.fetch(file)?;
        }
        self.require("tokenizer.json")
    }

    pub fn fetch_weights(&mut self) -> Result<()> {
        if self.fetch("model.safetensors")? {
            return Ok(());
        }
        if !self.fetch(INDEX_FILE)? {
            return Err(
                self.lacks("model.safetensors", "; GGUF and PyTorch weights are not supported")
            );
        }
        shard_names(&self.folder.join(INDEX_FILE))?.iter().try_for_each(|shard| self.require(shard))
    }

    fn require(&mut self, file: &str) -> Result<()> {
        if self.fetch(file)? { Ok(()) } else { Err(self.lacks(file, "")) }
    }

    fn lacks(&self, file: &str, hint: &str) -> Error {
        match &self.offline {
            Some(reason) => Error::new(ErrorKind::Download, format!("{file} is missing: {reason}")),
            None => Error::new(ErrorKind::NotFound, format!("{} has no {file}{hint}", self.id)),
        }
    }

    /// Whether `file` is in the folder, after an attempt to put it there.
    fn fetch(&mut self, file: &str) -> Result<bool> {
        let present = self.folder.join(file).exists();
        if present || self.offline.is_some() {
            return Ok(present);
        }
        let request = || self.repository.download_file().filename(file);
        if matches!(request().local_files_only(true).send(), Err(HFError::EntryNotFound { .. })) {
            return Ok(false);
        }
        let reporter = Arc::new(Reporter {
            file: file.into(),
            total: AtomicU64::new(0),
            observer: self.observer.clone(),
        });
        match request().progress(reporter.clone()).send() {
            Ok(path) => {
                self.check_arrival(file, &path, reporter.total.load(Relaxed)).map(|()| true)
            }
            Err(HFError::EntryNotFound { .. }) => Ok(false),
            Err(error) => {
                self.offline = Some(failed(&self.id, &error).to_string());
                Ok(false)
            }
        }
    }

    fn check_arrival(&self, file: &str, path: &Path, expected: u64) -> Result<()> {
        let retry = |problem: String| {
            Err(Error::new(
                ErrorKind::Download,
                format!("{file} of {} {problem}; try again", self.id),
            ))
        };
        if path != self.folder.join(file) {
            return retry("changed during the download".into());
        }
        let size = fs::metadata(path).map_err(|error| Error::reading(path, error))?.len();
        // A connection that closes early looks like success if the reply stated no length.
        if size < expected {
            fs::canonicalize(path)
                .and_then(fs::remove_file)
                .map_err(|error| Error::reading(path, error))?;
            return retry(format!("arrived with {size} of its {expected} bytes"));
        }
        Ok(())
    }
}

pub(crate) fn is_hub_id(id: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && name
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
    };
    id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

/// The client has no timeout of its own, and a dead network must not hold up a cached model.
fn first_request(id: &str, repository: &HFRepositorySync<RepoTypeModel>) -> Result<PathBuf> {
    let (sender, receiver) = mpsc::channel();
    let repository = repository.clone();
    thread::spawn(move || {
        drop(sender.send(repository.download_file().filename("config.json").send()))
    });
    match receiver.recv_timeout(PATIENCE) {
        Ok(outcome) => outcome.map_err(|error| failed(id, &error)),
        Err(_) => Err(Error::new(
            ErrorKind::Download,
            format!("cannot download {id}: the Hub does not answer; check the network"),
        )),
    }
}

fn failed(id: &str, error: &HFError) -> Error {
    let (kind, message) = match error {
        HFError::EntryNotFound { .. } | HFError::RepoNotFound { .. } => (
            ErrorKind::NotFound,
            format!(
                "{id} is neither a folder nor a Hub model with a config.json; check the spelling \
                 (GGUF repositories have none, and are not supported)"
            ),
        ),
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => (
            ErrorKind::Download,
            format!(
                "{id} is not a folder, and the Hub refused it: it is misspelt, private or \
                 gated\ncheck the name, or accept its licence and set HF_TOKEN"
            ),
        ),
        HFError::Request { source, .. } => {
            let causes = std::iter::successors(Some(source as &dyn std::error::Error), |cause| {
                cause.source()
            });
            (
                ErrorKind::Download,
                format!(
                    "cannot download {id}: {}; check the network and try again",
                    causes.last().unwrap_or(source)
                ),
            )
        }
        other => (ErrorKind::Download, format!("cannot download {id}: {other}")),
    };
    Error::new(kind, message)
}

struct Reporter {
    file: String,
    total: AtomicU64,
    observer: Option<Observer>,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let done = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.total.store(*total_bytes, Relaxed);
                0
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().map(|file| file.bytes_completed).sum()
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => *bytes_completed,
            _ => return,
        };
        if let Some(observer) = &self.observer {
            observer(Download { file: &self.file, done, total: self.total.load(Relaxed) });
        }
    }
}
