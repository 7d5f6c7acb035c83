//! The handle to an engine's thread, and the loop that the thread runs.

use std::sync::{Arc, Mutex, PoisonError};

use mlxcel_core::{Error, Result};

use super::threads::{Running, spawn, stopped};
use super::worker::{EngineConfig, Status, Worker};

type Job = Box<dyn FnOnce(&mut Worker) + Send>;

pub(crate) struct Engine {
    pub context_length: usize,
    pub batch_size: usize,
    status: Arc<Mutex<Status>>,
    /// Taken on drop, to close the queue and wait for the thread.
    running: Option<(flume::Sender<Job>, Running<()>)>,
}

/// An engine that is still reading its weights.
pub(crate) struct Starting(Engine, flume::Receiver<Result<()>>);

impl Starting {
    pub fn wait(self) -> Result<Engine> {
        self.1.recv().map_err(|_| stopped())?.map(|()| self.0)
    }
}

impl Engine {
    pub fn start(config: EngineConfig) -> Result<Starting> {
        let ((jobs, queue), (report, loaded)) = (flume::unbounded::<Job>(), flume::unbounded());
        let (context_length, batch_size) = (config.context_length, config.limits.batch_size);
        let status = Arc::<Mutex<Status>>::default();
        let published = status.clone();
        let thread = spawn(move || {
            let worker = Worker::load(config);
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

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.running.take() {
            drop(jobs);
            _ = thread.join();
        }
    }
}
