//! A step's recurrent layers: each sequence's state goes in, and the next comes out.

use mlx_rs::Array;

use super::recurrent::Recurrent;
use super::sequence::State;
use super::span::{Span, foreign_state};
use super::step::Step;
use crate::Result;
use crate::ops::{join, narrow};

/// A layer whose state has a fixed size. Axis 0 of every array is the batch.
pub(crate) trait Recurrence {
    /// The state before the first token.
    fn initial(&self, batch: i32) -> Result<Vec<Array>>;

    /// Takes `inputs`, each `[B, L, _]`. Returns the outputs, `[B, L, ..]`, and the next state.
    fn advance(&self, inputs: &[Array], state: &[Array]) -> Result<(Array, Vec<Array>)>;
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
        let initial = Recurrent::deal(layer.initial(batch)?, &[0]).remove(0);
        *span.sequence.state(index) = State::Recurrent(initial);
    }
    let states = spans.iter().map(|span| match span.sequence.layers.get(index) {
        Some(State::Recurrent(state)) => Ok(state),
        _ => Err(foreign_state()),
    });
    let state = Recurrent::gather(&states.collect::<Result<Vec<_>>>()?)?;
    let stacked = |x: &Array| Ok(narrow(x, 1, rows.clone())?.reshape(&[-1, length, x.dim(2)])?);
    let inputs = inputs.iter().map(stacked).collect::<Result<Vec<_>>>()?;

    let (outputs, state) = layer.advance(&inputs, &state)?;
    let lens: Vec<i32> = spans.iter().map(|span| span.positions.end).collect();
    for (span, state) in spans.iter_mut().zip(Recurrent::deal(state, &lens)) {
        *span.sequence.state(index) = State::Recurrent(state);
    }
    Ok(outputs.reshape(&[batch, rows.len() as i32, -1])?)
}
