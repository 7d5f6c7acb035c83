//! What a process knows of the folder's files, so that it need not list them for each prompt.
//!
//! A process records its own changes as it makes them, and finds those of others in the next
//! listing.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant, SystemTime};

pub(super) const ENTRY: &str = ".mlxcel-entry";

/// A folder of up to this many files is listed whenever it is used.
const FEW_FILES: usize = 128;
/// A larger folder is listed after one use for every so many files, so the cost of a use stays
/// constant.
const FILES_FOR_A_USE: usize = 16;
/// The folder is also listed once this fraction of its limit has been written, which bounds how far
/// several processes can overfill it.
const LIMIT_DIVISOR: u64 = 16;
/// The folder is also listed after this long, or after `REST_FACTOR` times as long as the last
/// listing took, if that is longer.
pub(super) const STALE_AFTER: Duration = Duration::from_secs(1);
const REST_FACTOR: u32 = 200;

pub(super) type Names = HashSet<String>;

/// When a file was last used, and its size.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub used: SystemTime,
    pub bytes: u64,
}

#[derive(Default)]
pub(super) struct Listing {
    files: HashMap<String, Stamp>,
    pub entries: Group,
    /// State files and partial files.
    pub others: Group,
    /// The entries that have come or gone since the index was last updated.
    pub changed_entries: Names,
    /// The number of uses since the last listing.
    uses: usize,
    /// The bytes written since the last listing.
    written_bytes: u64,
    stale_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Group {
    /// The files' times and names, least recently used first.
    pub by_age: BTreeSet<(SystemTime, String)>,
    pub bytes: u64,
}

impl Listing {
    pub fn get(&self, name: &str) -> Option<Stamp> {
        self.files.get(name).copied()
    }

    pub fn len(&self) -> usize {
        self.files.len()
    }

    pub fn bytes(&self) -> u64 {
        self.entries.bytes.saturating_add(self.others.bytes)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.files.keys()
    }

    /// Records a file's stamp, or with `None` that the file is gone.
    pub fn set(&mut self, name: &str, stamp: Option<Stamp>) {
        let old = match stamp {
            Some(stamp) => self.files.insert(name.into(), stamp),
            None => self.files.remove(name),
        };
        let is_entry = name.ends_with(ENTRY);
        let group = if is_entry { &mut self.entries } else { &mut self.others };
        if let Some(old) = old {
            group.by_age.remove(&(old.used, name.into()));
            group.bytes = group.bytes.saturating_sub(old.bytes);
        }
        if let Some(new) = stamp {
            group.by_age.insert((new.used, name.into()));
            group.bytes = group.bytes.saturating_add(new.bytes);
        }
        if is_entry && old.is_some() != stamp.is_some() {
            self.changed_entries.insert(name.into());
        }
    }

    pub fn note_write(&mut self, bytes: u64) {
        self.written_bytes = self.written_bytes.saturating_add(bytes);
    }

    /// Counts a use of the folder, and says whether to list it first. `limit` is its limit in
    /// bytes.
    pub fn is_due(&mut self, limit: u64) -> bool {
        self.uses += 1;
        self.len() <= FEW_FILES.max(self.uses * FILES_FOR_A_USE)
            || self.written_bytes > limit / LIMIT_DIVISOR
            || self.stale_at.is_none_or(|time| time <= Instant::now())
    }

    pub fn note_listing(&mut self, took: Duration) {
        self.uses = 0;
        self.written_bytes = 0;
        self.stale_at = Some(Instant::now() + STALE_AFTER.max(took * REST_FACTOR));
    }
}
