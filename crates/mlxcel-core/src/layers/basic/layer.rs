//! The trait for the body of a decoder's residual block.

use mlx_rs::Array;

use super::Norm;
use crate::{Result, StateSize, Step};

/// The body of a residual block: `[B, L, D]` to `[B, L, D]`.
pub trait Layer {
    /// A layer with state returns only the rows that `step` asks for. Any other returns every row.
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array>;

    /// `residual + forward(norm(x))`. A layer overrides this to fuse the norm and the sum into its
    /// linear layers.
    fn forward_residual(
        &self,
        x: &Array,
        norm: &Norm,
        residual: &Array,
        step: &mut Step,
    ) -> Result<Array> {
        Ok(residual.add(self.forward(&norm.forward(x)?, step)?)?)
    }

    /// The size of each state that the layer keeps for a sequence.
    fn states(&self) -> Vec<StateSize> {
        Vec::new()
    }

    /// The index of the earlier block that this layer takes more from than its output, such as its
    /// keys and values. The two then run on one host.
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
        residual: &Array,
        step: &mut Step,
    ) -> Result<Array> {
        self.as_ref().forward_residual(x, norm, residual, step)
    }

    fn states(&self) -> Vec<StateSize> {
        self.as_ref().states()
    }

    fn source(&self) -> Option<usize> {
        self.as_ref().source()
    }
}

/// The size of one activation, which is `f32` or has half precision.
pub(crate) fn bytes_per_value(dtype: mlx_rs::Dtype) -> u64 {
    if dtype == mlx_rs::Dtype::Float32 { 4 } else { 2 }
}
