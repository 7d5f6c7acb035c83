//! From a tower's features to the text model's embeddings.

use mlx_rs::Array;
use mlxcel_core::layers::{Activation, Functions, Linear, NO_LORA};
use mlxcel_core::{Result, Weights};

/// Two linear layers with an activation between them.
pub(crate) struct Projector {
    first: Linear,
    second: Linear,
    activation: Activation,
    functions: Functions,
}

impl Projector {
    /// `widths` are those of the input, the middle and the output.
    pub fn load(
        weights: &Weights,
        names: [&str; 2],
        widths: [i32; 3],
        activation: Activation,
        bias: bool,
    ) -> Result<Self> {
        let layer = |index: usize| {
            Linear::load(&weights.at(names[index]), widths[index], widths[index + 1], bias)
        };
        Ok(Self {
            first: layer(0)?,
            second: layer(1)?,
            activation,
            functions: Functions::of(weights),
        })
    }

    pub fn forward(&self, x: &Array) -> Result<Array> {
        let hidden = self.functions.activate(self.activation, &self.first.forward(x, NO_LORA)?)?;
        self.second.forward(&hidden, NO_LORA)
    }
}
