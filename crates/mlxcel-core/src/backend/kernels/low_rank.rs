//! A LoRA adapter's update to one linear layer.

use std::ops::Range;
use std::sync::Arc;

use mlx_rs::{Array, ops};

use crate::Result;
use crate::backend::ops::{cast, narrow};

/// Turns a linear layer's output `base` into `gain · (base + x · downᵀ · up) + offset`.
pub(crate) struct LowRank {
    /// `[rank, in]`.
    pub down: Array,
    /// `[rank, out]`.
    pub up: Array,
    /// The blocks of `up` that are not zero, in order.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub blocks: Arc<[Block]>,
    /// The gain and the offset, `[out]` each, in `f32`.
    pub affine: Option<[Array; 2]>,
}

/// The ranks and the outputs of one module, in a linear layer that joins several modules.
pub(crate) struct Block {
    pub ranks: Range<usize>,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub outputs: Range<usize>,
}

impl LowRank {
    /// Applies the update with MLX's operations. `base` has only these `outputs` of the layer.
    pub fn add_to(&self, base: &Array, x: &Array, outputs: &Range<i32>) -> Result<Array> {
        let chosen = |array: &Array| narrow(array, -1, outputs.clone());
        let narrowed = x.matmul(self.down.swap_axes(0, 1)?)?;
        let sum = ops::addmm(base, narrowed, chosen(&self.up)?, None, None)?;
        let Some([gain, offset]) = &self.affine else {
            return Ok(sum);
        };
        // Gains lie near 1, where half precision has few steps.
        cast(&sum.multiply(chosen(gain)?)?.add(chosen(offset)?)?, base.dtype())
    }
}
