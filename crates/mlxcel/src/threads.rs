//! The threads on which MLX is used.
//!
//! MLX creates streams for each thread that uses it, and never frees their workers or their Metal
//! queues. So these threads never end: a finished one goes back to a pool.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use mlxcel_core::backend::device;
use mlxcel_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;

/// MLX walks and frees graphs recursively.
const STACK_BYTES: usize = 16 << 20;

type Work = Box<dyn FnOnce() + Send>;

static IDLE: Mutex<Vec<flume::Sender<Work>>> = Mutex::new(Vec::new());

/// Work that is under way.
pub(crate) struct Running<T>(flume::Receiver<Result<T>>);

impl<T> Running<T> {
    pub fn is_finished(&self) -> bool {
        !self.0.is_empty()
    }

    /// Waits for the work, and for all that it queued on the device. A panic is an error.
    pub fn join(self) -> Result<T> {
        self.0.recv().map_err(|_| stopped())?
    }
}

/// Starts `work` on a thread that may use MLX.
pub(crate) fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Running<T>> {
    let idle = IDLE.lock().pop();
    let thread = idle.map_or_else(start_thread, Ok)?;
    let (sender, outcome) = flume::unbounded();
    let same_thread = thread.clone();
    let work = move || {
        let outcome = catch_panic(work);
        // A process that exits while MLX computes can crash on its way out.
        _ = device::synchronize();
        IDLE.lock().push(same_thread);
        _ = sender.send(outcome);
    };
    thread.send(Box::new(work)).map_err(|_| stopped())?;
    Ok(Running(outcome))
}

/// Does `work` on a thread that may use MLX, and waits for it.
pub(crate) fn run<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    spawn(work)?.join()?
}

fn start_thread() -> Result<flume::Sender<Work>> {
    let (sender, queue) = flume::unbounded::<Work>();
    let builder = thread::Builder::new().name("mlxcel-engine".into()).stack_size(STACK_BYTES);
    builder.spawn(move || queue.iter().for_each(|work| work())).map_err(|error| {
        Error::new(ErrorKind::Backend, format!("cannot start the engine's thread: {error}"))
    })?;
    Ok(sender)
}

/// Runs `work`, and turns a panic into an error.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let cause = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Error::new(ErrorKind::Backend, format!("the engine's thread panicked: {cause}"))
    })
}

/// The error for a channel to such a thread that has closed.
pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Backend, "the engine's thread has stopped")
}
