//! Gemma 4's per-layer embeddings: a small vector for each token and layer, and the block that adds
//! it.

use std::f32::consts::FRAC_1_SQRT_2;

use mlx_rs::Array;

use super::Embedding;
use crate::backend::ops::{scale, split_all};
use crate::backend::{Activation, Kernels, named_activation};
use crate::layers::basic::{Layer, Linear, Norm};
use crate::lora::LoraRows;
use crate::{Config, Error, Result, Step, Weights};

const WIDTH: &str = "hidden_size_per_layer_input";

/// Makes each layer's embeddings, from a table of token ids and a projection of the model's input.
pub struct PerLayerEmbedding {
    table: Embedding,
    projection: Linear,
    norm: Norm,
    /// The token id that is looked up for an image's rows.
    filler: u32,
    layers: i32,
}

impl PerLayerEmbedding {
    /// Loads the table and the projection. `weights` is the parent of the model's layers.
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        const TOKENS: &str = "vocab_size_per_layer_input";
        let weights = &weights.on_first_host();
        let model_width = config.size("hidden_size")?;
        let layers = config.count("num_hidden_layers")?;
        let width = config.count(WIDTH)?;
        let tokens = config.size(TOKENS)?;
        if tokens < config.size("vocab_size")? {
            return Err(config.invalid(TOKENS, format!("is {tokens}, less than the vocabulary")));
        }
        let filler = config.optional("pad_token_id")?.unwrap_or(0);
        if filler >= tokens as u32 {
            return Err(
                config.invalid("pad_token_id", format!("is {filler}, outside the vocabulary"))
            );
        }
        let table = Embedding::sized(
            &weights.at("embed_tokens_per_layer"),
            [tokens, layers * width],
            false,
        )?;
        let projection = weights.at("per_layer_model_projection");
        // The reference divides the projection by the root of the model's width. Only the norm
        // would notice, so its epsilon is scaled instead.
        let epsilon = config.positive("rms_norm_eps")? * model_width as f32;
        Ok(Self {
            table: table.scaled_by((width as f32).sqrt()),
            projection: Linear::load(&projection, model_width, layers * width, false)?,
            norm: Norm::rms(&weights.at("per_layer_projection_norm"), width, epsilon)?,
            filler,
            layers,
        })
    }

    /// `[B, L, width]` for each layer.
    pub(super) fn forward(&self, embeddings: &Array, step: &Step) -> Result<Vec<Array>> {
        let looked_up = self.table.forward(&step.text_ids(self.filler)?, &step.lora())?;
        let width = looked_up.dim(-1) / self.layers;
        let projected = self.projection.forward(embeddings, &step.lora())?;
        let normed = self.norm.forward(&projected.reshape(&[-1, width])?)?;
        let mixed = scale(&normed.reshape(projected.shape())?.add(looked_up)?, FRAC_1_SQRT_2)?;
        split_all(&mixed, -1, &vec![width; self.layers as usize])
    }
}

/// Adds one layer's per-layer embedding, gated by the residual stream.
pub struct PerLayerGate {
    layer: usize,
    gate: Linear,
    activation: Activation,
    output: Linear,
    kernels: &'static dyn Kernels,
}

impl PerLayerGate {
    /// Loads the gate of the layer with this index.
    pub fn load(config: &Config, weights: &Weights, layer: usize) -> Result<Self> {
        let model_width = config.size("hidden_size")?;
        let width = config.count(WIDTH)?;
        Ok(Self {
            layer,
            gate: Linear::load(&weights.at("per_layer_input_gate"), model_width, width, false)?,
            activation: named_activation(config, "hidden_activation")?,
            output: Linear::load(&weights.at("per_layer_projection"), width, model_width, false)?,
            kernels: weights.kernels(),
        })
    }

    /// The update for `x`, from the per-layer `embedding` of the same rows.
    pub(crate) fn apply(&self, x: &Array, embedding: &Array, lora: &LoraRows) -> Result<Array> {
        let gate = self.gate.forward(x, lora)?;
        self.output.forward(&self.kernels.activate(self.activation, &gate, Some(embedding))?, lora)
    }
}

impl Layer for PerLayerGate {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let embedding = step.layer_inputs.get(self.layer);
        let embedding =
            embedding.ok_or_else(|| Error::model("the decoder has no embedding for each layer"))?;
        self.apply(x, &step.yielded_rows(embedding)?, &step.lora())
    }
}
