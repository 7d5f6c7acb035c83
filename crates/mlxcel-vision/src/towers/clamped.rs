//! The linear layers of Gemma 4's towers.

use mlx_rs::{Array, ops};
use mlxcel_core::layers::{Linear, NO_LORA};
use mlxcel_core::{Result, Weights};

/// A projection whose input and output stay within the ranges that training saw.
pub(super) struct Clamped {
    linear: Linear,
    /// The minimum and the maximum, for the input and for the output.
    ranges: Option<[[Array; 2]; 2]>,
}

impl Clamped {
    pub fn load(weights: &Weights, inputs: i32, outputs: i32, is_clamped: bool) -> Result<Self> {
        let range = |side: &str| -> Result<[Array; 2]> {
            Ok([
                weights.tensor(&format!("{side}_min"), &[])?,
                weights.tensor(&format!("{side}_max"), &[])?,
            ])
        };
        let ranges = if is_clamped { Some([range("input")?, range("output")?]) } else { None };
        Ok(Self { linear: Linear::load(&weights.at("linear"), inputs, outputs, false)?, ranges })
    }

    pub fn forward(&self, x: &Array) -> Result<Array> {
        let Some([input, output]) = &self.ranges else {
            return self.linear.forward(x, NO_LORA);
        };
        let clamp =
            |x: &Array, [least, most]: &[Array; 2]| ops::minimum(ops::maximum(x, least)?, most);
        Ok(clamp(&self.linear.forward(&clamp(x, input)?, NO_LORA)?, output)?)
    }
}
