//! The two threads that touch the disk, so that the engine's never does.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::folder::Folder;
use super::index::Index;
use super::listing::STALE_AFTER;
use super::owner::Owner;
use super::queue::Queue;
use super::read::{Found, Lookup};
use super::write::Save;
use crate::{Digest, Error, ErrorKind, Result, SequenceId};

/// Names all that a network's states depend on, besides their requests. Under another key, no
/// earlier entry is found.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[doc(hidden)]
pub struct DiskKey {
    /// What the names of its files are made from.
    pub name: Digest,
    /// The content of any weight files that `name` knows only by their inodes and times.
    pub weights: Option<Digest>,
}

impl From<Digest> for DiskKey {
    fn from(name: Digest) -> Self {
        Self { name, weights: None }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[doc(hidden)]
pub struct DiskKeys {
    pub model: DiskKey,
    pub draft: Option<DiskKey>,
}

/// A folder of prefixes. Dropping it waits for what is still to be written.
#[doc(hidden)]
pub struct DiskCache {
    pub keys: DiskKeys,
    queue: Arc<Queue>,
    /// Taken on drop, which ends the reader.
    lookups: Option<Sender<Job>>,
    threads: Vec<JoinHandle<()>>,
}

enum Job {
    LookUp {
        lookup: Box<Lookup>,
        /// With the root in place of the name.
        draft: Option<DiskKey>,
        reply: Sender<[Found; 2]>,
    },
    /// The reader does this, so that no later lookup finds the files.
    Remove { owners: Vec<Owner>, reply: Sender<Result<()>> },
}

/// Files on their way out of the folder.
#[doc(hidden)]
pub struct Removal(Receiver<Result<()>>);

#[doc(hidden)]
impl Removal {
    pub fn wait(self) -> Result<()> {
        self.0.recv().map_err(|_| Error::new(ErrorKind::Backend, "the disk cache has stopped"))?
    }
}

#[doc(hidden)]
impl DiskCache {
    /// Keeps at most `limit` bytes in `folder`, which is made if need be.
    pub fn open(folder: &Path, limit: u64, keys: DiskKeys) -> Result<Self> {
        let index = Arc::new(Index::new(Folder::open(folder, limit)?));
        let (lookups, jobs) = mpsc::channel();
        let queue = Arc::default();
        let mut cache = Self { keys, queue, lookups: Some(lookups), threads: Vec::new() };
        cache.spawn("mlxcel-disk-read", &index, move |index, queue| read(index, queue, &jobs))?;
        cache.spawn("mlxcel-disk-write", &index, write)?;
        Ok(cache)
    }

    /// The reply has the model's state, and then as much of the draft's.
    pub(crate) fn look_up(
        &self,
        lookup: Lookup,
        draft_root: Option<Digest>,
    ) -> Receiver<[Found; 2]> {
        let (reply, receiver) = mpsc::channel();
        let draft = draft_root.zip(self.keys.draft).map(|(name, key)| DiskKey { name, ..key });
        if let Some(lookups) = &self.lookups {
            _ = lookups.send(Job::LookUp { lookup: lookup.into(), draft, reply });
        }
        receiver
    }

    /// Removes the files of one adapter, or for `None` all of the model's and its draft's.
    pub(crate) fn remove(&self, adapter: Option<Digest>) -> Removal {
        let DiskKeys { model, draft } = &self.keys;
        let owners = match adapter {
            Some(_) => vec![Owner::policy(&model.name, adapter)],
            None => [model].into_iter().chain(draft).map(|key| Owner::model(&key.name)).collect(),
        };
        owners.iter().for_each(|owner| self.queue.discard(owner));
        let (reply, receiver) = mpsc::channel();
        if let Some(lookups) = &self.lookups {
            _ = lookups.send(Job::Remove { owners, reply });
        }
        Removal(receiver)
    }

    /// `budget` is for all the states that wait to be written.
    pub(crate) fn save(&self, save: Save, budget: u64) {
        self.queue.push(save, budget);
    }

    pub(crate) fn unwritten(&self) -> Vec<(SequenceId, u64)> {
        self.queue.unwritten()
    }

    pub(crate) fn wait_for_a_write(&self, most: Duration) {
        self.queue.wait_for_a_write(most);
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
        self.lookups = None;
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}

fn read(index: &Index, queue: &Queue, jobs: &Receiver<Job>) {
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
        let of_draft = match (draft, &found.state) {
            (Some(DiskKey { name: root, weights }), &Some((limit, _))) => {
                let content = lookup.content.tokens_only();
                run(&Lookup { root, weights, content, limit, known: 0, ..lookup })
            }
            _ => Found::default(),
        };
        _ = reply.send([found, of_draft]);
    }
}

fn write(index: &Index, queue: &Queue) {
    // The limit may be lower than it was.
    index.folder.settle();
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
            index.folder.settle();
        }
    }
}
