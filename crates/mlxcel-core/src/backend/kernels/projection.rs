//! A matrix in whatever form its kernels multiply fastest.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, Dtype, ops};

use super::Activation;
use crate::Result;
use crate::backend::ops::{cast, narrow, plus};
use crate::backend::{Device, Matrix, ffi};

/// The operations to fuse with a matmul: one on its input, and adding a residual to its output.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(crate) struct Fusion<'a> {
    pub before: Before<'a>,
    pub residual: Option<&'a Array>,
}

/// The operation on a fused matmul's input.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(crate) enum Before<'a> {
    #[default]
    Nothing,
    /// An RMS norm with this weight and epsilon.
    RmsNorm(&'a Array, f32),
    /// The activation of a row's first half, times its second.
    Gate(Activation),
}

/// From this many choices on, rows are sorted by expert, so that each expert's weights are fetched
/// once for all of its rows.
pub(crate) const SORT_FROM: i32 = 64;
/// A [`Tiling`] takes rows in multiples of this.
pub(crate) const TILE_ROWS: usize = 32;

/// Which matrix of a stack each row is multiplied by.
#[derive(Clone, Copy)]
pub(crate) struct Chosen<'a> {
    pub experts: &'a Array,
    /// Where the stack holds each row's expert, if it holds only some.
    pub slots: Option<&'a Array>,
    /// Whether the rows are sorted by their [matrices](Self::matrices).
    pub are_sorted: bool,
}

impl<'a> Chosen<'a> {
    /// For a stack that holds every expert.
    pub fn new(experts: &'a Array, are_sorted: bool) -> Self {
        Self { experts, slots: None, are_sorted }
    }

    pub fn matrices(&self) -> &'a Array {
        self.slots.unwrap_or(self.experts)
    }

    /// The same choices, for a stack that holds every expert.
    pub fn among_all(&self) -> Self {
        Self::new(self.experts, self.are_sorted && self.slots.is_none())
    }
}

/// Lays rows out in a stack, for kernels that do not multiply a matrix as it is stored.
pub(crate) trait Tiling: Send + Sync {
    /// Where `rows` of `matrix` lie within the stack's array, which is at `address`.
    fn bytes_of(&self, address: usize, matrix: usize, rows: Range<usize>) -> Range<usize>;

    /// Fills `tiles` with so many `rows`. `stored` has their values, and then any scales and biases.
    fn fill(&self, stored: &[&[u8]], rows: usize, tiles: &mut [u8]);
}

/// A stack whose matrices are yet to be written, with its tiling if it has one.
pub(crate) type EmptyStack = (Rc<dyn Projection>, Option<Box<dyn Tiling>>);

/// The weight of a linear layer: `[out, in]`, or a stack `[count, out, in]`. Results have the type
/// of `x`.
pub(crate) trait Projection {
    /// `x · weightᵀ + bias`. A stack takes no bias, and multiplies the heads of `[B, count, L, in]`.
    fn multiply(&self, x: &Array, bias: Option<&Array>) -> Result<Array>;

    /// `before(x) · weightᵀ + bias + residual` in one operation, or `None` if that gains nothing.
    fn multiply_fused(
        &self,
        _x: &Array,
        _bias: Option<&Array>,
        _fusion: Fusion,
    ) -> Option<Result<Array>> {
        None
    }

    /// Row `i` of `x`, `[R, 1, in]`, times its chosen matrix of a stack. MLX's operations also take
    /// `[T, K or 1, 1, in]` with choices `[T, K]`.
    fn multiply_chosen(&self, x: &Array, chosen: Chosen) -> Result<Array>;

    /// The dequantised rows `ids`, which must be in range. This is the lookup of an embedding.
    fn rows(&self, ids: &Array, dtype: Dtype) -> Result<Array>;

    /// A view of the rows in `range`, which shares their memory.
    fn outputs(&self, range: Range<i32>) -> Result<Rc<dyn Projection>>;

    /// Every array that it holds.
    fn arrays(&self) -> Vec<&Array>;
}

