//! Activation functions, alone or as a gate.

pub(crate) mod function;

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::graph::{are_floats, require};
use crate::math::{normal_cdf, sigmoid, tanh};
use crate::{Activation, Cpu, Result, pool};

impl Cpu {
    /// `activation(x)`, times `factor` if there is one.
    pub fn activate(
        self,
        activation: Activation,
        x: &Array,
        factor: Option<&Array>,
    ) -> Result<Array> {
        let inputs: Vec<&Array> = [x].into_iter().chain(factor).collect();
        let alike = factor.is_none_or(|factor| factor.shape() == x.shape());
        require(c"Activate", alike && activation.is_valid() && are_floats(&inputs), &inputs)?;
        self.launch(c"Activate", kernel, (self, activation), &inputs, x.shape())
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(&(cpu, activation): &(Cpu, Activation), inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (x, factor) = (inputs[0].rows(), inputs.get(1).map(Buffer::rows));
    pool::for_each_row(outputs[0], inputs[0].width(), |row, out| {
        activation.apply(cpu, x.row(row), factor.as_ref().map(|factor| factor.row(row)), out);
    });
}

impl Activation {
    pub(crate) fn is_valid(self) -> bool {
        match self {
            Self::ClampedSwiglu { limit, .. }
            | Self::CappedSilu(limit)
            | Self::ClampedSilu(limit) => limit >= 0.0,
            _ => true,
        }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub(crate) fn apply(self, cpu: Cpu, x: &[f32], factor: Option<&[f32]>, out: &mut [f32]) {
        const TWO_SQRT_2_OVER_PI: f32 = 1.595_769;
        cpu.vectorised(
            #[inline(always)]
            || match self {
                Activation::Silu => map(x, out, |x| x * sigmoid(x)),
                Activation::Gelu => map(x, out, |x| x * normal_cdf(x)),
                Activation::GeluTanh => {
                    map(x, out, |x| x * sigmoid(TWO_SQRT_2_OVER_PI * (x + 0.044_715 * x * x * x)))
                }
                Activation::QuickGelu => map(x, out, |x| x * sigmoid(1.702 * x)),
                Activation::Relu => map(x, out, |x| if x < 0.0 { 0.0 } else { x }),
                Activation::SquaredRelu => map(x, out, |x| if x < 0.0 { 0.0 } else { x * x }),
                Activation::Sigmoid => map(x, out, sigmoid),
                Activation::Tanh => map(x, out, tanh),
                Activation::ClampedSwiglu { alpha, limit } => map(x, out, |x| {
                    let x = if x > limit { limit } else { x };
                    x * sigmoid(alpha * x)
                }),
                Activation::ClampedSilu(limit) => map(x, out, |x| {
                    let x = if x > limit { limit } else { x };
                    x * sigmoid(x)
                }),
                Activation::SoftCappedSilu { cap, .. } => {
                    map(x, out, |x| cap * tanh(x / cap) * sigmoid(x))
                }
                Activation::CappedSilu(limit) => map(x, out, |x| {
                    let x = x * sigmoid(x);
                    if x > limit { limit } else { x }
                }),
            },
        );
        let Some(factor) = factor else { return };
        let pairs = out.iter_mut().zip(factor);
        match self {
            Activation::ClampedSwiglu { limit, .. } => {
                pairs.for_each(|(out, factor)| *out *= factor.clamp(-limit, limit) + 1.0);
            }
            Activation::SoftCappedSilu { factor_cap: cap, .. } => {
                pairs.for_each(|(out, factor)| *out *= cap * tanh(factor / cap));
            }
            Activation::CappedSilu(limit) | Activation::ClampedSilu(limit) => {
                pairs.for_each(|(out, factor)| *out *= factor.clamp(-limit, limit));
            }
            _ => pairs.for_each(|(out, factor)| *out *= factor),
        }
    }
}

#[inline(always)]
fn map(x: &[f32], out: &mut [f32], function: impl Fn(f32) -> f32) {
    for (out, &x) in out.iter_mut().zip(x) {
        *out = function(x);
    }
}
