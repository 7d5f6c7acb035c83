//! The handle to an engine's thread, and the loop that the thread runs.

use std::path::Path;
use std::sync::{Arc, Mutex};

use mlxcel_core::{Digest, Error, ErrorKind, Origins, Removal, Result};

use super::adapters::Installation;
use super::budget::Ledger;
use super::submission::Submission;
use super::threads::{Running, catch_panic, lock, spawn, stopped};
use super::worker::{EngineConfig, Status, Worker};
use crate::Adapter;

enum Job {
    /// These reach the scheduler before the same step.
    Submit(Vec<Submission>),
    Install(Installation),
    /// The prefixes of one adapter, or all.
    Forget(Option<Digest>, flume::Sender<Result<Option<Removal>>>),
    /// Another model needs room, an adapter's last handle is gone, or a host has failed.
    Wake,
}

pub(crate) struct Engine {
    pub context_length: usize,
    pub batch_size: usize,
    has_other_hosts: bool,
    /// What adapters are fitted to.
    origins: Origins,
    /// An error once the thread has panicked, or another host has failed.
    status: Arc<Mutex<Result<Status>>>,
    /// Taken on drop, to close the queue and wait for the thread.
    running: Option<(flume::Sender<Job>, Running<()>)>,
}

/// An engine that is still reading its weights.
pub(crate) struct Starting {
    engine: Engine,
    loaded: flume::Receiver<Result<Origins>>,
}

impl Starting {
    pub fn wait(mut self) -> Result<Engine> {
        self.engine.origins = self.loaded.recv().map_err(|_| stopped())??;
        Ok(self.engine)
    }
}

impl Engine {
    pub fn start(config: EngineConfig, ledger: &Arc<Ledger>) -> Result<Starting> {
        let context_length = config.context_length;
        let batch_size = config.limits.batch_size;
        let (jobs, queue) = flume::unbounded();
        let account = ledger.open(config.claim, waker(&jobs));
        let has_other_hosts = config.ring.is_some();
        if let Some(ring) = &config.ring {
            let wake = waker(&jobs);
            ring.on_failure(move |_| wake());
        }
        let (report, loaded) = flume::unbounded();
        let status = Arc::new(Mutex::new(Ok(Status::default())));
        let published = status.clone();
        let thread =
            spawn(move || match catch_panic(|| Worker::load(config, account)).flatten() {
                Ok(worker) => {
                    _ = report.send(Ok(worker.origins()));
                    serve(worker, &queue, &published);
                }
                Err(error) => _ = report.send(Err(error)),
            })?;
        let engine = Self {
            context_length,
            batch_size,
            has_other_hosts,
            origins: Origins::default(),
            status,
            running: Some((jobs, thread)),
        };
        Ok(Starting { engine, loaded })
    }

    pub fn submit(&self, submissions: Vec<Submission>) -> Result<()> {
        self.jobs()?.send(Job::Submit(submissions)).map_err(|_| stopped())
    }

    /// The files are read and checked on this thread, and only the arrays are made on the engine's.
    pub fn load_adapter(&self, folder: &Path, is_default: bool) -> Result<Adapter> {
        if self.has_other_hosts {
            return Err(no_adapters_over_hosts());
        }
        let fitted = self.origins.fit(folder)?;
        let on_drop = Box::new(waker(self.jobs()?));
        self.ask(|reply| Job::Install(Installation { fitted, is_default, on_drop, reply }))
    }

    /// Those of one adapter, or all for `None`.
    pub fn forget_prefixes(&self, adapter: Option<Digest>) -> Result<()> {
        self.ask(|reply| Job::Forget(adapter, reply))?.map_or(Ok(()), Removal::wait)
    }

    fn ask<T>(&self, job: impl FnOnce(flume::Sender<Result<T>>) -> Job) -> Result<T> {
        let (reply, answer) = flume::bounded(1);
        self.jobs()?.send(job(reply)).map_err(|_| stopped())?;
        answer.recv().map_err(|_| stopped())?
    }

    fn jobs(&self) -> Result<&flume::Sender<Job>> {
        self.status()?;
        self.running.as_ref().map(|(jobs, _)| jobs).ok_or_else(stopped)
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

pub(crate) fn no_adapters_over_hosts() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "an adapter cannot be used with --hosts; fuse it with `mlxcel convert --adapter-path`",
    )
}

/// It holds the queue weakly, since the engine ends when its last sender does.
fn waker(jobs: &flume::Sender<Job>) -> impl Fn() + Send + Sync + use<> {
    let jobs = jobs.downgrade();
    move || {
        if let Some(jobs) = jobs.upgrade() {
            _ = jobs.send(Job::Wake);
        }
    }
}

/// Answers every job until the engine is dropped: after a panic or a failure, with that as an error.
fn serve(mut worker: Worker, queue: &flume::Receiver<Job>, status: &Mutex<Result<Status>>) {
    let Err(error) = catch_panic(|| take_steps(&mut worker, queue, status)).flatten() else {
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
fn take_steps(
    worker: &mut Worker,
    queue: &flume::Receiver<Job>,
    status: &Mutex<Result<Status>>,
) -> Result<()> {
    while !queue.is_disconnected() {
        let was_idle = worker.is_idle();
        worker.step()?;
        *lock(status) = Ok(worker.status());
        let awaited = if was_idle { queue.recv().ok() } else { None };
        for job in awaited.into_iter().chain(queue.drain()) {
            match job {
                Job::Submit(submissions) => {
                    for submission in submissions {
                        worker.accept(submission);
                    }
                }
                Job::Install(installation) => worker.install(installation),
                Job::Forget(adapter, reply) => {
                    let removal = worker.forget_prefixes(adapter);
                    *lock(status) = Ok(worker.status());
                    _ = reply.send(Ok(removal));
                }
                Job::Wake => {}
            }
        }
    }
    worker.finish();
    Ok(())
}
