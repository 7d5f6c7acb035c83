//! Lets a pass write a KV cache in place while the pass before it is still running.
//!
//! MLX writes in place only to a buffer with one reference, and queued work holds a reference to each
//! of its inputs. So a pass that is queued behind another would copy every cache that the other has
//! yet to read. To prevent that, each cache gets a new count of references once its pass is launched.
//!
//! - **What is shared is still copied.** A buffer gets a new count only if nothing else held it before
//!   the launch, so all that the old count has is the launched pass. A fork, a snapshot or the disk's
//!   writer comes before that or after it. If before, the buffer is left alone. If after, it is in the
//!   new count.
//! - **Nothing is freed early.** A buffer lives until all of its counts have fallen to zero.
//! - **The earlier pass reads what it should.** A CPU runs passes in order. Metal orders a write
//!   after earlier writes, but after the reads of an earlier command buffer only through the data. A
//!   sequence's next entries come from a token that its earlier pass sampled, or else the host has
//!   waited for that token, as it has before any rewind. Another slot of a slab is read only into
//!   results that are dropped, and a slot changes hands only once the device is idle.

use mlx_rs::Array;

use crate::backend::{Optimization, ffi};
use crate::cache::State;
use crate::{Cache, Result, SequenceId};

/// Calls `launch`, which starts the device on a pass over the sequences `ids` of `caches`. The pass's
/// graph must be built, and the caller must keep no view of a KV cache from it.
pub(in crate::generate) fn launch_over<'a>(
    caches: impl IntoIterator<Item = &'a Cache>,
    ids: &[SequenceId],
    launch: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if !Optimization::Pipelining.is_on() {
        return launch();
    }
    ffi::launch_and_release(caches.into_iter().flat_map(|cache| kv_buffers(cache, ids)), launch)
}

/// The buffers that hold the KV caches of `ids`: their own, and those of their slabs.
pub(super) fn kv_buffers<'a>(cache: &'a Cache, ids: &[SequenceId]) -> Vec<&'a Array> {
    let mut buffers = Vec::new();
    for state in ids.iter().filter_map(|&id| cache.get(id)).flat_map(|sequence| &sequence.layers) {
        if let State::Kv(kv) = state {
            buffers.extend(&kv.buffers);
        }
    }
    for (&class, slab) in &cache.slabs {
        if ids.iter().any(|&id| cache.slot(id).is_some_and(|slot| slot.class == class)) {
            buffers.extend(slab.layers.iter().flatten());
        }
    }
    buffers
}
