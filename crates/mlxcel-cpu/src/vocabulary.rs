//! Reductions over the logits of a whole vocabulary.

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::graph::{are_floats, require};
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

    /// The largest value along the last axis, which is kept with length 1, or NaN if there is one.
    /// The result is `f32`.
    pub fn max(self, x: &Array) -> Result<Array> {
        require(c"Max", x.ndim() > 0 && are_floats(&[x]), &[x])?;
        let shape = [&x.shape()[..x.ndim() - 1], &[1]].concat();
        self.launch_many(c"Max", max, (), &[x], [&shape]).map(|[largest]| largest)
    }

    /// For each row of `logprobs`, `[R, V]`, the lowest value that its `(top_k, top_p)` keeps: `[R, 1]`.
    pub fn filter_floor(self, logprobs: &Array, filters: Vec<(usize, f32)>) -> Result<Array> {
        let fits = logprobs.ndim() == 2 && logprobs.dim(0) as usize == filters.len();
        require(c"FilterFloor", fits && are_floats(&[logprobs]), &[logprobs])?;
        self.launch(c"FilterFloor", filter_floor, filters, &[logprobs], &[logprobs.dim(0), 1])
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
fn log_sum_exp(_: &(), inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let x = inputs[0].rows();
    pool::for_each_costly_row(outputs[0], 1, inputs[0].width(), |row, out| {
        let (x, mut total) = (x.row(row), 0.0);
        // Finite even for a row that is entirely masked, whose sum is then 0.
        let max = math::max(x).max(f32::MIN);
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

#[expect(clippy::ptr_arg, reason = "a kernel takes its params as they were launched")]
fn filter_floor(filters: &Vec<(usize, f32)>, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let logprobs = inputs[0].rows();
    pool::for_each_costly_row(outputs[0], 1, inputs[0].width(), |row, out| {
        let (top_k, top_p) = filters[row];
        out[0] = floor(logprobs.row(row), top_k, top_p);
    });
}

fn floor(logprobs: &[f32], top_k: usize, top_p: f32) -> f32 {
    // Tokens below this hold less than `1 − top_p` between them, so the nucleus needs none.
    let negligible = ((1.0 - top_p) / logprobs.len() as f32).ln().min(math::max(logprobs));
    let mut candidates: Vec<f32> =
        logprobs.iter().copied().filter(|&logprob| logprob >= negligible).collect();
    let descending = |a: &f32, b: &f32| b.total_cmp(a);
    if (1..candidates.len()).contains(&top_k) {
        candidates.select_nth_unstable_by(top_k, descending);
        candidates.truncate(top_k);
    }
    if top_p < 1.0 {
        candidates.sort_unstable_by(descending);
        let mut held = 0.0;
        for &logprob in &candidates {
            held += f64::from(logprob.exp());
            if held >= f64::from(top_p) {
                return logprob;
            }
        }
    }
    candidates.into_iter().fold(f32::INFINITY, f32::min)
}
