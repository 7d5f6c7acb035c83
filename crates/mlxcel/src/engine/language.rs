//! The run loop of a language model: its networks, core's scheduler and the answers under way.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::memory;
use mlxcel_core::distributed::Pipeline;
use mlxcel_core::generate::{Constraint, Drafter, Request, Scheduler, Update};
use mlxcel_core::{
    Digest, Error, FittedAdapter, LanguageModel, Origins, Removal, Result, SequenceId,
};

use super::adapters::{Installation, LoadedAdapters};
use super::handle::{Status, Waker, Worker};
use super::session::Session;
use super::submission::Submission;
use crate::hosts::Ring;
use crate::load::{
    Fetched, LanguageSpec, MeasuredModel, Network, NetworkSettings, Resident, load_with_disk_cache,
};
use crate::memory::{Account, trim_heap};
use crate::{Adapter, GenerateOptions};

const LOOKUP_DRAFT_TOKENS: usize = 8;
const MODEL_DRAFT_TOKENS: usize = 3;
/// What a layer's temporary arrays may take beyond a memory limit.
const SCRATCH_UNDER_A_LIMIT: u64 = 48 << 20;

/// Fields are dropped in order, so whatever uses the weights comes before what accounts for them.
pub(crate) struct LanguageWorker {
    sessions: HashMap<SequenceId, Session>,
    scheduler: Scheduler,
    /// A sequence may outlast its session by a step, and needs its adapter to the end.
    held_adapters: HashMap<SequenceId, Adapter>,
    adapters: LoadedAdapters,
    settings: NetworkSettings,
    /// What the scheduler runs: the pipeline if there is one, or else the network's model.
    model: Rc<dyn LanguageModel>,
    /// Set if other hosts run the later layers.
    pipeline: Option<(Rc<Pipeline>, Arc<Ring>)>,
    draft: Option<Resident<Network>>,
    network: Resident<Network>,
    account: Account,
}

impl Worker for LanguageWorker {
    /// An error is another host's failure, after which no step can succeed.
    fn step(&mut self) -> Result<()> {
        self.adapters.continue_installing();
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

    fn is_idle(&self) -> bool {
        self.scheduler.is_idle() && self.adapters.is_idle()
    }

    fn status(&self) -> Status {
        let load = self.scheduler.load();
        Status {
            running: load.running,
            waiting: load.waiting,
            prefix_cache_bytes: load.prefix_cache_bytes,
        }
    }

    /// Cancelling the unfinished sequences writes their states to the prefix cache on disk.
    fn finish(&mut self) {
        self.scheduler.cancel_all(&mut |_, _| {});
    }

    fn fail(self, error: &Error) {
        for session in self.sessions.into_values() {
            session.close(Err(error.clone()));
        }
    }
}

impl LanguageWorker {
    pub fn load(
        fetched: Fetched<LanguageSpec>,
        ring: Option<Arc<Ring>>,
        account: Account,
        wake: Waker,
    ) -> Result<Self> {
        let Fetched { spec: LanguageSpec { target, draft }, options, claim, ledger } = fetched;
        let load = |model: &MeasuredModel| Network::load(&model.checkpoint, &model.settings);
        let ((network, draft), disk_cache) = load_with_disk_cache(
            &options,
            (&target.checkpoint, &target.settings),
            draft.as_ref().map(|draft| (&draft.checkpoint, &draft.settings)),
            || Ok((load(&target)?, draft.as_ref().map(load).transpose()?)),
        )?;
        let settings = target.settings;
        let mut scheduler = Scheduler::new(options.limits(ledger.budget_alone(claim)));
        if settings.memory_limit.is_some() {
            scheduler.set_scratch_bytes(SCRATCH_UNDER_A_LIMIT);
            scheduler.after_evictions(trim_heap);
        }
        if let Some(disk_cache) = disk_cache {
            scheduler.set_disk_cache(disk_cache);
        }
        let mut model = network.model.clone();
        let pipeline = ring.map(|ring| {
            let wake = wake.clone();
            ring.on_failure(move |_| wake());
            let pipeline = Pipeline::new(model.clone(), settings.stage.clone(), ring.clone());
            let pipeline = Rc::new(pipeline);
            scheduler.set_pipeline(&pipeline);
            model = pipeline.clone();
            (pipeline, ring)
        });
        Ok(Self {
            sessions: HashMap::new(),
            scheduler,
            held_adapters: HashMap::new(),
            adapters: LoadedAdapters::new(network.adapters.clone(), wake),
            settings,
            model,
            pipeline,
            draft,
            network,
            account,
        })
    }

    /// Hands a request to the scheduler. If that fails, each of its answers gets the error.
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
            .and_then(|requests| self.scheduler.submit(self.model.as_ref(), requests));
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

    /// The linear layers that an adapter can change.
    pub fn origins(&self) -> Origins {
        self.network.adapters.origins()
    }

    /// Starts to install an adapter, which takes several steps. The outcome arrives on the channel.
    pub fn install(
        &mut self,
        fitted: FittedAdapter,
        is_default: bool,
    ) -> flume::Receiver<Result<Adapter>> {
        let (reply, outcome) = flume::bounded(1);
        self.free_adapters();
        self.adapters.accept(Installation { fitted, is_default, reply }, self.request_budget());
        outcome
    }

    /// Forgets the cached prefixes of one adapter, or all prefixes for `None`.
    pub fn forget_prefixes(&mut self, adapter: Option<Digest>) -> Option<Removal> {
        self.scheduler.forget_prefixes(adapter);
        self.scheduler.remove_from_disk(adapter)
    }

    fn free_adapters(&mut self) {
        for digest in self.adapters.free_unheld() {
            self.scheduler.forget_prefixes(Some(digest));
        }
    }

    /// Adapters take their memory from the budget for caches.
    fn request_budget(&self) -> u64 {
        self.account.request_budget().saturating_sub(self.adapters.bytes())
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
        self.scheduler.step(self.model.as_ref(), &mut |id, update| {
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
        let vocab_size = self.model.layout().vocab_size();
        request.constraint = submission
            .rules
            .as_ref()
            .map(|rules| Box::new(rules.start(vocab_size)) as Box<dyn Constraint>);
        request.speculation = self.speculation(&submission.options)?;
        Ok(request)
    }

    fn speculation(&self, options: &GenerateOptions) -> Result<Option<(Drafter, usize)>> {
        let (drafter, default) = match &self.draft {
            _ if options.prompt_lookup => (Drafter::Lookup, LOOKUP_DRAFT_TOKENS),
            Some(draft) => (Drafter::Model(draft.model.clone()), MODEL_DRAFT_TOKENS),
            None if self.settings.loads_prediction_layers => {
                (Drafter::PredictionLayers, MODEL_DRAFT_TOKENS)
            }
            None if options.num_draft_tokens.is_some() => {
                return Err(Error::input(
                    "the number of draft tokens needs a draft model, prediction layers or prompt lookup",
                ));
            }
            None => return Ok(None),
        };
        let default = default.min(self.model.layout().fused_draft_tokens());
        Ok(Some((drafter, options.num_draft_tokens.unwrap_or(default))))
    }
}
