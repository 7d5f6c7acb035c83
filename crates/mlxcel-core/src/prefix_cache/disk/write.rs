//! Stores a finished sequence: what the folder lacks of it, in place of its earlier turns.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use mlx_rs::Array;

use super::entry::{Checkpoint, Entry, Part, to_json};
use super::folder::Folder;
use super::index::{Index, Stored};
use super::listing::Names;
use super::read::is_worth_reading;
use crate::cache::{Content, MAX_SNAPSHOTS, RawSnapshot, RawState};
use crate::{Digest, SequenceId};

pub(crate) struct Save {
    /// The sequence whose arrays it shares.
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
        let own = Names::from_iter(stored.names().map(String::from));
        // A file that no entry needs is written again, since it may be as damaged as its entry was.
        let is_stored =
            |part: &&Part| index.is_needed(&part.name) && folder.look_at(&part.name).is_some();
        let (present, missing): (Vec<&Part>, Vec<_>) = stored.parts.all().partition(is_stored);
        folder.touch(present.iter().map(|part| part.name.as_str()));
        let sizes = || missing.iter().map(|part| part.bytes).chain([stored.bytes]);
        folder.make_room(sizes().sum(), folder.space().shortfall(sizes()), &own);
        if let Err(error) = self.write(folder, &stored, &missing) {
            // Without their entry they are of no use.
            missing.iter().for_each(|part| folder.remove(&part.name));
            // The disk does not tell of a quota, so that room is made only now, for the next prompt.
            if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
                folder.make_room(0, 2 * sizes().sum::<u64>(), &Names::new());
            }
            return Err(error);
        }
        folder.touch(stored.names());
        // Another process may have written meanwhile.
        folder.catch_up();
        self.remove_earlier_turns(index, &stored);
        folder.make_room(0, 0, &own);
        Ok(())
    }

    /// Whether it is a later turn of `old`, or another answer to its prompt.
    fn replaces(&self, old: &Entry) -> bool {
        let history_len = old.history_len.max(1);
        self.content.shared_len(&old.content, history_len) == history_len
    }

    /// As much of `entry` as the limit and the disk allow, if that is worth having.
    fn fitted(&self, folder: &Folder, entry: Entry) -> io::Result<Option<Stored>> {
        let space = folder.space();
        let held = folder.listing().bytes();
        let is_within_limit = |stored: &Stored| stored.sizes().sum::<u64>() <= folder.limit;
        let fits =
            |stored: &Stored| is_within_limit(stored) && space.shortfall(stored.sizes()) <= held;
        match within(fits, &self.root, &entry) {
            None if within(is_within_limit, &self.root, &entry).is_some() => {
                Err(io::Error::new(ErrorKind::StorageFull, "the disk is nearly full"))
            }
            stored => Ok(stored),
        }
    }

    fn write(&self, folder: &Folder, stored: &Stored, parts: &[&Part]) -> io::Result<()> {
        parts.iter().try_for_each(|part| self.write_part(folder, stored, part))?;
        folder.write(&stored.name, &[&to_json(&stored.entry)])
    }

    /// Removes the entries that `new` replaces, and the files that only they need.
    fn remove_earlier_turns(&self, index: &Index, new: &Stored) {
        let mut replaced = index.entries(&self.root);
        // It may have been cut short of them.
        let is_reached = |old: &Entry| old.history_len <= new.entry.len() && self.replaces(old);
        replaced.retain(|old| old.name != new.name && is_reached(&old.entry));
        replaced.iter().for_each(|old| index.folder.remove(&old.name));
        let names = replaced.iter().flat_map(|old| old.names());
        names.filter(|name| !index.is_needed(name)).for_each(|name| index.folder.remove(name));
    }

    /// With its own checkpoints, and those of the entries that it replaces.
    fn entry(&self, folder: &Folder, replaced: &[Arc<Stored>]) -> io::Result<Entry> {
        let history_len = self.history_len.min(self.content.tokens.len());
        let mut entry = Entry {
            content: self.content.clone(),
            weights: self.weights,
            history_len,
            branch_len: history_len,
            history: self.state.kv.shapes.clone(),
            checkpoints: Vec::new(),
        };
        let mut checkpoints = Vec::new();
        entry.branch_len =
            replaced.iter().map(|old| old.entry.branch_len).max().unwrap_or(history_len);
        for old in replaced.iter().filter(|old| old.entry.weights == self.weights) {
            let shared = entry.content.shared_len(&old.entry.content, usize::MAX);
            for (checkpoint, part) in old.entry.checkpoints.iter().zip(&old.parts.checkpoints) {
                if checkpoint.len <= shared && folder.look_at(&part.name).is_some() {
                    checkpoints.push(checkpoint.clone());
                }
            }
        }
        checkpoints.extend(self.state.snapshots.iter().map(describe));
        entry.checkpoints = thin_out(checkpoints, entry.branch_len, &self.pins);
        if !entry.is_possible() {
            return Err(io::Error::other("the model's state has a form that cannot be stored"));
        }
        Ok(entry)
    }

    fn write_part(&self, folder: &Folder, stored: &Stored, part: &Part) -> io::Result<()> {
        let mut payload = Vec::new();
        if let Some(index) = stored.parts.checkpoints.iter().position(|own| own.name == part.name) {
            let wanted = &stored.entry.checkpoints[index];
            let own = self.state.snapshots.iter().find(|own| describe(own) == *wanted);
            // It was inherited, and another process has removed it since.
            let Some(own) = own else { return Ok(()) };
            for array in own.layers.arrays.iter().flatten() {
                payload.push(bytes_of(array)?);
            }
        } else {
            for slice in stored.entry.slices(&part.positions) {
                let bytes = bytes_of(&self.state.kv.arrays[slice.layer][slice.buffer])?;
                let heads = bytes.chunks_exact(bytes.len() / slice.heads);
                payload.extend(heads.map(|head| &head[slice.bytes.clone()]));
            }
        }
        folder.write(&part.name, &payload)
    }
}

