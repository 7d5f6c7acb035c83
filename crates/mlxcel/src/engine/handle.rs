//! The life of a model's thread, which is the same for every kind of model.

use std::sync::Arc;

use mlxcel_core::backend::sharing::Tenant;
use mlxcel_core::{Error, Result};
use parking_lot::Mutex;

use crate::load::Fetched;
use crate::memory::Account;
use crate::threads::{Running, catch_panic, spawn, stopped};

/// A loaded model on its thread. Between two steps, the thread runs the calls that have arrived.
pub(crate) trait Worker: Sized + 'static {
    /// Does a short piece of work. After an error, the worker fails and takes no more steps.
    ///
    /// This is also called once before each sleep, so that an idle worker can give back memory.
    fn step(&mut self) -> Result<()>;

    /// Whether the thread may sleep until the next call.
    fn is_idle(&self) -> bool;

    fn status(&self) -> Status {
        Status::default()
    }

    /// Called when the last handle is gone.
    fn finish(&mut self) {}

    /// Called after an error or a panic. Ends the requests under way with `error`.
    fn fail(self, _error: &Error) {}
}

/// What an engine was doing after its latest step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    /// The sequences in the batch.
    pub running: usize,
    /// The sequences that wait for a place in it.
    pub waiting: usize,
    /// The memory that the prefix cache holds.
    pub prefix_cache_bytes: u64,
}

/// Makes an idle worker take a step. It does not keep the engine alive.
pub(crate) type Waker = Arc<dyn Fn() + Send + Sync>;

/// Runs on the engine's thread. It gets the worker, or else the error that ended the worker.
type Call<W> = Box<dyn FnOnce(Result<&mut W>) + Send>;

/// The handle to a worker's thread. Dropping it ends the worker, and waits until its memory is free.
pub(crate) struct Engine<W> {
    /// An error once the worker has failed.
    status: Arc<Mutex<Result<Status>>>,
    /// Taken on drop, to close the queue and wait for the thread.
    running: Option<(flume::Sender<Call<W>>, Running<()>)>,
}

impl<W: Worker> Engine<W> {
    /// Enters the model's claim in the ledger, and runs `load` on a thread of its own.
    ///
    /// Returns once the weights are loaded. Until then the caller's thread runs `meanwhile`, which is
    /// for other slow work such as loading a tokenizer.
    pub fn start<S: Clone + Send + 'static, T>(
        model: &Fetched<S>,
        load: impl FnOnce(Fetched<S>, Account, Waker) -> Result<W> + Send + 'static,
        meanwhile: impl FnOnce() -> T,
    ) -> Result<(Self, T)> {
        let (calls, queue) = flume::unbounded();
        let wake = waker(&calls);
        let wake_for_room = wake.clone();
        let account = model.ledger.open(model.claim, move || wake_for_room());
        let status = Arc::new(Mutex::new(Ok(Status::default())));
        let (report, loaded) = flume::unbounded();
        let (model, published) = (model.clone(), status.clone());
        let thread = spawn(move || {
            let tenant = Tenant::enter();
            match catch_panic(|| load(model, account, wake)).flatten() {
                Ok(worker) => {
                    _ = report.send(Ok(()));
                    serve(worker, tenant, &queue, &published);
                }
                Err(error) => _ = report.send(Err(error)),
            }
        })?;
        let engine = Self { status, running: Some((calls, thread)) };
        let outcome = meanwhile();
        loaded.recv().map_err(|_| stopped())??;
        Ok((engine, outcome))
    }

    /// Has `call` run before the worker's next step. This does not block.
    pub fn send(&self, call: impl FnOnce(Result<&mut W>) + Send + 'static) -> Result<()> {
        self.status()?;
        let (calls, _) = self.running.as_ref().ok_or_else(stopped)?;
        calls.send(Box::new(call)).map_err(|_| stopped())
    }

    /// Has `call` run before the worker's next step, and waits for its result. On return,
    /// [`Self::status`] shows what the call changed.
    pub fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut W) -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, outcome) = flume::bounded(1);
        let status = self.status.clone();
        self.send(move |worker| {
            _ = reply.send(worker.map(|worker| {
                let outcome = call(worker);
                *status.lock() = Ok(worker.status());
                outcome
            }));
        })?;
        outcome.recv().map_err(|_| stopped())?
    }

    pub fn status(&self) -> Result<Status> {
        self.status.lock().clone()
    }
}

impl<W> Drop for Engine<W> {
    fn drop(&mut self) {
        if let Some((calls, thread)) = self.running.take() {
            drop(calls);
            _ = thread.join();
        }
    }
}

/// The waker holds the queue weakly, because the engine ends when the queue's last sender is gone.
fn waker<W: Worker>(calls: &flume::Sender<Call<W>>) -> Waker {
    let calls = calls.downgrade();
    Arc::new(move || {
        if let Some(calls) = calls.upgrade() {
            _ = calls.send(Box::new(|_| {}));
        }
    })
}

/// Runs every call until the engine is dropped. Once the worker has failed, calls get its error.
fn serve<W: Worker>(
    mut worker: W,
    tenant: Tenant,
    queue: &flume::Receiver<Call<W>>,
    status: &Mutex<Result<Status>>,
) {
    let Err(error) = catch_panic(|| take_steps(&mut worker, tenant, queue, status)).flatten()
    else {
        return;
    };
    *status.lock() = Err(error.clone());
    _ = catch_panic(|| worker.fail(&error));
    // A channel keeps its messages while it has a sender, so their callers would wait for ever.
    for call in queue {
        call(Err(error.clone()));
    }
}

fn take_steps<W: Worker>(
    worker: &mut W,
    mut tenant: Tenant,
    queue: &flume::Receiver<Call<W>>,
    status: &Mutex<Result<Status>>,
) -> Result<()> {
    while !queue.is_disconnected() {
        let was_idle = worker.is_idle();
        worker.step()?;
        *status.lock() = Ok(worker.status());
        let awaited = if was_idle { tenant.rest(|| queue.recv().ok()) } else { None };
        for call in awaited.into_iter().chain(queue.drain()) {
            call(Ok(worker));
        }
    }
    worker.finish();
    Ok(())
}
