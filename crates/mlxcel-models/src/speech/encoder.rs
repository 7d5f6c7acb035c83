//! Whisper's encoder: two convolutions, and a transformer over the whole window.

use mlx_rs::Array;
use mlxcel_core::backend::ops::cast;
use mlxcel_core::layers::{
    Activation, Conv1d, Encoder, EncoderAttention, EncoderBlock, EncoderPattern, Functions, Mlp,
    Norm, NormPlacement, PackedTexts,
};
use mlxcel_core::{Result, Weights};

use super::config::{StackSpec, WhisperConfig};

pub(super) struct AudioEncoder {
    convolutions: [Conv1d; 2],
    positions: Array,
    transformer: Encoder,
    functions: Functions,
}

impl AudioEncoder {
    pub fn load(config: &WhisperConfig, weights: &Weights) -> Result<Self> {
        let StackSpec { layers, attention, mlp } = config.stack("encoder")?;
        let (width, steps) = (config.width, config.steps as i32);
        let block = |index: i32| {
            let layer = weights.at("layers").at(index);
            let norm = |name| layer_norm(&layer.at(name), width);
            let pattern = EncoderPattern::Bidirectional;
            Ok(EncoderBlock {
                attention: EncoderAttention::load(&attention, pattern, &layer.at("self_attn"))?,
                mlp: Mlp::load(&mlp, &layer)?,
                norms: NormPlacement::Input([
                    norm("self_attn_layer_norm")?,
                    norm("final_layer_norm")?,
                ]),
            })
        };
        let blocks = (0..layers).map(block).collect::<Result<_>>()?;
        let norm = layer_norm(&weights.at("layer_norm"), width)?;
        // mlx-whisper stores no positions.
        let positions = if weights.has(POSITIONS) || weights.is_blueprint() {
            weights.tensor(POSITIONS, &[steps, width])?
        } else {
            cast(&sinusoids(steps, width), weights.dtype())?
        };
        weights.evaluate([&positions])?;
        Ok(Self {
            convolutions: [
                Conv1d::load(&weights.at("conv1"), [config.bands as i32, width], 3, 1)?,
                Conv1d::load(&weights.at("conv2"), [width, width], 3, 2)?,
            ],
            positions,
            transformer: Encoder::new(blocks, Some(norm), &mlp, weights),
            functions: Functions::of(weights),
        })
    }

    /// About the memory that a pass takes beside the weights.
    pub fn working_bytes(&self) -> u64 {
        let ([step, pair], steps) =
            (self.transformer.working_bytes(), self.positions.dim(0) as u64);
        steps * (step + pair * steps)
    }

    /// A window's frames, `[1, 2 · S, bands]`, to `[1, S, D]`.
    pub fn forward(&self, frames: &Array) -> Result<Array> {
        let mut x = cast(frames, self.positions.dtype())?;
        for convolution in &self.convolutions {
            x = self.functions.activate(Activation::Gelu, &convolution.forward(&x)?)?;
        }
        let window = PackedTexts::new([x.dim(1) as usize], None);
        self.transformer.forward(&x.add(&self.positions)?, &window)
    }
}

/// The name of the table of positions, in the encoder and in the decoder.
pub(super) const POSITIONS: &str = "embed_positions.weight";

pub(super) fn layer_norm(weights: &Weights, width: i32) -> Result<Norm> {
    Norm::layer(weights, width, 1e-5, true)
}

/// `[steps, width]`: sines and then cosines, whose frequencies fall from 1 to 1/10,000.
fn sinusoids(steps: i32, width: i32) -> Array {
    let half = (width + 1) / 2;
    let exponent = |pair: i32| -f64::from(pair) / f64::from((half - 1).max(1));
    let frequencies = Vec::from_iter((0..half).map(|pair| 1e4f64.powf(exponent(pair))));
    let value = |index: i32| {
        let (step, feature) = (index / width, index % width);
        let angle = f64::from(step) * frequencies[(feature % half) as usize];
        (if feature < half { angle.sin() } else { angle.cos() }) as f32
    };
    Array::from_iter((0..steps * width).map(value), &[steps, width])
}
