//! Continuous batching: sequences join and leave between steps.
//!
//! A step is planned, the plan's passes are run, and each sequence moves on to its next [`Phase`].

use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use super::plan::{Chunk, Decode, Extras, Pass, Plan, PlanInput, Start, plan, samples_within};
use super::queue::CommandBuffers;
use super::reuse::Reuse;
use super::runner::{Failure, Runner, Sampled, measured_layout};
use super::speculative::{RequestTexts, Speculator, network_drafter};
use super::survey::{batch_class, candidates, statuses};
use super::task::{Ending, Phase, Task, Tasks, samples_of, task_mut};
use super::{Event, FinishReason, Limits, Request, SchedulerConfig, Token, Update};
use crate::backend::ops::narrow;
use crate::backend::{Device, Optimization};
use crate::cache::{Caches, Content, Place};
use crate::guard::guarded;
use crate::prefix_cache::{DiskLookup, PrefixCache, Removal};
use crate::{Cache, CrossKv, Digest, Error, ErrorKind, LanguageModel, Layout, Result, SequenceId};

/// How long a step with nothing else to do waits for the disk, before it lets new requests in.
const DISK_WAIT: Duration = Duration::from_millis(2);

type Report<'a> = &'a mut dyn FnMut(SequenceId, Update);

/// What a scheduler holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// The sequences that have a place in the batch.
    pub running: usize,
    /// The sequences that wait for one.
    pub waiting: usize,
    /// The memory of the prefix cache.
    pub prefix_cache_bytes: u64,
    /// The memory of every cache with its spare room, the draft model's and the prefix cache included.
    pub cache_bytes: u64,
}

/// Runs many requests on one model, as one batch.
pub struct Scheduler<'a> {
    runner: Runner<'a>,
    layout: Layout,
    speculator: Speculator,
    prefixes: PrefixCache,
    tasks: Tasks,
    next_id: u64,
    limits: Limits,
    scratch_bytes: u64,
    context_length: usize,
}

/// What a caller does with a scheduler.
impl<'a> Scheduler<'a> {
    /// A scheduler for `model`, which is a reference or an `Rc`.
    pub fn new(
        model: impl Deref<Target = dyn LanguageModel + 'a> + 'a,
        config: SchedulerConfig,
    ) -> Result<Self> {
        let kernels = config.kernels.kernels();
        let layout = measured_layout(&*model, kernels.is_mlx());
        let draft_model = config.draft_model.map(|draft| {
            let layout = measured_layout(draft.as_ref(), kernels.is_mlx());
            (draft, layout)
        });
        let speculator = Speculator::new(
            network_drafter(&*model, draft_model)?,
            &layout,
            !kernels.is_mlx(),
            config.limits.prefix_cache_bytes,
        );
        let mut caches = Caches {
            target: Cache::new(),
            draft: speculator.cache_layout().map(|_| Cache::new()),
            draft_uses_slabs: speculator.cache_layout().is_some_and(Layout::uses_slabs),
        };
        caches.target.journal = config.pipeline.map(|pipeline| pipeline.journal.clone());
        Ok(Self {
            runner: Runner {
                model: Box::new(model),
                image_encoder: config.image_encoder,
                kernels,
                caches,
                command_buffers: CommandBuffers::for_this_process(config.scratch_bytes.is_some()),
            },
            speculator,
            prefixes: PrefixCache::new(config.disk_cache, config.after_evictions),
            tasks: Tasks::new(),
            next_id: 1,
            limits: config.limits,
            scratch_bytes: config.scratch_bytes.unwrap_or(u64::MAX),
            context_length: config.context_length.unwrap_or(layout.context_length()),
            layout,
        })
    }

    /// Runs the next request as the default sequence of `cache`, and leaves its state there.
    pub(super) fn with_callers_cache(mut self, cache: Cache) -> Self {
        let journal = self.runner.caches.target.journal.take();
        self.runner.caches.target = Cache { journal, ..cache };
        Self { next_id: 0, ..self }
    }

