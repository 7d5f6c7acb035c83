//! The small operations before and after a matmul, fused into its node.
//!
//! With few rows, a node costs more in MLX's graph than its arithmetic does. The results are bit for bit
//! those of separate nodes.

use std::borrow::Cow;

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::{Activation, Cpu, norm};

/// Everything that a matmul takes besides `x` and its weights.
#[derive(Clone, Copy, Default)]
pub struct Operands<'a> {
    /// What is done to `x` first.
    pub before: Before<&'a Array>,
    /// One for each output.
    pub bias: Option<&'a Array>,
    /// Added last. It has the shape of the result.
    pub residual: Option<&'a Array>,
    /// For a stack, the matrix of each row of `x`.
    pub choices: Option<&'a Array>,
    /// Whether `x` may be rounded to 8 bits, for weights that are small integers.
    pub may_round: bool,
}

/// What is done to each row on its way into a matmul.
#[derive(Clone, Copy, Default)]
pub enum Before<W> {
    /// The row is left as it is.
    #[default]
    Nothing,
    /// An RMS norm with this weight and epsilon.
    RmsNorm(W, f32),
    /// The activation of its first half, times its second.
    Gate(Activation),
}

impl Before<&Array> {
    /// Adds the norm's weight to a kernel's `inputs`, and names it by its index there.
    pub(super) fn placed<'a>(self, inputs: &mut Vec<&'a Array>) -> Before<usize>
    where
        Self: 'a,
    {
        match self {
            Self::Nothing => Before::Nothing,
            Self::RmsNorm(weight, epsilon) => Before::RmsNorm(place(weight, inputs), epsilon),
            Self::Gate(activation) => Before::Gate(activation),
        }
    }

    /// Whether it turns rows of `width` values into rows of `inputs`.
    pub(super) fn fits(self, width: i32, inputs: i32) -> bool {
        match self {
            Self::Nothing => width == inputs,
            Self::RmsNorm(weight, _) => width == inputs && weight.shape() == [inputs],
            Self::Gate(activation) => {
                width % 2 == 0 && width / 2 == inputs && activation.is_valid()
            }
        }
    }
}

impl Before<usize> {
    /// The rows of `inputs[0]`, after this operation.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub(super) fn apply(self, cpu: Cpu, inputs: &[Buffer]) -> Cow<'_, [f32]> {
        let (x, width) = (inputs[0].dense_f32(), inputs[0].width());
        let by_row = |outputs: usize, work: &dyn Fn(&[f32], &mut [f32])| {
            let mut rows = vec![0.0; x.len() / width * outputs];
            for (x, out) in x.chunks_exact(width).zip(rows.chunks_exact_mut(outputs)) {
                work(x, out);
            }
            Cow::Owned(rows)
        };
        match self {
            Self::Nothing => x,
            Self::RmsNorm(weight, epsilon) => {
                let weight = inputs[weight].dense_f32();
                let params = norm::NormParams { epsilon, centred: false };
                by_row(width, &|x, out| norm::normalise(&params, x, Some(&weight), out))
            }
            Self::Gate(activation) => by_row(width / 2, &|x, out| {
                let (gate, factor) = x.split_at(width / 2);
                activation.apply(cpu, gate, Some(factor), out);
            }),
        }
    }
}

/// Adds `array` to a kernel's inputs, and returns its index.
pub(super) fn place<'a>(array: &'a Array, inputs: &mut Vec<&'a Array>) -> usize {
    inputs.push(array);
    inputs.len() - 1
}
