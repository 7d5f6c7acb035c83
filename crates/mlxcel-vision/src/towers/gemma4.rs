//! Gemma 4's tower: a Gemma transformer over patches, whose projections may be clamped.

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::{cast, narrow, scalar, scale, split_heads};
use mlxcel_core::layers::{
    Activation, AttentionSpec, Functions, Linear, NO_LORA, Norm, PatchRope, named_activation,
};
use mlxcel_core::{Config, Error, Result, Weights};

use super::clamped::Clamped;
use super::{patch_grid, rope_frequencies, squares};

pub(crate) struct Gemma4Tower {
    patch: i32,
    patches: Linear,
    /// Position embeddings, `[2, positions, width]`: a table for columns, and one for rows.
    positions: Array,
    frequencies: Vec<f32>,
    blocks: Vec<Block>,
    /// How many patches along a side are pooled into one token.
    pool: i32,
    /// The mean of each feature, and the reciprocal of its deviation.
    standard: Option<[Array; 2]>,
    functions: Functions,
}

impl Gemma4Tower {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let spec = AttentionSpec::read(config)?;
        let width = spec.width;
        let patch = config.count("patch_size")?;
        let embedder = weights.at("patch_embedder");
        let table = [2, config.size("position_embedding_size")?, width];
        let block = |index| Block::load(config, &spec, &weights.at("encoder.layers").at(index));
        let mut standard = None;
        if config.flag("standardize")? {
            let load = |name| weights.tensor_as(name, &[width], Dtype::Float32);
            standard = Some([load("std_bias")?, load("std_scale")?]);
        }
        Ok(Self {
            patch,
            patches: Linear::load(&embedder.at("input_proj"), 3 * patch * patch, width, false)?,
            positions: embedder.tensor("position_embedding_table", &table)?,
            frequencies: rope_frequencies(config, spec.head_dim, spec.head_dim / 4)?,
            blocks: (0..config.count("num_hidden_layers")?).map(block).collect::<Result<_>>()?,
            pool: config.count("pooling_kernel_size")?,
            standard,
            functions: Functions::of(weights),
        })
    }

    /// `[1, H, W, 3]` to `[1, tokens, width]`. The output is `f32`, since its values overflow
    /// `f16`.
    pub fn forward(&self, pixels: &Array) -> Result<Array> {
        let [rows, columns] = patch_grid(pixels, self.patch);
        let centred = scale(&pixels.subtract(scalar(0.5, pixels)?)?, 2.0)?;
        let patches = self.patches.forward(&squares(&centred, self.patch)?, NO_LORA)?;
        let mut x = patches.add(grid_positions(&self.positions, [rows, columns])?)?;
        let places = (0..rows * columns).flat_map(|patch| [patch % columns, patch / columns]);
        let rope = self.functions.rope(self.frequencies.clone(), places.collect());
        for block in &self.blocks {
            x = block.forward(&x, &rope)?;
        }
        let width = x.dim(2);
        let by_token = [rows / self.pool, self.pool, columns / self.pool, self.pool, width];
        let means = cast(&x, Dtype::Float32)?.reshape(&by_token)?.mean_axes(&[1, 3], false)?;
        let pooled = scale(&means.reshape(&[1, -1, width])?, (width as f32).sqrt())?;
        Ok(match &self.standard {
            Some([mean, gain]) => pooled.subtract(mean)?.multiply(gain)?,
            None => pooled,
        })
    }
}

/// The position embedding of each patch, `[1, rows · columns, width]`: the sum of its column's and
/// its row's entry in `tables`.
pub(crate) fn grid_positions(tables: &Array, [rows, columns]: [i32; 2]) -> Result<Array> {
    if rows.max(columns) > tables.dim(1) {
        return Err(Error::input(format!(
            "an image makes {columns} × {rows} patches, but this model has positions for {} a side",
            tables.dim(1)
        )));
    }
    let first = |axis: i32, count| narrow(&narrow(tables, 0, axis..axis + 1)?, 1, 0..count);
    let sums = first(0, columns)?.add(first(1, rows)?.swap_axes(0, 1)?)?;
    Ok(sums.reshape(&[1, rows * columns, -1])?)
}

