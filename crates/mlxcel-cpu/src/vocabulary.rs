//! Reductions over the logits of a whole vocabulary.

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::primitive::{are_floats, require};
use crate::{Cpu, Result, math, pool};

impl Cpu {
    /// `ln Σ exp(x)` over the last axis, which is kept with length 1. The result is `f32`.
    pub fn log_sum_exp(self, x: &Array) -> Result<Array> {
        require(c"LogSumExp", x.ndim() > 0 && are_floats(&[x]), &[x])?;
        let shape = [&x.shape()[..x.ndim() - 1], &[1]].concat();
        self.launch_many(c"LogSumExp", log_sum_exp, (), &[x], [&shape]).map(|[sums]| sums)
    }

    /// The first index of the largest value along the last axis, which is kept with length 1.
    pub fn argmax(self, x: &Array) -> Result<Array> {
        // Kernels write floats, which count exactly this far.
        require(c"ArgMax", x.ndim() > 0 && x.dim(-1) <= 1 << 24 && are_floats(&[x]), &[x])?;
        let shape = [&x.shape()[..x.ndim() - 1], &[1]].concat();
        let [indices] = self.launch_many(c"ArgMax", argmax, (), &[x], [&shape])?;
        indices.as_dtype(mlx_rs::Dtype::Uint32)
    }

    /// The lowest of the fewest `logprobs`, `[1, V]`, that hold `mass` of the probability: `[1, 1]`.
    pub fn nucleus_floor(self, logprobs: &Array, mass: f32) -> Result<Array> {
        require(
            c"Nucleus",
            matches!(logprobs.shape(), [1, _]) && are_floats(&[logprobs]),
            &[logprobs],
        )?;
        self.launch(c"Nucleus", nucleus_floor, mass, &[logprobs], &[1, 1])
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn log_sum_exp(_: &(), inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let x = inputs[0].rows();
    pool::for_each_costly_row(outputs[0], 1, inputs[0].width(), |row, out| {
        let (x, mut total) = (x.row(row), 0.0);
        let max = math::max(x);
        // One running f32 sum would round away the unlikely tokens, which together matter.
        for block in x.chunks(256) {
            total += f64::from(math::sum_of(block, |x| math::exp(x - max)));
        }
        out[0] = max + total.ln() as f32;
    });
}

#[target_feature(enable = "avx2,fma,f16c")]
fn argmax(_: &(), inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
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
        out[0] = (start + x[start..].iter().position(|&x| x == best).unwrap_or(0)) as f32;
    });
}

fn nucleus_floor(mass: &f32, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let logprobs = inputs[0].dense_f32();
    // Tokens below this hold less than `1 − mass` between them, so the nucleus needs none.
    let negligible = ((1.0 - mass) / logprobs.len() as f32).ln();
    let mut candidates: Vec<f32> =
        logprobs.iter().copied().filter(|&logprob| logprob >= negligible).collect();
    candidates.sort_unstable_by(|a, b| b.total_cmp(a));
    let mut held = 0.0;
    let floor = candidates.into_iter().find(|logprob| {
        held += f64::from(logprob.exp());
        held >= f64::from(*mass)
    });
    outputs[0][0] = floor.unwrap_or(f32::NEG_INFINITY);
}