    pub(super) fn take_cache(&mut self) -> Cache {
        Cache { journal: None, ..std::mem::take(&mut self.runner.caches.target) }
    }

    /// Queues so many `samples` of `request`. They share one prefill, and their seeds count up.
    pub fn submit(&mut self, request: &Request, samples: usize) -> Result<Vec<SequenceId>> {
        let texts = Rc::new(RequestTexts::new(request, self.layout.vocab_size()));
        let tasks = (0..samples).map(|sample| self.new_task(request, sample, &texts));
        let tasks = tasks.collect::<Result<Vec<_>>>()?;
        // Samples that do not fit at once take turns, and share their prompt through the prefix cache.
        let together = match tasks.first() {
            Some(first) if self.layout.diffusion().is_none() => samples_within(
                [self.limits.cache_bytes, self.scratch_bytes],
                &self.layout,
                self.speculator.cache_layout().filter(|_| first.has_draft_cache()),
                [first.len(), first.max_len],
                first.needs_probabilities(),
                &first.chunking,
            ),
            _ => 1,
        };
        let mut ids: Vec<SequenceId> = Vec::new();
        for (sample, mut task) in tasks.into_iter().enumerate() {
            if sample % together > 0 {
                task.enter(Phase::Following(ids[sample - sample % together]));
            }
            ids.push(SequenceId::new(self.next_id));
            self.next_id += 1;
            self.tasks.insert(ids[sample], task);
        }
        Ok(ids)
    }

    /// Queues `request` as a sequence that decodes the output of the model's encoder.
    pub fn submit_across(
        &mut self,
        request: &Request,
        cross_kv: &Rc<CrossKv>,
    ) -> Result<SequenceId> {
        let id = self.submit(request, 1)?[0];
        let task = self.task(id);
        (task.content.salt, task.cross_kv) = (Some(cross_kv.salt), Some(cross_kv.clone()));
        Ok(id)
    }

    /// Decodes a token for every running sequence, and then prefills one chunk's worth of prompts.
    pub fn step(&mut self, report: Report) {
        self.collect(report);
        self.receive_from_disk(Duration::ZERO);
        let passes = self.schedule();
        self.ask_disk();
        if passes.is_empty() {
            self.receive_from_disk(DISK_WAIT);
            if self.load().waiting > 0 {
                self.prefixes.wait_for_a_write(DISK_WAIT);
            }
        }
        for pass in passes {
            self.collect(report);
            self.run(&pass);
        }
        self.collect(report);
        if self.is_idle() {
            // No step may follow for a long time, so finished sequences give up their room now.
            self.schedule();
        }
    }

    /// Ends a sequence before the next step does any work for it.
    pub fn cancel(&mut self, id: SequenceId) {
        if let Some(task) = self.tasks.get_mut(&id) {
            task.enter(Phase::Finished(Ok(FinishReason::Cancelled)));
        }
    }

    /// Ends every sequence now. Their state goes to the prefix cache.
    pub fn cancel_all(&mut self, report: Report) {
        for task in self.tasks.values_mut() {
            task.enter(Phase::Finished(Ok(FinishReason::Cancelled)));
        }
        self.collect(report);
    }

    /// Replaces [`Limits::cache_bytes`] from the next step on.
    pub fn set_cache_budget(&mut self, bytes: u64) {
        self.limits.cache_bytes = bytes;
    }

    /// Frees the cached prefixes in memory that were computed with `adapter`, or all for `None`, and
    /// their answers. No later request can reuse such sequences that are still running, either.
    pub fn forget_prefixes(&mut self, adapter: Option<Digest>) {
        let is_stale = |content: &Content| adapter.is_none() || content.adapter == adapter;
        self.prefixes.memory.remove_if(&mut self.runner.caches, is_stale);
        self.speculator.history.forget(adapter);
        // No request can name a salt that is made with this key.
        let key = std::array::from_fn(|_| fastrand::u8(..));
        for (&id, task) in self.tasks.iter_mut().filter(|(_, task)| is_stale(&task.content)) {
            let salt = blake3::keyed_hash(&key, &task.content.salt.unwrap_or_default());
            task.content.salt = Some(salt.into());
            task.is_cacheable = false;
            if self.runner.caches.target.get(id).is_some() {
                self.runner.caches.target.sequence(id).content.salt = task.content.salt;
            }
        }
    }

