//! A rotation of a matrix's inputs, which spreads their outliers so that 2-bit weights suffice.

use mlx_rs::{Array, Dtype};

use crate::Result;

/// A change of signs, and then the orthonormal Walsh-Hadamard transform of each block.
#[derive(Clone)]
pub(crate) struct Hadamard {
    /// `[in]`, in `f32`.
    pub signs: Array,
    /// A power of two that divides the inputs.
    pub block: i32,
}

impl Hadamard {
    /// What is wrong with `signs`, if anything.
    pub fn complaint(&self) -> Result<Option<String>> {
        if self.signs.ndim() != 1 || self.signs.dim(0) % self.block != 0 {
            return Ok(Some(format!("does not divide into blocks of {}", self.block)));
        }
        let are_signs = self.signs.to_vec_exact::<f32>()?.iter().all(|sign| sign.abs() == 1.0);
        Ok((!are_signs).then(|| "holds other numbers than 1 and -1".into()))
    }

    /// Whether both rotate in the same way.
    pub fn is_like(&self, other: &Self) -> Result<bool> {
        Ok(self.block == other.block && self.signs.eq_values(&other.signs)?)
    }

    /// The transform alone, in `f32`, which is its own inverse.
    pub fn transform(&self, x: &Array) -> Result<Array> {
        let blocks = x.as_dtype(Dtype::Float32)?.reshape(&[-1, self.block])?;
        Ok(blocks.hadamard_transform((self.block as f32).sqrt().recip())?.reshape(x.shape())?)
    }

    /// Takes the stored `rows` of a matrix back to the basis of its inputs.
    pub fn rotate_back(&self, rows: &Array, dtype: Dtype) -> Result<Array> {
        Ok(self.transform(rows)?.multiply(&self.signs)?.as_dtype(dtype)?)
    }
}
