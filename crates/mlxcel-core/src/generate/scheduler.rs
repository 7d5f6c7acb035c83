//! Continuous batching: sequences join and leave between steps.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::prefix_cache::PrefixCache;
use super::task::Match;
use super::task::{Request, Task};
use super::{Event, FinishReason, Limits, decode};
use crate::{Cache, Error, ErrorKind, LanguageModel, Layout, Result, SequenceId};

/// The tokens of output that a sequence must have memory for when it starts. One that outgrows
/// the budget later pushes the youngest sequences back into the queue.
const HEADROOM: usize = 256;

/// What the scheduler holds.
#[derive(Clone, Copy, Debug, Default)]
#[doc(hidden)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    /// All that its caches hold, the prefix cache included.
    pub cache_bytes: u64,
    pub prefix_cache_bytes: u64,
}

/// News of one sequence. The last is `Finished`.
#[derive(Debug)]
#[doc(hidden)]
pub enum Update {
    Event(Event),
    Finished(Result<FinishReason>),
}

/// A sequence, and the other samples of its prompt until that has been read.
struct Group {
    leader: Task,
    siblings: Vec<Task>,
    /// Whether it has looked for a cached prefix since it was admitted.
    has_started: bool,
    /// Set after a shared forward pass failed, to find out whose fault that was.
    is_isolated: bool,
}

impl Group {
    fn new(leader: Task, siblings: Vec<Task>) -> Self {
        Self { leader, siblings, has_started: false, is_isolated: false }
    }

    fn size(&self) -> usize {
        1 + self.siblings.len()
    }

    /// The memory of the group after `ahead` more tokens.
    fn bytes(&self, layout: &Layout, ahead: usize) -> u64 {
        let len = self.leader.max_len.min(self.leader.tokens.len() + ahead);
        layout.cache_bytes(len).saturating_mul(self.size() as u64)
    }
}

/// Runs many requests on one model, which every call must pass.
#[doc(hidden)]
pub struct Scheduler {
    limits: Limits,
    cache: Cache,
    prefixes: PrefixCache,
    waiting: VecDeque<Group>,
    /// The oldest first.
    running: Vec<Group>,
    last_id: u64,
}

