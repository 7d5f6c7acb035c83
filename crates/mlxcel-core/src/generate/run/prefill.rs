//! One pass over chunks of prompts, computing logits only where someone will read them.

use mlx_rs::{Array, transforms};

use super::runner::{Failure, Runner, Wanted, guarded};
use super::{forward, images};
use crate::backend::ops::{join, narrow, select_rows, token_row};
use crate::cache::Input;
use crate::generate::draw::{Scores, broken_logits, ranks};
use crate::generate::plan::Chunk;
use crate::generate::task::Phase;
use crate::generate::{Event, FinishReason};
use crate::lora::with_rows;
use crate::model::last_logits;
use crate::{Result, SequenceId};

/// Rows that go through the head at once when a prompt is scored.
const SCORED_ROWS: usize = 64;

impl Runner<'_> {
    pub(super) fn prefill(&mut self, chunks: &[&Chunk]) -> Result<(), Failure> {
        for chunk in chunks {
            self.prepare(chunk)?;
        }
        let logits = guarded(|| self.read(chunks)).map_err(Failure::Building)?;

        let mut wanted: Vec<Wanted> = Vec::new();
        let sampled: Vec<_> = chunks.iter().filter(|chunk| self.wants_logits(chunk)).collect();
        for (row, chunk) in sampled.into_iter().enumerate() {
            for id in self.samples(chunk.id) {
                wanted.extend(self.want(id, row, &[]));
            }
        }
        let choosers: Vec<SequenceId> = wanted.iter().map(|one| one.id).collect();
        let logits = logits.filter(|_| !wanted.is_empty());
        let draw = logits.map(|logits| self.draw(&logits, wanted, true)).transpose()?;
        // Waiting bounds the memory in flight, and lets the caller time or stop the prefill.
        let sequences = chunks.iter().flat_map(|chunk| self.caches.sequences(chunk.id));
        let states = sequences.flat_map(|sequence| sequence.arrays());
        transforms::eval(states.chain(draw.iter().flat_map(|draw| draw.arrays())))
            .map_err(crate::Error::from)?;

        for chunk in chunks {
            self.catch_up(chunk.id, chunk.tokens.end)?;
        }
        for chunk in chunks {
            self.report(chunk);
        }
        if let Some(draw) = draw {
            for (row, id) in choosers.into_iter().enumerate() {
                // Over several hosts a pass is waited for, and would hold back the first token.
                if self.layout.hosts() > 1 {
                    self.take_up_now(id, &[draw.row(row)], &[])?;
                } else {
                    self.take_up(id, &[draw.row(row)], &[])?;
                }
            }
        }
        Ok(())
    }

    /// `leader`, and the other samples of its prompt.
    pub fn samples(&self, leader: SequenceId) -> Vec<SequenceId> {
        let followers = self
            .tasks
            .iter()
            .filter(|(_, task)| matches!(task.phase, Phase::Following(own) if own == leader));
        [leader].into_iter().chain(followers.map(|(id, _)| *id)).collect()
    }

    fn wants_logits(&self, chunk: &Chunk) -> bool {
        let task = &self.tasks[&chunk.id];
        chunk.tokens.end == task.len() && task.len() < task.max_len
    }

    fn prepare(&mut self, chunk: &Chunk) -> Result<()> {
        let task = &self.tasks[&chunk.id];
        let sequence = self.caches.target.sequence(chunk.id);
        sequence.expected_len = task.len();
        sequence.keeps_hidden = task.guesses_from_hidden();
        sequence.content.images.clone_from(&task.content.images);
        sequence.content.adapter = task.content.adapter;
        sequence.content.salt = task.content.salt;
        if chunk.snapshot && task.snapshot_room > 0 {
            self.caches.each().try_for_each(|cache| cache.add_snapshot(chunk.id))?;
            self.caches.thin_snapshots(chunk.id, task.snapshot_room);
        }
        Ok(())
    }

    /// Returns a row of logits for each chunk that wants one. If none does, no head runs.
    fn read(&mut self, chunks: &[&Chunk]) -> Result<Option<Array>> {
        let own = |chunk: &&Chunk| &self.tasks[&chunk.id].content.tokens[chunk.tokens.clone()];
        let ids = token_row(&Vec::from_iter(chunks.iter().flat_map(own).copied()));
        let lora = self.lora_rows(chunks.iter().map(|chunk| (chunk.id, chunk.tokens.len(), 1)));
        let embeddings = self.embed_with_images(chunks)?;
        if let [chunk] = chunks {
            let task = &self.tasks[&chunk.id];
            if task.prompt.is_scored && chunk.tokens.start + 1 < task.len() {
                return with_rows(&lora, || self.score(chunk, &ids, embeddings));
            }
            if self.wants_logits(chunk) {
                let logits = with_rows(&lora, || {
                    last_logits(self.model, &ids, embeddings.as_ref(), self.caches.target, chunk.id)
                })?;
                return Ok(Some(logits.squeeze_axes(&[0])?));
            }
        }
        let input = |chunk: &&Chunk| {
            let is_read = self.wants_logits(chunk);
            (chunk.id, Input { is_read, ..Input::last_of(chunk.tokens.len()) })
        };
        let inputs = chunks.iter().map(input).collect();
        let hidden = with_rows(&lora, || {
            forward::hidden_states(self.model, self.caches.target, inputs, &ids, embeddings)
        })?;
        let rows = (0..).zip(chunks).filter(|(_, chunk)| self.wants_logits(chunk));
        let rows: Vec<i32> = rows.map(|(row, _)| row).collect();
        if rows.is_empty() {
            return Ok(None);
        }
        let lora = self.lora_rows(rows.iter().map(|&row| (chunks[row as usize].id, 1, 1)));
        with_rows(&lora, || forward::head(self.model, &select_rows(&hidden, 1, &rows)?)).map(Some)
    }

    /// `None` if no chunk holds any part of an image.
    fn embed_with_images(&mut self, chunks: &[&Chunk]) -> Result<Option<Array>> {
        let has_image = |chunk: &&Chunk| {
            images::within(&self.tasks[&chunk.id].images, &chunk.tokens).next().is_some()
        };
        if !chunks.iter().any(has_image) {
            return Ok(None);
        }
        let mut parts = Vec::new();
        for Chunk { id, tokens, .. } in chunks {
            let task = &self.tasks[id];
            let lora = self.lora_rows([(*id, tokens.len(), tokens.len())].into_iter());
            let text = with_rows(&lora, || {
                self.model.embed(&token_row(&task.content.tokens[tokens.clone()]))
            })?;
            let (embeddings, extra_inputs) = images::embed(&task.images, tokens, text)?;
            self.caches.target.sequence(*id).extra_inputs = extra_inputs;
            parts.push(embeddings);
        }
        join(&parts, 1).map(Some)
    }

    /// Sends every row of a chunk through the head, a slice at a time.
    fn score(
        &mut self,
        chunk: &Chunk,
        ids: &Array,
        embeddings: Option<Array>,
    ) -> Result<Option<Array>> {
        let model = self.model;
        let length = chunk.tokens.len();
        let inputs = vec![(chunk.id, Input::new(length, 0..length))];
        let hidden = forward::hidden_states(model, self.caches.target, inputs, ids, embeddings)?;
        let head = |first: usize, count: usize| {
            forward::head(model, &narrow(&hidden, 1, first as i32..(first + count) as i32)?)
        };

        let task = self.task(chunk.id);
        // A sequence that lost its state is scored from the start again.
        task.prompt_scores.truncate(chunk.tokens.start);
        let targets =
            &task.content.tokens[chunk.tokens.start + 1..task.len().min(chunk.tokens.end + 1)];
        for (slice, targets) in targets.chunks(SCORED_ROWS).enumerate() {
            let logits = head(slice * SCORED_ROWS, targets.len())?;
            let ids = token_row(targets);
            let top = task.prompt_top_logprobs.unwrap_or(task.top_logprobs);
            let mut scores = Scores::new(&ids, &logits, top, task.kernels)?.read()?;
            if scores.iter().any(|token| token.logprob.is_some_and(f32::is_nan)) {
                return Err(broken_logits());
            }
            if task.prompt_top_logprobs.is_some() {
                for (token, rank) in scores.iter_mut().zip(ranks(&ids, &logits)?) {
                    token.rank = Some(rank);
                }
            }
            task.prompt_scores.extend(scores);
        }
        self.wants_logits(chunk).then(|| head(length - 1, 1)).transpose()
    }

    /// Notes a chunk as read. After the last, the other samples of the prompt get its state.
    fn report(&mut self, chunk: &Chunk) {
        self.record(chunk.id);
        let end = chunk.tokens.end;
        let leader = self.task(chunk.id);
        if end < leader.len() {
            if !leader.prompt_is_read {
                leader.events.push_back(Event::Prefilled(end));
            }
            return;
        }
        let scores = std::mem::take(&mut leader.prompt_scores);
        for id in self.samples(chunk.id) {
            self.caches.copy(chunk.id, id);
            let task = self.task(id);
            if std::mem::take(&mut task.prompt.is_scored) {
                task.events.push_back(Event::Scored(scores.clone()));
            }
            if !std::mem::replace(&mut task.prompt_is_read, true) {
                task.events.push_back(Event::Prefilled(end));
            }
            if end == task.max_len {
                task.enter(Phase::Finished(Ok(FinishReason::Length)));
            }
        }
    }
}
