//! The handle to an engine's thread, and the loop that the thread runs.

use std::sync::{Arc, Mutex};

use mlxcel_core::Result;

use super::budget::Ledger;
use super::submission::Submission;
use super::threads::{Running, catch_panic, lock, spawn, stopped};
use super::worker::{EngineConfig, Status, Worker};

enum Job {
    /// These reach the scheduler before the same step.
    Submit(Vec<Submission>),
    /// Another model needs room.
    Wake,
}

pub(crate) struct Engine {
    pub context_length: usize,
    pub batch_size: usize,
    /// An error once the thread has panicked.
    status: Arc<Mutex<Result<Status>>>,
    /// Taken on drop, to close the queue and wait for the thread.
    running: Option<(flume::Sender<Job>, Running<()>)>,
}

/// An engine that is still reading its weights.
pub(crate) struct Starting {
    engine: Engine,
    loaded: flume::Receiver<Result<()>>,
}

impl Starting {
    pub fn wait(self) -> Result<Engine> {
        self.loaded.recv().map_err(|_| stopped())??;
        Ok(self.engine)
    }
}

impl Engine {
    pub fn start(config: EngineConfig, ledger: &Arc<Ledger>) -> Result<Starting> {
        let context_length = config.context_length;
        let batch_size = config.limits.batch_size;
        let (jobs, queue) = flume::unbounded();
        // Weak, since the engine ends when its last sender does.
        let waker = jobs.downgrade();
        let account = ledger.open(config.claim, move || {
            if let Some(jobs) = waker.upgrade() {
                _ = jobs.send(Job::Wake);
            }
        });
        let (report, loaded) = flume::unbounded();
        let status = Arc::new(Mutex::new(Ok(Status::default())));
        let published = status.clone();
        let thread =
            spawn(move || match catch_panic(|| Worker::load(config, account)).flatten() {
                Ok(worker) => {
                    _ = report.send(Ok(()));
                    serve(worker, &queue, &published);
                }
                Err(error) => _ = report.send(Err(error)),
            })?;
        let engine = Self { context_length, batch_size, status, running: Some((jobs, thread)) };
        Ok(Starting { engine, loaded })
    }

    pub fn submit(&self, submissions: Vec<Submission>) -> Result<()> {
        self.status()?;
        let (jobs, _) = self.running.as_ref().ok_or_else(stopped)?;
        jobs.send(Job::Submit(submissions)).map_err(|_| stopped())
    }

    pub fn status(&self) -> Result<Status> {
        lock(&self.status).clone()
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

/// Answers every job until the engine is dropped: after a panic, with that as an error.
fn serve(mut worker: Worker, queue: &flume::Receiver<Job>, status: &Mutex<Result<Status>>) {
    let Err(error) = catch_panic(|| take_steps(&mut worker, queue, status)) else {
        return;
    };
    *lock(status) = Err(error.clone());
    _ = catch_panic(|| worker.fail(&error));
    // A channel keeps its messages while it has a sender, so their callers would wait for ever.
    for job in queue {
        if let Job::Submit(submissions) = job {
            submissions.iter().for_each(|submission| submission.refuse(&error));
        }
    }
}

/// Takes new jobs between steps. Before each sleep, a step with no work gives back borrowed memory.
fn take_steps(worker: &mut Worker, queue: &flume::Receiver<Job>, status: &Mutex<Result<Status>>) {
    while !queue.is_disconnected() {
        let was_idle = worker.is_idle();
        worker.step();
        *lock(status) = Ok(worker.status());
        let awaited = if was_idle { queue.recv().ok() } else { None };
        for job in awaited.into_iter().chain(queue.drain()) {
            if let Job::Submit(submissions) = job {
                submissions.into_iter().for_each(|submission| worker.accept(submission));
            }
        }
    }
    worker.finish();
}
