//! The one function that every forward pass of the engine goes through.

use std::borrow::Cow;

use mlx_rs::Array;

use crate::backend::ops::{cast, join, overwrite, select_rows};
use crate::cache::{Cache, SequenceId, zeros};
use crate::lora::{self, LoraRows, LoraRun};
use crate::model::{LanguageModel, wanted_hidden_states};
use crate::step::{Batch, ImageFeatures, Segment, Step};
use crate::{Error, Result};

/// What a forward pass yields. Nothing has been evaluated yet.
pub struct Output {
    /// `[B, rows, V]` for each call of the head. There are none if no row needs logits.
    pub(crate) logit_slices: Vec<Array>,
    /// `[B, wanted rows, D]`, if the batch asked for them.
    pub(crate) hidden_states: Option<Array>,
    /// `[B, H, rows, D]` for each cross-attention layer, if the batch asked for them.
    pub cross_queries: Vec<Array>,
}

impl Output {
    /// `[B, R, V]`, for the `R` rows that need logits.
    pub fn logits(&self) -> Result<Array> {
        join(&self.logit_slices, 1)
    }

    pub(crate) fn hidden_states(&self) -> Result<&Array> {
        let states = self.hidden_states.as_ref();
        states.ok_or_else(|| Error::input("the batch did not ask for hidden states"))
    }
}

/// Builds the graph of `model` over `batch`, and advances `cache` by it.
///
/// Only the rows that need logits go through the head. If that is just the last row of one sequence,
/// the pass takes one of the model's `forward_last_logits` entry points.
pub fn forward(model: &dyn LanguageModel, batch: &Batch, cache: &mut Cache) -> Result<Output> {
    // `embed` and `head` take no step, so they find their adapters through `lora::with_rows`.
    lora::with_rows(&batch.lora, || {
        if let Some(segment) = entry_point_segment(batch) {
            let logits = through_entry_point(model, batch, segment, cache)?;
            let cross_queries = Vec::new();
            return Ok(Output { logit_slices: vec![logits], hidden_states: None, cross_queries });
        }
        let embeddings = embed(model, batch)?;
        let mut step = Step::new(Cow::Borrowed(batch), cache)?;
        let hidden = wanted_hidden_states(model, &embeddings, &mut step)?;
        Ok(Output {
            logit_slices: lora::with_rows(&lora_of_head(batch), || head(model, batch, &hidden))?,
            hidden_states: batch.returns_hidden_states.then_some(hidden),
            cross_queries: step.cross_queries,
        })
    })
}

/// The batch's only segment, if an entry point's arguments can say all that the batch does.
fn entry_point_segment(batch: &Batch) -> Option<&Segment> {
    let [segment] = &batch.segments[..] else { return None };
    let wants_last_logits = segment.needs_logits && segment.wanted.start + 1 == segment.length;
    let is_plain =
        !batch.returns_hidden_states && batch.shortlist.is_none() && batch.cross_kvs.is_empty();
    (wants_last_logits && segment.draft_tokens == 0 && is_plain).then_some(segment)
}

/// Calls the simplest entry point that takes this batch.
fn through_entry_point(
    model: &dyn LanguageModel,
    batch: &Batch,
    segment: &Segment,
    cache: &mut Cache,
) -> Result<Array> {
    let (ids, id, last) = (batch.ids()?, segment.id, segment.length - 1);
    batch.check_continues(cache)?;
    // The entry point starts a step of its own, from what identifies the sequence in the cache.
    segment.identify(cache.sequence(id));
    let logits = if !batch.image_features.is_empty() {
        let embeddings = Some(&embed(model, batch)?);
        model.forward_last_logits_with_embeddings_and_sequence_id(ids, embeddings, cache, id, last)
    } else if id == SequenceId::default() {
        model.forward_last_logits(ids, cache, last)
    } else {
        model.forward_last_logits_with_sequence_id(ids, cache, id, last)
    };
    checked_logits(model, logits?, [batch.size(), 1])
}

/// The embeddings of the batch's tokens, with each image's features in place of its placeholders.
///
/// An image's `K` sets of features for early layers lie beside its embeddings, so the result is
/// `[B, L, (1 + K) · D]`, with zeros in those sets for text.
fn embed(model: &dyn LanguageModel, batch: &Batch) -> Result<Array> {
    let mut embeddings = model.embed(batch.ids()?)?;
    let width = embeddings.dim(-1);
    for ImageFeatures { first_row, features } in &batch.image_features {
        if features.dim(2) != width {
            return Err(Error::model(format!(
                "the image encoder returned features of width {}, but the model's is {width}",
                features.dim(2)
            )));
        }
        let features = cast(features, embeddings.dtype())?;
        let rows = features.swap_axes(0, 1)?.reshape(&[1, features.dim(1), -1])?;
        let missing = rows.dim(2) - embeddings.dim(2);
        if missing > 0 {
            let padding = zeros(&[1, embeddings.dim(1), missing], &embeddings)?;
            embeddings = join(&[embeddings, padding], 2)?;
        }
        embeddings = overwrite(&embeddings, 1, *first_row as i32, &rows)?;
    }
    Ok(embeddings)
}

/// The logits of the rows of `hidden` that need them, in slices of at most `rows_per_head_call`.
fn head(model: &dyn LanguageModel, batch: &Batch, hidden: &Array) -> Result<Vec<Array>> {
    let rows = Batch::rows_with_logits(&batch.segments);
    let slice = |rows: &[i32]| {
        let hidden = select_rows(hidden, 1, rows)?;
        let logits = match &batch.shortlist {
            Some(shortlist) => model.shortlisted_head(&hidden, shortlist)?,
            None => model.head(&hidden)?,
        };
        checked_logits(model, logits, [batch.size(), rows.len() as i32])
    };
    rows.chunks(batch.rows_per_head_call.unwrap_or(usize::MAX)).map(slice).collect()
}

fn lora_of_head(batch: &Batch) -> LoraRows {
    LoraRows::new(batch.segments.iter().filter(|segment| segment.needs_logits).map(|segment| {
        let rows = segment.wanted.len();
        LoraRun { adapter: segment.adapter, rows, wanted: rows }
    }))
}

fn checked_logits(
    model: &dyn LanguageModel,
    logits: Array,
    [batch_size, rows]: [i32; 2],
) -> Result<Array> {
    let expected = [batch_size, rows, model.layout().vocab_size() as i32];
    if logits.shape() != expected {
        let shape = logits.shape();
        return Err(Error::model(format!(
            "the model returned logits of shape {shape:?}, not {expected:?}"
        )));
    }
    Ok(logits)
}
