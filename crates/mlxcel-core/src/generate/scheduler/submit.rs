//! From requests to tasks that wait.

use std::rc::Rc;

use super::Scheduler;
use crate::generate::Request;
use crate::generate::caches::Draft;
use crate::generate::plan::samples_within;
use crate::generate::run::measured_layout;
use crate::generate::task::{Phase, Task};
use crate::{Cache, Error, ErrorKind, LanguageModel, Result, SequenceId};

impl Scheduler {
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
                [self.limits.cache_bytes, self.scratch_bytes],
                &self.layout,
                draft,
                [tasks[0].len(), tasks[0].max_len],
                tasks[0].decoding(),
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
}
