//! A model whose stages run on threads, with channels for links.

use std::path::Path;
use std::rc::Rc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;

use mlxcel_core::distributed::{Link, Pipeline, run_stage};
use mlxcel_core::generate::{Limits, SchedulerConfig};
use mlxcel_core::{Config, KernelChoice, LanguageModel, PipelineStage, Precision, Result, Weights};
use serde_json::Value;

use crate::support::fixture;
use crate::support::run::{Run, within};

/// What a host has done with its link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transfer {
    /// So many rows of hidden states.
    Sent(u64),
    Received,
}

type Log = Arc<Mutex<Vec<Transfer>>>;

struct Channels {
    to_next: Sender<Vec<u8>>,
    from_previous: Mutex<Receiver<Vec<u8>>>,
    log: Log,
}

impl Link for Channels {
    fn send(&self, message: Vec<u8>) -> Result<()> {
        let header_len = u64::from_le_bytes(message[..8].try_into().unwrap()) as usize;
        let header: Value = serde_json::from_slice(&message[8..8 + header_len]).unwrap();
        let rows = header["hidden"]["shape"][1].as_u64().unwrap_or(0);
        self.log.lock().unwrap().push(Transfer::Sent(rows));
        _ = self.to_next.send(message);
        Ok(())
    }

    fn receive(&self) -> Result<Option<Vec<u8>>> {
        let message = self.from_previous.lock().unwrap().recv().ok();
        self.log.lock().unwrap().push(Transfer::Received);
        Ok(message)
    }
}

pub struct Cluster {
    pub pipeline: Rc<Pipeline>,
    logs: Vec<Log>,
    workers: Vec<thread::JoinHandle<()>>,
}

impl Cluster {
    /// Each of `cuts` is the first layer of a host after the first.
    pub fn new(name: &str, kernels: KernelChoice, cuts: &[usize]) -> Self {
        let bounds = [&[0], cuts, &[usize::MAX]].concat();
        let hosts = cuts.len() + 1;
        let (mut senders, receivers): (Vec<_>, Vec<_>) = (0..hosts).map(|_| channel()).unzip();
        senders.rotate_left(1);
        let logs = Vec::from_iter((0..hosts).map(|_| Log::default()));
        let mut all =
            senders.into_iter().zip(receivers).enumerate().map(|(rank, (next, inbox))| {
                let stage = PipelineStage { rank, hosts, layers: bounds[rank]..bounds[rank + 1] };
                (
                    stage,
                    Channels {
                        to_next: next,
                        from_previous: inbox.into(),
                        log: logs[rank].clone(),
                    },
                )
            });
        let (first, link) = all.next().unwrap();
        let start = |(stage, link): (PipelineStage, Channels)| {
            let folder = fixture(name);
            thread::spawn(move || {
                let (model, _) = load_stage(&folder, kernels, &stage);
                let context_length = model.layout().context_length();
                run_stage(model.as_ref(), &stage, context_length, &link).unwrap();
            })
        };
        let workers = all.map(start).collect();
        let (model, _) = load_stage(&fixture(name), kernels, &first);
        Self {
            pipeline: Pipeline::new(Rc::from(model), first, Arc::new(link)).into(),
            logs,
            workers,
        }
    }

    pub fn run(&self, limits: Limits) -> Run<'_> {
        self.run_with(within(limits))
    }

    pub fn run_with(&self, config: SchedulerConfig) -> Run<'_> {
        let pipeline = Some(self.pipeline.clone());
        Run::with(self.pipeline.as_ref(), SchedulerConfig { pipeline, ..config })
    }

    pub fn transfers(&self, rank: usize) -> Vec<Transfer> {
        self.logs[rank].lock().unwrap().clone()
    }

    /// Fails if a worker has.
    pub fn finish(self) {
        self.pipeline.flush().unwrap();
        drop(self.pipeline);
        self.workers.into_iter().for_each(|worker| worker.join().unwrap());
    }
}

/// With the bytes of the weights that it has read.
pub fn load_stage(
    folder: &Path,
    kernels: KernelChoice,
    stage: &PipelineStage,
) -> (Box<dyn LanguageModel>, u64) {
    let config = Config::read(folder.join("config.json")).unwrap();
    let weights = Weights::open(folder, &config, Precision::F32, kernels).unwrap();
    let model = mlxcel_models::load(&config, &weights.for_stage(stage.clone())).unwrap();
    (model, weights.bytes())
}
