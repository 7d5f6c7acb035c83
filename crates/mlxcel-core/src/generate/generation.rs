//! One output in a cache of the caller's, with no scheduler.

use super::caches::{Caches, Draft};
use super::plan::{Extras, Start, plan};
use super::reuse::shared_len;
use super::run::Runner;
use super::task::{Phase, Task, Tasks};
use super::{Event, FinishReason, Limits, Options, Request};
use crate::{Cache, LanguageModel, Result, SequenceId};

const ID: SequenceId = SequenceId::new(0);
const ALONE: Limits = Limits { batch_size: 1, cache_bytes: u64::MAX, prefix_cache_bytes: 0 };

/// An output in the making, as an iterator. Dropping it stops the work.
pub struct Generation<'a> {
    model: &'a dyn LanguageModel,
    cache: &'a mut Cache,
    draft: Option<Draft>,
    /// Just one.
    tasks: Tasks,
    cached_tokens: usize,
    failed: bool,
}

impl<'a> Generation<'a> {
    /// Checks the request. It runs as the default sequence of `cache`, and whatever start of
    /// `prompt` an earlier generation left there is not read again.
    pub fn new(
        model: &'a dyn LanguageModel,
        cache: &'a mut Cache,
        prompt: &[u32],
        options: &Options,
    ) -> Result<Self> {
        Self::of(model, cache, Request::new(prompt, options))
    }

    #[doc(hidden)]
    pub fn of(
        model: &'a dyn LanguageModel,
        cache: &'a mut Cache,
        request: Request,
    ) -> Result<Self> {
        let draft = request.draft_model().map(|draft| Draft {
            model: draft.clone(),
            layout: draft.layout().clone(),
            cache: Cache::new(),
        });
        let mut task = Task::new(request, model.layout())?;
        task.phase = Phase::Prefilling;
        let sequence = cache.sequence(ID);
        if !sequence.rewind(shared_len(&task, sequence, model.layout())) {
            sequence.rewind(0);
        }
        let cached_tokens = sequence.len;
        Ok(Self { model, cache, draft, tasks: [(ID, task)].into(), cached_tokens, failed: false })
    }

    /// How many tokens of the prompt were in the cache already.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// Why the output ended, once it has.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        match self.tasks[&ID].phase {
            Phase::Finished(Ok(reason)) => Some(reason),
            _ => None,
        }
    }

    /// Runs the passes of a plan. The caller's cache grows as it would by hand.
    fn advance(&mut self) {
        let mut runner = Runner {
            model: self.model,
            layout: self.model.layout(),
            caches: Caches { target: self.cache, draft: self.draft.as_mut() },
            tasks: &mut self.tasks,
            primitives: None,
        };
        let plan = plan(&runner.snapshot(ALONE, Extras::default()), &|_, _| Some(Start::default()));
        if !plan.starts.is_empty() {
            runner.task(ID).enter(Phase::Prefilling);
        }
        // One pass at a time, so that the caller can stop after any.
        runner.run(&plan.passes[0]);
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let task = self.tasks.get_mut(&ID)?;
            match (task.events.pop_front(), &task.phase) {
                (Some(event), _) => return Some(Ok(event)),
                (None, Phase::Finished(Err(error))) if !self.failed => {
                    self.failed = true;
                    self.cache.remove(ID);
                    return Some(Err(error.clone()));
                }
                (None, Phase::Finished(_)) => return None,
                (None, _) => self.advance(),
            }
        }
    }
}
