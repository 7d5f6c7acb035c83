//! The thread that owns a model. MLX arrays cannot be evaluated on any other.

mod request;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use mlx_rs::Dtype;
use mlxcel_core::{
    Cache, Config, Error, ErrorKind, KernelChoice, LanguageModel, Precision, Result, Weights,
    device, generate,
};
pub(crate) use request::Request;

/// MLX walks and frees graphs recursively.
const STACK_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub precision: Precision,
    pub kernels: KernelChoice,
    pub context_length: Option<usize>,
}

/// What lives on the engine's thread.
pub(crate) struct Worker {
    pub model: Box<dyn LanguageModel>,
    pub cache: Cache,
    pub settings: Settings,
    pub dtype: Dtype,
}

impl Worker {
    fn load(folder: &Path, config: &Config, settings: Settings) -> Result<Self> {
        let weights = Weights::open(folder, config, settings.precision, settings.kernels)?;
        let model = mlxcel_models::load(config, &weights)?;
        // Joining and converting weights leaves buffers of sizes that nothing will ask for again.
        mlx_rs::memory::clear_cache()?;
        Ok(Self { model, cache: Cache::new(), settings, dtype: weights.dtype() })
    }

    /// The generate loop's defaults for this model.
    pub fn options(&self, prefill_step_size: Option<usize>) -> generate::Options {
        let mut options = generate::Options::default();
        options.kernels = self.settings.kernels;
        options.context_length = self.settings.context_length;
        options.prefill_step_size = prefill_step_size.unwrap_or(options.prefill_step_size);
        options
    }
}

type Job = Box<dyn FnOnce(&mut Worker) + Send>;

pub(crate) struct Engine {
    /// Taken on drop, to close the queue and wait for the thread.
    running: Option<(Sender<Job>, JoinHandle<()>)>,
}

/// An engine that is still reading its weights.
pub(crate) struct Starting(Engine, Receiver<Result<()>>);

impl Starting {
    pub fn wait(self) -> Result<Engine> {
        self.1.recv().map_err(|_| stopped())?.map(|()| self.0)
    }
}

impl Engine {
    pub fn start(folder: PathBuf, config: Config, settings: Settings) -> Result<Starting> {
        let ((jobs, queue), (report, loaded)) = (mpsc::channel::<Job>(), mpsc::channel());
        let serve = move || {
            let worker = Worker::load(&folder, &config, settings);
            _ = report.send(worker.as_ref().map(drop).map_err(Error::clone));
            if let Ok(mut worker) = worker {
                queue.into_iter().for_each(|job| job(&mut worker));
            }
            // A process that exits while MLX computes can crash on its way out.
            _ = device::synchronize();
        };
        let thread = thread::Builder::new()
            .name("mlxcel-engine".into())
            .stack_size(STACK_BYTES)
            .spawn(serve);
        let thread = thread.map_err(|error| {
            Error::new(ErrorKind::Backend, format!("cannot start the engine's thread: {error}"))
        })?;
        Ok(Starting(Self { running: Some((jobs, thread)) }, loaded))
    }

    pub fn submit(&self, job: impl FnOnce(&mut Worker) + Send + 'static) -> Result<()> {
        self.running
            .as_ref()
            .and_then(|(jobs, _)| jobs.send(Box::new(job)).ok())
            .ok_or_else(stopped)
    }

    /// Runs `job` on the engine's thread, and waits for it.
    pub fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Worker) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = mpsc::channel();
        self.submit(move |worker| drop(sender.send(job(worker))))?;
        receiver.recv().map_err(|_| stopped())?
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

pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Backend, "the engine's thread has stopped")
}

/// `count` things in `time`, a second. Nothing in no time is a rate of zero.
pub(crate) fn rate(count: usize, time: std::time::Duration) -> f64 {
    if count == 0 { 0.0 } else { count as f64 / time.as_secs_f64() }
}
