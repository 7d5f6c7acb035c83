//! The thread that owns a model. MLX arrays cannot be evaluated on any other.

mod canceller;
pub(crate) mod machine;
mod network;
mod session;
mod worker;

use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

pub use canceller::Canceller;
use mlxcel_core::{Error, ErrorKind, Result, device};
pub(crate) use network::{Checkpoint, Family, Settings};
pub(crate) use worker::{Order, Plan, Worker};

/// MLX walks and frees graphs recursively.
const STACK_BYTES: usize = 16 << 20;

/// What the engine was doing after its latest step.
#[derive(Clone, Copy, Debug, Default)]
#[doc(hidden)]
pub struct Status {
    pub running: usize,
    pub waiting: usize,
    pub prefix_cache_bytes: u64,
    pub memory_bytes: u64,
}

type Job = Box<dyn FnOnce(&mut Worker) + Send>;

pub(crate) struct Engine {
    pub context_length: usize,
    pub batch_size: usize,
    status: Arc<Mutex<Status>>,
    /// Taken on drop, to close the queue and wait for the thread.
    running: Option<(flume::Sender<Job>, JoinHandle<()>)>,
}

/// An engine that is still reading its weights.
pub(crate) struct Starting(Engine, flume::Receiver<Result<()>>);

impl Starting {
    pub fn wait(self) -> Result<Engine> {
        self.1.recv().map_err(|_| stopped())?.map(|()| self.0)
    }
}

impl Engine {
    pub fn start(plan: Plan) -> Result<Starting> {
        let ((jobs, queue), (report, loaded)) = (flume::unbounded::<Job>(), flume::unbounded());
        let (context_length, batch_size) = (plan.context_length, plan.limits.batch_size);
        let status = Arc::<Mutex<Status>>::default();
        let published = status.clone();
        let thread = spawn(move || {
            let worker = Worker::load(plan);
            _ = report.send(worker.as_ref().map(drop).map_err(Error::clone));
            if let Ok(worker) = worker {
                serve(worker, &queue, &published);
            }
        })?;
        Ok(Starting(
            Self { context_length, batch_size, status, running: Some((jobs, thread)) },
            loaded,
        ))
    }

    pub fn submit(&self, job: impl FnOnce(&mut Worker) + Send + 'static) -> Result<()> {
        self.running
            .as_ref()
            .and_then(|(jobs, _)| jobs.send(Box::new(job)).ok())
            .ok_or_else(stopped)
    }

    pub fn status(&self) -> Option<Status> {
        let (jobs, _) = self.running.as_ref()?;
        (!jobs.is_disconnected())
            .then(|| *self.status.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Takes new jobs between steps, until every handle is gone.
fn serve(mut worker: Worker, queue: &flume::Receiver<Job>, status: &Mutex<Status>) {
    while !queue.is_disconnected() {
        *status.lock().unwrap_or_else(PoisonError::into_inner) = worker.status();
        let awaited = worker.is_idle().then(|| queue.recv().ok()).flatten();
        awaited.into_iter().chain(queue.drain()).for_each(|job| job(&mut worker));
        worker.step();
    }
}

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

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.running.take() {
            drop(jobs);
            _ = thread.join();
        }
    }
}

pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Backend, "the engine's thread has stopped")
}

/// `count` things in `time`, a second. Nothing in no time is a rate of zero.
pub(crate) fn rate(count: usize, time: std::time::Duration) -> f64 {
    if count == 0 { 0.0 } else { count as f64 / time.as_secs_f64() }
}
