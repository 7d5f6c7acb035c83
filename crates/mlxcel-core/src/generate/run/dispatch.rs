//! Runs one pass, and sees that a failure ends only the sequence that caused it.

use super::runner::{Failure, Runner, guarded};
use crate::generate::plan::{Chunk, Pass};
use crate::generate::task::{Method, Phase};
use crate::generate::{Event, FinishReason, Token};
use crate::lora::with_rows;
use crate::{Result, SequenceId};

impl Runner<'_> {
    pub fn run(&mut self, pass: &Pass) {
        match pass {
            Pass::Decode(decodes) => {
                let ids: Vec<_> = decodes.iter().map(|decode| decode.id).collect();
                self.attempt(&ids, |runner| runner.decode(decodes));
            }
            Pass::Prefill(chunks) => {
                let chunks: Vec<&Chunk> =
                    chunks.iter().filter(|chunk| self.is_next(chunk)).collect();
                let ids: Vec<_> = chunks.iter().map(|chunk| chunk.id).collect();
                self.attempt(&ids, |runner| runner.prefill(&chunks));
            }
            Pass::Denoise(id) => self.attempt(&[*id], |runner| Ok(runner.denoise(*id)?)),
        }
    }

    /// False if the sequence's chunk before this one has failed.
    fn is_next(&self, chunk: &Chunk) -> bool {
        self.tasks.get(&chunk.id).is_some_and(|task| matches!(task.phase, Phase::Prefilling))
            && self.caches.target.len(chunk.id) == chunk.tokens.start
    }

    fn attempt(&mut self, ids: &[SequenceId], work: impl FnOnce(&mut Self) -> Result<(), Failure>) {
        if ids.is_empty() {
            return;
        }
        let lens: Vec<usize> = ids.iter().map(|&id| self.caches.target.len(id)).collect();
        let Err(failure) = guarded(|| work(self)) else {
            return;
        };
        // Other hosts have seen nothing of the pass, and their windows must not differ from these.
        let is_intact = matches!(failure, Failure::Building(_)) && self.layout.hosts() == 1;
        for (&id, len) in ids.iter().zip(lens) {
            if !(is_intact && self.caches.rewind(id, len)) {
                self.restart(id, Phase::Admitted);
            }
            self.task(id).isolate();
        }
        if let [culprit] = *ids {
            let (Failure::Building(error) | Failure::Evaluating(error)) = failure;
            self.task(culprit).fail(error);
        }
    }

    fn denoise(&mut self, id: SequenceId) -> Result<()> {
        let known = self.tasks.contains_key(&id).then_some((id, 1, 1));
        let lora = self.lora_rows(known.into_iter());
        let Some(task) = self.tasks.get_mut(&id) else {
            return Ok(());
        };
        if task.len() == task.max_len {
            task.enter(Phase::Finished(Ok(FinishReason::Length)));
        } else if let Method::Diffusion(denoiser) = &mut task.method {
            let block = with_rows(&lora, || {
                denoiser.step(
                    self.model,
                    self.caches.target,
                    id,
                    task.content.adapter,
                    &task.content.tokens,
                    task.max_len,
                )
            })?;
            if !std::mem::replace(&mut task.prompt_is_read, true) {
                task.events.push_back(Event::Prefilled(task.prompt_len));
            }
            for token in block {
                if !task.is_finished() {
                    task.accept(Ok(Token::unscored(token)));
                }
            }
        }
        Ok(())
    }
}
