//! What every kind of pass works on, and the steps that they share.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use mlx_rs::{Array, transforms};

use crate::backend::device;
use crate::backend::ops::select_rows;
use crate::generate::caches::Caches;
use crate::generate::draw::Draw;
use crate::generate::task::{Phase, Task, Tasks};
use crate::lora::{LoraRows, LoraRun};
use crate::sampling::Choice;
use crate::{Error, ErrorKind, LanguageModel, Layout, Result, SequenceId};

pub(crate) struct Runner<'a> {
    pub model: &'a dyn LanguageModel,
    pub layout: &'a Layout,
    pub caches: Caches<'a>,
    pub tasks: &'a mut Tasks,
    /// Where to count the operations that decode passes launch.
    pub primitives: Option<&'a mut usize>,
}

/// Why a pass did not end.
pub(super) enum Failure {
    /// While its graph was built, so that the state before it is intact.
    Building(Error),
    Evaluating(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Evaluating(error)
    }
}

/// A token to choose for a task, from one row of a pass's logits.
pub(super) struct Wanted {
    pub id: SequenceId,
    pub row: usize,
    pub choice: Choice,
}

impl Runner<'_> {
    pub fn task(&mut self, id: SequenceId) -> &mut Task {
        self.tasks.get_mut(&id).expect("a plan names only tasks that exist")
    }

    /// The adapters of these sequences, which bring so many rows and want so many of them.
    pub(super) fn lora_rows(
        &self,
        rows: impl Iterator<Item = (SequenceId, usize, usize)> + Clone,
    ) -> LoraRows {
        let adapter = |id| self.tasks[&id].content.adapter;
        let run = |(id, rows, wanted)| LoraRun { adapter: adapter(id), rows, wanted };
        LoraRows::new(rows.map(run))
    }

    /// Frees a sequence's state. No token is lost: the same one is chosen when it is read again.
    pub fn restart(&mut self, id: SequenceId, phase: Phase) {
        self.caches.remove(id);
        self.task(id).restart(phase);
    }

    /// Starts the device on `arrays` and on the state of `ids`, and does not wait.
    pub(super) fn launch<'b>(
        &mut self,
        arrays: impl IntoIterator<Item = &'b Array>,
        ids: &[SequenceId],
    ) -> Result<()> {
        let mut outputs: Vec<&Array> = arrays.into_iter().collect();
        // MLX holds on to every output until all are done. If keys and values were among them, the
        // next pass, which is queued before then, would copy them instead of writing in place.
        outputs.extend(self.caches.target.arrays_beside_logits(ids));
        if let Some(primitives) = &mut self.primitives {
            **primitives += device::pending_operations(&outputs).len();
        }
        Ok(transforms::async_eval(outputs)?)
    }

    /// Chooses what is `wanted`, which is not empty, from `logits`, `[R, V]`, in that order.
    pub(super) fn draw(
        &self,
        logits: &Array,
        wanted: Vec<Wanted>,
        is_scored: bool,
    ) -> Result<Rc<Draw>> {
        let tasks = wanted.iter().map(|one| &self.tasks[&one.id]);
        let top =
            tasks.filter(|task| is_scored && task.logprobs).map(|task| task.top_logprobs).max();
        let kernels = self.tasks[&wanted[0].id].kernels;
        let rows: Vec<i32> = wanted.iter().map(|one| one.row as i32).collect();
        let choices: Vec<Choice> = wanted.into_iter().map(|one| one.choice).collect();
        Draw::new(&select_rows(logits, 0, &rows)?, &choices, top, kernels)
    }

    /// What task `id` wants of `row`, after `guesses`. A task that cannot say has failed.
    pub(super) fn want(&mut self, id: SequenceId, row: usize, guesses: &[u32]) -> Option<Wanted> {
        let task = self.task(id);
        match task.choice(guesses) {
            Ok(choice) => Some(Wanted { id, row, choice }),
            Err(error) => {
                task.fail(error);
                None
            }
        }
    }

    /// Tells the cache what the tokens that it holds were.
    pub(super) fn record(&mut self, id: SequenceId) {
        let tokens = &self.tasks[&id].content.tokens;
        let sequence = self.caches.target.sequence(id);
        let known = sequence.len.min(tokens.len());
        let recorded = &mut sequence.content.tokens;
        recorded.extend(&tokens[recorded.len().min(known)..known]);
    }

    /// A sequence that has just outgrown LongRoPE's short table, with which every cached key was
    /// rotated, is read again.
    pub(super) fn check_rope(&mut self, id: SequenceId) {
        let task = &self.tasks[&id];
        if !task.is_finished() && self.layout.rope_switch() == Some(task.len() - 1) {
            self.restart(id, Phase::Admitted);
        }
    }
}

/// A panic in one request's work, such as in an embedder's own family, must not end the others.
pub(crate) fn guarded<T, E: From<Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Backend, "the model panicked").into()))
}
