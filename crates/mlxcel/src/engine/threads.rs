//! The threads on which MLX is used.

use std::thread::{self, JoinHandle};

use mlxcel_core::{Error, ErrorKind, Result, device};

/// MLX walks and frees graphs recursively.
const STACK_BYTES: usize = 16 << 20;

/// Starts a thread that may use MLX.
pub(crate) fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let thread =
        thread::Builder::new().name("mlxcel-engine".into()).stack_size(STACK_BYTES).spawn(|| {
            let result = work();
            // A process that exits while MLX computes can crash on its way out.
            _ = device::synchronize();
            result
        });
    thread.map_err(|error| {
        Error::new(ErrorKind::Backend, format!("cannot start the engine's thread: {error}"))
    })
}

pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Backend, "the engine's thread has stopped")
}
