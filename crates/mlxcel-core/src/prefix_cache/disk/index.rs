//! The folder's entries, each read once, whichever process wrote it.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::entry::{Entry, Parts, to_json};
use super::file::{OVERHEAD, damaged};
use super::folder::{Folder, MAX_ENTRY_BYTES};
use super::listing::ENTRY;
use crate::Digest;

/// An entry, with its files.
pub(super) struct Stored {
    /// Half of it tells the root, and half the entry.
    pub name: String,
    pub bytes: u64,
    pub entry: Entry,
    pub parts: Parts,
}

impl Stored {
    pub fn new(root: &Digest, entry: Entry) -> Self {
        let json = to_json(&entry);
        Self {
            name: format!("{}{}{ENTRY}", half_of(root), half_of(blake3::hash(&json).as_bytes())),
            bytes: json.len() as u64 + OVERHEAD,
            parts: entry.parts(root),
            entry,
        }
    }

    /// Of all its files, in the order in which they should outlast each other.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [self.name.as_str()].into_iter().chain(self.parts.all().map(|part| part.name.as_str()))
    }

    /// Of all its files.
    pub fn sizes(&self) -> impl Iterator<Item = u64> {
        [self.bytes].into_iter().chain(self.parts.all().map(|part| part.bytes))
    }
}

pub(super) struct Index {
    pub folder: Folder,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// By the name of the file.
    entries: BTreeMap<String, Reading>,
    /// How many of the entries that were read need each file.
    needs: HashMap<String, usize>,
}

enum Reading {
    Unread,
    Read(Arc<Stored>),
    /// And it could not be removed.
    Damaged,
}

impl Index {
    pub fn new(folder: Folder) -> Self {
        Self { folder, known: Mutex::default() }
    }

    /// The entries of `root`.
    pub fn entries(&self, root: &Digest) -> Vec<Arc<Stored>> {
        let Known { entries, needs } = &mut *self.known();
        let start = half_of(root);
        let mut found = Vec::new();
        for (name, reading) in entries.range_mut(start.clone()..start + "~") {
            if matches!(reading, Reading::Unread) {
                match self.read(root, name) {
                    Ok(stored) => {
                        stored.names().for_each(|name| *needs.entry(name.into()).or_default() += 1);
                        *reading = Reading::Read(stored.into());
                    }
                    Err(error) => {
                        self.folder.discard(name, &error);
                        if error.kind() == io::ErrorKind::InvalidData {
                            *reading = Reading::Damaged;
                        }
                    }
                }
            }
            if let Reading::Read(stored) = reading {
                found.push(stored.clone());
            }
        }
        found
    }

    /// Whether any entry that [`Self::entries`] gave, and that is still there, needs this file.
    pub fn is_needed(&self, name: &str) -> bool {
        self.known().needs.contains_key(name)
    }

    /// With the entries that have come and gone.
    fn known(&self) -> MutexGuard<'_, Known> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let mut listing = self.folder.listing();
        for name in std::mem::take(&mut listing.changed_entries) {
            known.forget(&name);
            if listing.get(&name).is_some() {
                known.entries.insert(name, Reading::Unread);
            }
        }
        known
    }

    fn read(&self, root: &Digest, name: &str) -> io::Result<Stored> {
        let bytes = self.folder.look_at(name).ok_or(io::ErrorKind::NotFound)?.bytes;
        if bytes > MAX_ENTRY_BYTES {
            return Err(damaged("it is too long for an entry"));
        }
        let mut json = Vec::new();
        self.folder.read(name, bytes, |payload| payload.read_to_end(&mut json))?;
        Ok(Stored { name: name.into(), ..Stored::new(root, Entry::parse(&json)?) })
    }
}

impl Known {
    fn forget(&mut self, name: &str) {
        let Some(Reading::Read(stored)) = self.entries.remove(name) else { return };
        for name in stored.names() {
            match self.needs.get_mut(name) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.needs.remove(name),
            }
        }
    }
}

fn half_of(digest: &Digest) -> String {
    blake3::Hash::from_bytes(*digest).to_hex()[..blake3::OUT_LEN].into()
}
