//! Runs passes for any number of callers.
//!
//! A caller queues two passes at a time, so a short request never waits for all of a long one.
//! Passes that wait together and are small become one.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use mlxcel_core::{Error, ErrorKind, Result};
use mlxcel_models::retrieval::{Recipe, Text};

use super::network::{RetrievalNetwork, RetrievalSize};
use super::passes::{Extent, plan};
use crate::engine::budget::{Account, Claim, Ledger};
use crate::engine::machine::describe_bytes;
use crate::engine::network::Settings;
use crate::engine::threads::{Running, catch_panic, spawn, stopped};

const QUEUED_PASSES: usize = 2;

type Vectors = Vec<Vec<f32>>;

/// What a retrieval engine is started with.
#[derive(Clone)]
pub(crate) struct RetrievalConfig {
    pub recipe: Recipe,
    pub settings: Settings,
    pub size: RetrievalSize,
    pub pass_tokens: usize,
    pub claim: Claim,
}

struct Job {
    texts: Vec<Text>,
    reply: flume::Sender<Result<Vectors>>,
}

pub(crate) struct RetrievalEngine {
    pass_tokens: usize,
    /// Taken on drop, to close the queue and wait for the thread.
    running: Option<(flume::Sender<Job>, Running<()>)>,
}

impl RetrievalEngine {
    /// Does `meanwhile` while the weights are read.
    pub fn start<T>(
        config: RetrievalConfig,
        ledger: &Arc<Ledger>,
        meanwhile: impl FnOnce() -> Result<T>,
    ) -> Result<(Self, T)> {
        let pass_tokens = config.pass_tokens;
        // Between passes it holds nothing that it could give back.
        let account = ledger.open(config.claim, || ());
        let (jobs, queue) = flume::unbounded();
        let (report, loaded) = flume::unbounded();
        let thread = spawn(move || {
            match catch_panic(|| RetrievalNetwork::load(&config.recipe, &config.settings)).flatten()
            {
                Ok(network) => {
                    _ = report.send(Ok(()));
                    Worker { network, account, config }.serve(&queue);
                }
                Err(error) => _ = report.send(Err(error)),
            }
        })?;
        let engine = Self { pass_tokens, running: Some((jobs, thread)) };
        let outcome = meanwhile();
        loaded.recv().map_err(|_| stopped())??;
        Ok((engine, outcome?))
    }

    /// The vector of each text, in order. `check` can end the work between two passes.
    pub fn run(&self, mut texts: Vec<Text>, check: &dyn Fn() -> Result<()>) -> Result<Vectors> {
        let (jobs, _) = self.running.as_ref().ok_or_else(stopped)?;
        let lengths = Vec::from_iter(texts.iter().map(|text| text.ids.len()));
        let mut passes = plan(&lengths, self.pass_tokens).into_iter();
        let mut vectors = vec![Vec::new(); texts.len()];
        let mut queued = VecDeque::new();
        loop {
            for members in passes.by_ref().take(QUEUED_PASSES - queued.len()) {
                check()?;
                let (reply, outcome) = flume::bounded(1);
                let texts = members.iter().map(|&text| mem::take(&mut texts[text])).collect();
                jobs.send(Job { texts, reply }).map_err(|_| stopped())?;
                queued.push_back((members, outcome));
            }
            let Some((members, outcome)) = queued.pop_front() else {
                return Ok(vectors);
            };
            for (text, vector) in members.into_iter().zip(outcome.recv().map_err(|_| stopped())??) {
                vectors[text] = vector;
            }
        }
    }
}

impl Drop for RetrievalEngine {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.running.take() {
            drop(jobs);
            _ = thread.join();
        }
    }
}

/// Fields are dropped in order: the weights go before what accounts for them.
struct Worker {
    network: RetrievalNetwork,
    account: Account,
    config: RetrievalConfig,
}

impl Worker {
    fn serve(&self, queue: &flume::Receiver<Job>) {
        let mut next = None;
        while let Some(first) = next.take().or_else(|| queue.recv().ok()) {
            let mut extent = extent_of(&first.texts);
            let mut jobs = vec![first];
            for job in queue.try_iter() {
                extent = extent.join(extent_of(&job.texts));
                if extent.tokens() > self.config.pass_tokens {
                    next = Some(job);
                    break;
                }
                jobs.push(job);
            }
            self.answer(&jobs);
            self.account.record(0, false);
        }
    }

    /// If a shared pass fails, each job has one alone, so that only the culprit gets the error.
    fn answer(&self, jobs: &[Job]) {
        let texts = Vec::from_iter(jobs.iter().flat_map(|job| &job.texts).cloned());
        match (catch_panic(|| self.run(&texts)).flatten(), jobs) {
            (Ok(vectors), _) => {
                let mut vectors = vectors.into_iter();
                for job in jobs {
                    _ = job.reply.send(Ok(vectors.by_ref().take(job.texts.len()).collect()));
                }
            }
            (Err(error), [only]) => _ = only.reply.send(Err(error)),
            (Err(_), _) => jobs.chunks(1).for_each(|alone| self.answer(alone)),
        }
    }

    /// A pass that the memory budget does not hold is halved.
    fn run(&self, texts: &[Text]) -> Result<Vectors> {
        let longest = extent_of(texts).longest;
        let needed = self.config.size.pass_bytes(texts.len(), longest);
        let budget = self.account.request_budget();
        if needed <= budget {
            self.account.record(needed, true);
            return self.network.model.run(texts);
        }
        if texts.len() > 1 {
            let (first, second) = texts.split_at(texts.len() / 2);
            return Ok([self.run(first)?, self.run(second)?].concat());
        }
        let message = format!(
            "a text of {longest} tokens needs {} beside the weights, but {} is left; pass a lower \
             --context-length or a higher --memory-limit",
            describe_bytes(needed),
            describe_bytes(budget)
        );
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }
}

fn extent_of(texts: &[Text]) -> Extent {
    Extent::of(texts.iter().map(|text| text.ids.len()))
}
