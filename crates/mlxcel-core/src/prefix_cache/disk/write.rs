//! Stores a finished sequence: writes the files that the folder lacks, and removes its earlier
//! turns.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use mlx_rs::Array;

use super::entry::{Entry, Snapshot, StateFile};
use super::file::to_json;
use super::folder::Folder;
use super::index::{Index, StoredEntry};
use super::listing::Names;
use super::read::is_worth_reading;
use crate::cache::{Content, MAX_SNAPSHOTS, RawSnapshot, RawState};
use crate::{Digest, SequenceId};

/// A finished sequence to store.
pub(crate) struct Save {
    /// The sequence in the cache whose arrays `state` shares.
    pub id: SequenceId,
    pub root: Digest,
    pub weights: Option<Digest>,
    pub content: Content,
    /// See [`Entry::history_len`].
    pub history_len: usize,
    /// See [`Sequence::pins`](crate::cache::Sequence::pins).
    pub pins: Vec<usize>,
    pub state: RawState,
}

impl Save {
    pub(super) fn run(&self, index: &Index) -> io::Result<()> {
        let folder = &index.folder;
        folder.create()?;
        folder.catch_up();
        let mut replaced = index.entries(&self.root);
        replaced.retain(|old| self.replaces(&old.entry));
        let Some(stored) = self.fitted(folder, self.entry(folder, &replaced)?)? else {
            return Ok(());
        };
        let names = Names::from_iter(stored.names().map(String::from));
        // A file that no entry needs is written again, since it may be as damaged as its entry was.
        let is_stored =
            |file: &&StateFile| index.is_needed(&file.name) && folder.stat(&file.name).is_some();
        let (present, missing): (Vec<&StateFile>, Vec<_>) = stored.files.all().partition(is_stored);
        folder.touch(present.iter().map(|file| file.name.as_str()));
        let sizes = || missing.iter().map(|file| file.bytes).chain([stored.bytes]);
        folder.make_room(sizes().sum(), folder.space().shortfall(sizes()), &names);
        if let Err(error) = self.write(folder, &stored, &missing) {
            // The state files are useless without their entry.
            missing.iter().for_each(|file| folder.remove(&file.name));
            // A quota does not show in the free space, so room is made only now, for the next
            // prompt.
            if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
                folder.make_room(0, 2 * sizes().sum::<u64>(), &Names::new());
            }
            return Err(error);
        }
        folder.touch(stored.names());
        // Another process may have written meanwhile.
        folder.catch_up();
        self.remove_earlier_turns(index, &stored);
        folder.make_room(0, 0, &names);
        Ok(())
    }

    /// Whether this sequence is a later turn of `old`, or another answer to its prompt.
    fn replaces(&self, old: &Entry) -> bool {
        let history_len = old.history_len.max(1);
        self.content.shared_len(&old.content, history_len) == history_len
    }

    /// As much of `entry` as the limit and the disk allow, if that is long enough to be worth
    /// loading.
    fn fitted(&self, folder: &Folder, entry: Entry) -> io::Result<Option<StoredEntry>> {
        let space = folder.space();
        let held = folder.listing().bytes();
        let is_within_limit = |stored: &StoredEntry| stored.sizes().sum::<u64>() <= folder.limit;
        let fits = |stored: &StoredEntry| {
            is_within_limit(stored) && space.shortfall(stored.sizes()) <= held
        };
        match largest_fitting(fits, &self.root, &entry) {
            None if largest_fitting(is_within_limit, &self.root, &entry).is_some() => {
                Err(io::Error::new(ErrorKind::StorageFull, "the disk is nearly full"))
            }
            stored => Ok(stored),
        }
    }

    fn write(&self, folder: &Folder, stored: &StoredEntry, files: &[&StateFile]) -> io::Result<()> {
        files.iter().try_for_each(|file| self.write_state_file(folder, stored, file))?;
        folder.write(&stored.name, &[&to_json(&stored.entry)])
    }

    /// Removes the entries that `new` replaces, and the files that only they need.
    fn remove_earlier_turns(&self, index: &Index, new: &StoredEntry) {
        let mut replaced = index.entries(&self.root);
        // `new` may have been cut short, and then it replaces only the entries that it still
        // covers.
        let is_reached = |old: &Entry| old.history_len <= new.entry.len() && self.replaces(old);
        replaced.retain(|old| old.name != new.name && is_reached(&old.entry));
        replaced.iter().for_each(|old| index.folder.remove(&old.name));
        let names = replaced.iter().flat_map(|old| old.names());
        names.filter(|name| !index.is_needed(name)).for_each(|name| index.folder.remove(name));
    }

    /// The entry for this sequence, with its snapshots and those of the entries that it replaces.
    fn entry(&self, folder: &Folder, replaced: &[Arc<StoredEntry>]) -> io::Result<Entry> {
        let history_len = self.history_len.min(self.content.tokens.len());
        let mut entry = Entry {
            content: self.content.clone(),
            weights: self.weights,
            history_len,
            branch_len: history_len,
            kv_layers: self.state.kv.shapes.clone(),
            snapshots: Vec::new(),
        };
        let mut snapshots = Vec::new();
        entry.branch_len =
            replaced.iter().map(|old| old.entry.branch_len).max().unwrap_or(history_len);
        for old in replaced.iter().filter(|old| old.entry.weights == self.weights) {
            let shared = entry.content.shared_len(&old.entry.content, usize::MAX);
            for (snapshot, file) in old.entry.snapshots.iter().zip(&old.files.snapshots) {
                if snapshot.len <= shared && folder.stat(&file.name).is_some() {
                    snapshots.push(snapshot.clone());
                }
            }
        }
        snapshots.extend(self.state.snapshots.iter().map(describe));
        entry.snapshots = thin_out(snapshots, entry.branch_len, &self.pins);
        if !entry.is_possible() {
            return Err(io::Error::other("the model's state has a form that cannot be stored"));
        }
        Ok(entry)
    }

    fn write_state_file(
        &self,
        folder: &Folder,
        stored: &StoredEntry,
        file: &StateFile,
    ) -> io::Result<()> {
        let mut payload = Vec::new();
        if let Some(index) = stored.files.snapshots.iter().position(|other| other.name == file.name)
        {
            let wanted = &stored.entry.snapshots[index];
            let snapshot =
                self.state.snapshots.iter().find(|snapshot| describe(snapshot) == *wanted);
            // The snapshot came from a replaced entry, and another process has since removed its
            // file.
            let Some(snapshot) = snapshot else { return Ok(()) };
            for array in snapshot.layers.arrays.iter().flatten() {
                payload.push(bytes_of(array)?);
            }
        } else {
            for slice in stored.entry.slices(&file.positions) {
                let bytes = bytes_of(&self.state.kv.arrays[slice.layer][slice.buffer])?;
                let heads = bytes.chunks_exact(bytes.len() / slice.heads);
                payload.extend(heads.map(|head| &head[slice.bytes.clone()]));
            }
        }
        folder.write(&file.name, &payload)
    }
}

