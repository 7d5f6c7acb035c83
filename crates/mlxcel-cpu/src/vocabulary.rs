//! Reductions over the logits of a whole vocabulary.

use mlx_rs::{Array, Dtype};

use crate::buffer::Buffer;
use crate::graph::{are_floats, require};
use crate::{Cpu, Result, math, pool};

impl Cpu {
    /// `ln Σ exp(x)` over the last axis, which is kept with length 1. The result is `f32`.
    pub fn log_sum_exp(self, x: &Array) -> Result<Array> {
        require(c"LogSumExp", x.ndim() > 0 && are_floats(&[x]), &[x])?;
        let shape = [&x.shape()[..x.ndim() - 1], &[1]].concat();
        self.launch_many(c"LogSumExp", log_sum_exp, self, &[x], [&shape]).map(|[sums]| sums)
    }

    /// The first index of the largest value along the last axis, which is kept with length 1.
    pub fn argmax(self, x: &Array) -> Result<Array> {
        require(c"ArgMax", x.ndim() > 0 && are_floats(&[x]), &[x])?;
        let shape = [&x.shape()[..x.ndim() - 1], &[1]].concat();
        self.launch_typed(c"ArgMax", argmax, (), &[x], [(&shape, Dtype::Uint32)]).map(|[ids]| ids)
    }

    /// The largest value along the last axis, which is kept with length 1, or NaN if there is one.
    /// The result is `f32`.
    pub fn max(self, x: &Array) -> Result<Array> {
        require(c"Max", x.ndim() > 0 && are_floats(&[x]), &[x])?;
        let shape = [&x.shape()[..x.ndim() - 1], &[1]].concat();
        self.launch_many(c"Max", max, (), &[x], [&shape]).map(|[largest]| largest)
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn max(_: &(), inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let x = inputs[0].rows();
    pool::for_each_costly_row(outputs[0], 1, inputs[0].width(), |row, out| {
        let nans = math::sum_of(x.row(row), |x| f32::from(x.is_nan()));
        out[0] = if nans > 0.0 { f32::NAN } else { math::max(x.row(row)) };
    });
}

#[target_feature(enable = "avx2,fma,f16c")]
fn log_sum_exp(cpu: &Cpu, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let x = inputs[0].rows();
    pool::for_each_costly_row(outputs[0], 1, inputs[0].width(), |row, out| {
        out[0] = cpu.vectorised(
            #[inline(always)]
            || math::log_sum_exp(x.row(row)),
        );
    });
}

#[target_feature(enable = "avx2,fma,f16c")]
fn argmax(_: &(), inputs: &[Buffer], outputs: &mut [&mut [u32]]) {
    const BLOCK: usize = 512;
    let x = inputs[0].rows();
    pool::for_each_costly_row(outputs[0], 1, inputs[0].width(), |row, out| {
        let (x, mut best, mut start) = (x.row(row), f32::NEG_INFINITY, 0);
        for (index, block) in x.chunks(BLOCK).enumerate() {
            let max = math::max(block);
            if max > best {
                (best, start) = (max, index * BLOCK);
            }
        }
        out[0] = (start + x[start..].iter().position(|&x| x == best).unwrap_or(0)) as u32;
    });
}
