//! A step's recurrent layers: each sequence's state goes in, and the next comes out.

use std::ops::Range;

use mlx_rs::Array;

use super::recurrent::RecurrentState;
use super::sequence::State;
use super::span::{Span, foreign_state};
use super::step::Step;
use crate::Result;
use crate::backend::ffi;
use crate::backend::ops::{join, narrow};
use crate::lora::{LoraRows, LoraRun};

/// A layer whose state has a fixed size. Axis 0 of every array is the batch.
pub(crate) trait Recurrence {
    /// The state before the first token.
    fn initial(&self, batch: i32) -> Result<Vec<Array>>;

    /// Takes `inputs`, each `[B, L, _]`. Returns the outputs, `[B, L, ..]`, and the next state.
    /// `lora` covers only the rows of `inputs`.
    fn advance(
        &self,
        inputs: &[Array],
        state: &[Array],
        lora: &LoraRows,
    ) -> Result<(Array, Vec<Array>)>;
}

impl Step<'_> {
    /// Runs a recurrent layer over the packed `inputs`, and returns the rows to yield.
    pub(crate) fn recur(&mut self, layer: &dyn Recurrence, inputs: &[Array]) -> Result<Array> {
        let alike = |a: &Span, b: &Span| a.rows.len() == b.rows.len();
        let stacks = self.spans.chunk_by_mut(alike);
        let outputs = stacks.map(|spans| advance(spans, self.layer, layer, inputs));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        self.output_rows(&join(&outputs, 1)?)
    }
}

/// Advances neighbours that bring equally many tokens as one batch.
fn advance(
    spans: &mut [Span],
    index: usize,
    layer: &dyn Recurrence,
    inputs: &[Array],
) -> Result<Array> {
    let batch = spans[0].sequence.batch;
    let length = spans[0].rows.len() as i32;
    let rows = spans[0].rows.start..spans[spans.len() - 1].rows.end;
    for span in spans.iter_mut().filter(|span| span.positions.start == 0) {
        let initial = RecurrentState::deal(layer.initial(batch)?, &[0]).remove(0);
        *span.sequence.state(index) = State::Recurrent(initial);
    }
    let earlier = spans.iter().map(|span| resume(span, index, layer));
    let mut earlier = earlier.collect::<Result<Vec<_>>>()?;
    // These outlive the pass, and must not keep the stacks that they came from alive.
    if spans.iter().any(|span| span.sequence.is_guessing) {
        earlier = RecurrentState::restacked(&Vec::from_iter(&earlier))?;
    }
    let stacked = |x: &Array| Ok(narrow(x, 1, rows.clone())?.reshape(&[-1, length, x.dim(2)])?);
    let stacked = inputs.iter().map(stacked).collect::<Result<Vec<_>>>()?;

    let lora = lora_rows(spans, length);
    let (mut outputs, state) =
        layer.advance(&stacked, &RecurrentState::gather(&Vec::from_iter(&earlier))?, &lora)?;
    // MLX would leave what no later layer needs to the end, and hold its inputs until then.
    if length > 1 {
        outputs = ffi::depends(&outputs, &state)?;
    }
    let lens: Vec<i32> = spans.iter().map(|span| span.positions.end).collect();
    let states = RecurrentState::deal(state, &lens).into_iter().zip(earlier);
    for (span, (mut state, earlier)) in spans.iter_mut().zip(states) {
        if span.sequence.is_guessing {
            state = state.after_guesses(earlier, part(inputs, span.rows.clone())?)?;
        }
        *span.sequence.state(index) = State::Recurrent(state);
    }
    Ok(outputs.reshape(&[batch, rows.len() as i32, -1])?)
}

/// The state at the start of `span`. After a wrong guess, the right ones before it are read again.
fn resume(span: &Span, index: usize, layer: &dyn Recurrence) -> Result<RecurrentState> {
    let Some(State::Recurrent(state)) = span.sequence.layers.get(index) else {
        return Err(foreign_state());
    };
    let kept = span.positions.start - state.len;
    if kept == 0 || state.replay.is_empty() {
        return Ok(state.clone());
    }
    let lora = lora_rows(std::slice::from_ref(span), kept);
    let (_, arrays) =
        layer.advance(&part(&state.replay, 0..kept)?, &RecurrentState::gather(&[state])?, &lora)?;
    Ok(RecurrentState::deal(arrays, &[span.positions.start]).remove(0))
}

fn lora_rows(spans: &[Span], rows_each: i32) -> LoraRows {
    let rows = rows_each as usize;
    let run = |span: &Span| LoraRun { adapter: span.sequence.content.adapter, rows, wanted: rows };
    LoraRows::new(spans.iter().map(run))
}

fn part(inputs: &[Array], rows: Range<i32>) -> Result<Vec<Array>> {
    inputs.iter().map(|x| narrow(x, 1, rows.clone())).collect()
}
