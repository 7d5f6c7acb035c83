//! A weight matrix as it is stored: floats, or packed codes with their scales.

use std::ops::Range;

use mlx_rs::{Array, Dtype};

use crate::Result;
use crate::backend::ops::{cast, deinterleave, narrow};
use crate::backend::{Hadamard, Packing, ffi};

/// `[out, in]`, or a stack `[count, out, in]`.
#[derive(Clone)]
pub(crate) struct Matrix {
    pub values: Array,
    pub packing: Option<Packing>,
}

impl Matrix {
    pub fn dense(values: Array) -> Self {
        Self { values, packing: None }
    }

    pub fn outputs(&self) -> i32 {
        self.values.dim(-2)
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.planes().chain(self.row_scales())
    }

    /// The arrays that a checkpoint stores by row: the values, and any scales and biases.
    pub fn planes(&self) -> impl Iterator<Item = &Array> {
        let packing = self.packing.iter();
        let factors =
            packing.flat_map(|packing| [&packing.scales].into_iter().chain(&packing.biases));
        [&self.values].into_iter().chain(factors)
    }

    /// Applies an operation on the leading axes to the values and to their scales alike.
    pub fn map(&self, mut operation: impl FnMut(&Array) -> Result<Array>) -> Result<Self> {
        let values = operation(&self.values)?;
        let Some(Packing { scales, biases, row_scales, hadamard, format }) = &self.packing else {
            return Ok(Self::dense(values));
        };
        let packing = Packing {
            scales: operation(scales)?,
            biases: biases.as_ref().map(&mut operation).transpose()?,
            row_scales: row_scales.as_ref().map(operation).transpose()?,
            hadamard: hadamard.clone(),
            format: *format,
        };
        Ok(Self { values, packing: Some(packing) })
    }

    /// Joins matrices array by array. `None` if they are not all stored in the same way.
    pub fn combine(
        parts: &[Self],
        join: impl Fn(&[Array]) -> Result<Array>,
    ) -> Result<Option<Self>> {
        let storage = |matrix: &Self| {
            (
                matrix.packing.as_ref().map(|packing| packing.format),
                matrix.arrays().map(Array::dtype).collect::<Vec<_>>(),
            )
        };
        for part in &parts[1..] {
            let rotates_alike = match (part.hadamard(), parts[0].hadamard()) {
                (Some(rotation), Some(first)) => rotation.is_like(first)?,
                (rotation, first) => rotation.is_none() && first.is_none(),
            };
            if storage(part) != storage(&parts[0]) || !rotates_alike {
                return Ok(None);
            }
        }
        let mut arrays: Vec<_> = parts.iter().map(Self::arrays).collect();
        let joined = parts[0].map(|_| {
            join(&arrays.iter_mut().filter_map(Iterator::next).cloned().collect::<Vec<_>>())
        });
        joined.map(Some)
    }

    /// The rows in `range`, as a view.
    pub fn rows(&self, range: Range<i32>) -> Result<Self> {
        self.map(|array| narrow(array, -2, range.clone()))
    }

    /// Splits rows that are interleaved, as [`deinterleave`] does.
    pub fn deinterleave<const N: usize>(&self, groups: i32, sizes: [i32; N]) -> Result<[Self; N]> {
        let part = |index: usize| {
            self.map(|array| Ok(deinterleave(array, -2, groups, sizes)?[index].clone()))
        };
        let parts = (0..N).map(part).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| parts[index].clone()))
    }

    /// The dequantised matrix, in `dtype`.
    pub fn to_floats(&self, dtype: Dtype) -> Result<Array> {
        match self.hadamard() {
            Some(hadamard) => hadamard.rotate_back(&self.unpacked(Dtype::Float32)?, dtype),
            None => self.unpacked(dtype),
        }
    }

    fn unpacked(&self, dtype: Dtype) -> Result<Array> {
        // Scales are widened first, since MLX unpacks in their type.
        let widened = self.map(|array| {
            if array.dtype().is_float() { cast(array, dtype) } else { Ok(array.clone()) }
        })?;
        let Some(packing) = &widened.packing else {
            return Ok(widened.values);
        };
        let floats = ffi::dequantize(&widened.values, packing, dtype)?;
        match self.row_scales() {
            Some(scales) => cast(&floats.multiply(scales)?, dtype),
            None => Ok(floats),
        }
    }

    fn hadamard(&self) -> Option<&Hadamard> {
        self.packing.as_ref()?.hadamard.as_ref()
    }

    pub fn row_scales(&self) -> Option<&Array> {
        self.packing.as_ref()?.row_scales.as_ref()
    }
}

/// The largest 8-bit scale times the largest 4-bit code.
pub(crate) const LARGEST_NVFP4: f32 = 448.0 * 6.0;

/// The row scales of `values`, from nvfp4's `global_scale`: each matrix's largest magnitude.
pub(crate) fn row_scales(global_scale: &Array, values: &Array) -> Result<Array> {
    let rows = &values.shape()[..values.ndim() - 1];
    let by_matrix = [&rows[..rows.len() - 1], &[1, 1]].concat();
    let factors = cast(global_scale, Dtype::Float32)?.divide(Array::from_f32(LARGEST_NVFP4))?;
    Ok(mlx_rs::ops::broadcast_to(factors.reshape(&by_matrix)?, &[rows, &[1]].concat())?
        .contiguous()?)
}
