//! KV cache quantisation.

use mlx_rs::{Array, ops};

use crate::backend::ops::{join, narrow};
use crate::backend::{Format, Matrix, Mode, Packing};
use crate::layers::basic::bytes_per_value;
use crate::{Result, Weights};

/// MLX's smallest group. Entries are padded with zeros to a multiple of it.
const SMALL_GROUP: i32 = 32;

/// How one layer's keys and values are quantised as they enter the cache.
#[derive(Clone, Copy)]
pub(super) struct KvQuantization {
    format: Format,
    /// The width of an entry: one head's key or value.
    width: i32,
    padded: i32,
}

impl KvQuantization {
    /// The quantisation that `weights` asks for, if any, and the bytes of one entry of `width`
    /// values.
    pub fn plan(width: i32, weights: &Weights) -> (Option<Self>, u64) {
        let Some(bits) = weights.cache_bits() else {
            return (None, width as u64 * bytes_per_value(weights.kv_dtype()));
        };
        let float_bytes = bytes_per_value(weights.dtype());
        let padded = (width as u32).next_multiple_of(SMALL_GROUP as u32) as i32;
        // With 4 bits, small groups lose much less of a key that has a few large features.
        let group = if bits == 8 && padded % 64 == 0 { 64 } else { SMALL_GROUP };
        let bytes = (padded * bits / 8) as u64 + 2 * (padded / group) as u64 * float_bytes;
        (Some(Self { format: Format { mode: Mode::Affine, bits, group }, width, padded }), bytes)
    }

    /// Pads the last axis of `[B, H, L, D]` with zeros, to whole groups.
    pub fn pad(self, x: &Array) -> Result<Array> {
        if self.padded == self.width {
            return Ok(x.clone());
        }
        let zeros =
            ops::zeros_dtype(&[x.dim(0), x.dim(1), x.dim(2), self.padded - self.width], x.dtype())?;
        join(&[x.clone(), zeros], -1)
    }

    /// Drops the padding of each head of `[B, L, H · D]`.
    pub fn unpad(self, x: &Array) -> Result<Array> {
        if self.padded == self.width {
            return Ok(x.clone());
        }
        let by_head = x.reshape(&[x.dim(0), x.dim(1), -1, self.padded])?;
        Ok(narrow(&by_head, -1, 0..self.width)?.flatten(2, 3)?)
    }

    /// Quantises `[B, H, L, D]` to codes, scales and biases.
    pub fn quantize(self, x: &Array) -> Result<[Array; 3]> {
        Ok(ops::quantize(self.pad(x)?, self.format.group, self.format.bits)?.into())
    }

    /// The quantised matrix of the three arrays that [`Self::quantize`] made.
    pub fn matrix(self, quantized: &[Array]) -> Matrix {
        let packing = Packing {
            scales: quantized[1].clone(),
            biases: Some(quantized[2].clone()),
            row_scales: None,
            hadamard: None,
            format: self.format,
        };
        Matrix { values: quantized[0].clone(), packing: Some(packing) }
    }
}
