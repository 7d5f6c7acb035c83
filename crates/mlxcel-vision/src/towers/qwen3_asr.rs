//! Qwen3-ASR's tower: three strided convolutions over each chunk of frames, and a transformer over a
//! window of chunks.

use mlx_rs::Array;
use mlxcel_core::backend::ops::{cast, join, narrow};
use mlxcel_core::layers::{Activation, Functions, Linear, NO_LORA, Norm, named_activation};
use mlxcel_core::{Config, Result, Weights};

use super::sound::{Subsampling, sinusoids};
use super::{Block, BlockSpec, Projector};

/// The norms' epsilon is fixed, whatever the config says.
const EPSILON: f32 = 1e-5;
const NAMES: [(&str, &str); 5] = [
    ("input_layernorm", "self_attn_layer_norm"),
    ("post_attention_layernorm", "final_layer_norm"),
    ("o_proj", "out_proj"),
    ("up_proj", "fc1"),
    ("down_proj", "fc2"),
];

pub(crate) struct AsrTower {
    /// The frames of a chunk. Convolutions and positions start again in each.
    chunk: i32,
    convolutions: [Subsampling; 3],
    input: Linear,
    /// `[tokens of a chunk, width]`.
    positions: Array,
    blocks: Vec<Block>,
    last_norm: Norm,
    projector: Projector,
    functions: Functions,
}

impl AsrTower {
    /// The frames of a chunk.
    pub fn chunk_frames(config: &Config) -> Result<i32> {
        Ok(2 * config.count("n_window")?)
    }

    /// What the convolutions leave of a chunk's frames, or of its bands.
    pub fn subsampled(length: i32) -> i32 {
        (0..3).fold(length, |length, _| Subsampling::halved(length))
    }

    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let activation = named_activation(config, "activation_function")?;
        let spec = BlockSpec::read(config, activation, EPSILON)?;
        let (width, chunk) = (spec.mlp.width, Self::chunk_frames(config)?);
        if width % 2 != 0 {
            return Err(config.invalid("d_model", "must be even"));
        }
        let channels = config.count("downsample_hidden_size")?;
        let convolution =
            |name: &str, inputs| Subsampling::load(&weights.at(name), inputs, channels, true);
        let inputs = channels * Self::subsampled(config.count("num_mel_bins")?);
        let tokens = Self::subsampled(chunk);
        let positions = (0..tokens).flat_map(|token| sinusoids(token, width));
        let layers = weights.at("layers").renamed(&NAMES);
        let block = |index| Block::load(&spec, &layers.at(index));
        let widths = [width, width, config.size("output_dim")?];
        Ok(Self {
            chunk,
            convolutions: [
                convolution("conv2d1", 1)?,
                convolution("conv2d2", channels)?,
                convolution("conv2d3", channels)?,
            ],
            input: Linear::load(&weights.at("conv_out"), inputs, width, false)?,
            positions: cast(&Array::from_iter(positions, &[tokens, width]), weights.dtype())?,
            blocks: (0..config.count("encoder_layers")?).map(block).collect::<Result<_>>()?,
            last_norm: spec.norm(&weights.at("ln_post"))?,
            projector: Projector::load(weights, ["proj1", "proj2"], widths, activation, true)?,
            functions: Functions::of(weights),
        })
    }

    /// One window, `[1, frames, bands]`, to `[1, tokens, D]`.
    pub fn forward(&self, frames: &Array) -> Result<Array> {
        let length = frames.dim(1);
        let chunk = |start: i32| narrow(frames, 1, start..length.min(start + self.chunk));
        let starts = (0..length).step_by(self.chunk as usize);
        let chunks = starts.map(|start| self.embed(&chunk(start)?)).collect::<Result<Vec<_>>>()?;
        let mut x = join(&chunks, 1)?;
        for block in &self.blocks {
            x = block.forward(&x, Ok)?;
        }
        self.projector.forward(&self.last_norm.forward(&x)?)
    }

    /// The tokens of one chunk. A short chunk is padded first, which shows in its last token.
    fn embed(&self, frames: &Array) -> Result<Array> {
        let length = frames.dim(1);
        let padded =
            mlx_rs::ops::pad(frames, &[(0, 0), (0, self.chunk - length), (0, 0)], None, None)?;
        let mut x = padded.swap_axes(1, 2)?.expand_dims(3)?;
        for convolution in &self.convolutions {
            x = self.functions.activate(Activation::Gelu, &convolution.forward(&x)?)?;
        }
        let by_token = x.transpose_axes(&[0, 2, 3, 1])?.flatten(2, 3)?;
        let tokens = self.input.forward(&by_token, NO_LORA)?.add(&self.positions)?;
        narrow(&tokens, 1, 0..Self::subsampled(length))
    }
}
