//! Continuous batching: each step is planned, run and reported, and sequences come and go between.

mod prepare;
mod submit;

use std::time::Duration;

use super::caches::{Caches, Draft};
use super::prefix_cache::PrefixCache;
use super::run::Runner;
use super::task::{Phase, Task, Tasks};
use super::{Event, FinishReason, Limits, persist};
use crate::cache::Content;
use crate::distributed::Pipeline;
use crate::prefix_cache::disk::Removal;
use crate::{Cache, Digest, DiskCache, LanguageModel, Layout, Result, SequenceId};

/// How long a step with nothing else to do waits for the disk, before it lets new requests in.
const DISK_WAIT: Duration = Duration::from_millis(2);
/// The share of the memory for caches that may wait to be written to the disk.
const UNWRITTEN_DIVISOR: u64 = 4;

/// What the scheduler holds.
#[derive(Clone, Copy, Debug, Default)]
#[doc(hidden)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    pub prefix_cache_bytes: u64,
    /// Every cache with its spare room, the draft model's and the prefix cache included.
    pub cache_bytes: u64,
}

/// News of one sequence. The last is `Finished`.
#[derive(Debug)]
#[doc(hidden)]
pub enum Update {
    Event(Event),
    Finished(Result<FinishReason>),
}

type Report<'a> = &'a mut dyn FnMut(SequenceId, Update);

/// Runs many requests on one model, which every call must pass.
#[doc(hidden)]
pub struct Scheduler {
    limits: Limits,
    scratch_bytes: u64,
    /// Measured when the first request comes.
    layout: Layout,
    cache: Cache,
    draft: Option<Draft>,
    prefixes: PrefixCache,
    disk: Option<DiskCache>,
    tasks: Tasks,
    last_id: u64,
}

