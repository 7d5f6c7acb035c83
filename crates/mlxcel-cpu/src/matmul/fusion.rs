//! The small operations before and after a matmul, fused into its node.
//!
//! A row then goes from its norm or its gate straight to its rounding, and never leaves the L1 cache.
//! The results are bit for bit those of separate nodes.

use std::borrow::Cow;

use mlx_rs::Array;

use crate::buffer::{Buffer, Rows};
use crate::graph::place;
use crate::panel::Scratch;
use crate::{Activation, Cpu, norm, pool};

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
    /// Whether `x` may be rounded to `bf16`, for weights of that type on a processor that has it.
    pub may_use_bf16: bool,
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

/// A matmul's rows, each of which goes through [`Before`] when it is asked for.
pub(super) struct Inputs<'a> {
    x: Rows<'a>,
    pub count: usize,
    /// The width of a row after `before`.
    width: usize,
    before: Before<Cow<'a, [f32]>>,
    cpu: Cpu,
}

impl<'a> Inputs<'a> {
    /// The rows of `inputs[0]`.
    pub fn new(cpu: Cpu, before: Before<usize>, inputs: &'a [Buffer]) -> Self {
        let (x, width) = (&inputs[0], inputs[0].width());
        let (before, width) = match before {
            Before::Nothing => (Before::Nothing, width),
            Before::RmsNorm(weight, epsilon) => {
                (Before::RmsNorm(inputs[weight].dense_f32(), epsilon), width)
            }
            Before::Gate(activation) => (Before::Gate(activation), width / 2),
        };
        Self { x: x.rows(), count: x.len() / x.width(), width, before, cpu }
    }

    /// One row, which lies in `room` if it had to be computed.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn row<'b>(&'b self, row: usize, room: &'b mut Scratch) -> &'b [f32] {
        if matches!(self.before, Before::Nothing) {
            return self.x.row(row);
        }
        let out = room.take(self.width);
        self.write_row(row, out);
        out
    }

    /// Every row, one after another.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn all(&self) -> Cow<'_, [f32]> {
        if let (Before::Nothing, Some(dense)) = (&self.before, self.x.as_dense()) {
            return Cow::Borrowed(dense);
        }
        let mut rows = vec![0.0; self.count * self.width];
        pool::for_each_row(&mut rows, self.width, |row, out| self.write_row(row, out));
        Cow::Owned(rows)
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    fn write_row(&self, row: usize, out: &mut [f32]) {
        let x = self.x.row(row);
        match self.before {
            Before::Nothing => out.copy_from_slice(x),
            Before::RmsNorm(ref weight, epsilon) => {
                norm::normalise(
                    &norm::NormParams { epsilon, centred: false },
                    x,
                    Some(weight),
                    out,
                );
            }
            Before::Gate(activation) => {
                let (gate, factor) = x.split_at(self.width);
                activation.apply(self.cpu, gate, Some(factor), out);
            }
        }
    }
}