    /// Starts removing the prefixes on disk that were computed with `adapter`, or all for `None`. No
    /// later request will find them.
    pub fn remove_from_disk(&self, adapter: Option<Digest>) -> Option<Removal> {
        self.prefixes.remove_from_disk(adapter)
    }

    /// How many sequences there are, and how much memory their state takes.
    pub fn load(&self) -> Load {
        let is_waiting = |task: &&Task| match task.phase() {
            Phase::Following(leader) => matches!(self.tasks[leader].phase(), Phase::Waiting),
            phase => matches!(phase, Phase::Waiting),
        };
        let waiting = self.tasks.values().filter(is_waiting).count();
        let (compact_bytes, mut others) = self.prefixes.memory.held();
        others.extend(self.tasks.keys());
        let other_bytes =
            self.runner.caches.iter().map(|cache| cache.bytes(others.iter().copied()));
        Load {
            running: self.tasks.len() - waiting,
            waiting,
            prefix_cache_bytes: self.prefixes.memory.bytes(),
            cache_bytes: compact_bytes + other_bytes.sum::<u64>(),
        }
    }

    /// Whether no sequence is running or waiting.
    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    fn new_task(&self, request: &Request, sample: usize, texts: &Rc<RequestTexts>) -> Result<Task> {
        let Self { layout, limits: Limits { cache_bytes: budget, .. }, .. } = self;
        let span = |image| match &self.runner.image_encoder {
            Some(encoder) => encoder.span(image),
            None => Err(Error::input("this model reads only text")),
        };
        let images = request.images.iter().map(span).collect::<Result<_>>()?;
        let room = request.check(layout, self.context_length)?;
        let speculation = self.speculator.start(request, texts, layout)?;
        let mut task = Task::new(request, sample, room, images, speculation, layout)?;
        let needed = layout.cache_bytes(task.max_len.min(task.prompt_len + 1));
        if needed > *budget {
            let message = format!(
                "the prompt's {} tokens need {needed} bytes of cache, but the memory limit leaves {budget}",
                task.prompt_len
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        // An answer ends where the budget does, as it would at a full context.
        task.max_len = task.max_len.min(layout.tokens_within(*budget));
        Ok(task)
    }
}

/// Before the passes: admission, preemption and prefix caching.
impl Scheduler<'_> {
    /// Plans a step, and does all of it that comes before its passes. Returns the passes.
    fn schedule(&mut self) -> Vec<Pass> {
        let batch = batch_class(&self.tasks);
        let is_known = |_, task: &Task| matches!(task.phase(), Phase::Speculating);
        self.speculator.plan(&mut candidates(&mut self.tasks, is_known), batch);
        let input = self.plan_input();
        let reuse = self.reuse(&input);
        let mut plan = plan(&input, &|id, older| reuse.find_start(id, older));
        let passes = std::mem::take(&mut plan.passes);
        if guarded(|| self.apply(plan)).is_err() {
            self.start_afresh();
            return Vec::new();
        }
        passes
    }

    fn plan_input(&self) -> PlanInput<'_> {
        let (unwritten_bytes, shared_bytes) = self.prefixes.unwritten_bytes();
        PlanInput {
            limits: self.limits,
            extras: Extras {
                scratch_bytes: self.scratch_bytes,
                unwritten_bytes,
                shared_bytes,
                prefix_cache_bytes: self.prefixes.memory.bytes(),
            },
            device: Device::CURRENT,
            layout: &self.layout,
            draft: self.speculator.cache_layout(),
            shares_prompt_ends: self.runner.model.shares_prompt_ends(),
            sequences: statuses(&self.tasks, &self.runner.caches, self.limits.batch_size),
            slots: self.runner.caches.target.slab_slots(),
        }
    }

