//! Sampling's filters, over the logits of a whole vocabulary.

use mlx_rs::{Array, Dtype};

use crate::buffer::Buffer;
use crate::graph::{are_floats, require};
use crate::{Cpu, Result, math, pool};

/// Which tokens a row may draw, and how evenly.
#[derive(Clone, Copy)]
pub struct Filter {
    /// How many of the likeliest tokens are kept, or 0 for all.
    pub top_k: usize,
    /// The fewest tokens that hold this much of the probability are kept.
    pub top_p: f32,
    /// A token is kept if it is at least this fraction as likely as the best.
    pub min_p: f32,
    /// What the logits are divided by.
    pub temperature: f32,
}

impl Cpu {
    /// `logits` in `f32`, with −∞ wherever `allowed`, of the same shape, is false.
    pub fn mask(self, logits: &Array, allowed: &Array) -> Result<Array> {
        let fits = allowed.shape() == logits.shape() && allowed.dtype() == Dtype::Bool;
        let inputs = [logits, allowed];
        require(c"Mask", fits && are_floats(&[logits]), &inputs)?;
        self.launch_many(c"Mask", mask, (), &inputs, [logits.shape()]).map(|[masked]| masked)
    }

    /// For each row of `logits`, `[R, V]`: its distance from the row's `best`, over the temperature,
    /// and −∞ for the tokens that its filter drops. The result is `f32`.
    pub fn temper(self, logits: &Array, best: &Array, filters: Vec<Filter>) -> Result<Array> {
        let inputs = [logits, best];
        let fits = matches!(*logits.shape(), [rows, _] if rows as usize == filters.len());
        require(c"Temper", fits && best.size() == filters.len() && are_floats(&inputs), &inputs)?;
        let tempered =
            self.launch_many(c"Temper", temper, (self, filters), &inputs, [logits.shape()]);
        tempered.map(|[tempered]| tempered)
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn mask(_: &(), inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (logits, allowed) = (inputs[0].rows(), inputs[1].byte_rows());
    pool::for_each_row(outputs[0], inputs[0].width(), |row, out| {
        for (out, (&logit, &allowed)) in
            out.iter_mut().zip(logits.row(row).iter().zip(allowed.row(row)))
        {
            *out = if allowed != 0 { logit } else { f32::NEG_INFINITY };
        }
    });
}

fn temper((cpu, filters): &(Cpu, Vec<Filter>), inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (logits, best) = (inputs[0].rows(), inputs[1].dense_f32());
    pool::for_each_row(outputs[0], inputs[0].width(), |row, out| {
        let (Filter { top_k, top_p, min_p, temperature }, best) = (filters[row], best[row]);
        cpu.vectorised(
            #[inline(always)]
            || {
                // With the best at zero, no temperature is small enough to overflow.
                out.iter_mut().zip(logits.row(row)).for_each(|(out, logit)| *out = logit - best);
                let (mut total, mut lowest) = (0.0, f32::NEG_INFINITY);
                if top_p < 1.0 || top_k > 0 {
                    total = math::log_sum_exp(out);
                    lowest = floor(out, total, top_k, top_p);
                }
                let least = min_p.ln();
                for shifted in out.iter_mut() {
                    let is_kept = (*shifted - total >= lowest) & (*shifted >= least);
                    *shifted = if is_kept { *shifted / temperature } else { f32::NEG_INFINITY };
                }
            },
        );
    });
}

/// The lowest log-probability that top-k and top-p keep. A token's is its logit less `total`.
#[inline(always)]
fn floor(logits: &[f32], total: f32, top_k: usize, top_p: f32) -> f32 {
    const BLOCK: usize = 64;
    let descending = |a: &f32, b: &f32| b.total_cmp(a);
    let top_k = if top_k == 0 { usize::MAX } else { top_k };
    let mut maxima = Vec::with_capacity(logits.len().div_ceil(BLOCK));
    for block in logits.chunks(BLOCK) {
        maxima.push(math::max(block) - total);
    }
    // Tokens below this hold less than `1 − top_p` between them, so the nucleus needs none.
    let negligible = ((1.0 - top_p) / logits.len() as f32).ln().min(math::max(&maxima));
    // A nucleus is usually small, so the likeliest few are tried first.
    let mut count = if top_p < 1.0 { top_k.min(BLOCK) } else { top_k };
    loop {
        // At least `count` tokens reach the largest value of the `count`-th best block.
        let mut lowest = negligible;
        if count <= maxima.len() {
            lowest = lowest.max(*maxima.clone().select_nth_unstable_by(count - 1, descending).1);
        }
        let blocks = logits.chunks(BLOCK).zip(&maxima).filter(|(_, max)| **max >= lowest);
        let mut candidates: Vec<f32> = blocks
            .flat_map(|(block, _)| block)
            .map(|logit| logit - total)
            .filter(|&x| x >= lowest)
            .collect();
        if count < candidates.len() {
            candidates.select_nth_unstable_by(count, descending);
            candidates.truncate(count);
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
        if count == top_k || candidates.len() < count {
            return candidates.into_iter().fold(f32::INFINITY, f32::min);
        }
        count = if count == BLOCK { top_k.min(BLOCK * 16) } else { top_k };
    }
}
