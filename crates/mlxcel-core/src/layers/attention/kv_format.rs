//! How a KV cache stores its entries: as floats, or quantised.

use mlx_rs::{Array, Dtype, ops};

use crate::backend::ops::{join, narrow};
use crate::backend::{AttentionOptions, Format, Kernels, Matrix, Mode, Packing, Visible};
use crate::layers::basic::bytes_per_value;
use crate::{Result, Weights};

/// MLX's smallest group. Entries are padded with zeros to a multiple of it.
const SMALL_GROUP: i32 = 32;

/// How one layer's keys and values lie in its cache.
#[derive(Clone, Copy)]
pub(super) struct KvFormat {
    quantization: Option<KvQuantization>,
    dtype: Dtype,
    /// The size of one head's key or value.
    pub entry_bytes: u64,
    pub kernels: &'static dyn Kernels,
}

impl KvFormat {
    /// The format that `weights` asks for, for entries of `width` values.
    pub fn new(width: i32, weights: &Weights) -> Self {
        let (quantization, entry_bytes) = KvQuantization::plan(width, weights);
        Self { quantization, dtype: weights.kv_dtype(), entry_bytes, kernels: weights.kernels() }
    }

    /// `[B, H, L, D]` as the cache holds it, in one array or in three.
    pub fn encode(self, x: &Array) -> Result<Vec<Array>> {
        Ok(match self.quantization {
            Some(quantization) => quantization.quantize(x)?.into(),
            None => vec![self.kernels.cast(x, self.dtype)?],
        })
    }

    /// What [`Self::encode`] was given. Quantised entries take the type of `like`.
    pub fn decode(self, stored: &[Array], like: &Array) -> Result<Array> {
        let Some(quantization) = self.quantization else {
            return Ok(stored[0].clone());
        };
        narrow(&quantization.matrix(stored).to_floats(like.dtype())?, -1, 0..quantization.width)
    }

    /// Attends to keys and values as the cache holds them.
    pub fn attend(
        self,
        queries: &Array,
        stored: [&[Array]; 2],
        options: &AttentionOptions,
        visible: Visible,
    ) -> Result<Array> {
        let Some(quantization) = self.quantization else {
            let kv = stored.map(|side| Matrix::dense(side[0].clone()));
            return self.kernels.attention(queries, &kv, options, visible);
        };
        let kv = stored.map(|side| quantization.matrix(side));
        quantization.unpad(&self.kernels.attention(
            &quantization.pad(queries)?,
            &kv,
            options,
            visible,
        )?)
    }
}

/// How entries are quantised as they enter the cache.
#[derive(Clone, Copy)]
struct KvQuantization {
    format: Format,
    /// The width of an entry: one head's key or value.
    width: i32,
    padded: i32,
}

impl KvQuantization {
    /// The quantisation that `weights` asks for, if any, and the bytes of one entry of `width`
    /// values.
    fn plan(width: i32, weights: &Weights) -> (Option<Self>, u64) {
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
    fn pad(self, x: &Array) -> Result<Array> {
        if self.padded == self.width {
            return Ok(x.clone());
        }
        let zeros =
            ops::zeros_dtype(&[x.dim(0), x.dim(1), x.dim(2), self.padded - self.width], x.dtype())?;
        join(&[x.clone(), zeros], -1)
    }

    /// Drops the padding of each head of `[B, L, H · D]`.
    fn unpad(self, x: &Array) -> Result<Array> {
        if self.padded == self.width {
            return Ok(x.clone());
        }
        let by_head = x.reshape(&[x.dim(0), x.dim(1), -1, self.padded])?;
        Ok(narrow(&by_head, -1, 0..self.width)?.flatten(2, 3)?)
    }

    /// Quantises `[B, H, L, D]` to codes, scales and biases.
    fn quantize(self, x: &Array) -> Result<[Array; 3]> {
        Ok(ops::quantize(self.pad(x)?, self.format.group, self.format.bits)?.into())
    }

    /// The quantised matrix of the three arrays that [`Self::quantize`] made.
    fn matrix(self, quantized: &[Array]) -> Matrix {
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
