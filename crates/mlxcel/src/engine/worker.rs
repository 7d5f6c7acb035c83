//! What lives on the engine's thread: the networks, the scheduler and the answers under way.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::memory;
use mlxcel_core::distributed::Pipeline;
use mlxcel_core::generate::{Constraint, Drafter, Limits, Request, Scheduler, Update};
use mlxcel_core::{Digest, Error, Origins, Removal, Result, SequenceId};

use super::adapters::{Installation, LoadedAdapters};
use super::budget::{Account, Claim};
use super::disk_cache::DiskSettings;
use super::heap::trim_heap;
use super::hosts::Ring;
use super::network::{Checkpoint, Network, Settings};
use super::session::Session;
use super::submission::Submission;
use crate::{Adapter, GenerateOptions};

const GUESSES_BY_LOOKUP: usize = 8;
const GUESSES_BY_MODEL: usize = 3;
/// What a layer's temporary arrays may take beyond a memory limit.
const SCRATCH_UNDER_A_LIMIT: u64 = 48 << 20;

/// What an engine is started with.
pub(crate) struct EngineConfig {
    pub checkpoint: Checkpoint,
    pub draft: Option<Checkpoint>,
    pub settings: Settings,
    pub limits: Limits,
    pub disk: DiskSettings,
    pub claim: Claim,
    pub context_length: usize,
    /// Set if other hosts run the later stages.
    pub ring: Option<Arc<Ring>>,
}

/// What the engine was doing after its latest step.
#[derive(Clone, Copy, Debug, Default)]
#[doc(hidden)]
pub struct Status {
    pub running: usize,
    pub waiting: usize,
    pub prefix_cache_bytes: u64,
    pub memory_bytes: u64,
}

/// Fields are dropped in order: what uses the weights comes before what accounts for them.
pub(crate) struct Worker {
    sessions: HashMap<SequenceId, Session>,
    scheduler: Scheduler,
    /// A sequence may outlast its session by a step, and needs its adapter to the end.
    held_adapters: HashMap<SequenceId, Adapter>,
    adapters: LoadedAdapters,
    settings: Settings,
    /// The network's model, if it has other hosts.
    pipeline: Option<(Rc<Pipeline>, Arc<Ring>)>,
    draft: Option<Network>,
    network: Network,
    account: Account,
}

impl Worker {
    pub fn load(config: EngineConfig, account: Account) -> Result<Self> {
        let EngineConfig { checkpoint, draft, settings, limits, disk, ring, .. } = config;
        let load = || {
            let network = checkpoint.load(&settings)?;
            let draft = draft.as_ref().map(|draft| draft.load(&settings.for_draft_of(&checkpoint)));
            Ok((network, draft.transpose()?))
        };
        let ((mut network, draft), disk) =
            disk.open_around(&checkpoint, draft.as_ref(), &settings, load)?;
        let mut scheduler = Scheduler::new(limits);
        if settings.memory_limit.is_some() {
            scheduler.set_scratch_bytes(SCRATCH_UNDER_A_LIMIT);
            scheduler.after_evictions(trim_heap);
        }
        if let Some(disk) = disk {
            scheduler.set_disk_cache(disk);
        }
        let pipeline = ring.map(|ring| {
            let own = network.model.clone();
            let pipeline = Rc::new(Pipeline::new(own, settings.stage.clone(), ring.clone()));
            scheduler.set_pipeline(&pipeline);
            network.model = pipeline.clone();
            (pipeline, ring)
        });
        Ok(Self {
            sessions: HashMap::new(),
            scheduler,
            held_adapters: HashMap::new(),
            adapters: LoadedAdapters::new(network.adapters.clone()),
            settings,
            pipeline,
            draft,
            network,
            account,
        })
    }

    pub fn origins(&self) -> Origins {
        self.network.adapters.origins()
    }

    pub fn install(&mut self, installation: Installation) {
        self.free_adapters();
        self.adapters.accept(installation, self.request_budget());
    }

    /// Of one adapter, or all for `None`.
    pub fn forget_prefixes(&mut self, adapter: Option<Digest>) -> Option<Removal> {
        self.scheduler.forget_prefixes(adapter);
        self.scheduler.remove_from_disk(adapter)
    }

    fn free_adapters(&mut self) {
        for digest in self.adapters.free_unheld() {
            self.scheduler.forget_prefixes(Some(digest));
        }
    }

    /// Adapters take their memory from that for caches.
    fn request_budget(&self) -> u64 {
        self.account.request_budget().saturating_sub(self.adapters.bytes())
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle() && self.adapters.is_idle()
    }

    pub fn status(&self) -> Status {
        let load = self.scheduler.load();
        Status {
            running: load.running,
            waiting: load.waiting,
            prefix_cache_bytes: load.prefix_cache_bytes,
            memory_bytes: memory::active_memory().unwrap_or(0) as u64,
        }
    }

