//! The run loop of a language model: its networks, core's scheduler and the answers under way.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::memory;
use mlxcel_core::distributed::Pipeline;
use mlxcel_core::generate::{Request, Scheduler, SchedulerConfig, Update};
use mlxcel_core::{
    Digest, Error, FittedAdapter, LanguageModel, Origins, Removal, Result, SequenceId, Streaming,
    stream_logits,
};

use super::adapters::{Installation, LoadedAdapters};
use super::expert_loan::ExpertLoan;
use super::handle::{Status, Waker, Worker};
use crate::hosts::Ring;
use crate::load::{
    Fetched, LanguageSpec, MeasuredModel, Network, Resident, WORKING_CONTEXT, load_with_disk_cache,
};
use crate::memory::{Account, trim_heap};
use crate::request::{Adapter, Session};

/// What a layer's temporary arrays may take beyond a memory limit.
const SCRATCH_UNDER_A_LIMIT: u64 = 48 << 20;
/// The tokens that streamed experts make room for ahead of an answer.
const ANSWER_ROOM: usize = 512;
/// The tokens in a pass of two models that are compared. It is the same for both, so that their rows pair up.
const COMPARED_CHUNK: usize = 512;

/// Fields are dropped in order, so whatever uses the weights comes before what accounts for them.
pub(crate) struct LanguageWorker {
    sessions: HashMap<SequenceId, Session>,
    scheduler: Scheduler<'static>,
    /// A sequence may outlast its session by a step, and needs its adapter to the end.
    held_adapters: HashMap<SequenceId, Adapter>,
    adapters: LoadedAdapters,
    loan: ExpertLoan,
    context_length: usize,
    /// Set if other hosts run the later layers.
    pipeline: Option<(Rc<Pipeline>, Arc<Ring>)>,
    /// Only the scheduler runs the draft model. This keeps its weights wired.
    _draft: Option<Resident<Network>>,
    network: Resident<Network>,
    account: Account,
}

impl Worker for LanguageWorker {
    /// An error is another host's failure or the loss of the experts' slots, after which no step can succeed.
    fn step(&mut self) -> Result<()> {
        self.adapters.continue_installing();
        if self.loan.most_bytes() > 0
            && let Some(longest) = self.sessions.values().map(Session::length).max()
        {
            self.borrow_from_experts(longest + ANSWER_ROOM, 0)?;
        }
        self.record_memory();
        self.scheduler.set_cache_budget(self.for_caches(self.account.step_budget()));
        // A model that streams keeps its buffers on the heap, where a cache that moves leaves a hole.
        let cache_bytes =
            self.network.streamer.is_active().then(|| self.scheduler.load().cache_bytes);
        self.advance_answers();
        self.free_adapters();
        if cache_bytes.is_some_and(|before| before != self.scheduler.load().cache_bytes) {
            trim_heap();
        }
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
        let load = |model: &MeasuredModel, streaming| {
            Network::load(&model.checkpoint, &model.settings, streaming)
        };
        let load_draft = |draft| load(draft, Streaming::default());
        let ((network, draft), disk_cache) = load_with_disk_cache(
            &options,
            (&target.checkpoint, &target.settings),
            draft.as_ref().map(|draft| (&draft.checkpoint, &draft.settings)),
            || Ok((load(&target, claim.streaming)?, draft.as_ref().map(load_draft).transpose()?)),
        )?;
        let loan = ExpertLoan::new(&target.weights.streamable, claim.streaming);
        let (context_length, settings) = (target.context_length(), target.settings);
        let pipeline = ring.map(|ring| {
            let wake = wake.clone();
            ring.on_failure(move |_| wake());
            let pipeline =
                Pipeline::new(network.model.clone(), settings.stage.clone(), ring.clone());
            (Rc::new(pipeline), ring)
        });
        let model: Rc<dyn LanguageModel> = match &pipeline {
            Some((pipeline, _)) => pipeline.clone(),
            None => network.model.clone(),
        };
        let has_limit = settings.memory_limit.is_some();
        let mut limits = options.limits(ledger.budget_alone(claim));
        if claim.streaming.experts_held().is_some() && options.prefix_cache_bytes.is_none() {
            // This budget is no larger than a conversation, and a prefill from the disk is slow.
            limits.prefix_cache_bytes = limits.cache_bytes + loan.most_bytes();
        }
        let config = SchedulerConfig {
            limits,
            scratch_bytes: has_limit.then_some(SCRATCH_UNDER_A_LIMIT),
            context_length: settings.context_length,
            kernels: settings.kernels,
            draft_model: draft.as_ref().map(|draft| draft.model.clone()),
            image_encoder: network.vision.as_ref().map(|vision| vision.image_encoder()),
            disk_cache,
            pipeline: pipeline.as_ref().map(|(pipeline, _)| pipeline.clone()),
            after_evictions: has_limit.then_some(trim_heap),
        };
        Ok(Self {
            sessions: HashMap::new(),
            scheduler: Scheduler::new(model, config)?,
            held_adapters: HashMap::new(),
            adapters: LoadedAdapters::new(network.adapters.clone(), wake),
            loan,
            context_length,
            pipeline,
            _draft: draft,
            network,
            account,
        })
    }

