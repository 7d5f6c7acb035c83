//! The folder's entries in memory. Each is read once, whichever process wrote it.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::entry::{Entry, StateFiles};
use super::file::{OVERHEAD, damaged, to_json};
use super::folder::{Folder, MAX_ENTRY_BYTES};
use super::listing::ENTRY;
use crate::Digest;

/// An entry, with its files.
pub(super) struct StoredEntry {
    /// The name of the entry's file: half of the root, then half of a digest of the entry.
    pub name: String,
    pub bytes: u64,
    pub entry: Entry,
    pub files: StateFiles,
}

impl StoredEntry {
    pub fn new(root: &Digest, entry: Entry) -> Self {
        let json = to_json(&entry);
        Self {
            name: format!("{}{}{ENTRY}", half_of(root), half_of(blake3::hash(&json).as_bytes())),
            bytes: json.len() as u64 + OVERHEAD,
            files: entry.files(root),
            entry,
        }
    }

    /// The names of all of the entry's files, with the last to evict first.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [self.name.as_str()].into_iter().chain(self.files.all().map(|file| file.name.as_str()))
    }

    /// The sizes of all of the entry's files.
    pub fn sizes(&self) -> impl Iterator<Item = u64> {
        [self.bytes].into_iter().chain(self.files.all().map(|file| file.bytes))
    }
}

pub(super) struct Index {
    pub folder: Folder,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// The entries, by the names of their files.
    entries: BTreeMap<String, EntryState>,
    /// For each file, how many of the loaded entries need it.
    needs: HashMap<String, usize>,
}

enum EntryState {
    Listed,
    Loaded(Arc<StoredEntry>),
    /// The file is damaged, and could not be removed.
    Damaged,
}

impl Index {
    pub fn new(folder: Folder) -> Self {
        Self { folder, known: Mutex::default() }
    }

    /// The entries under `root`. Those that are new are loaded first.
    pub fn entries(&self, root: &Digest) -> Vec<Arc<StoredEntry>> {
        let Known { entries, needs } = &mut *self.known();
        let start = half_of(root);
        let mut found = Vec::new();
        for (name, state) in entries.range_mut(start.clone()..start + "~") {
            if matches!(state, EntryState::Listed) {
                match self.load(root, name) {
                    Ok(stored) => {
                        stored.names().for_each(|name| *needs.entry(name.into()).or_default() += 1);
                        *state = EntryState::Loaded(stored.into());
                    }
                    Err(error) => {
                        self.folder.discard(name, &error);
                        if error.kind() == io::ErrorKind::InvalidData {
                            *state = EntryState::Damaged;
                        }
                    }
                }
            }
            if let EntryState::Loaded(stored) = state {
                found.push(stored.clone());
            }
        }
        found
    }

    /// Whether a loaded entry that still exists needs this file.
    pub fn is_needed(&self, name: &str) -> bool {
        self.known().needs.contains_key(name)
    }

    /// Locks the index, and brings it up to date with the entries that have come and gone.
    fn known(&self) -> MutexGuard<'_, Known> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let mut listing = self.folder.listing();
        for name in std::mem::take(&mut listing.changed_entries) {
            known.forget(&name);
            if listing.get(&name).is_some() {
                known.entries.insert(name, EntryState::Listed);
            }
        }
        known
    }

    fn load(&self, root: &Digest, name: &str) -> io::Result<StoredEntry> {
        let bytes = self.folder.stat(name).ok_or(io::ErrorKind::NotFound)?.bytes;
        if bytes > MAX_ENTRY_BYTES {
            return Err(damaged("it is too long for an entry"));
        }
        let mut json = Vec::new();
        self.folder.read(name, bytes, |payload| payload.read_to_end(&mut json))?;
        Ok(StoredEntry { name: name.into(), ..StoredEntry::new(root, Entry::parse(&json)?) })
    }
}

impl Known {
    fn forget(&mut self, name: &str) {
        let Some(EntryState::Loaded(stored)) = self.entries.remove(name) else { return };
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