    fn reuse(&self, input: &PlanInput) -> Reuse<'_> {
        let has_disk = self.prefixes.has_disk();
        let running = input.sequences.iter().map(|status| status.id);
        Reuse {
            layout: &self.layout,
            caches: &self.runner.caches,
            tasks: &self.tasks,
            sources: self.prefixes.memory.ids().chain(running).collect(),
            takes_snapshots: input.layouts(true).any(Layout::needs_snapshots)
                && (self.limits.prefix_cache_bytes > 0 || has_disk),
            has_disk,
        }
    }

    fn apply(&mut self, plan: Plan) -> Result<()> {
        for id in plan.admitted {
            self.task(id).enter(Phase::Admitted);
        }
        for (id, start) in plan.starts {
            self.start_prefill(id, start)?;
        }
        // Only now, since a prompt may have started from one of these.
        for id in plan.preempted {
            self.restart(id, Phase::Waiting);
        }
        for id in plan.undrafted {
            self.runner.drop_draft_model(id, task_mut(&mut self.tasks, id));
        }
        for (id, count) in plan.snapshot_room {
            self.task(id).snapshot_room = count;
            self.runner.caches.thin_snapshots(id, count);
        }
        self.prefixes.memory.shrink_to(&mut self.runner.caches, plan.prefix_cache_bytes);
        let mut arrangement = plan.arrangement;
        let finished = self.prefixes.memory.take_uncompacted();
        arrangement.places.extend(finished.into_iter().map(|id| (id, Place::Compact)));
        self.runner.caches.arrange(arrangement)
    }

    /// Gives a sequence the cached prefix that it starts from.
    fn start_prefill(&mut self, id: SequenceId, start: Start) -> Result<()> {
        let (caches, task) = (&mut self.runner.caches, task_mut(&mut self.tasks, id));
        match start.source {
            // The state is under the sequence's own id if it came from the disk, or with the cache.
            Some(source) if source == id => caches.restore(id, start.reused),
            Some(source) => {
                self.prefixes.memory.touch(source);
                caches.fork(source, id, start.reused)?;
            }
            None => caches.remove(id),
        }
        for sequence in caches.each().map(|cache| cache.sequence(id)) {
            sequence.pins.clone_from(&task.pins);
            if !start.continues {
                sequence.branch_len = task.history_len;
            }
        }
        if !task.has_draft_cache() {
            caches.remove_draft(id);
        }
        task.enter(Phase::Prefilling);
        task.chunking.snapshots = start.snapshots;
        if !task.was_prefilled {
            for sample in samples_of(&self.tasks, id) {
                self.task(sample).events.push_back(Event::Reused(start.reused));
            }
        }
        Ok(())
    }

    /// Has admitted sequences look on the disk for a longer prefix than memory has. A sequence asks
    /// only once it is admitted, so that the plan has memory for what arrives.
    fn ask_disk(&mut self) {
        let is_admitted = |task: &Task| matches!(task.phase(), Phase::Admitted);
        if !self.prefixes.has_disk() || !self.tasks.values().any(is_admitted) {
            return;
        }
        for (id, known) in self.reuse(&self.plan_input()).disk_lookups() {
            let task = task_mut(&mut self.tasks, id);
            let draft = self.speculator.cache_layout().filter(|_| task.has_draft_cache());
            let capacity = self.runner.caches.target.sequence(id).capacity;
            task.disk = self.prefixes.look_up(&task.content, known, capacity, &self.layout, draft);
        }
    }

    /// Takes the disk's replies that have come, and waits for up to `wait` for the first.
    fn receive_from_disk(&mut self, mut wait: Duration) {
        for (&id, task) in &mut self.tasks {
            if matches!(task.disk, DiskLookup::Pending(_))
                && let Some(found) = task.disk.receive(std::mem::take(&mut wait))
                && matches!(task.phase(), Phase::Admitted)
            {
                let draft = self.speculator.cache_layout().filter(|_| task.has_draft_cache());
                found.restore(&mut self.runner.caches, id, &task.content, &self.layout, draft);
            }
        }
    }
}

