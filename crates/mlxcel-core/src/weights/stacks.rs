//! The stacks in which transformers keeps all of a mixture's experts.

use mlx_rs::{Array, Dtype};

use crate::Result;
use crate::backend::{Format, Matrix, Packing};

/// Whether stacks of these shapes are `[E, in, out]`, not `[E, out, in]`. It takes both shapes to
/// tell, since either one may be square.
pub(crate) fn has_transposed_experts(gate_up: &[i32], down: &[i32]) -> bool {
    matches!((gate_up, down), (&[_, width, both], &[_, hidden, outputs]) if both == 2 * hidden && width == outputs)
}

/// A stack of experts from gpt-oss's `_blocks` and `_scales` tensors.
pub(super) fn from_mxfp4_blocks(blocks: &Array, scales: Array) -> Result<Matrix> {
    let values = mxfp4_values(blocks)?;
    let packing =
        Packing { scales, biases: None, row_scales: None, hadamard: None, format: Format::MXFP4 };
    Ok(Matrix { values, packing: Some(packing) })
}

/// MLX's packed words from `[E, out, groups, 16]` bytes. The codes are already in MLX's order.
pub(super) fn mxfp4_values(blocks: &Array) -> Result<Array> {
    Ok(blocks.view_dtype(Dtype::Uint32)?.flatten(-2, -1)?)
}
