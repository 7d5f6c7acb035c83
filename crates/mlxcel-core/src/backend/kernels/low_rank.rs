//! An adapter's change to a product.

use std::ops::Range;
use std::sync::Arc;

use mlx_rs::{Array, ops};

use crate::Result;
use crate::backend::ops::{cast, narrow};

/// Turns a product into `gain · (product + x · downᵀ · up) + offset`.
pub(crate) struct LowRank {
    /// `[rank, in]`.
    pub down: Array,
    /// `[rank, out]`.
    pub up: Array,
    /// Where `up` is not zero, in order.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub blocks: Arc<[Block]>,
    /// The gain and the offset, `[out]` each, in `f32`.
    pub affine: Option<[Array; 2]>,
}

/// One module's share of a product that joins several.
pub(crate) struct Block {
    pub ranks: Range<usize>,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub outputs: Range<usize>,
}

impl LowRank {
    /// With MLX's operations, for a `product` that has only these `outputs`.
    pub fn add_to(&self, product: &Array, x: &Array, outputs: &Range<i32>) -> Result<Array> {
        let own = |array: &Array| narrow(array, -1, outputs.clone());
        let narrowed = x.matmul(self.down.swap_axes(0, 1)?)?;
        let sum = ops::addmm(product, narrowed, own(&self.up)?, None, None)?;
        let Some([gain, offset]) = &self.affine else {
            return Ok(sum);
        };
        // Gains lie near 1, where half precision has few steps.
        cast(&sum.multiply(own(gain)?)?.add(own(offset)?)?, product.dtype())
    }
}
