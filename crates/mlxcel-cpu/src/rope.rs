//! Rotary position embedding.

use std::sync::Arc;

use mlx_rs::{Array, Dtype};

use crate::buffer::Buffer;
use crate::primitive::{are_floats, require};
use crate::{Cpu, Result, pool};

struct RopeParams {
    frequencies: Arc<[f32]>,
    interleaved: bool,
    positions: Arc<[i32]>,
}

impl Cpu {
    /// Rotates one pair of features of `x`, `[B, H, L, D]`, for each frequency. Each row has a
    /// position. Pairs are neighbours if `interleaved`, and half the rotated width apart if not.
    pub fn rope(
        self,
        x: &Array,
        frequencies: Arc<[f32]>,
        interleaved: bool,
        positions: Arc<[i32]>,
    ) -> Result<Array> {
        let fits = x.ndim() == 4
            && x.dim(2) as usize == positions.len()
            && (1..=x.dim(3) as usize / 2).contains(&frequencies.len());
        require(c"Rope", fits && are_floats(&[x]), &[x])?;
        self.launch(
            c"Rope",
            kernel,
            RopeParams { frequencies, interleaved, positions },
            &[x],
            x.shape(),
        )
    }

    /// Cuts `x`, `[B, L, (H + 2 · Hk) · D]` in `f32`, into queries, keys and values, each
    /// `[B, heads, L, D]`, and rotates the first two as [`Self::rope`] does.
    pub fn rotated_heads(
        self,
        x: &Array,
        [heads, kv_heads]: [i32; 2],
        frequencies: Arc<[f32]>,
        interleaved: bool,
        positions: Arc<[i32]>,
    ) -> Result<[Array; 3]> {
        let &[batch, length, all] = x.shape().first_chunk().unwrap_or(&[0; 3]);
        let width = all.checked_div(heads + 2 * kv_heads).unwrap_or(0);
        let fits = x.shape() == [batch, length, width * (heads + 2 * kv_heads)]
            && x.dtype() == Dtype::Float32
            && length as usize == positions.len()
            && (1..=width as usize / 2).contains(&frequencies.len());
        require(c"RotatedHeads", fits, &[x])?;
        let [queries, keys] = [heads, kv_heads].map(|heads| [batch, heads, length, width]);
        let params = (RopeParams { frequencies, interleaved, positions }, width as usize);
        self.launch_many(c"RotatedHeads", heads_kernel, params, &[x], [&queries, &keys, &keys])
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(params: &RopeParams, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (x, [_, _, length, width]) = (inputs[0].rows(), inputs[0].dims());
    let turns = Turns::new(params);
    pool::for_each_row(outputs[0], width, |row, out| {
        out.copy_from_slice(x.row(row));
        turns.apply(row % length, out);
    });
}

#[target_feature(enable = "avx2,fma,f16c")]
fn heads_kernel(params: &(RopeParams, usize), inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (x, [batch, length, _]) = (inputs[0].rows(), inputs[0].dims());
    let (turns, width) = (Turns::new(&params.0), params.1);
    let mut first_head = 0;
    for (output, is_rotated) in outputs.iter_mut().zip([true, true, false]) {
        let heads = output.len() / (batch * length * width);
        pool::for_each_row(output, width, |row, out| {
            let (head, token) = (row / length, row % length);
            let all = x.from(&[head / heads, token]);
            out.copy_from_slice(&all[(first_head + head % heads) * width..][..width]);
            if is_rotated {
                turns.apply(token, out);
            }
        });
        first_head += heads;
    }
}

struct Turns {
    /// For each token, the sines of its pairs' angles and then the cosines.
    table: Vec<f32>,
    pairs: usize,
    interleaved: bool,
}

impl Turns {
    fn new(RopeParams { frequencies, interleaved, positions }: &RopeParams) -> Self {
        let pairs = frequencies.len();
        let mut table = vec![0.0; positions.len() * 2 * pairs];
        pool::for_each_row(&mut table, 2 * pairs, |token, turn| {
            let position = positions[token] as f32;
            for (pair, frequency) in frequencies.iter().enumerate() {
                (turn[pair], turn[pairs + pair]) = (position * frequency).sin_cos();
            }
        });
        Self { table, pairs, interleaved: *interleaved }
    }

    #[inline(always)]
    fn apply(&self, token: usize, head: &mut [f32]) {
        let pairs = self.pairs;
        let (sines, cosines) = self.table[token * 2 * pairs..][..2 * pairs].split_at(pairs);
        let turn = sines.iter().zip(cosines);
        if self.interleaved {
            for ([a, b], (sin, cos)) in head.as_chunks_mut().0.iter_mut().zip(turn) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        } else {
            let (firsts, seconds) = head.split_at_mut(pairs);
            for ((a, b), (sin, cos)) in firsts.iter_mut().zip(seconds).zip(turn) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
    }
}
