//! The run loop of a language model: its networks, core's scheduler and the answers under way.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::memory;
use mlxcel_core::distributed::Pipeline;
use mlxcel_core::generate::{Request, Scheduler, SchedulerConfig, Update};
use mlxcel_core::{
    Digest, Error, FittedAdapter, LanguageModel, Origins, Removal, Result, SequenceId,
};

use super::adapters::{Installation, LoadedAdapters};
use super::handle::{Status, Waker, Worker};
use crate::hosts::Ring;
use crate::load::{Fetched, LanguageSpec, MeasuredModel, Network, Resident, load_with_disk_cache};
use crate::memory::{Account, trim_heap};
use crate::request::{Adapter, Session};

/// What a layer's temporary arrays may take beyond a memory limit.
const SCRATCH_UNDER_A_LIMIT: u64 = 48 << 20;

/// Fields are dropped in order, so whatever uses the weights comes before what accounts for them.
pub(crate) struct LanguageWorker {
    sessions: HashMap<SequenceId, Session>,
    scheduler: Scheduler<'static>,
    /// A sequence may outlast its session by a step, and needs its adapter to the end.
    held_adapters: HashMap<SequenceId, Adapter>,
    adapters: LoadedAdapters,
    /// Set if other hosts run the later layers.
    pipeline: Option<(Rc<Pipeline>, Arc<Ring>)>,
    /// Only the scheduler runs the draft model. This keeps its weights wired.
    _draft: Option<Resident<Network>>,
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
        let config = SchedulerConfig {
            limits: options.limits(ledger.budget_alone(claim)),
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
            self.scheduler.set_cache_budget(self.request_budget());
            Ok((self.scheduler.submit(&request, sessions.len())?, adapter))
        });
        match submitted {
            Ok((ids, adapter)) => {
                for (id, mut session) in ids.into_iter().zip(sessions) {
                    session.begin();
                    self.sessions.insert(id, session);
                    self.held_adapters.extend(adapter.clone().map(|adapter| (id, adapter)));
                }
            }
            Err(error) => {
                sessions.into_iter().for_each(|session| session.close(Err(error.clone())))
            }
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
}
