//! Rotary position embedding.

use std::cell::RefCell;
use std::sync::Arc;

use mlx_rs::{Array, Dtype};

use crate::buffer::Buffer;
use crate::graph::{are_floats, place, require};
use crate::norm::{NormParams, normalise};
use crate::panel::Scratch;
use crate::{Cpu, Result, convert, pool};

/// How the output of a joined QKV projection becomes heads.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    /// The number of query heads, and of key heads.
    pub counts: [i32; 2],
    /// For queries, keys and values: the weight and the epsilon of an RMS norm on each head.
    pub norms: [Option<(Option<&'a Array>, f32)>; 3],
    /// The type that keys and values are rounded to.
    pub kv_dtype: Dtype,
}

struct HeadsParams {
    rope: RopeParams,
    width: usize,
    /// Each weight is named by its index among the inputs.
    norms: [Option<(Option<usize>, f32)>; 3],
    kv_dtype: Dtype,
}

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
    /// `[B, heads, L, D]`. It norms them, and rotates the first two as [`Self::rope`] does.
    pub fn rotated_heads(
        self,
        x: &Array,
        Heads { counts: [heads, kv_heads], norms, kv_dtype }: Heads,
        frequencies: Arc<[f32]>,
        interleaved: bool,
        positions: Arc<[i32]>,
    ) -> Result<[Array; 3]> {
        let &[batch, length, all] = x.shape().first_chunk().unwrap_or(&[0; 3]);
        let width = all.checked_div(heads + 2 * kv_heads).unwrap_or(0);
        let mut inputs = vec![x];
        let norms = norms.map(|norm| {
            norm.map(|(weight, epsilon)| (weight.map(|weight| place(weight, &mut inputs)), epsilon))
        });
        let fits = x.shape() == [batch, length, width * (heads + 2 * kv_heads)]
            && x.dtype() == Dtype::Float32
            && are_floats(&inputs)
            && inputs[1..].iter().all(|weight| weight.shape() == [width])
            && matches!(kv_dtype, Dtype::Float32 | Dtype::Float16 | Dtype::Bfloat16)
            && length as usize == positions.len()
            && (1..=width as usize / 2).contains(&frequencies.len());
        require(c"RotatedHeads", fits, &inputs)?;
        let [queries, keys] = [heads, kv_heads].map(|heads| [batch, heads, length, width]);
        let rope = RopeParams { frequencies, interleaved, positions };
        let params = HeadsParams { rope, width: width as usize, norms, kv_dtype };
        let outputs = [(&queries[..], Dtype::Float32), (&keys, kv_dtype), (&keys, kv_dtype)];
        self.launch_typed(c"RotatedHeads", heads_kernel, params, &inputs, outputs)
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
fn heads_kernel(params: &HeadsParams, inputs: &[Buffer], outputs: &mut [&mut [u8]]) {
    thread_local!(static HEAD: RefCell<Scratch> = RefCell::default());
    let (x, [batch, length, _]) = (inputs[0].rows(), inputs[0].dims());
    let (turns, width, kv_dtype) = (Turns::new(&params.rope), params.width, params.kv_dtype);
    let kinds = [(Dtype::Float32, true), (kv_dtype, true), (kv_dtype, false)];
    let mut first_head = 0;
    for ((output, (dtype, is_rotated)), norm) in outputs.iter_mut().zip(kinds).zip(params.norms) {
        let weight = norm.and_then(|(weight, _)| Some(inputs[weight?].dense_f32()));
        let norm = norm.map(|(_, epsilon)| NormParams { epsilon, centred: false });
        let row_bytes = width * if dtype == Dtype::Float32 { 4 } else { 2 };
        let heads = output.len() / (batch * length * row_bytes);
        pool::for_each_costly_row(output, length * row_bytes, length * width, |head, out| {
            HEAD.with_borrow_mut(|values| {
                let values = values.take(width);
                for (token, out) in out.chunks_exact_mut(row_bytes).enumerate() {
                    let all = x.from(&[head / heads, token]);
                    let projected = &all[(first_head + head % heads) * width..][..width];
                    match &norm {
                        Some(norm) => normalise(norm, projected, weight.as_deref(), values),
                        None => values.copy_from_slice(projected),
                    }
                    if is_rotated {
                        turns.apply(token, values);
                    }
                    convert::store(dtype, values, out);
                }
            });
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
