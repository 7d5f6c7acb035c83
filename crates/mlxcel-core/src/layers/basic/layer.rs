//! What every block of a decoder is.

use mlx_rs::Array;

use super::Norm;
use crate::{Result, StateSize, Step};

/// The body of a residual block: `[B, L, D]` to `[B, L, D]`.
pub trait Layer {
    /// A layer with state yields the rows that `step` asks of it; any other yields every row.
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array>;

    /// `kept + forward(norm(x))`. A layer overrides this if its products can take in both ends.
    fn forward_residual(
        &self,
        x: &Array,
        norm: &Norm,
        kept: &Array,
        step: &mut Step,
    ) -> Result<Array> {
        Ok(kept.add(self.forward(&norm.forward(x)?, step)?)?)
    }

    /// What the layer keeps of a sequence, or `None` if it treats each row on its own.
    fn state(&self) -> Option<StateSize> {
        None
    }

    /// The earlier block whose state it reads, if it does.
    fn source(&self) -> Option<usize> {
        None
    }
}

impl Layer for Box<dyn Layer> {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        self.as_ref().forward(x, step)
    }

    fn forward_residual(
        &self,
        x: &Array,
        norm: &Norm,
        kept: &Array,
        step: &mut Step,
    ) -> Result<Array> {
        self.as_ref().forward_residual(x, norm, kept, step)
    }

    fn state(&self) -> Option<StateSize> {
        self.as_ref().state()
    }

    fn source(&self) -> Option<usize> {
        self.as_ref().source()
    }
}

pub(crate) fn bytes_per_value(dtype: mlx_rs::Dtype) -> u64 {
    if dtype == mlx_rs::Dtype::Float32 { 4 } else { 2 }
}
