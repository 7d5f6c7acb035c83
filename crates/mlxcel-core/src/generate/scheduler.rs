//! Continuous batching: each step is planned, run and reported, and sequences come and go between.

use std::rc::Rc;
use std::time::Duration;

use super::caches::{Caches, Draft};
use super::plan::{Pass, Plan, Snapshot, Start, plan, samples_within};
use super::prefix_cache::PrefixCache;
use super::reuse::Reuse;
use super::run::{Runner, guarded, measured_layout};
use super::task::{Phase, Task, Tasks};
use super::{Event, FinishReason, Limits, Request, persist};
use crate::adapter::{Adapters, Selection};
use crate::cache::{Content, Place};
use crate::disk::Removal;
use crate::distributed::Pipeline;
use crate::{
    Cache, Digest, DiskCache, Error, ErrorKind, LanguageModel, Layout, Result, SequenceId,
};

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
    /// Measured when the first request comes.
    layout: Layout,
    cache: Cache,
    draft: Option<Draft>,
    prefixes: PrefixCache,
    disk: Option<DiskCache>,
    adapters: Selection,
    tasks: Tasks,
    last_id: u64,
}

#[doc(hidden)]
impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            layout: Layout::new(0, 0),
            cache: Cache::new(),
            draft: None,
            prefixes: PrefixCache::default(),
            disk: None,
            adapters: Selection::default(),
            tasks: Tasks::new(),
            last_id: 0,
        }
    }

    /// Replaces [`Limits::cache_bytes`] from the next step on.
    pub fn set_cache_budget(&mut self, bytes: u64) {
        self.limits.cache_bytes = bytes;
    }

    /// Keeps finished sequences on the disk too, and starts prompts from what is there.
    pub fn set_disk_cache(&mut self, disk: DiskCache) {
        self.disk = Some(disk);
    }

    /// Has the model apply each request's adapter, which must be installed in `adapters` until the
    /// request has finished.
    pub fn set_adapters(&mut self, adapters: &Adapters) {
        self.adapters = adapters.selection.clone();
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

    /// Queues `samples`, which differ only in their seeds and so share one prefill.
    pub fn submit(
        &mut self,
        model: &dyn LanguageModel,
        samples: Vec<Request>,
    ) -> Result<Vec<SequenceId>> {
        let Some(first) = samples.first() else {
            return Ok(Vec::new());
        };
        self.meet_models(model, first)?;
        let tasks = samples.into_iter().map(|request| self.new_task(request));
        let tasks = tasks.collect::<Result<Vec<_>>>()?;

        // Samples that do not fit at once take turns, and share their prompt through the prefix cache.
        let draft = self.draft.as_ref().filter(|_| tasks[0].has_draft()).map(|draft| &draft.layout);
        let together = match self.layout.diffusion() {
            Some(_) => 1,
            None => samples_within(
                self.limits.cache_bytes,
                &self.layout,
                draft,
                tasks[0].len(),
                tasks[0].max_len,
                &tasks[0].prompt,
            ),
        };
        let mut ids: Vec<SequenceId> = Vec::new();
        for (sample, mut task) in tasks.into_iter().enumerate() {
            if sample % together > 0 {
                task.phase = Phase::Following(ids[sample - sample % together]);
            }
            self.last_id += 1;
            ids.push(SequenceId::new(self.last_id));
            self.tasks.insert(ids[sample], task);
        }
        Ok(ids)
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

    fn meet_models(&mut self, model: &dyn LanguageModel, request: &Request) -> Result<()> {
        let uses_slabs = request.options.kernels.kernels().is_mlx();
        if self.last_id == 0 {
            self.layout = measured_layout(model, uses_slabs);
        }
        match (request.draft_model(), &self.draft) {
            (Some(model), None) => {
                let layout = measured_layout(model.as_ref(), uses_slabs);
                self.draft = Some(Draft { model: model.clone(), layout, cache: Cache::new() });
            }
            (Some(model), Some(draft)) if !Rc::ptr_eq(model, &draft.model) => {
                return Err(Error::input(
                    "all requests to one model must use the same draft model",
                ));
            }
            _ => {}
        }
        Ok(())
    }

    fn new_task(&self, request: Request) -> Result<Task> {
        let budget = self.limits.cache_bytes;
        let mut task = Task::new(request, &self.layout)?;
        let needed = self.layout.cache_bytes(task.max_len.min(task.prompt_len + 1));
        if needed > budget {
            let message = format!(
                "the prompt's {} tokens need {needed} bytes of cache, but the memory limit leaves {budget}",
                task.prompt_len
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        // An answer ends where the budget does, as it would at a full context.
        task.max_len = task.max_len.min(self.layout.tokens_within(budget));
        Ok(task)
    }

    fn runner<'a>(&'a mut self, model: &'a dyn LanguageModel) -> (Runner<'a>, &'a mut PrefixCache) {
        let caches = Caches { target: &mut self.cache, draft: self.draft.as_mut() };
        let runner = Runner {
            model,
            layout: &self.layout,
            caches,
            tasks: &mut self.tasks,
            adapters: self.adapters.clone(),
            primitives: None,
        };
        (runner, &mut self.prefixes)
    }

    fn plan(&mut self, model: &dyn LanguageModel) -> Plan {
        self.survey(model, |snapshot, reuse| {
            plan(snapshot, &|id, older| reuse.find_start(id, older))
        })
    }

    fn ask_disk(&mut self, model: &dyn LanguageModel) {
        let is_admitted = |task: &Task| matches!(task.phase, Phase::Admitted);
        if self.disk.is_none() || !self.tasks.values().any(is_admitted) {
            return;
        }
        for (id, known) in self.survey(model, |_, reuse| reuse.disk_lookups()) {
            if let (Some(disk), Some(task)) = (&self.disk, self.tasks.get_mut(&id)) {
                let draft = self.draft.as_ref().map(|draft| &draft.layout);
                let capacity = self.cache.sequence(id).capacity;
                persist::look_up(disk, task, known, capacity, &self.layout, draft);
            }
        }
    }

    fn receive_from_disk(&mut self, wait: Duration) {
        let mut caches = Caches { target: &mut self.cache, draft: self.draft.as_mut() };
        persist::receive(&mut self.tasks, &mut caches, &self.layout, wait);
    }

    /// Has `decide` look at the tasks, and at what they could reuse.
    fn survey<T>(
        &mut self,
        model: &dyn LanguageModel,
        decide: impl FnOnce(&Snapshot, &Reuse) -> T,
    ) -> T {
        let limits = self.limits;
        let has_disk = self.disk.is_some();
        let (runner, prefixes) = self.runner(model);
        let snapshot = runner.snapshot(limits);
        let forgets = snapshot.layout.forgets() || snapshot.draft.is_some_and(Layout::forgets);
        let reuse = Reuse {
            layout: runner.layout,
            caches: &runner.caches,
            tasks: runner.tasks,
            sources: prefixes
                .ids()
                .chain(snapshot.sequences.iter().map(|status| status.id))
                .collect(),
            keeps_checkpoints: forgets && (limits.prefix_cache_bytes > 0 || has_disk),
            has_disk,
        };
        decide(&snapshot, &reuse)
    }

    /// Does all that comes before the passes of `plan`, and returns those.
    fn prepare(&mut self, model: &dyn LanguageModel, plan: Plan) -> Vec<Pass> {
        let (mut runner, prefixes) = self.runner(model);
        let running: Vec<SequenceId> = plan.arrangement.places.keys().copied().collect();
        let mut arrangement = plan.arrangement;
        let prepared = guarded(|| {
            for id in plan.admitted {
                runner.task(id).enter(Phase::Admitted);
            }
            for (id, start) in plan.starts {
                start.source.inspect(|&source| prefixes.touch(source));
                begin(&mut runner, id, start)?;
            }
            // Only now, since one of these may have been a source.
            for id in plan.evicted {
                runner.restart(id, Phase::Waiting);
            }
            for id in plan.undrafted {
                runner.drop_draft(id);
            }
            for cache in runner.caches.each().filter(|_| plan.drops_checkpoints) {
                running.iter().for_each(|&id| cache.drop_checkpoints(id));
            }
            prefixes.shrink_to(&mut runner.caches, plan.prefix_cache_bytes);
            arrangement
                .places
                .extend(prefixes.take_uncompacted().into_iter().map(|id| (id, Place::Kept)));
            runner.caches.arrange(arrangement)
        });
        if prepared.is_ok() {
            return plan.passes;
        }
        // With no state left and everyone alone, the next step has nothing to move.
        prefixes.shrink_to(&mut runner.caches, 0);
        for id in running {
            runner.restart(id, Phase::Admitted);
            runner.task(id).suspect();
        }
        Vec::new()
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
        for (id, outcome, history_len) in finished {
            let is_cacheable = outcome.is_ok() && self.tasks[&id].is_cacheable;
            report(id, Update::Finished(outcome));
            self.tasks.remove(&id);
            self.appoint_heir(id);
            let mut caches = Caches { target: &mut self.cache, draft: self.draft.as_mut() };
            if !is_cacheable {
                caches.remove(id);
                continue;
            }
            let Limits { cache_bytes, prefix_cache_bytes, .. } = self.limits;
            if let Some(disk) = &self.disk {
                persist::save(disk, &mut caches, id, history_len, cache_bytes / UNWRITTEN_DIVISOR);
            }
            self.prefixes.keep(&mut caches, id, prefix_cache_bytes.min(cache_bytes));
        }
    }

    /// The oldest sample that followed `leader` reads the prompt in its stead.
    fn appoint_heir(&mut self, leader: SequenceId) {
        let mut heir = None;
        for (&id, task) in &mut self.tasks {
            if matches!(task.phase, Phase::Following(own) if own == leader) {
                task.phase = heir.map_or(Phase::Waiting, Phase::Following);
                heir.get_or_insert(id);
            }
        }
    }
}

fn begin(
    runner: &mut Runner,
    id: SequenceId,
    Start { source, reused, continues, checkpoints, .. }: Start,
) -> Result<()> {
    match source {
        // From the disk, in buffers of its own.
        Some(source) if source == id => runner.caches.restore(id, reused),
        Some(source) => runner.caches.fork(source, id, reused)?,
        None => runner.caches.remove(id),
    }
    if !continues {
        let history_len = runner.task(id).history_len;
        runner.caches.each().for_each(|cache| cache.sequence(id).branch_len = history_len);
    }
    if !runner.task(id).has_draft() {
        runner.caches.remove_draft(id);
    }
    let task = runner.task(id);
    task.enter(Phase::Prefilling);
    task.prompt.checkpoints = checkpoints;
    if !task.prompt_is_read {
        for sample in runner.samples(id) {
            runner.task(sample).events.push_back(Event::Reused(reused));
        }
    }
    Ok(())
}