/// The passes, and what each means for its sequences.
impl Scheduler<'_> {
    fn run(&mut self, pass: &Pass) {
        match pass {
            Pass::Decode(decodes) => {
                let ids = Vec::from_iter(decodes.iter().map(|decode| decode.id));
                self.attempt(&ids, |scheduler| scheduler.decode(decodes));
            }
            Pass::Prefill(chunks) => {
                let chunks = Vec::from_iter(chunks.iter().filter(|chunk| self.is_next(chunk)));
                let ids = Vec::from_iter(chunks.iter().map(|chunk| chunk.id));
                self.attempt(&ids, |scheduler| scheduler.prefill(&chunks));
            }
            Pass::Denoise(id) if !self.tasks.contains_key(id) => {}
            Pass::Denoise(id) => self.attempt(&[*id], |scheduler| Ok(scheduler.denoise(*id)?)),
        }
    }

    /// False if the sequence's previous chunk in this step has failed.
    fn is_next(&self, chunk: &Chunk) -> bool {
        self.tasks.get(&chunk.id).is_some_and(|task| matches!(task.phase(), Phase::Prefilling))
            && self.runner.caches.target.len(chunk.id) == chunk.tokens.start
    }

    /// Runs a pass over `ids`. If it fails, they are isolated, so that only the culprit will end.
    fn attempt(&mut self, ids: &[SequenceId], pass: impl FnOnce(&mut Self) -> Result<(), Failure>) {
        if ids.is_empty() {
            return;
        }
        let lens = Vec::from_iter(ids.iter().map(|&id| self.runner.caches.target.len(id)));
        let Err(failure) = guarded(|| pass(self)) else {
            return;
        };
        // Other hosts have seen nothing of the pass, and their windows must not differ from this one's.
        let is_intact = matches!(failure, Failure::Building(_)) && self.layout.hosts() == 1;
        for (&id, len) in ids.iter().zip(lens) {
            if !(is_intact && self.runner.caches.rewind(id, len)) {
                self.restart(id, Phase::Admitted);
            }
            self.task(id).isolate();
        }
        if let [culprit] = *ids {
            let (Failure::Building(error) | Failure::Evaluating(error)) = failure;
            self.finish(culprit, Some(Err(error)));
        }
    }

    fn prefill(&mut self, chunks: &[&Chunk]) -> Result<(), Failure> {
        for chunk in chunks.iter().filter(|chunk| chunk.takes_snapshot) {
            if let room @ 1.. = self.tasks[&chunk.id].snapshot_room {
                self.runner.caches.each().try_for_each(|cache| cache.add_snapshot(chunk.id))?;
                self.runner.caches.thin_snapshots(chunk.id, room);
            }
        }
        let prefilled = self.runner.prefill(chunks, &mut self.tasks)?;
        for chunk in chunks {
            self.after_chunk(chunk, &prefilled.scores);
        }
        self.speculator.clock.restart();
        for sampled in prefilled.sampled {
            // A pass over several hosts is waited for, so running ahead would hold back the first token.
            let waits = self.layout.hosts() > 1
                || self.tasks[&sampled.id].speculation.is_some()
                || !Optimization::Pipelining.is_on();
            self.advance(sampled, waits)?;
        }
        Ok(())
    }

    /// Reports a chunk. After a prompt's last, the other samples of that prompt get its state.
    fn after_chunk(&mut self, &Chunk { id, ref tokens, .. }: &Chunk, scores: &[Token]) {
        self.record(id);
        let leader = self.task(id);
        // A sequence that lost its state is scored from the start again.
        leader.prompt_scores.truncate(tokens.start);
        leader.prompt_scores.extend_from_slice(scores);
        if tokens.end < leader.len() {
            if !leader.was_prefilled {
                leader.events.push_back(Event::Prefilled(tokens.end));
            }
            return;
        }
        let scores = std::mem::take(&mut leader.prompt_scores);
        for sample in samples_of(&self.tasks, id) {
            self.runner.caches.copy(id, sample);
            let task = self.task(sample);
            if std::mem::take(&mut task.chunking.is_scored) {
                task.events.push_back(Event::Scored(scores.clone()));
            }
            if !std::mem::replace(&mut task.was_prefilled, true) {
                task.events.push_back(Event::Prefilled(tokens.end));
            }
            if tokens.end == task.max_len {
                task.enter(Phase::Finished(Ok(FinishReason::Length)));
            }
        }
    }

    /// Where nothing is drafted, the device starts on the pass before the host waits for the tokens
    /// that the pass takes in. So the device is never idle between two tokens.
    fn decode(&mut self, decodes: &[Decode]) -> Result<(), Failure> {
        let batch = batch_class(&self.tasks);
        let launched = self.runner.launch_decode(decodes, &mut self.tasks)?;
        let launched = launched.map(|pass| {
            (
                self.speculator.clock.launched(batch, pass.draft_rows(), pass.has_network_drafts),
                pass,
            )
        });
        for &Decode { id, .. } in decodes {
            let task = self.task(id);
            task.isolated_passes = task.isolated_passes.saturating_sub(1);
            if let Phase::Decoding(pending) = task.phase() {
                let token = pending.wait()?;
                let ending = task.append(token);
                self.after_tokens(id, ending);
            }
        }
        let Some((shape, launched)) = launched else { return Ok(()) };
        self.speculator.clock.arrived(true);
        let sampled = self.runner.sample_decode(launched, &mut self.tasks)?;
        self.speculator.clock.expect(shape);

        let is_sampled = |id, _: &Task| sampled.iter().any(|one| one.id == id);
        let mut candidates = candidates(&mut self.tasks, is_sampled);
        let waits = self.speculator.is_worth_waiting(&mut candidates, batch)
            || shape.draft_rows > 0
            || !Optimization::Pipelining.is_on();
        for sampled in sampled {
            self.advance(sampled, waits)?;
        }
        if waits {
            self.speculator.clock.arrived(false);
        }
        Ok(())
    }

    /// Moves a sequence on by what a pass sampled for it. Unless the host `waits` for those tokens,
    /// the next pass is queued behind them.
    fn advance(&mut self, sampled: Sampled, waits: bool) -> Result<()> {
        let Sampled { id, tokens, draft, hidden_states } = sampled;
        let task = self.task(id);
        let tokens = match tokens {
            Ok(tokens) => tokens,
            Err(error) => {
                self.finish(id, Some(Err(error)));
                return Ok(());
            }
        };
        if !waits {
            task.enter(Phase::Decoding(tokens[0].clone()));
            self.record(id);
            return Ok(());
        }
        task.enter(Phase::Speculating);
        let known = task.len();
        let ending = task.append_verified(&tokens, &draft)?;
        let (len, appended) = (task.len(), (task.len() - known) as i32);
        if let (Some(states), 1..) = (hidden_states, appended) {
            task.swap_hidden_state(Some(narrow(&states, 1, appended - 1..appended)?));
        }
        // Rejected draft tokens leave the cache. The newest token has not entered it yet.
        if !self.runner.caches.rewind(id, len - 1) {
            self.restart(id, Phase::Admitted);
        }
        self.after_tokens(id, ending);
        Ok(())
    }

    fn after_tokens(&mut self, id: SequenceId, ending: Option<Ending>) {
        self.finish(id, ending);
        self.record(id);
        // LongRoPE rotated every cached key by its short table, which the sequence has just outgrown.
        let task = &self.tasks[&id];
        if !task.is_finished() && self.layout.rope_switch() == Some(task.len() - 1) {
            self.restart(id, Phase::Admitted);
        }
    }

    fn denoise(&mut self, id: SequenceId) -> Result<()> {
        let task = task_mut(&mut self.tasks, id);
        let mut ending = Some(Ok(FinishReason::Length));
        if task.len() < task.max_len {
            let block = self.runner.denoise(id, task)?;
            if !std::mem::replace(&mut task.was_prefilled, true) {
                task.events.push_back(Event::Prefilled(task.prompt_len));
            }
            ending = block.into_iter().find_map(|token| task.append(Ok(Token::unscored(token))));
        }
        self.finish(id, ending);
        Ok(())
    }

    /// Tells the cache which tokens it holds of a sequence, so that later prompts can reuse them.
    fn record(&mut self, id: SequenceId) {
        let Content { tokens, salt, .. } = &self.tasks[&id].content;
        let sequence = self.runner.caches.target.sequence(id);
        let known = sequence.len.min(tokens.len());
        let recorded = &mut sequence.content;
        recorded.tokens.extend(&tokens[recorded.tokens.len().min(known)..known]);
        recorded.salt = *salt;
    }
}

