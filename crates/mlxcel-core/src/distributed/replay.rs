//! Does to a worker's cache what the first host has done to its own.

use crate::cache::{Arrangement, Cache, Edit, Place, SequenceId, arrange};
use crate::{Error, Result};

/// Far beyond any batch.
const MAX_SLOTS: usize = 1 << 16;

/// Applies one edit. No sequence may get room for more than `max_tokens`.
pub(super) fn replay(cache: &mut Cache, edit: &Edit, max_tokens: usize) -> Result<()> {
    match *edit {
        Edit::Remove(id) => cache.remove(id),
        Edit::Rewind { id, len } => {
            if !cache.rewind(id, len) {
                return Err(out_of_step(id, len));
            }
        }
        Edit::Restore { id, len } => {
            check_restorable(cache, id, len)?;
            cache.restore(id, len);
        }
        Edit::Copy { from, to } => cache.copy(from, to),
        Edit::Fork { from, to, len } => {
            check_restorable(cache, from, len)?;
            cache.fork(from, to, len)?;
        }
        Edit::AddSnapshot(id) => cache.add_snapshot(id)?,
        Edit::KeepSnapshots { id, ref lens } => cache.keep_snapshots(id, lens),
        Edit::Arrange(ref arrangement) => {
            check_sizes(arrangement, max_tokens)?;
            arrange(cache, arrangement)?;
        }
    }
    Ok(())
}

fn check_restorable(cache: &mut Cache, id: SequenceId, len: usize) -> Result<()> {
    let sequence = cache.sequence(id);
    if len > sequence.len || sequence.restorable_len(len) != len {
        return Err(out_of_step(id, len));
    }
    Ok(())
}

fn check_sizes(arrangement: &Arrangement, max_tokens: usize) -> Result<()> {
    let tokens = arrangement.places.values().map(|place| match *place {
        Place::Own { capacity } => capacity,
        Place::Slab { class } => class,
        Place::Compact => 0,
    });
    let tokens = tokens.chain(arrangement.slots.keys().copied()).max().unwrap_or(0);
    let slots = arrangement.slots.values().copied().max().unwrap_or(0);
    if tokens > max_tokens || slots > MAX_SLOTS {
        return Err(Error::input(format!(
            "the plan asks for a cache of {tokens} tokens in {slots} slots, but the limits are \
             {max_tokens} and {MAX_SLOTS}"
        )));
    }
    Ok(())
}

fn out_of_step(id: SequenceId, len: usize) -> Error {
    Error::input(format!("the plan goes on from token {len} of {id:?}, which this cache cannot"))
}