#[doc(hidden)]
impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            cache: Cache::new(),
            prefixes: PrefixCache::default(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            last_id: 0,
        }
    }

    /// Replaces [`Limits::cache_bytes`], for later submissions and from the next step on. A step
    /// with nothing to run still shrinks the prefix cache. One sequence always runs, to the length
    /// that the budget allowed when it was submitted.
    pub fn set_cache_budget(&mut self, bytes: u64) {
        self.limits.cache_bytes = bytes;
    }

    pub fn load(&self) -> Load {
        let running = self.running.iter().filter_map(|group| self.cache.get(group.leader.id));
        Load {
            running: self.running.iter().map(Group::size).sum(),
            waiting: self.waiting.iter().map(Group::size).sum(),
            cache_bytes: running.map(|sequence| sequence.bytes()).sum::<u64>()
                + self.prefixes.bytes(),
            prefix_cache_bytes: self.prefixes.bytes(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Queues `samples`, which differ only in their seeds and so share one prefill.
    pub fn submit(
        &mut self,
        model: &dyn LanguageModel,
        samples: Vec<Request>,
    ) -> Result<Vec<SequenceId>> {
        let (layout, budget) = (model.layout(), self.limits.cache_bytes);
        let mut tasks = Vec::new();
        for request in samples {
            let mut task = Task::new(self.new_id(), request, layout)?;
            let needed = layout.cache_bytes(task.max_len.min(task.prompt_len + 1));
            if needed > budget {
                return Err(Error::new(
                    ErrorKind::OutOfMemory,
                    format!(
                        "the prompt's {} tokens need {needed} bytes of cache, but the memory limit \
                         leaves {budget}",
                        task.prompt_len
                    ),
                ));
            }
            // An answer ends where the budget does, as it would at a full context.
            task.max_len = task.max_len.min(layout.tokens_within(budget));
            tasks.push(task);
        }
        let ids = tasks.iter().map(|task| task.id).collect();
        while !tasks.is_empty() {
            let each = layout.cache_bytes(tasks[0].max_len.min(tasks[0].prompt_len + HEADROOM));
            // Samples that do not fit at once take turns, and share their prompt through the prefix cache.
            let together =
                if layout.diffusion().is_some() { 1 } else { (budget / each.max(1)).max(1) };
            let mut group: Vec<Task> =
                tasks.drain(..together.min(tasks.len() as u64) as usize).collect();
            self.waiting.push_back(Group::new(group.remove(0), group));
        }
        Ok(ids)
    }

    /// Ends a sequence before the next step does any work for it.
    pub fn cancel(&mut self, id: SequenceId) {
        let groups = self.running.iter_mut().chain(&mut self.waiting);
        let mut tasks =
            groups.flat_map(|group| [&mut group.leader].into_iter().chain(&mut group.siblings));
        if let Some(task) = tasks.find(|task| task.id == id) {
            task.outcome.get_or_insert(Ok(FinishReason::Cancelled));
        }
    }

    /// A token for every sequence that is decoding, then a chunk's worth of prompts.
    pub fn step(&mut self, model: &dyn LanguageModel, report: &mut dyn FnMut(SequenceId, Update)) {
        self.collect(report);
        self.decode(model);
        self.collect(report);
        self.admit(model.layout());
        self.prefill(model, report);
        self.collect(report);
        self.fit_in_memory(model.layout());
    }

    fn new_id(&mut self) -> SequenceId {
        self.last_id += 1;
        SequenceId::new(self.last_id)
    }

    fn reserved_bytes(&self, layout: &Layout, ahead: usize) -> u64 {
        self.running.iter().map(|group| group.bytes(layout, ahead)).fold(0, u64::saturating_add)
    }

    fn admit(&mut self, layout: &Layout) {
        let batch_size = if layout.diffusion().is_some() { 1 } else { self.limits.batch_size };
        while let Some(next) = self.waiting.front() {
            let size = self.running.iter().map(Group::size).sum::<usize>() + next.size();
            let bytes =
                self.reserved_bytes(layout, HEADROOM).saturating_add(next.bytes(layout, HEADROOM));
            if !self.running.is_empty() && (size > batch_size || bytes > self.limits.cache_bytes) {
                return;
            }
            self.running.extend(self.waiting.pop_front());
        }
    }

    fn fit_in_memory(&mut self, layout: &Layout) {
        let budget = self.limits.cache_bytes;
        while self.running.len() > 1
            && self.reserved_bytes(layout, 1) > budget
            && let Some(mut youngest) = self.running.pop()
        {
            youngest.leader.evict(&mut self.cache);
            youngest.has_started = false;
            self.waiting.push_front(youngest);
        }
        let spare = budget.saturating_sub(self.reserved_bytes(layout, 1));
        self.prefixes.shrink_to(&mut self.cache, spare.min(self.limits.prefix_cache_bytes));
    }

    fn decode(&mut self, model: &dyn LanguageModel) {
        let (cache, mut shared) = (&mut self.cache, Vec::new());
        for Group { leader: task, is_isolated, .. } in &mut self.running {
            let alone = match (task.is_decoding(), *is_isolated) {
                (true, false) => {
                    shared.push(task);
                    continue;
                }
                (true, true) => guarded(|| decode::step(model, cache, &mut [&mut *task])),
                _ if task.is_speculating(cache) => {
                    guarded(|| task.advance_alone(model, cache, &mut []))
                }
                _ => Ok(()),
            };
            if let Err(error) = alone {
                task.outcome = Some(Err(error));
            }
        }
        if !shared.is_empty() && guarded(|| decode::step(model, cache, &mut shared)).is_err() {
            let failed: Vec<SequenceId> = shared.iter().map(|task| task.id).collect();
            for group in self.running.iter_mut().filter(|group| failed.contains(&group.leader.id)) {
                group.leader.evict(cache);
                group.is_isolated = true;
            }
        }
    }

    /// Reads the oldest prompts, until a chunk's worth of tokens is done or one is left unfinished.
    fn prefill(&mut self, model: &dyn LanguageModel, report: &mut dyn FnMut(SequenceId, Update)) {
        let (layout, mut read, mut place) = (model.layout(), 0, 0);
        while let Some(Group { leader, has_started, .. }) = self.running.get(place) {
            place += 1;
            if leader.is_decoding()
                || leader.outcome.is_some()
                || leader.is_speculating(&self.cache)
            {
                continue;
            }
            if !has_started {
                self.start(place - 1, layout);
            }
            let Group { leader, siblings, .. } = &mut self.running[place - 1];
            for task in siblings.iter_mut().chain([&mut *leader]) {
                task.events.drain(..).for_each(|event| report(task.id, Update::Event(event)));
            }
            let (id, before) = (leader.id, self.cache.len(leader.id));
            if let Err(error) = guarded(|| leader.advance_alone(model, &mut self.cache, siblings)) {
                leader.outcome = Some(Err(error));
                continue;
            }
            let len = self.cache.len(id);
            read += len.saturating_sub(before);
            let (is_read, is_pause) =
                (len == leader.tokens.len(), leader.prefill.pauses.contains(&len));
            let is_enough = read >= leader.prefill.step_size() || layout.diffusion().is_some();
            if is_read {
                let started = |task| Group { has_started: true, ..Group::new(task, Vec::new()) };
                let siblings: Vec<Group> = siblings.drain(..).map(started).collect();
                self.running.splice(place..place, siblings);
            } else {
                place -= 1;
            }
            if is_pause {
                let snapshot = self.new_id();
                self.cache.copy(id, snapshot);
                self.prefixes.keep(&mut self.cache, snapshot);
            }
            if is_enough {
                return;
            }
        }
    }

    /// Starts a sequence from the longest prefix that any other has, finished or not.
    fn start(&mut self, place: usize, layout: &Layout) {
        let task = &self.running[place].leader;
        let sources = self.prefixes.ids().chain(self.running.iter().map(|group| group.leader.id));
        let matches: Vec<(SequenceId, Match)> = sources
            .filter_map(|id| Some((id, task.matches(self.cache.get(id)?, layout))))
            .collect();
        let Group { leader: task, siblings, has_started, .. } = &mut self.running[place];
        *has_started = true;
        if let Some(&(source, Match { usable: usable @ 1.., .. })) =
            matches.iter().max_by_key(|(_, found)| found.usable)
        {
            self.cache.copy(source, task.id);
            self.cache.sequence(task.id).rewind(usable);
            self.prefixes.touch(source);
        }
        if task.tokens.len() > task.prompt_len {
            return;
        }
        let reused = Event::Reused(self.cache.len(task.id));
        siblings.iter_mut().for_each(|sibling| sibling.events.push_back(reused.clone()));
        task.events.push_back(reused);
        // State that cannot rewind is kept where a later prompt is likely to leave this one: where
        // this one left an earlier one, and before its last token.
        if layout.forgets() && self.limits.prefix_cache_bytes > 0 {
            let fork = matches.iter().map(|(_, found)| found.shared).max();
            task.prefill.pauses = fork.into_iter().chain([task.prompt_len - 1]).collect();
        }
    }

    /// Reports what has happened, and lets finished sequences go.
    fn collect(&mut self, report: &mut dyn FnMut(SequenceId, Update)) {
        let (cache, prefixes) = (&mut self.cache, &mut self.prefixes);
        let mut goes_on = |task: &mut Task| {
            task.events.drain(..).for_each(|event| report(task.id, Update::Event(event)));
            let Some(outcome) = task.outcome.take() else {
                return true;
            };
            if outcome.is_ok() {
                prefixes.keep(cache, task.id)
            } else {
                cache.remove(task.id)
            }
            report(task.id, Update::Finished(outcome));
            false
        };
        let mut remains = |group: &mut Group| {
            group.siblings.retain_mut(&mut goes_on);
            if goes_on(&mut group.leader) {
                return true;
            }
            let Some(heir) = group.siblings.pop() else {
                return false;
            };
            (group.leader, group.has_started) = (heir, false);
            true
        };
        self.running.retain_mut(&mut remains);
        self.waiting.retain_mut(remains);
    }
}

/// A panic in one request's work, such as in an embedder's own family, must not end the others.
fn guarded(work: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Backend, "the model panicked")))
}