/// Ending and restarting sequences.
impl Scheduler<'_> {
    fn task(&mut self, id: SequenceId) -> &mut Task {
        task_mut(&mut self.tasks, id)
    }

    fn finish(&mut self, id: SequenceId, ending: Option<Ending>) {
        if let Some(ending) = ending {
            self.task(id).enter(Phase::Finished(ending));
        }
    }

    /// Frees a sequence's state, so that it is prefilled again. A pending token is not lost: the same
    /// one is sampled then.
    fn restart(&mut self, id: SequenceId, phase: Phase) {
        self.runner.caches.remove(id);
        let task = self.task(id);
        task.disk = DiskLookup::Unasked;
        task.swap_hidden_state(None);
        task.enter(phase);
    }

    /// Recovers from a failed move of state: empties the prefix cache, and restarts every running
    /// sequence in isolation. The next step then has nothing to move.
    fn start_afresh(&mut self) {
        self.prefixes.memory.shrink_to(&mut self.runner.caches, 0);
        let has_state = |task: &Task| !matches!(task.phase(), Phase::Waiting | Phase::Following(_));
        let running = self.tasks.iter().filter(|(_, task)| has_state(task)).map(|(id, _)| *id);
        for id in Vec::from_iter(running) {
            self.restart(id, Phase::Admitted);
            self.task(id).isolate();
        }
    }

    /// Reports what has happened, and hands the state of finished sequences to the prefix cache.
    fn collect(&mut self, report: Report) {
        let mut finished = Vec::new();
        for (&id, task) in &mut self.tasks {
            task.events.drain(..).for_each(|event| report(id, Update::Event(event)));
            if let Phase::Finished(ending) = task.phase() {
                finished.push((id, ending.clone()));
            }
        }
        if finished.is_empty() {
            return;
        }
        // Only saving to the disk needs to know how much memory is left.
        let held_bytes = if self.prefixes.has_disk() { self.load().cache_bytes } else { 0 };
        let mut kept = Vec::new();
        for (id, ending) in finished {
            let task = self.tasks.remove(&id).expect("the task was just seen");
            if ending.is_err() || !task.is_cacheable {
                self.runner.caches.remove(id);
            } else if id != SequenceId::default() {
                // The default sequence is a `Generation`'s, and stays as it is in its caller's cache.
                kept.push((id, task.history_len));
                if task.speculation.is_some() {
                    self.speculator.history.add(&task.content, task.prompt_len);
                }
            }
            report(id, Update::Finished(ending));
            self.promote_follower(id);
        }
        let Limits { cache_bytes, prefix_cache_bytes, .. } = self.limits;
        let caches = &mut self.runner.caches;
        if self.prefixes.save_to_disk(caches, &kept, held_bytes, cache_bytes).is_err() {
            kept.iter().for_each(|(id, _)| caches.remove(*id));
            return self.start_afresh();
        }
        for (id, _) in kept {
            self.prefixes.memory.keep(caches, id, prefix_cache_bytes.min(cache_bytes));
        }
    }

    /// Has the oldest sample that followed `leader` prefill the prompt in its place.
    fn promote_follower(&mut self, leader: SequenceId) {
        let followers = &samples_of(&self.tasks, leader)[1..];
        for (index, &id) in followers.iter().enumerate() {
            let phase = if index == 0 { Phase::Waiting } else { Phase::Following(followers[0]) };
            self.task(id).enter(phase);
        }
    }
}