/// The largest part of `entry` that `fits`, if that is long enough to be worth loading.
fn largest_fitting(
    fits: impl Fn(&StoredEntry) -> bool,
    root: &Digest,
    entry: &Entry,
) -> Option<StoredEntry> {
    let cut = |len: usize, snapshots: &[Snapshot]| {
        let mut entry = Entry { snapshots: snapshots.to_vec(), ..entry.clone() };
        entry.content.truncate(entry.content.whole_images_in(len));
        entry.history_len = entry.history_len.min(entry.len());
        Some(StoredEntry::new(root, entry)).filter(&fits)
    };
    let all = &entry.snapshots[..];
    let reachable = all.iter().take_while(|one| one.earliest <= entry.history_len).count();
    let stored = match cut(entry.len(), all) {
        None if all.is_empty() => {
            let lens = Vec::from_iter(1..entry.len());
            cut(lens.partition_point(|&len| cut(len, all).is_some()), all)
        }
        // The last snapshot that the next turn is sure to reach is worth more than the others.
        None => (0..reachable.max(1))
            .rev()
            .find_map(|last| (0..=last).find_map(|first| cut(all[last].len, &all[first..=last]))),
        whole => whole,
    };
    stored.filter(|stored| is_worth_reading(stored.entry.len(), 0))
}

/// The array is evaluated, so any thread may read it.
fn bytes_of(array: &Array) -> io::Result<&[u8]> {
    array.try_as_slice().map_err(io::Error::other)
}

fn describe(snapshot: &RawSnapshot) -> Snapshot {
    let RawSnapshot { earliest, len, ref layers } = *snapshot;
    Snapshot { earliest, len, layers: layers.shapes.clone() }
}

/// Drops each snapshot that another can rewind to, and then those that save the fewest tokens.
/// Pinned snapshots stay, and so do the last two, since the next turn starts from one of those.
fn thin_out(snapshots: Vec<Snapshot>, branch_len: usize, pins: &[usize]) -> Vec<Snapshot> {
    let covers = |a: &Snapshot, b: &Snapshot| a.earliest <= b.earliest && b.len <= a.len;
    let mut kept: Vec<Snapshot> = Vec::new();
    for snapshot in snapshots {
        if !kept.iter().any(|other| covers(other, &snapshot)) {
            kept.retain(|other| !covers(&snapshot, other));
            kept.push(snapshot);
        }
    }
    kept.sort_by_key(|snapshot| snapshot.len);
    // Only the first snapshot that reaches a pin counts as pinned, which bounds their number.
    let reaching =
        |pin: &usize| kept.iter().find(|snapshot| (snapshot.earliest..=snapshot.len).contains(pin));
    let pinned: HashSet<usize> =
        pins.iter().filter_map(reaching).map(|snapshot| snapshot.len).collect();
    while kept.len() > MAX_SNAPSHOTS + pinned.len() {
        let before = |index: usize| index.checked_sub(1).map_or(0, |index| kept[index].len);
        let worth = |&index: &usize| {
            let Snapshot { earliest, len, .. } = kept[index];
            (pinned.contains(&len), (earliest..=len).contains(&branch_len), len - before(index))
        };
        let least = (0..kept.len() - 2).min_by_key(worth);
        kept.remove(least.unwrap_or(0));
    }
    kept
}