/// MLX's operations multiply a matrix as it is stored. Row scales are left to [`RowScaled`], and
/// rotations to [`Rotated`].
impl Projection for Matrix {
    fn multiply(&self, x: &Array, bias: Option<&Array>) -> Result<Array> {
        let Some(packing) = &self.packing else {
            let transposed = self.values.swap_axes(-1, -2)?;
            return Ok(match bias {
                Some(bias) => ops::addmm(bias, x, transposed, None, None)?,
                None => x.matmul(transposed)?,
            });
        };
        plus(ffi::quantized_matmul(x, &self.values, packing, true)?, bias)
    }

    fn multiply_chosen(&self, x: &Array, chosen: Chosen) -> Result<Array> {
        let (choices, sorted) = (chosen.matrices(), chosen.are_sorted);
        // Without row indices, MLX spends a launch on making them, except in its kernel for sorted rows.
        let outer = &x.shape()[..x.ndim() - 2];
        let rows =
            (!sorted).then(|| Array::from_iter(0..outer.iter().product::<i32>() as u32, outer));
        if let Some(packing) = &self.packing {
            return ffi::gather_qmm(x, &self.values, packing, rows.as_ref(), choices, sorted);
        }
        // MLX's CPU build has `gather_mm` in f32 only.
        let dtype = if Device::CURRENT.is_metal() { x.dtype() } else { Dtype::Float32 };
        let stack = cast(&self.values, dtype)?.swap_axes(-1, -2)?;
        cast(&ops::gather_mm(cast(x, dtype)?, stack, rows.as_ref(), choices, sorted)?, x.dtype())
    }

    fn rows(&self, ids: &Array, dtype: Dtype) -> Result<Array> {
        self.map(|array| Ok(array.take_axis(ids, 0)?))?.to_floats(dtype)
    }

    fn outputs(&self, range: Range<i32>) -> Result<Rc<dyn Projection>> {
        Ok(Rc::new(Matrix::rows(self, range)?))
    }

    fn arrays(&self) -> Vec<&Array> {
        Matrix::arrays(self).collect()
    }
}

/// A matrix with a second level of scales, as nvfp4 has, which no kernel knows of.
pub(crate) struct RowScaled {
    pub inner: Rc<dyn Projection>,
    /// `[.., out, 1]`.
    pub scales: Array,
}

impl Projection for RowScaled {
    fn multiply(&self, x: &Array, bias: Option<&Array>) -> Result<Array> {
        plus(rescale(&self.inner.multiply(&with_range(x)?, None)?, &self.scales, x.dtype())?, bias)
    }

    fn multiply_chosen(&self, x: &Array, chosen: Chosen) -> Result<Array> {
        let output = self.inner.multiply_chosen(&with_range(x)?, chosen)?;
        rescale(&output, &self.scales.take_axis(chosen.experts, 0)?, x.dtype())
    }

    fn rows(&self, ids: &Array, dtype: Dtype) -> Result<Array> {
        cast(&self.inner.rows(ids, dtype)?.multiply(self.scales.take_axis(ids, 0)?)?, dtype)
    }

    fn outputs(&self, range: Range<i32>) -> Result<Rc<dyn Projection>> {
        let scales = narrow(&self.scales, -2, range.clone())?;
        Ok(Rc::new(Self { inner: self.inner.outputs(range)?, scales }))
    }

    fn arrays(&self) -> Vec<&Array> {
        [self.inner.arrays(), vec![&self.scales]].concat()
    }
}

/// Outputs are thousands of times too large until they are rescaled, and would overflow `f16`.
fn with_range(x: &Array) -> Result<Array> {
    cast(x, if x.dtype() == Dtype::Float16 { Dtype::Float32 } else { x.dtype() })
}

fn rescale(output: &Array, row_scales: &Array, dtype: Dtype) -> Result<Array> {
    cast(&output.multiply(row_scales.swap_axes(-1, -2)?)?, dtype)
}
