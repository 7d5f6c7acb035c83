//! The folder's entries, each read once, whichever process wrote it.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use super::entry::{Entry, Parts, to_json};
use super::file::OVERHEAD;
use super::folder::{ENTRY, Folder, Names};
use crate::Digest;

/// Several times what the longest context takes.
const MAX_ENTRY_BYTES: u64 = 64 << 20;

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

    pub fn total_bytes(&self) -> u64 {
        self.bytes + self.parts.all().map(|part| part.bytes).sum::<u64>()
    }
}

pub(super) struct Index {
    pub folder: Folder,
    /// By the name of the file. `None` for one that is damaged and could not be removed.
    known: Mutex<HashMap<String, Option<Arc<Stored>>>>,
}

impl Index {
    pub fn new(folder: Folder) -> Self {
        Self { folder, known: Mutex::default() }
    }

    /// The entries of `root` among `names`, which lists the folder.
    pub fn entries(&self, root: &Digest, names: &Names) -> Vec<Arc<Stored>> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|name, _| names.contains(name));
        let start = half_of(root);
        let mut entries = Vec::new();
        for name in names.iter().filter(|name| name.starts_with(&start) && name.ends_with(ENTRY)) {
            if !known.contains_key(name) {
                match self.read(root, name) {
                    Ok(stored) => _ = known.insert(name.clone(), Some(stored.into())),
                    Err(error) => {
                        self.folder.discard(name, &error);
                        if error.kind() == io::ErrorKind::InvalidData
                            && self.folder.size(name).is_ok()
                        {
                            known.insert(name.clone(), None);
                        }
                    }
                }
            }
            entries.extend(known.get(name).cloned().flatten());
        }
        entries
    }

    fn read(&self, root: &Digest, name: &str) -> io::Result<Stored> {
        let entry = Entry::parse(self.folder.read(name, MAX_ENTRY_BYTES, &mut Vec::new())?)?;
        Ok(Stored { name: name.into(), ..Stored::new(root, entry) })
    }
}

fn half_of(digest: &Digest) -> String {
    blake3::Hash::from_bytes(*digest).to_hex()[..blake3::OUT_LEN].into()
}
