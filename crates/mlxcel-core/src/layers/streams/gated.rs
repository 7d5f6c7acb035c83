//! Qwen4's streams: a block reads their mean, gated by feature, and adds its update to each with a weight.

use mlx_rs::{Array, Dtype, ops};

use super::connection::{Connected, Connection};
use crate::backend::ops::{cast, scale};
use crate::backend::{Activation, Kernels, activate};
use crate::layers::basic::{FusedLinear, Layer, Linear, Norm, UnloadedLinear};
use crate::layers::decoder::Residual;
use crate::lora::LoraRows;
use crate::{Config, Result, Weights};

/// How a checkpoint stores the weights of its norms.
#[derive(Clone, Copy, PartialEq)]
pub enum NormWeights {
    /// As they multiply.
    Plain,
    /// Less 1.
    LessOne,
}

/// An RMS norm of each stream, with weights of its own.
pub(super) struct StreamNorm {
    norm: Norm,
    weight: Array,
}

impl StreamNorm {
    pub fn load(config: &Config, weights: &Weights, stored: NormWeights) -> Result<Self> {
        let shape = [config.count("hc_count")?, config.size("hidden_size")?];
        let weight =
            weights.tensor_as("weight", &[shape[0].saturating_mul(shape[1])], Dtype::Float32)?;
        let weight = weight.add(Array::from_f32((stored == NormWeights::LessOne).into()))?;
        let norm = Norm::weightless(weights, config.positive("rms_norm_eps")?);
        Ok(Self { norm, weight: cast(&weight.reshape(&shape)?, weights.dtype())? })
    }

    /// Normalises `[B, L, streams, D]`.
    pub fn forward(&self, streams: &Array) -> Result<Array> {
        Ok(self.norm.forward(streams)?.multiply(&self.weight)?)
    }
}

/// One block's connection to the streams.
pub struct GatedStreams {
    count: i32,
    norm: StreamNorm,
    /// The first factor of the gates, and then the logits of the update's weights if there is an update.
    down: FusedLinear,
    up: Linear,
    kernels: &'static dyn Kernels,
}

impl GatedStreams {
    /// The block that runs `body` between the streams.
    pub fn around(
        config: &Config,
        weights: &Weights,
        stored: NormWeights,
        body: impl Layer + 'static,
    ) -> Result<Residual> {
        Self::load(config, weights, stored, Some(Box::new(body)))
    }

    /// The last block, which makes one vector of the streams.
    pub fn end(config: &Config, weights: &Weights, stored: NormWeights) -> Result<Residual> {
        Self::load(config, weights, stored, None)
    }

    fn load(
        config: &Config,
        weights: &Weights,
        stored: NormWeights,
        body: Option<Box<dyn Layer>>,
    ) -> Result<Residual> {
        const DOWN: &str = "input_mix_weight_down";
        let (count, rank) = (config.count("hc_count")?, config.size("hc_lowrank")?);
        let norm = StreamNorm::load(config, &weights.at("hc_norm"), stored)?;
        let width = count.saturating_mul(config.size("hidden_size")?);
        let parts: Vec<_> = match body {
            Some(_) => UnloadedLinear::find_parts(
                weights,
                DOWN,
                [(DOWN, rank), ("block_inject_weight", count)],
                width,
                false,
            )?
            .into(),
            None => vec![UnloadedLinear::find(&weights.at(DOWN), width, rank, false)?],
        };
        let down = FusedLinear::join(parts, weights)?;
        let up = Linear::load(&weights.at("input_mix_weight_up"), rank, width, false)?;
        let connection = Self { count, norm, down, up, kernels: weights.kernels() };
        Ok(Residual::replacing(Connected { connection, norm: None, body }))
    }
}

impl Connection for GatedStreams {
    fn streams(&self) -> i32 {
        self.count
    }

    fn read(&self, streams: &Array, lora: &LoraRows) -> Result<(Array, Vec<Array>)> {
        let share = (self.count as f32).recip();
        let normed = self.norm.forward(streams)?;
        let mut parts = self.down.apply_normed(&normed.flatten(2, 3)?, None, lora)?;
        let [hidden] =
            self.kernels.elementwise(share, [&parts.remove(0)], [], |share, [x], []| {
                Ok([activate(Activation::Silu, &scale(x, share)?)?])
            })?;
        let logits = self.up.forward(&hidden, lora)?.reshape(normed.shape())?;
        let gated = self.kernels.activate(Activation::Sigmoid, &logits, Some(&normed))?;
        Ok((gated.mean_axis(2, false)?, parts))
    }

    fn write(&self, streams: &Array, update: &Array, gates: &[Array]) -> Result<Array> {
        let operands = [streams, update, &gates[0].expand_dims(3)?];
        let [sum] = self.kernels.elementwise(
            (self.count as f32).recip(),
            operands,
            [],
            |share, [streams, update, logits], []| {
                Ok([streams
                    .add(update.multiply(scale(&ops::sigmoid(scale(logits, share)?)?, 2.0)?)?)?])
            },
        )?;
        Ok(sum)
    }
}