    pub fn accept(&mut self, submission: Submission) {
        if self.is_idle() {
            _ = memory::reset_peak_memory();
        }
        self.free_adapters();
        let adapter = match self.adapters.resolve(submission.options.adapter.as_ref()) {
            Ok(adapter) => adapter,
            Err(error) => return submission.refuse(&error),
        };
        self.scheduler.set_cache_budget(self.request_budget());
        let submitted = (0..submission.listeners.len() as u64)
            .map(|sample| self.request(&submission, adapter.as_ref(), sample))
            .collect::<Result<_>>()
            .and_then(|requests| self.scheduler.submit(self.network.model.as_ref(), requests));
        match submitted {
            Ok(ids) => {
                for (sample, id) in ids.into_iter().enumerate() {
                    self.sessions.insert(id, Session::new(&submission, sample));
                    if let Some(adapter) = &adapter {
                        self.held_adapters.insert(id, adapter.clone());
                    }
                }
            }
            Err(error) => submission.refuse(&error),
        }
    }

    /// Ends every answer with `error`, and frees the model.
    pub fn fail(self, error: &Error) {
        for session in self.sessions.into_values() {
            session.close(Err(error.clone()));
        }
    }

    /// Nobody listens any more, but the disk should get what unfinished answers have read.
    pub fn finish(&mut self) {
        self.scheduler.cancel_all(&mut |_, _| {});
    }

    /// An error is another host's failure, after which no step can succeed.
    pub fn step(&mut self) -> Result<()> {
        self.adapters.take_turn();
        self.record_memory();
        let budget = self.account.step_budget().saturating_sub(self.adapters.bytes());
        self.scheduler.set_cache_budget(budget);
        self.advance_answers();
        self.free_adapters();
        self.record_memory();
        let Some((pipeline, ring)) = &self.pipeline else {
            return Ok(());
        };
        if self.is_idle() {
            pipeline.flush()?;
        }
        ring.check()
    }

    fn record_memory(&self) {
        let held_bytes = self.scheduler.load().cache_bytes + self.adapters.bytes();
        self.account.record(held_bytes, !self.is_idle());
    }

    fn advance_answers(&mut self) {
        for (id, _) in self.sessions.iter().filter(|(_, session)| session.is_cancelled()) {
            self.scheduler.cancel(*id);
        }
        let sessions = &mut self.sessions;
        let mut stopped = Vec::new();
        self.scheduler.step(self.network.model.as_ref(), &mut |id, update| {
            let ending = match update {
                Update::Event(event) => {
                    sessions.get_mut(&id).and_then(|session| session.take(event).transpose())
                }
                Update::Finished(outcome) => {
                    self.held_adapters.remove(&id);
                    Some(outcome)
                }
            };
            if let Some(outcome) = ending
                && let Some(session) = sessions.remove(&id)
            {
                session.close(outcome);
                stopped.push(id);
            }
        });
        // The scheduler knows nothing of stop strings.
        for id in stopped {
            self.scheduler.cancel(id);
        }
    }

    fn request(
        &self,
        submission: &Submission,
        adapter: Option<&Adapter>,
        sample: u64,
    ) -> Result<Request> {
        let mut request = Request::new(&submission.prompt.token_ids, &submission.resolved);
        request.adapter = adapter.map(Adapter::digest);
        request.cache_salt.clone_from(&submission.options.cache_salt);
        request.generation_prompt_len = submission.prompt.generation_prompt_len;
        request.snapshot_points.clone_from(&submission.prompt.snapshot_points);
        let options = &mut request.options;
        options.kernels = self.settings.kernels;
        options.context_length = self.settings.context_length;
        options.sampling.seed = options.sampling.seed.map(|seed| seed.wrapping_add(sample));
        for (start, piece) in &submission.prompt.tile_groups {
            let vision = self
                .network
                .vision
                .as_ref()
                .ok_or_else(|| Error::input("this model reads only text"))?;
            request.images.push(vision.place(piece, *start));
        }
        let vocab_size = self.network.model.layout().vocab_size();
        request.constraint = submission
            .rules
            .as_ref()
            .map(|rules| Box::new(rules.start(vocab_size)) as Box<dyn Constraint>);
        request.speculation = self.speculation(&submission.options)?;
        Ok(request)
    }

    fn speculation(&self, options: &GenerateOptions) -> Result<Option<(Drafter, usize)>> {
        let (drafter, guesses) = match &self.draft {
            _ if options.prompt_lookup => (Drafter::Lookup, GUESSES_BY_LOOKUP),
            Some(draft) => (Drafter::Model(draft.model.clone()), GUESSES_BY_MODEL),
            None if self.settings.loads_prediction_layers => {
                (Drafter::PredictionLayers, GUESSES_BY_MODEL)
            }
            None if options.num_draft_tokens.is_some() => {
                return Err(Error::input(
                    "the number of draft tokens needs a draft model, prediction layers or prompt lookup",
                ));
            }
            None => return Ok(None),
        };
        let guesses = guesses.min(self.network.model.layout().fused_draft_tokens());
        Ok(Some((drafter, options.num_draft_tokens.unwrap_or(guesses))))
    }
}