    /// Hands `request` to the scheduler, with a sample for each session. If that fails, each session
    /// ends with the error. `adapter` is the one that the request names, if any.
    pub fn accept(
        &mut self,
        mut request: Request,
        adapter: Option<Adapter>,
        sessions: Vec<Session>,
    ) {
        if self.is_idle() {
            _ = memory::reset_peak_memory();
        }
        self.free_adapters();
        let submitted = self.adapters.resolve(adapter.as_ref()).and_then(|adapter| {
            request.adapter = adapter.as_ref().map(Adapter::digest);
            self.repay_experts()?;
            let unborrowed = self.loan.most_bytes() - self.loan.bytes();
            self.scheduler.set_cache_budget(self.request_budget().saturating_add(unborrowed));
            Ok((self.scheduler.submit(&request, sessions.len())?, adapter))
        });
        match submitted {
            Ok((ids, adapter)) => {
                for (id, mut session) in ids.into_iter().zip(sessions) {
                    session.begin(self.network.streamer.expert_counts());
                    self.sessions.insert(id, session);
                    self.held_adapters.extend(adapter.clone().map(|adapter| (id, adapter)));
                }
            }
            Err(error) => {
                sessions.into_iter().for_each(|session| session.close(Err(error.clone())))
            }
        }
    }

    /// Hands `take` the logits after each of `tokens`, with the default adapter if there is one.
    pub fn stream_logits(
        &self,
        tokens: &[u32],
        prefill_step_size: Option<usize>,
        take: impl FnMut(Vec<f32>) -> Result<()>,
    ) -> Result<()> {
        let adapter = self.adapters.resolve(None)?.as_ref().map(Adapter::digest);
        let chunk = prefill_step_size.unwrap_or(COMPARED_CHUNK);
        stream_logits(&*self.network.model, tokens, adapter, chunk, take)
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
        match self.borrow_from_experts(WORKING_CONTEXT, fitted.bytes) {
            Ok(()) => self
                .adapters
                .accept(Installation { fitted, is_default, reply }, self.request_budget()),
            Err(error) => _ = reply.send(Err(error)),
        }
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

    /// Has streamed experts make room for a sequence of so many `tokens`, and for `more` bytes beside it.
    fn borrow_from_experts(&mut self, tokens: usize, more: u64) -> Result<()> {
        // Experts must be read again after each change, so the room grows in large steps.
        let tokens = tokens.next_multiple_of(WORKING_CONTEXT).min(self.context_length);
        let needed = self.network.model.layout().cache_bytes(tokens);
        let needed = needed.saturating_add(self.adapters.bytes() + more);
        let wanted = needed.saturating_sub(self.account.request_budget());
        self.loan.ask(wanted).map_or(Ok(()), |streaming| self.network.streamer.resize(&streaming))
    }

    fn repay_experts(&mut self) -> Result<()> {
        let Some(streaming) = self.loan.begin_request(self.is_idle()) else { return Ok(()) };
        // An idle step frees cached prefixes, before the experts take their place.
        self.scheduler.set_cache_budget(self.request_budget());
        self.advance_answers();
        self.network.streamer.resize(&streaming)
    }

    fn request_budget(&self) -> u64 {
        self.for_caches(self.account.request_budget())
    }

    /// Adapters take their memory from the `budget` for caches, and streamed experts can add to it.
    fn for_caches(&self, budget: u64) -> u64 {
        budget.saturating_add(self.loan.bytes()).saturating_sub(self.adapters.bytes())
    }

    fn record_memory(&self) {
        let held_bytes = self.scheduler.load().cache_bytes + self.adapters.bytes();
        self.account.record(held_bytes.saturating_sub(self.loan.bytes()), !self.is_idle());
    }

    fn advance_answers(&mut self) {
        for (id, _) in self.sessions.iter().filter(|(_, session)| session.is_cancelled()) {
            self.scheduler.cancel(*id);
        }
        let sessions = &mut self.sessions;
        let mut stopped = Vec::new();
        self.scheduler.step(&mut |id, update| {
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
                && let Some(mut session) = sessions.remove(&id)
            {
                session.count_experts(self.network.streamer.expert_counts());
                session.close(outcome);
                stopped.push(id);
            }
        });
        // The scheduler knows nothing of stop strings.
        for id in stopped {
            self.scheduler.cancel(id);
        }
    }
}
