//! DeepSeek V4's streams (mHC), which each block also mixes by a doubly stochastic matrix.

use mlx_rs::{Array, Dtype, ops};

use super::connection::{Connected, Connection};
use crate::backend::Kernels;
use crate::backend::ops::{cast, narrow};
use crate::layers::basic::{Layer, Linear, Norm};
use crate::layers::decoder::Residual;
use crate::lora::LoraRows;
use crate::{Config, Result, Weights};

/// One block's connection to the streams. Its gates are computed in `f32`.
pub struct MixedStreams {
    count: i32,
    norm: Norm,
    /// The logits of each stream's weight in the input. If there is a block, those of its weight for the
    /// update follow, and then those of the matrix.
    logits: Linear,
    /// For each logit: a factor and a term before its sigmoid, and a factor and a term after it.
    constants: [Array; 4],
    rounds: i32,
    epsilon: f32,
    kernels: &'static dyn Kernels,
}

impl MixedStreams {
    /// The block that runs `body` after `norm` between the streams.
    pub fn around(
        config: &Config,
        weights: &Weights,
        norm: Norm,
        body: impl Layer + 'static,
    ) -> Result<Residual> {
        let count = config.count("hc_mult")?;
        let connection = Self::load(config, weights, &[count, count, count * count])?;
        Ok(Residual::replacing(Connected {
            connection,
            norm: Some(norm),
            body: Some(Box::new(body)),
        }))
    }

    /// The last block, which makes one vector of the streams.
    pub fn end(config: &Config, weights: &Weights) -> Result<Residual> {
        let connection = Self::load(config, weights, &[config.count("hc_mult")?])?;
        Ok(Residual::replacing(Connected { connection, norm: None, body: None }))
    }

    /// `parts` are the numbers of logits of each kind.
    fn load(config: &Config, weights: &Weights, parts: &[i32]) -> Result<Self> {
        let (count, outputs) = (parts[0], parts.iter().sum());
        let epsilon = config.positive("hc_eps")?;
        let tensor = |name, shape: &[i32]| weights.tensor_as(name, shape, Dtype::Float32);
        let matrix = tensor("fn", &[outputs, count.saturating_mul(config.size("hidden_size")?)])?;
        let kinds = || {
            (0_u32..).zip(parts).flat_map(|(kind, &size)| std::iter::repeat_n(kind, size as usize))
        };
        let by_kind = |values: [f32; 3]| {
            Array::from_iter(kinds().map(|kind| values[kind as usize]), &[outputs])
        };
        let scales =
            tensor("scale", &[parts.len() as i32])?.take(Array::from_iter(kinds(), &[outputs]))?;
        Ok(Self {
            count,
            norm: Norm::weightless(weights, config.positive("rms_norm_eps")?),
            logits: Linear::from_floats(matrix, None, &weights.without_adapters())?,
            constants: [
                scales,
                tensor("base", &[outputs])?,
                by_kind([1.0, 2.0, 0.0]),
                by_kind([epsilon, 0.0, 0.0]),
            ],
            rounds: config.count("hc_sinkhorn_iters")?,
            epsilon,
            kernels: weights.kernels(),
        })
    }
}

impl Connection for MixedStreams {
    fn streams(&self) -> i32 {
        self.count
    }

    fn read(&self, streams: &Array, lora: &LoraRows) -> Result<(Array, Vec<Array>)> {
        let (count, dtype) = (self.count, streams.dtype());
        let wide = cast(streams, Dtype::Float32)?;
        let raw = self.logits.forward(&self.norm.forward(&wide.flatten(2, 3)?)?, lora)?;
        let [scales, bases, factors, terms] = &self.constants;
        let operands = [&raw, scales, bases, factors, terms];
        let [logits, gates] = self.kernels.elementwise(
            (),
            operands,
            [],
            |(), [raw, scales, bases, factors, terms], []| {
                let logits = raw.multiply(scales)?.add(bases)?;
                Ok([logits.clone(), ops::sigmoid(logits)?.multiply(factors)?.add(terms)?])
            },
        )?;
        let input = cast(
            &narrow(&gates, 2, 0..count)?.expand_dims(2)?.matmul(wide)?.flatten(2, 3)?,
            dtype,
        )?;
        if gates.dim(2) == count {
            return Ok((input, Vec::new()));
        }
        let logits = narrow(&logits, 2, 2 * count..logits.dim(2))?.reshape(&[
            raw.dim(0),
            raw.dim(1),
            count,
            count,
        ])?;
        let matrix = self.kernels.sinkhorn(&logits, self.rounds, self.epsilon)?;
        Ok((
            input,
            vec![narrow(&gates, 2, count..2 * count)?.expand_dims(3)?, cast(&matrix, dtype)?],
        ))
    }

    fn write(&self, streams: &Array, update: &Array, gates: &[Array]) -> Result<Array> {
        let operands = [&gates[1].swap_axes(2, 3)?.matmul(streams)?, update, &gates[0]];
        let [sum] =
            self.kernels.elementwise((), operands, [], |(), [mixed, update, weights], []| {
                Ok([mixed.add(update.multiply(cast(weights, update.dtype())?)?)?])
            })?;
        Ok(sum)
    }
}
