//! State of one value a token, in place of the state that other hosts keep.
//!
//! It goes through all that real state does, and counts as large. So every host's cache agrees on
//! where a sequence can go back to, and the first host can plan for the whole model.

use mlx_rs::{Array, ops};

use super::recurrence::Recurrence;
use super::sequence::State;
use super::step::{Side, Step};
use crate::lora::LoraRows;
use crate::{Result, StateSize};

struct NoRecurrence;

impl Recurrence for NoRecurrence {
    fn initial(&self, batch: i32) -> Result<Vec<Array>> {
        Ok(vec![ops::zeros::<f32>(&[batch, 1])?])
    }

    fn advance(
        &self,
        inputs: &[Array],
        state: &[Array],
        _: &LoraRows,
    ) -> Result<(Array, Vec<Array>)> {
        Ok((inputs[0].clone(), state.to_vec()))
    }
}

impl Step<'_> {
    /// Advances the running layer's state as if it were of `size`.
    pub(crate) fn stand_in(&mut self, size: &StateSize) -> Result<()> {
        let rows = self.row_count();
        let zeros = |shape: &[i32]| Array::from_slice(&vec![0.0_f32; rows as usize], shape);
        if size.is_recurrent() {
            self.recur(&NoRecurrence, &[zeros(&[1, rows, 1])])?;
        } else {
            self.append_kv(&[zeros(&[1, 1, rows, 1])], size.pattern)?;
        }
        if let Some(limit) = size.rope_switch {
            self.rows_longer_than(limit, Side::Input)?;
        }
        for span in &mut self.spans {
            match span.sequence.state(self.layer) {
                State::Kv(kv) => kv.bytes_per_token = size.bytes_per_token,
                State::Recurrent(recurrent) => recurrent.bytes_elsewhere = Some(size.fixed_bytes),
                State::Empty => {}
            }
        }
        Ok(())
    }
}
