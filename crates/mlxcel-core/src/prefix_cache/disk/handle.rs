//! The engine's handle on the disk cache, and the two threads that do its reading and writing.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::folder::Folder;
use super::index::Index;
use super::listing::{ENTRY, STALE_AFTER};
use super::queue::Queue;
use super::read::{Found, Lookup};
use super::root::Owner;
use super::write::Save;
use crate::{Digest, Error, ErrorKind, Result, SequenceId};

/// Names everything that a model's states depend on, besides the requests. Entries that were stored
/// under another key are never found.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct DiskKey {
    /// The digest that the names of the model's files derive from.
    pub name: Digest,
    /// A digest of the contents of the weight files that `name` identifies only by inode and time.
    pub weights: Option<Digest>,
}

impl From<Digest> for DiskKey {
    fn from(name: Digest) -> Self {
        Self { name, weights: None }
    }
}

/// The keys of a model and of its draft model, whose states are stored separately.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct DiskKeys {
    /// The model's key.
    pub model: DiskKey,
    /// The draft model's key, if there is a draft model.
    pub draft: Option<DiskKey>,
}

/// The prefix cache on disk. Dropping it waits for the pending writes.
pub struct DiskCache {
    /// The models whose states it stores.
    pub keys: DiskKeys,
    queue: Arc<Queue>,
    /// Jobs for the reader thread, which ends when this is dropped.
    jobs: Option<Sender<Job>>,
    threads: Vec<JoinHandle<()>>,
}

enum Job {
    LookUp {
        lookup: Box<Lookup>,
        /// The draft model's key, with the sequence's root in place of `name`.
        draft: Option<DiskKey>,
        reply: Sender<[Found; 2]>,
    },
    /// The reader thread removes files, so that no later lookup can find them.
    Remove { owners: Vec<Owner>, reply: Sender<Result<()>> },
}

/// A removal of files that is in progress.
pub struct Removal(Receiver<Result<()>>);

impl Removal {
    /// Waits until the files are gone.
    pub fn wait(self) -> Result<()> {
        self.0.recv().map_err(|_| Error::new(ErrorKind::Backend, "the disk cache has stopped"))?
    }
}

impl DiskCache {
    /// Opens `folder`, creating it if need be, and keeps at most `limit` bytes in it.
    pub fn open(folder: &Path, limit: u64, keys: DiskKeys) -> Result<Self> {
        let index = Arc::new(Index::new(Folder::open(folder, limit)?));
        let (jobs, receiver) = mpsc::channel();
        let queue = Arc::default();
        let mut cache = Self { keys, queue, jobs: Some(jobs), threads: Vec::new() };
        cache.spawn("mlxcel-disk-read", &index, move |index, queue| {
            run_reader(index, queue, &receiver)
        })?;
        cache.spawn("mlxcel-disk-write", &index, run_writer)?;
        Ok(cache)
    }

    /// Whether `folder` has an entry of the model whose key has this [`name`](DiskKey::name).
    pub fn has_entries(folder: &Path, name: &Digest) -> bool {
        let start = Owner::model(name).name_start();
        let files = folder.read_dir().into_iter().flatten().flatten();
        let mut names = files.filter_map(|file| file.file_name().into_string().ok());
        names.any(|name| name.starts_with(&start) && name.ends_with(ENTRY))
    }

    /// Starts a lookup. The reply has the model's state, and the draft model's for at most as many
    /// tokens.
    pub(crate) fn look_up(
        &self,
        lookup: Lookup,
        draft_root: Option<Digest>,
    ) -> Receiver<[Found; 2]> {
        let (reply, receiver) = mpsc::channel();
        let draft = draft_root.zip(self.keys.draft).map(|(name, key)| DiskKey { name, ..key });
        if let Some(jobs) = &self.jobs {
            _ = jobs.send(Job::LookUp { lookup: lookup.into(), draft, reply });
        }
        receiver
    }

    /// Removes the files of one adapter, or for `None` all files of the model and of its draft
    /// model.
    pub(crate) fn remove(&self, adapter: Option<Digest>) -> Removal {
        let DiskKeys { model, draft } = &self.keys;
        let owners = match adapter {
            Some(_) => vec![Owner::with_adapter(&model.name, adapter)],
            None => [model].into_iter().chain(draft).map(|key| Owner::model(&key.name)).collect(),
        };
        owners.iter().for_each(|owner| self.queue.discard(owner));
        let (reply, receiver) = mpsc::channel();
        if let Some(jobs) = &self.jobs {
            _ = jobs.send(Job::Remove { owners, reply });
        }
        Removal(receiver)
    }

    /// Queues a sequence for writing. `budget` is the most memory for all states that wait.
    pub(crate) fn save(&self, save: Save, budget: u64) {
        self.queue.push(save, budget);
    }

    /// The memory that each sequence holds until it is written.
    pub(crate) fn unwritten(&self) -> Vec<(SequenceId, u64)> {
        self.queue.unwritten()
    }

    /// Waits until one pending write ends, for at most `timeout`.
    pub(crate) fn wait_for_a_write(&self, timeout: Duration) {
        self.queue.wait_for_a_write(timeout);
    }

    fn spawn(
        &mut self,
        name: &str,
        index: &Arc<Index>,
        work: impl FnOnce(&Index, &Queue) + Send + 'static,
    ) -> Result<()> {
        let index = index.clone();
        let queue = self.queue.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || work(&index, &queue));
        self.threads.push(thread.map_err(|error| {
            Error::new(ErrorKind::Backend, format!("cannot start the disk cache's thread: {error}"))
        })?);
        Ok(())
    }
}

impl Drop for DiskCache {
    fn drop(&mut self) {
        self.queue.close();
        self.jobs = None;
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}

fn run_reader(index: &Index, queue: &Queue, jobs: &Receiver<Job>) {
    let run = |lookup: &Lookup| {
        queue.wait_for(lookup);
        catch_unwind(AssertUnwindSafe(|| lookup.run(index))).unwrap_or_default()
    };
    let remove = |owner: &Owner| {
        queue.wait_for_writer(owner);
        index.folder.remove_all(&owner.name_start())
    };
    for job in jobs.iter().take_while(|_| !queue.is_closed()) {
        let (lookup, draft, reply) = match job {
            Job::LookUp { lookup, draft, reply } => (*lookup, draft, reply),
            Job::Remove { owners, reply } => {
                _ = reply.send(owners.iter().try_for_each(remove));
                continue;
            }
        };
        let found = run(&lookup);
        let draft_found = match (draft, &found.state) {
            (Some(DiskKey { name: root, weights }), &Some((limit, _))) => {
                let content = lookup.content.tokens_only();
                run(&Lookup { root, weights, content, limit, known: 0, ..lookup })
            }
            _ => Found::default(),
        };
        _ = reply.send([found, draft_found]);
    }
}

fn run_writer(index: &Index, queue: &Queue) {
    // An earlier process may have had a higher limit.
    index.folder.enforce_limits();
    let mut is_failing = false;
    while let Some(save) = queue.next() {
        let outcome = catch_unwind(AssertUnwindSafe(|| save.run(index)));
        let outcome = outcome.unwrap_or_else(|_| Err(io::Error::other("its writer panicked")));
        if let Err(error) = &outcome
            && !is_failing
        {
            tracing::warn!("cannot keep prefixes in {}: {error}", index.folder.path.display());
        }
        is_failing = outcome.is_err();
        drop(save);
        if queue.stays_empty(STALE_AFTER) {
            index.folder.enforce_limits();
        }
    }
}
