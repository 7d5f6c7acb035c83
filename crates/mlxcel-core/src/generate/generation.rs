//! One output as an iterator: a scheduler with one request, in a cache of the caller's.

use std::collections::VecDeque;

use super::{Event, FinishReason, Options, Request, Scheduler, SchedulerConfig, Update};
use crate::{Cache, LanguageModel, Result};

/// An output in the making, as an iterator. Dropping it stops the work.
pub struct Generation<'a> {
    scheduler: Scheduler<'a>,
    /// Empty until the scheduler gives its contents back, on drop.
    cache: &'a mut Cache,
    updates: VecDeque<Update>,
    finish_reason: Option<FinishReason>,
}

impl<'a> Generation<'a> {
    /// Checks the request. It runs as the default sequence of `cache`, and reuses whatever start of
    /// `prompt` an earlier generation left there.
    pub fn new(
        model: &'a dyn LanguageModel,
        cache: &'a mut Cache,
        prompt: &[u32],
        options: &Options,
    ) -> Result<Self> {
        Self::with_config(model, cache, Request::new(prompt, options), SchedulerConfig::default())
    }

    /// Like [`Self::new`], for any request and any settings of the scheduler.
    pub fn with_config(
        model: &'a dyn LanguageModel,
        cache: &'a mut Cache,
        request: Request,
        config: SchedulerConfig,
    ) -> Result<Self> {
        let scheduler = Scheduler::new(model, config)?.with_callers_cache(std::mem::take(cache));
        let mut generation =
            Self { scheduler, cache, updates: VecDeque::new(), finish_reason: None };
        generation.scheduler.submit(&request, 1)?;
        Ok(generation)
    }

    /// Why the output ended, once the iterator has.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish_reason
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.updates.is_empty() && !self.scheduler.is_idle() {
            self.scheduler.step(&mut |_, update| self.updates.push_back(update));
        }
        match self.updates.pop_front()? {
            Update::Event(event) => Some(Ok(event)),
            Update::Finished(Err(error)) => Some(Err(error)),
            Update::Finished(Ok(reason)) => {
                self.finish_reason = Some(reason);
                None
            }
        }
    }
}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        *self.cache = self.scheduler.take_cache();
    }
}
