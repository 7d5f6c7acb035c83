//! Recurrent layers in a step: each sequence's state goes in, and its next state comes out.

use std::ops::Range;

use mlx_rs::{Array, ops};

use super::span::{Span, foreign_state};
use crate::Result;
use crate::backend::ffi;
use crate::backend::ops::narrow;
use crate::cache::{RecurrentState, State};
use crate::lora::{LoraRows, LoraRun};

/// A layer whose state has a fixed size. Axis 0 of every array is the batch.
pub(crate) trait Recurrence {
    /// The state before the first token.
    fn initial(&self, batch: i32) -> Result<Vec<Array>>;

    /// Takes `inputs`, each `[B, L, _]`, and the adapters of just those rows. Returns the outputs,
    /// `[B, L, ..]`, and the next state.
    fn advance(
        &self,
        inputs: &[Array],
        state: &[Array],
        lora: &LoraRows,
    ) -> Result<(Array, Vec<Array>)>;
}

/// A recurrence that computes nothing, and stands in for one on another host.
pub(super) struct NoRecurrence;

impl Recurrence for NoRecurrence {
    fn initial(&self, batch: i32) -> Result<Vec<Array>> {
        Ok(vec![ops::zeros::<f32>(&[batch, 1])?])
    }

    fn advance(
        &self,
        inputs: &[Array],
        state: &[Array],
        _lora: &LoraRows,
    ) -> Result<(Array, Vec<Array>)> {
        Ok((inputs[0].clone(), state.to_vec()))
    }
}

/// Runs `layer` once for `spans`, which are neighbours with equally many rows.
pub(super) fn advance(
    spans: &mut [Span],
    index: usize,
    layer: &dyn Recurrence,
    inputs: &[Array],
) -> Result<Array> {
    let batch = spans[0].sequence.batch_size;
    let length = spans[0].rows.len() as i32;
    let rows = spans[0].rows.start..spans[spans.len() - 1].rows.end;
    for span in spans.iter_mut().filter(|span| span.positions.start == 0) {
        let initial = RecurrentState::unstack(layer.initial(batch)?, &[0]).remove(0);
        *span.sequence.state(index) = State::Recurrent(initial);
    }
    let earlier = spans.iter().map(|span| resume(span, index, layer));
    let mut earlier = earlier.collect::<Result<Vec<_>>>()?;
    // The states before draft tokens outlive the pass, and must not keep their old stacks alive.
    if spans.iter().any(|span| span.draft_tokens > 0) {
        earlier = RecurrentState::restacked(&Vec::from_iter(&earlier))?;
    }
    let stacked = |x: &Array| Ok(narrow(x, 1, rows.clone())?.reshape(&[-1, length, x.dim(2)])?);
    let stacked = inputs.iter().map(stacked).collect::<Result<Vec<_>>>()?;

    let state = RecurrentState::gather(&Vec::from_iter(&earlier))?;
    let (mut outputs, state) = layer.advance(&stacked, &state, &lora_of(spans, length))?;
    // No later layer needs the new state, so MLX would compute it last and hold its inputs till then.
    if length > 1 {
        outputs = ffi::depends(&outputs, &state)?;
    }
    let lens: Vec<i32> = spans.iter().map(|span| span.positions.end).collect();
    let states = RecurrentState::unstack(state, &lens).into_iter().zip(earlier);
    for (span, (mut state, earlier)) in spans.iter_mut().zip(states) {
        if span.draft_tokens > 0 {
            state = state.after_draft(earlier, rows_of(inputs, span.rows.clone())?)?;
        }
        *span.sequence.state(index) = State::Recurrent(state);
    }
    Ok(outputs.reshape(&[batch, rows.len() as i32, -1])?)
}

/// The state at the start of `span`. After a draft was partly rejected, that takes a replay of the
/// tokens that were accepted.
fn resume(span: &Span, index: usize, layer: &dyn Recurrence) -> Result<RecurrentState> {
    let Some(State::Recurrent(state)) = span.sequence.layers.get(index) else {
        return Err(foreign_state());
    };
    let accepted = span.positions.start - state.len;
    if accepted == 0 || state.replay.is_empty() {
        return Ok(state.clone());
    }
    let inputs = rows_of(&state.replay, 0..accepted)?;
    let lora = lora_of(std::slice::from_ref(span), accepted);
    let (_, arrays) = layer.advance(&inputs, &RecurrentState::gather(&[state])?, &lora)?;
    Ok(RecurrentState::unstack(arrays, &[span.positions.start]).remove(0))
}

fn lora_of(spans: &[Span], rows_each: i32) -> LoraRows {
    let rows = rows_each as usize;
    LoraRows::new(spans.iter().map(|span| LoraRun { adapter: span.adapter, rows, wanted: rows }))
}

fn rows_of(inputs: &[Array], rows: Range<i32>) -> Result<Vec<Array>> {
    inputs.iter().map(|x| narrow(x, 1, rows.clone())).collect()
}
