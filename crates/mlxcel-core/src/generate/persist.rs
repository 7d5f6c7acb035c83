//! The scheduler's side of the prefix cache on disk.
//!
//! A sequence asks for its prefix once it is admitted, so the plan has memory for what arrives. It
//! then holds that state under its own id, where it competes with any other sequence's.

use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use super::caches::Caches;
use super::run::guarded;
use super::task::{DiskLookup, Phase, Task, Tasks};
use crate::cache::{Content, Sequence};
use crate::prefix_cache::disk::{self, DiskCache, Found, Lookup, Save};
use crate::{Cache, Layout, Result, SequenceId};

/// Has the disk look for more of a task's prompt than the `known` tokens that are in memory.
pub(super) fn look_up(
    disk: &DiskCache,
    task: &mut Task,
    known: usize,
    capacity: usize,
    layout: &Layout,
    draft: Option<&Layout>,
) {
    let len = task.len();
    let root = disk::root(&disk.keys.model.name, &task.content, layout.needs_long_rope(len));
    let draft = draft.filter(|_| task.has_draft()).zip(disk.keys.draft);
    let draft_root = draft.map(|(layout, key)| {
        disk::root(&key.name, &task.content.tokens_only(), layout.needs_long_rope(len))
    });
    // The last token is always read, since its logits were not kept.
    let lookup = Lookup {
        root,
        weights: disk.keys.model.weights,
        content: task.content.clone(),
        limit: len - 1,
        known,
        capacity,
    };
    task.disk = DiskLookup::Pending(disk.look_up(lookup, draft_root));
}

/// Takes the replies that have come, and waits this long for the first.
pub(super) fn receive(tasks: &mut Tasks, caches: &mut Caches, layout: &Layout, mut wait: Duration) {
    for (&id, task) in tasks {
        let DiskLookup::Pending(reply) = &task.disk else { continue };
        let [found, of_draft] = match reply.recv_timeout(std::mem::take(&mut wait)) {
            Ok(found) => found,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => Default::default(),
        };
        task.disk = DiskLookup::Done { shared: found.shared };
        if !matches!(task.phase, Phase::Admitted) {
            continue;
        }
        restore(caches.target, layout, id, &task.content, found);
        if let Some(draft) = &mut caches.draft
            && task.has_draft()
        {
            restore(&mut draft.cache, &draft.layout, id, &task.content.tokens_only(), of_draft);
        }
    }
}

fn restore(cache: &mut Cache, layout: &Layout, id: SequenceId, prompt: &Content, found: Found) {
    let Some((len, state)) = found.state else { return };
    let mut content = prompt.clone();
    content.truncate(len);
    match guarded(|| Sequence::from_raw(content, state)) {
        Ok(mut sequence) => {
            sequence.long_rope = layout.needs_long_rope(prompt.tokens.len());
            sequence.capacity = cache.sequence(id).capacity;
            *cache.sequence(id) = sequence;
        }
        Err(error) => tracing::warn!("cannot restore a prefix from the disk: {error}"),
    }
}

/// Hands finished sequences, each with its `history_len`, to the writer. `spare` is the memory for
/// their copies, and `budget` for all that wait to be written. After an error, no state is usable.
pub(super) fn save(
    disk: &DiskCache,
    caches: &mut Caches,
    finished: &[(SequenceId, usize)],
    spare: u64,
    budget: u64,
) -> Result<()> {
    let mut saved = Vec::new();
    let mut bytes = 0;
    for &(id, history_len) in finished {
        let Some(sequence) = caches.target.get(id) else { continue };
        let len = sequence.restorable_len(sequence.content.tokens.len());
        if disk::is_worth_reading(len, 0) {
            caches.restore(id, len);
            bytes += caches.sequences(id).map(|own| own.kept_bytes(own.len, 0)).sum::<u64>();
            saved.push((id, history_len));
        }
    }
    // Now rather than in the next step, so that the writer and the prefix cache share one copy.
    let ids = Vec::from_iter(saved.iter().map(|(id, _)| *id));
    guarded(|| caches.each().try_for_each(|cache| cache.compact(&ids, bytes > spare)))?;
    for (id, history_len) in saved {
        hand_over(disk, caches, id, history_len, budget);
    }
    Ok(())
}

fn hand_over(
    disk: &DiskCache,
    caches: &mut Caches,
    id: SequenceId,
    history_len: usize,
    budget: u64,
) {
    let pins = caches.target.sequence(id).pins.clone();
    let content = caches.target.sequence(id).content.clone();
    let contents = [content.clone(), content.tokens_only()];
    let keys = [disk.keys.model].into_iter().chain(disk.keys.draft);
    for ((sequence, key), mut content) in caches.sequences(id).zip(keys).zip(contents) {
        if !disk::is_worth_reading(sequence.len, 0) {
            continue;
        }
        content.truncate(sequence.len);
        let root = disk::root(&key.name, &content, sequence.long_rope);
        let state: Result<_> = guarded(|| sequence.to_raw());
        match state {
            Ok(state) => disk.save(
                Save {
                    id,
                    root,
                    weights: key.weights,
                    content,
                    history_len,
                    pins: pins.clone(),
                    state,
                },
                budget,
            ),
            Err(error) => tracing::warn!("cannot keep a prefix on the disk: {error}"),
        }
    }
}