#[doc(hidden)]
impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            scratch_bytes: u64::MAX,
            layout: Layout::new(0, 0),
            cache: Cache::new(),
            draft: None,
            prefixes: PrefixCache::default(),
            disk: None,
            tasks: Tasks::new(),
            last_id: 0,
        }
    }

    /// Replaces [`Limits::cache_bytes`] from the next step on.
    pub fn set_cache_budget(&mut self, bytes: u64) {
        self.limits.cache_bytes = bytes;
    }

    /// Lets a layer's temporary arrays take only `bytes` outside that budget. Batches and chunks
    /// that need more must find it within.
    pub fn set_scratch_bytes(&mut self, bytes: u64) {
        self.scratch_bytes = bytes;
    }

    /// Calls `action` when the prefix cache has freed much, before anything takes that room.
    pub fn after_evictions(&mut self, action: fn()) {
        self.prefixes.after_evictions = Some(action);
    }

    /// Keeps finished sequences on the disk too, and starts prompts from what is there.
    pub fn set_disk_cache(&mut self, disk: DiskCache) {
        self.disk = Some(disk);
    }

    /// Has the other hosts of `pipeline`, which is the model, follow this cache.
    pub fn set_pipeline(&mut self, pipeline: &Pipeline) {
        self.cache.journal = Some(pipeline.journal.clone());
    }

    /// Frees the prefixes in memory that were read with `adapter`, or all for `None`. What running
    /// sequences have read stays theirs alone.
    pub fn forget_prefixes(&mut self, adapter: Option<Digest>) {
        let is_stale = |content: &Content| adapter.is_none() || content.adapter == adapter;
        let mut caches = Caches { target: &mut self.cache, draft: self.draft.as_mut() };
        self.prefixes.remove_if(&mut caches, is_stale);
        // No request can name a salt that is made with this key.
        let key = std::array::from_fn(|_| fastrand::u8(..));
        for (&id, task) in self.tasks.iter_mut().filter(|(_, task)| is_stale(&task.content)) {
            let salt = blake3::keyed_hash(&key, &task.content.salt.unwrap_or_default());
            task.content.salt = Some(salt.into());
            task.is_cacheable = false;
            if self.cache.get(id).is_some() {
                self.cache.sequence(id).content.salt = task.content.salt;
            }
        }
    }

    /// The same on the disk, before any later request looks there. It does not wait.
    pub fn remove_from_disk(&self, adapter: Option<Digest>) -> Option<Removal> {
        self.disk.as_ref().map(|disk| disk.remove(adapter))
    }

    pub fn load(&self) -> Load {
        let is_waiting = |task: &&Task| match task.phase {
            Phase::Following(leader) => matches!(self.tasks[&leader].phase, Phase::Waiting),
            _ => matches!(task.phase, Phase::Waiting),
        };
        let waiting = self.tasks.values().filter(is_waiting).count();
        let caches = [&self.cache].into_iter().chain(self.draft.as_ref().map(|draft| &draft.cache));
        let (compact_bytes, mut others) = self.prefixes.held();
        others.extend(self.tasks.keys());
        let other_bytes: u64 = caches.map(|cache| cache.bytes(others.iter().copied())).sum();
        Load {
            running: self.tasks.len() - waiting,
            waiting,
            prefix_cache_bytes: self.prefixes.bytes(),
            cache_bytes: compact_bytes + other_bytes,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Ends a sequence before the next step does any work for it.
    pub fn cancel(&mut self, id: SequenceId) {
        if let Some(task) = self.tasks.get_mut(&id) {
            task.enter(Phase::Finished(Ok(FinishReason::Cancelled)));
        }
    }

    /// Ends every sequence now, and keeps what each has read.
    pub fn cancel_all(&mut self, report: Report) {
        for task in self.tasks.values_mut() {
            task.enter(Phase::Finished(Ok(FinishReason::Cancelled)));
        }
        self.collect(report);
    }

    /// A token for every sequence that is decoding, then a chunk's worth of prompts.
    pub fn step(&mut self, model: &dyn LanguageModel, report: Report) {
        self.step_with(model, report, None);
    }

    /// The same. Returns the number of nodes in the graphs of its decode passes.
    pub fn step_and_count(&mut self, model: &dyn LanguageModel, report: Report) -> usize {
        let mut primitives = 0;
        self.step_with(model, report, Some(&mut primitives));
        primitives
    }

    fn step_with(
        &mut self,
        model: &dyn LanguageModel,
        report: Report,
        mut primitives: Option<&mut usize>,
    ) {
        self.collect(report);
        self.receive_from_disk(Duration::ZERO);
        let plan = self.plan(model);
        let passes = self.prepare(model, plan);
        self.ask_disk(model);
        if passes.is_empty() {
            self.receive_from_disk(DISK_WAIT);
            if let Some(disk) = self.disk.as_ref().filter(|_| self.load().waiting > 0) {
                disk.wait_for_a_write(DISK_WAIT);
            }
        }
        for pass in passes {
            self.collect(report);
            let primitives = primitives.as_deref_mut();
            Runner { primitives, ..self.runner(model).0 }.run(&pass);
        }
        self.collect(report);
        if self.is_idle() {
            // No step may follow for long, and what has ended still holds its room.
            let plan = self.plan(model);
            self.prepare(model, plan);
        }
    }

    fn runner<'a>(&'a mut self, model: &'a dyn LanguageModel) -> (Runner<'a>, &'a mut PrefixCache) {
        let caches = Caches { target: &mut self.cache, draft: self.draft.as_mut() };
        let runner = Runner {
            model,
            layout: &self.layout,
            caches,
            tasks: &mut self.tasks,
            primitives: None,
        };
        (runner, &mut self.prefixes)
    }

    /// Reports what has happened, and lets finished sequences go.
    fn collect(&mut self, report: Report) {
        let mut finished = Vec::new();
        for (&id, task) in &mut self.tasks {
            task.events.drain(..).for_each(|event| report(id, Update::Event(event)));
            if let Phase::Finished(outcome) = &task.phase {
                finished.push((id, outcome.clone(), task.history_len));
            }
        }
        if finished.is_empty() {
            return;
        }
        let held = |_| self.load().cache_bytes + self.extras().unwritten_bytes;
        let held_bytes = self.disk.as_ref().map_or(0, held);
        let mut kept = Vec::new();
        for (id, outcome, history_len) in finished {
            if outcome.is_ok() && self.tasks[&id].is_cacheable {
                kept.push((id, history_len));
            } else {
                Caches { target: &mut self.cache, draft: self.draft.as_mut() }.remove(id);
            }
            report(id, Update::Finished(outcome));
            self.tasks.remove(&id);
            self.promote_follower(id);
        }
        let mut caches = Caches { target: &mut self.cache, draft: self.draft.as_mut() };
        let Limits { cache_bytes, prefix_cache_bytes, .. } = self.limits;
        if let Some(disk) = &self.disk {
            let spare = cache_bytes.saturating_sub(held_bytes);
            let budget = cache_bytes / UNWRITTEN_DIVISOR;
            if persist::save(disk, &mut caches, &kept, spare, budget).is_err() {
                return self.start_afresh(kept.iter().map(|(id, _)| *id));
            }
        }
        for (id, _) in kept {
            self.prefixes.keep(&mut caches, id, prefix_cache_bytes.min(cache_bytes));
        }
    }

    /// After a move has failed: forgets `finished`, and has every running sequence read again.
    /// With no state left and everyone alone, the next step has nothing to move.
    fn start_afresh(&mut self, finished: impl Iterator<Item = SequenceId>) {
        let mut caches = Caches { target: &mut self.cache, draft: self.draft.as_mut() };
        self.prefixes.shrink_to(&mut caches, 0);
        finished.for_each(|id| caches.remove(id));
        for (&id, task) in &mut self.tasks {
            if !matches!(task.phase, Phase::Waiting | Phase::Following(_)) {
                caches.remove(id);
                task.restart(Phase::Admitted);
                task.isolate();
            }
        }
    }

    /// The oldest sample that followed `leader` reads the prompt in its stead.
    fn promote_follower(&mut self, leader: SequenceId) {
        let mut heir = None;
        for (&id, task) in &mut self.tasks {
            if matches!(task.phase, Phase::Following(own) if own == leader) {
                task.phase = heir.map_or(Phase::Waiting, Phase::Following);
                heir.get_or_insert(id);
            }
        }
    }
}
