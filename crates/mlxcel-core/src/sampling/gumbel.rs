//! Exact draws: the largest of the logits plus Gumbel noise.
//!
//! Inverting a running `f32` sum never reaches the unlikely tokens of a large vocabulary. Noise for
//! every token would cost a launch for each row, as MLX takes one key at a time. So a block of
//! tokens is drawn first and a token within it second, with few enough numbers to make on the host.

use mlx_rs::{Array, ops};

use crate::Result;
use crate::backend::Kernels;
use crate::backend::ops::join;

const BLOCK: i32 = 512;

/// A token, `[R, 1]`, from the softmax of each row of `logits`, `[R, V]` in `f32`. A row's draw
/// depends on its own key alone.
pub(crate) fn draw(logits: &Array, keys: &[u64], kernels: &dyn Kernels) -> Result<Array> {
    let (rows, vocab_size) = (logits.dim(0), logits.dim(1));
    let blocks = (vocab_size as u32).div_ceil(BLOCK as u32) as i32;
    let mut padded = logits.clone();
    if blocks * BLOCK > vocab_size {
        let shape = [rows, blocks * BLOCK - vocab_size];
        padded =
            join(&[padded, ops::broadcast_to(Array::from_f32(f32::NEG_INFINITY), &shape)?], 1)?;
    }
    let by_block = padded.reshape(&[rows, blocks, BLOCK])?;

    let mut rngs: Vec<_> = keys.iter().map(|&key| fastrand::Rng::with_seed(key)).collect();
    let mut noisy_argmax = |scores: Array, count: i32| {
        let noise = rngs.iter_mut().flat_map(|rng| (0..count).map(|_| gumbel(rng)));
        kernels
            .argmax(&scores.reshape(&[rows, count])?.add(Array::from_iter(noise, &[rows, count]))?)
    };
    let block = noisy_argmax(kernels.log_sum_exp(&by_block)?, blocks)?;
    let within = noisy_argmax(by_block.take_along_axis(block.expand_dims(2)?, 1)?, BLOCK)?;

    let id = |id: i32| Array::from_slice(&[id as u32], &[]);
    // NaN can choose the padding, and the next step looks a token up before the host has checked it.
    Ok(ops::minimum(block.multiply(id(BLOCK))?.add(within)?, id(vocab_size - 1))?)
}

fn gumbel(rng: &mut fastrand::Rng) -> f32 {
    let uniform = rng.f64().max(f64::MIN_POSITIVE);
    -(-uniform.ln()).ln() as f32
}
