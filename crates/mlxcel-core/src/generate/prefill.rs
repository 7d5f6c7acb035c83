//! Reads a prompt a chunk at a time, computing logits only where someone will read them.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::Array;

use super::choice::Pending;
use super::{Options, Token};
use crate::cache::ImageSpan;
use crate::kernels::Kernels;
use crate::model::{last_logits, wanted_hidden_states};
use crate::ops::{cast, narrow, overwrite, token_row};
use crate::{Cache, Error, LanguageModel, Result, SequenceId};

/// Rows that go through the head at once when a prompt is scored.
const SCORED_ROWS: usize = 64;

/// An image, or one tile of it, whose features replace a run of placeholder tokens.
#[derive(Clone)]
#[doc(hidden)]
pub struct PlacedImage {
    pub span: ImageSpan,
    /// `[1 + K, positions, D]`: the embeddings, then any features for the early layers. Called only
    /// if a position is not in the cache.
    pub features: Rc<dyn Fn() -> Result<Array>>,
}

pub(super) struct Prefill {
    /// Positions at which a chunk should end, so that the state there can be kept.
    pub pauses: Vec<usize>,
    step_size: usize,
    images: Vec<PlacedImage>,
    /// The prompt's tokens from the second on, while they are being scored.
    scores: Option<Vec<Token>>,
    top_logprobs: usize,
    kernels: &'static dyn Kernels,
}

impl Prefill {
    pub fn new(options: &Options, images: Vec<PlacedImage>) -> Self {
        Self {
            pauses: Vec::new(),
            step_size: options.step_size(),
            images,
            scores: options.prompt_logprobs.then(Vec::new),
            top_logprobs: options.top_logprobs,
            kernels: options.kernels.kernels(),
        }
    }

    pub fn step_size(&self) -> usize {
        self.step_size
    }

    pub fn is_scoring(&self) -> bool {
        self.scores.is_some()
    }

    pub fn take_scores(&mut self) -> Option<Vec<Token>> {
        self.scores.take()
    }

    pub fn spans(&self) -> Vec<ImageSpan> {
        self.images.iter().map(|image| image.span.clone()).collect()
    }

    /// Reads the next chunk of `prompt`. The last one returns the logits of the next token, if they
    /// are wanted; otherwise no head runs, and the caller evaluates only the cache.
    pub fn read_chunk(
        &mut self,
        model: &dyn LanguageModel,
        cache: &mut Cache,
        id: SequenceId,
        prompt: &[u32],
        wants_logits: bool,
    ) -> Result<Option<Array>> {
        let chunk = self.next_chunk(cache.len(id), prompt.len());
        let (ids, length) = (token_row(&prompt[chunk.clone()]), chunk.len());
        let embeddings = self.embed_with_images(model, &ids, &chunk)?;
        cache.expect_len(id, prompt.len());
        cache.sequence(id).content.images = self.spans();

        let targets = &prompt[chunk.start + 1..prompt.len().min(chunk.end + 1)];
        let scores = self.scores.as_mut().filter(|_| !targets.is_empty());
        let wants_logits = wants_logits && chunk.end == prompt.len();
        if wants_logits && scores.is_none() {
            return last_logits(model, &ids, embeddings.as_ref(), cache, id).map(Some);
        }
        let embeddings = embeddings.map_or_else(|| model.embed(&ids), Ok)?;
        let first_wanted = if scores.is_some() { 0 } else { length - 1 };
        let hidden = wanted_hidden_states(
            model,
            &embeddings,
            &mut cache.step(id, &embeddings, first_wanted..length)?,
        )?;
        let head = |first: usize, count: usize| {
            model.head(&narrow(&hidden, 1, first as i32..(first + count) as i32)?)
        };
        if let Some(scores) = scores {
            // A sequence that lost its state is scored from the start again.
            scores.truncate(chunk.start);
            for (slice, targets) in targets.chunks(SCORED_ROWS).enumerate() {
                let logits = head(slice * SCORED_ROWS, targets.len())?.squeeze_axes(&[0])?;
                scores.extend(
                    Pending::scored(token_row(targets), &logits, self.top_logprobs, self.kernels)?
                        .read()?,
                );
            }
        }
        wants_logits.then(|| head(length - 1, 1)).transpose()
    }

    fn both_ways(&self) -> impl Iterator<Item = Range<usize>> {
        self.images
            .iter()
            .filter(|image| image.span.both_ways)
            .map(|image| image.span.positions.clone())
    }

    fn next_chunk(&self, start: usize, len: usize) -> Range<usize> {
        // Scoring reads every row but the last, which then goes through an entry point on its own.
        let pauses = self.pauses.iter().copied().chain(self.is_scoring().then_some(len - 1));
        let end = pauses
            .filter(|&pause| pause > start)
            .fold(len.min(start.saturating_add(self.step_size)), usize::min);
        let split = self.both_ways().find(|run| run.start < end && end < run.end);
        start..split.map_or(end, |run| run.end)
    }

    /// `None` if the chunk holds no part of an image.
    fn embed_with_images(
        &self,
        model: &dyn LanguageModel,
        ids: &Array,
        chunk: &Range<usize>,
    ) -> Result<Option<Array>> {
        let mut embeddings = None;
        for PlacedImage { span: ImageSpan { positions, .. }, features } in &self.images {
            let shared = positions.start.max(chunk.start)..positions.end.min(chunk.end);
            if shared.is_empty() {
                continue;
            }
            let (text, features) =
                (embeddings.take().map_or_else(|| model.embed(ids), Ok)?, features()?);
            let expected = [1, positions.len() as i32, text.dim(-1)];
            if features.shape() != expected {
                return Err(Error::model(format!(
                    "the image encoder returned shape {:?}, but the prompt has room for {expected:?}",
                    features.shape()
                )));
            }
            let within = |position: usize| (position - positions.start) as i32;
            let rows = cast(
                &narrow(&features, 1, within(shared.start)..within(shared.end))?,
                text.dtype(),
            )?;
            embeddings = Some(overwrite(&text, 1, (shared.start - chunk.start) as i32, &rows)?);
        }
        Ok(embeddings)
    }
}
