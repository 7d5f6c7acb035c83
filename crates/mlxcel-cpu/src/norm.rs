//! RMS and layer normalisation over the last axis.

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::graph::{are_floats, require};
use crate::math::sum_of;
use crate::{Cpu, Result, pool};

pub(crate) struct NormParams {
    pub epsilon: f32,
    pub centred: bool,
}

impl Cpu {
    /// `x / rms(x) · weight`.
    pub fn rms_norm(self, x: &Array, weight: Option<&Array>, epsilon: f32) -> Result<Array> {
        self.norm(NormParams { epsilon, centred: false }, [Some(x), weight, None])
    }

    /// `(x − mean) / deviation · weight + bias`.
    pub fn layer_norm(
        self,
        x: &Array,
        weight: &Array,
        bias: Option<&Array>,
        epsilon: f32,
    ) -> Result<Array> {
        self.norm(NormParams { epsilon, centred: true }, [Some(x), Some(weight), bias])
    }

    fn norm(self, params: NormParams, inputs: [Option<&Array>; 3]) -> Result<Array> {
        let inputs: Vec<&Array> = inputs.into_iter().flatten().collect();
        let shape = inputs[0].shape();
        let fits =
            inputs[1..].iter().all(|vector| vector.ndim() == 1 && shape.ends_with(vector.shape()));
        require(c"Norm", fits && are_floats(&inputs), &inputs)?;
        self.launch(c"Norm", kernel, params, &inputs, shape)
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(params: &NormParams, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (x, width) = (inputs[0].rows(), inputs[0].width());
    let [weight, bias] = [1, 2].map(|input| inputs.get(input).map(Buffer::dense_f32));
    pool::for_each_row(outputs[0], width, |row, out| {
        normalise(params, x.row(row), weight.as_deref(), out);
        if let Some(bias) = &bias {
            out.iter_mut().zip(bias.iter()).for_each(|(out, bias)| *out += bias);
        }
    });
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(crate) fn normalise(params: &NormParams, x: &[f32], weight: Option<&[f32]>, out: &mut [f32]) {
    let width = x.len() as f32;
    let mean = if params.centred { sum_of(x, |x| x) / width } else { 0.0 };
    let variance = sum_of(x, |x| (x - mean) * (x - mean)) / width;
    let scale = 1.0 / (variance + params.epsilon).sqrt();
    out.iter_mut().zip(x).for_each(|(out, x)| *out = (x - mean) * scale);
    if let Some(weight) = weight {
        out.iter_mut().zip(weight).for_each(|(out, weight)| *out *= weight);
    }
}
