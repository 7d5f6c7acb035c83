//! Qwen's tower: a learnt grid of positions stretched over the picture, RoPE, and mergers of patches.

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::{cast, join, narrow};
use mlxcel_core::layers::{Activation, Functions, Linear, NO_LORA, Norm, named_activation};
use mlxcel_core::{Config, Result, Weights};

use super::positions::{Filter, PositionGrid};
use super::{Block, BlockSpec, Projector, patch_grid, rope_frequencies, squares};

/// The norms' epsilon is fixed, whatever the config says.
pub(super) const EPSILON: f32 = 1e-6;
const NAMES: [(&str, &str); 6] = [
    ("input_layernorm", "norm1"),
    ("post_attention_layernorm", "norm2"),
    ("self_attn", "attn"),
    ("o_proj", "proj"),
    ("up_proj", "linear_fc1"),
    ("down_proj", "linear_fc2"),
];

pub(crate) struct QwenTower {
    patch: i32,
    patches: Patches,
    positions: PositionGrid,
    frequencies: Vec<f32>,
    blocks: Vec<Block>,
    merger: Merger,
    /// The layers whose outputs also go to the text model, each with its own merger.
    deepstack: Vec<(usize, Merger)>,
    functions: Functions,
}

impl QwenTower {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let spec = BlockSpec::read(config, named_activation(config, "hidden_act")?, EPSILON)?;
        let depth = config.count("depth")? as usize;
        let layers = weights.at("blocks").renamed(&NAMES);
        let block = |index| Block::load(&spec, &layers.at(index));
        const TAPS: &str = "deepstack_visual_indexes";
        let mut deepstack = Vec::new();
        for (index, layer) in config.get::<Vec<usize>>(TAPS)?.into_iter().enumerate() {
            if layer >= depth || index >= depth {
                return Err(config.invalid(TAPS, format!("does not fit a tower of {depth} layers")));
            }
            let weights = weights.at("deepstack_merger_list").at(index);
            deepstack.push((layer, Merger::load(config, &spec, &weights, Normed::Squares)?));
        }
        Ok(Self {
            patch: config.count("patch_size")?,
            patches: Patches::load(config, &weights.at("patch_embed.proj"), true)?,
            positions: load_positions(config, &weights.at("pos_embed"))?,
            frequencies: rope_frequencies(config, spec.head_dim(), spec.head_dim() / 4)?,
            blocks: (0..depth).map(block).collect::<Result<_>>()?,
            merger: Merger::load(config, &spec, &weights.at("merger"), Normed::Patches)?,
            deepstack,
            functions: Functions::of(weights),
        })
    }

    /// `[frames, H, W, 3]` to `[sets, tokens, D]`. The first set is the tower's output, and the others
    /// are DeepStack's.
    pub fn forward(&self, pixels: &Array) -> Result<Array> {
        let grid = patch_grid(pixels, self.patch);
        let rope = self.functions.axial_rope([&self.frequencies; 2], grid);
        let patches = self.patches.forward(pixels)?;
        let mut x = self.positions.add_to(&patches, grid)?;
        let mut sets = Vec::new();
        for (index, block) in self.blocks.iter().enumerate() {
            x = block.forward(&x, |heads| rope.forward(heads))?;
            if let Some((_, merger)) = self.deepstack.iter().find(|(layer, _)| *layer == index) {
                sets.push(merger.forward(&x, grid)?);
            }
        }
        sets.insert(0, self.merger.forward(&x, grid)?);
        join(&sets, 0)
    }
}

/// The patch embedding, which is a convolution over a few frames of video.
pub(super) struct Patches {
    size: i32,
    /// For a still picture, which is repeated in every frame, so the frames' weights are summed.
    still: Linear,
    /// For how each later frame differs from the first.
    motion: Vec<Linear>,
}

impl Patches {
    pub fn load(config: &Config, weights: &Weights, bias: bool) -> Result<Self> {
        config.only("in_channels", 3)?;
        let width = config.size("hidden_size")?;
        let size = config.count("patch_size")?;
        let frames = config.count("temporal_patch_size")?;
        let channels_first = [width, 3, frames, size, size];
        let kernel = if weights.shape_of("weight").is_none_or(|shape| shape == channels_first) {
            weights.tensor("weight", &channels_first)?.transpose_axes(&[0, 2, 3, 4, 1])?
        } else {
            weights.tensor("weight", &[width, frames, size, size, 3])?
        };
        let sum = cast(&kernel, Dtype::Float32)?.sum_axis(1, false)?.flatten(1, 3)?;
        let bias = bias.then(|| weights.tensor("bias", &[width])).transpose()?;
        let of_frame = |frame: i32| {
            Linear::from_floats(narrow(&kernel, 1, frame..frame + 1)?.flatten(1, 4)?, None, weights)
        };
        Ok(Self {
            size,
            still: Linear::from_floats(cast(&sum, weights.dtype())?, bias, weights)?,
            motion: (1..frames).map(of_frame).collect::<Result<_>>()?,
        })
    }

    /// `[frames, H, W, 3]` to `[1, patches, width]`. A still picture is one frame.
    pub fn forward(&self, pixels: &Array) -> Result<Array> {
        let patches = squares(pixels, self.size)?;
        let first = narrow(&patches, 0, 0..1)?;
        let mut x = self.still.forward(&first, NO_LORA)?;
        for (frame, motion) in (1..patches.dim(0)).zip(&self.motion) {
            let change = narrow(&patches, 0, frame..frame + 1)?.subtract(&first)?;
            x = x.add(motion.forward(&change, NO_LORA)?)?;
        }
        Ok(x)
    }
}

fn load_positions(config: &Config, weights: &Weights) -> Result<PositionGrid> {
    const KEY: &str = "num_position_embeddings";
    let count = config.size(KEY)?;
    let side = count.isqrt();
    if side * side != count {
        return Err(config.invalid(KEY, format!("is {count}, which is not a square")));
    }
    let table = weights.table(&[count, config.size("hidden_size")?])?;
    PositionGrid::new(&table, [side; 2], Filter::Aligned)
}

/// Makes one token of each square of patches.
pub(super) struct Merger {
    size: i32,
    normed: Normed,
    norm: Norm,
    projector: Projector,
}

/// Whether a merger normalises each patch before merging, or each square after it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Normed {
    Patches,
    Squares,
}

impl Merger {
    pub fn load(
        config: &Config,
        spec: &BlockSpec,
        weights: &Weights,
        normed: Normed,
    ) -> Result<Self> {
        let size = config.count("spatial_merge_size")?;
        let width = config.size("hidden_size")?;
        let merged = width.saturating_mul(size * size);
        let widths = [merged, merged, config.size("out_hidden_size")?];
        let norm_width = if normed == Normed::Squares { merged } else { width };
        let names = ["linear_fc1", "linear_fc2"];
        Ok(Self {
            size,
            normed,
            norm: spec.norm_across(&weights.at("norm"), norm_width)?,
            projector: Projector::load(weights, names, widths, Activation::Gelu, true)?,
        })
    }

    pub fn forward(&self, x: &Array, [rows, columns]: [i32; 2]) -> Result<Array> {
        let merge = |x: &Array| squares(&x.reshape(&[1, rows, columns, -1])?, self.size);
        self.projector.forward(&match self.normed {
            Normed::Patches => merge(&self.norm.forward(x)?)?,
            Normed::Squares => self.norm.forward(&merge(x)?)?,
        })
    }
}
