//! The model as the first host's scheduler sees it: its own stage, and then all the others.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::Array;

use super::Link;
use super::message::Message;
use super::pass::Pass;
use crate::cache::{Journal, MAX_LEN};
use crate::{Error, ErrorKind, LanguageModel, Layout, PipelineStage, Result, Step};

/// A model whose later layers run on other hosts. Those hosts follow one scheduler's cache, so only
/// that scheduler may run the pipeline.
pub struct Pipeline {
    first_stage: Rc<dyn LanguageModel>,
    stage: PipelineStage,
    layout: Layout,
    link: Arc<dyn Link>,
    pub(crate) journal: Journal,
    /// Passes that have not come back from the last host.
    in_flight: Cell<usize>,
}

impl Pipeline {
    /// `first_stage` is the model as it was loaded for `stage`.
    pub fn new(
        first_stage: Rc<dyn LanguageModel>,
        stage: PipelineStage,
        link: Arc<dyn Link>,
    ) -> Self {
        let layout = first_stage.layout().clone().with_hosts(stage.hosts);
        Self {
            first_stage,
            stage,
            layout,
            link,
            journal: Journal::default(),
            in_flight: Cell::new(0),
        }
    }

    /// Sends the cache's edits, when no pass may come to take them along.
    pub fn flush(&self) -> Result<()> {
        let edits = self.journal.take();
        if edits.is_empty() {
            return Ok(());
        }
        self.link.send(Message { edits, pass: None }.encode([])?)
    }

    fn send(&self, pass: Pass, step: &Step) -> Result<()> {
        let message = Message { edits: self.journal.take(), pass: Some(pass) };
        let bytes = message.encode(step.state_arrays());
        if bytes.is_err() {
            message.edits.into_iter().for_each(|edit| self.journal.push(edit));
        }
        self.link.send(bytes?)?;
        self.in_flight.update(|passes| passes + 1);
        Ok(())
    }

    /// Waits for the oldest pass that is in flight.
    fn receive(&self) -> Result<Pass> {
        let bytes = self.link.receive()?.ok_or_else(wrong_answer)?;
        self.in_flight.update(|passes| passes - 1);
        Message::decode(&bytes, MAX_LEN)?.pass.ok_or_else(wrong_answer)
    }
}

impl LanguageModel for Pipeline {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.first_stage.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        let hidden = self.first_stage.hidden_states(embeddings, step)?;
        let pass = Pass::leaving(&self.stage, step, &hidden)?;
        let shape = pass.shape.clone();
        self.send(pass, step)?;

        // A chunk that needs no logits is not waited for, so that the next chunk can follow it.
        let may_stay = if shape.needs_logits() { 1 } else { self.stage.hosts };
        while self.in_flight.get() > may_stay {
            self.receive()?;
        }
        if !shape.needs_logits() {
            return shape.filler();
        }
        let answer = self.receive()?;
        // The widths may differ, since some families have several residual streams between their layers.
        if answer.shape.segments != shape.segments || !answer.shape.is_narrowed {
            return Err(wrong_answer());
        }
        answer.rows()
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.first_stage.head(hidden)
    }

    fn shares_prompt_ends(&self) -> bool {
        true
    }
}

fn wrong_answer() -> Error {
    Error::new(ErrorKind::Backend, "the last host did not answer with the pass that was sent")
}
