//! EmbeddingGemma 2's input for each layer, which is projected from the token's embedding.

use mlx_rs::Array;

use crate::layers::basic::{Linear, Norm};
use crate::layers::decoder::PerLayerGate;
use crate::lora::NO_LORA;
use crate::{Config, Result, Weights};

/// What follows each block of an encoder: a gated projection of the embedding, and a gain.
pub struct PerLayerInputs {
    norm: Norm,
    layers: Vec<LayerInput>,
}

struct LayerInput {
    /// This layer's part of the projection. A pass never holds the parts of all layers at once.
    projection: Linear,
    gate: PerLayerGate,
    output_norm: Norm,
    gain: Array,
}

impl PerLayerInputs {
    /// `weights` is the parent of the model's layers.
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let model_width = config.size("hidden_size")?;
        let width = config.count("hidden_size_per_layer_input")?;
        let count = config.count("num_hidden_layers")?;
        let epsilon = config.positive("rms_norm_eps")?;
        let projection = weights.at("ple.per_layer_model_projection");
        let projection = Linear::load(&projection, model_width, count * width, false)?;
        let layer = |index: i32| {
            let layer = weights.at("layers").at(index);
            let block = layer.at("ple_block");
            Ok(LayerInput {
                projection: projection.outputs(index * width..(index + 1) * width)?,
                gate: PerLayerGate::load(config, &block, index as usize)?,
                output_norm: Norm::rms(
                    &block.at("post_per_layer_input_norm"),
                    model_width,
                    epsilon,
                )?,
                gain: layer.tensor("layer_scalar", &[1])?,
            })
        };
        // The reference divides the projection by the root of the model's width. Only the norm would
        // notice, so its epsilon is scaled instead.
        let norm = weights.at("ple.per_layer_projection_norm");
        let norm = Norm::rms(&norm, width, epsilon * model_width as f32)?;
        Ok(Self { norm, layers: (0..count).map(layer).collect::<Result<_>>()? })
    }

    /// Finishes block `index`, whose output `x` has the rows of `embeddings`.
    pub(super) fn add(&self, index: usize, x: &Array, embeddings: &Array) -> Result<Array> {
        let layer = &self.layers[index];
        let input = self.norm.forward(&layer.projection.forward(embeddings, NO_LORA)?)?;
        let update = layer.output_norm.forward(&layer.gate.apply(x, &input, NO_LORA)?)?;
        Ok(x.add(update)?.multiply(&layer.gain)?)
    }
}