/// As much of `entry` as `fits`, if that is worth having.
fn within(fits: impl Fn(&Stored) -> bool, root: &Digest, entry: &Entry) -> Option<Stored> {
    let cut = |len: usize, checkpoints: &[Checkpoint]| {
        let mut entry = Entry { checkpoints: checkpoints.to_vec(), ..entry.clone() };
        entry.content.truncate(entry.content.whole_images_in(len));
        entry.history_len = entry.history_len.min(entry.len());
        Some(Stored::new(root, entry)).filter(&fits)
    };
    let all = &entry.checkpoints[..];
    let sure = all.iter().take_while(|one| one.earliest <= entry.history_len).count();
    let stored = match cut(entry.len(), all) {
        None if all.is_empty() => {
            let lens = Vec::from_iter(1..entry.len());
            cut(lens.partition_point(|&len| cut(len, all).is_some()), all)
        }
        // The last checkpoint that the next turn is sure to reach is worth more than the others.
        None => (0..sure.max(1))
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

fn describe(checkpoint: &RawSnapshot) -> Checkpoint {
    let RawSnapshot { earliest, len, ref layers } = *checkpoint;
    Checkpoint { earliest, len, layers: layers.shapes.clone() }
}

/// Drops the checkpoints that others can go back to, and then those that save the fewest tokens. The
/// pinned ones stay, and the last two, since the next turn starts from one of those.
fn thin_out(checkpoints: Vec<Checkpoint>, branch_len: usize, pins: &[usize]) -> Vec<Checkpoint> {
    let covers = |a: &Checkpoint, b: &Checkpoint| a.earliest <= b.earliest && b.len <= a.len;
    let mut kept: Vec<Checkpoint> = Vec::new();
    for checkpoint in checkpoints {
        if !kept.iter().any(|other| covers(other, &checkpoint)) {
            kept.retain(|other| !covers(&checkpoint, other));
            kept.push(checkpoint);
        }
    }
    kept.sort_by_key(|checkpoint| checkpoint.len);
    // Of those that reach a pin, only the first counts, so that their number is bounded.
    let reaching = |pin: &usize| kept.iter().find(|own| (own.earliest..=own.len).contains(pin));
    let pinned: HashSet<usize> = pins.iter().filter_map(reaching).map(|own| own.len).collect();
    while kept.len() > MAX_SNAPSHOTS + pinned.len() {
        let before = |index: usize| index.checked_sub(1).map_or(0, |index| kept[index].len);
        let worth = |&index: &usize| {
            let Checkpoint { earliest, len, .. } = kept[index];
            (pinned.contains(&len), (earliest..=len).contains(&branch_len), len - before(index))
        };
        let least = (0..kept.len() - 2).min_by_key(worth);
        kept.remove(least.unwrap_or(0));
    }
    kept
}
