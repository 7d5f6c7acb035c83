//! Dropping a model so that its memory is free on return.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::engine::trim_heap;

const POLL: Duration = Duration::from_millis(2);

/// Waits until `handle` is the last to hold the part that `shared` picks, and drops it.
pub(super) fn drop_last<H, T>(handle: H, shared: impl Fn(&H) -> &Arc<T>) {
    while Arc::strong_count(shared(&handle)) > 1 {
        thread::sleep(POLL);
    }
    drop(handle);
    trim_heap();
}