struct Block {
    /// The norms before and after attention, and before and after the feed-forward network.
    norms: [Norm; 4],
    q_proj: Clamped,
    k_proj: Clamped,
    v_proj: Clamped,
    o_proj: Clamped,
    q_norm: Norm,
    k_norm: Norm,
    v_norm: Norm,
    head_dim: i32,
    gate_proj: Clamped,
    up_proj: Clamped,
    down_proj: Clamped,
    activation: Activation,
    functions: Functions,
}

impl Block {
    fn load(config: &Config, spec: &AttentionSpec, weights: &Weights) -> Result<Self> {
        let AttentionSpec { width, head_dim, .. } = *spec;
        let queries = spec.heads * head_dim;
        let keys = spec.kv_heads * head_dim;
        let hidden = config.size("intermediate_size")?;
        let epsilon = config.positive("rms_norm_eps")?;
        let is_clamped = config.flag("use_clipped_linears")?;
        let norm = |name: &str, width| Norm::rms(&weights.at(name), width, epsilon);
        let linear = |name: &str, inputs, outputs| {
            Clamped::load(&weights.at(name), inputs, outputs, is_clamped)
        };
        Ok(Self {
            norms: [
                norm("input_layernorm", width)?,
                norm("post_attention_layernorm", width)?,
                norm("pre_feedforward_layernorm", width)?,
                norm("post_feedforward_layernorm", width)?,
            ],
            q_proj: linear("self_attn.q_proj", width, queries)?,
            k_proj: linear("self_attn.k_proj", width, keys)?,
            v_proj: linear("self_attn.v_proj", width, keys)?,
            o_proj: linear("self_attn.o_proj", queries, width)?,
            q_norm: norm("self_attn.q_norm", head_dim)?,
            k_norm: norm("self_attn.k_norm", head_dim)?,
            v_norm: Norm::weightless(weights, epsilon),
            head_dim,
            gate_proj: linear("mlp.gate_proj", width, hidden)?,
            up_proj: linear("mlp.up_proj", width, hidden)?,
            down_proj: linear("mlp.down_proj", hidden, width)?,
            activation: named_activation(config, "hidden_activation")?,
            functions: Functions::of(weights),
        })
    }

    fn forward(&self, x: &Array, rope: &PatchRope) -> Result<Array> {
        let [before_attention, after_attention, before_mlp, after_mlp] = &self.norms;
        let attended = self.attend(&before_attention.forward(x)?, rope)?;
        let x = x.add(after_attention.forward(&attended)?)?;
        let normed = before_mlp.forward(&x)?;
        let gate = self.gate_proj.forward(&normed)?;
        let hidden =
            self.functions.gate(self.activation, &gate, &self.up_proj.forward(&normed)?)?;
        Ok(x.add(after_mlp.forward(&self.down_proj.forward(&hidden)?)?)?)
    }

    fn attend(&self, x: &Array, rope: &PatchRope) -> Result<Array> {
        let heads = |linear: &Clamped, norm: &Norm| {
            let projected = linear.forward(x)?;
            norm.forward(&split_heads(&projected, projected.dim(2) / self.head_dim)?)
        };
        // One half of a head rotates with the column and one with the row, so RoPE gets each half
        // as a position of its own.
        let rotate = |x: Array| -> Result<Array> {
            let halves = x.reshape(&[1, x.dim(1), -1, self.head_dim / 2])?;
            Ok(rope.forward(halves)?.reshape(x.shape())?)
        };
        let queries = rotate(heads(&self.q_proj, &self.q_norm)?)?;
        let keys = rotate(heads(&self.k_proj, &self.k_norm)?)?;
        let values = heads(&self.v_proj, &self.v_norm)?;
        self.o_proj.forward(&self.functions.full_attention_scaled([&queries, &keys, &values], 1.0)?)
    }
}
