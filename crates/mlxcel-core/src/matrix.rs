//! A weight matrix as it is stored: floats, or packed codes with their scales.

use std::ops::Range;

use mlx_rs::{Array, Dtype};

use crate::format::Packing;
use crate::ops::{cast, narrow};
use crate::{Result, ffi};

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
        let packing = self
            .packing
            .iter()
            .flat_map(|packing| [&packing.scales].into_iter().chain(&packing.biases));
        [&self.values].into_iter().chain(packing)
    }

    /// Applies an operation on the leading axes to the values and to their scales alike.
    pub fn map(&self, mut operation: impl FnMut(&Array) -> Result<Array>) -> Result<Self> {
        let values = operation(&self.values)?;
        let Some(Packing { scales, biases, format }) = &self.packing else {
            return Ok(Self::dense(values));
        };
        let packing = Packing {
            scales: operation(scales)?,
            biases: biases.as_ref().map(operation).transpose()?,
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
        if parts.iter().any(|part| storage(part) != storage(&parts[0])) {
            return Ok(None);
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

    pub fn to_floats(&self, dtype: Dtype) -> Result<Array> {
        // Scales are widened first, since MLX unpacks in their type.
        let widened = self.map(|array| {
            if array.dtype().is_float() { cast(array, dtype) } else { Ok(array.clone()) }
        })?;
        match &widened.packing {
            Some(packing) => ffi::dequantize(&widened.values, packing, dtype),
            None => Ok(widened.values),
        }
    }
}
