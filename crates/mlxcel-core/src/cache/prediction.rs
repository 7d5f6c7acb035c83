//! Hidden states on their way from a model to the layers that guess its next tokens.

use mlx_rs::Array;

use super::sequence::{Hidden, Sequence};
use super::step::Step;
use crate::Result;
use crate::backend::ops::narrow;

impl Sequence {
    /// `[1, 1, D]`, if the latest pass yielded the last token that is still read.
    pub fn last_hidden(&self) -> Result<Option<Array>> {
        let last = self.len as i32 - 1;
        let known = self.hidden.as_ref().filter(|hidden| hidden.positions.contains(&last));
        let row = |Hidden { positions, states }: &Hidden| {
            narrow(states, 1, last - positions.start..last - positions.start + 1)
        };
        known.map(row).transpose()
    }
}

impl Step<'_> {
    /// Hands the `wanted` rows' states, `[1, R, D]`, to the sequences that will guess from them.
    pub(crate) fn keep_hidden(&mut self, wanted: &Array) -> Result<()> {
        for span in self.spans.iter_mut().filter(|span| span.sequence.keeps_hidden) {
            let states = narrow(wanted, 1, span.wanted_rows.clone())?;
            span.sequence.hidden =
                Some(Hidden { positions: span.wanted_positions.clone(), states });
        }
        Ok(())
    }

    /// Set in a pass that only guesses: the hidden state before each row's token, `[1, L, D]`.
    /// Whoever guesses leaves the state after that token in its place.
    #[doc(hidden)]
    pub fn previous_hidden(&mut self) -> &mut Option<Array> {
        &mut self.previous_hidden
    }
}
