//! Everything that a gated delta layer does between its projections, as one node however long the input.
//!
//! A task takes one key head through time, a few tokens at once, so that nothing between the
//! convolution and the last norm leaves the cache.

#![allow(unsafe_code)]

mod memory;

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;

use mlx_rs::Array;

use self::memory::Cells;
use crate::buffer::{Buffer, Rows};
use crate::graph::{are_floats, require};
use crate::panel::{self, COLUMNS, Scratch, Strided};
use crate::pool::{self, SharedOutput};
use crate::{Activation, Cpu, Result, math, norm};

const TOKENS_AT_ONCE: usize = 16;

/// A layer with `G` heads of queries and keys of `N` features, and `H` heads of values of `P`.
#[derive(Clone, Copy)]
pub struct DeltaLayer<'a> {
    /// `[C, K, 1]`, for the queries', the keys' and then the values' channels.
    pub taps: &'a Array,
    /// The activation after the convolution.
    pub activation: Activation,
    /// Added to the squared length of each query and key.
    pub length_epsilon: f32,
    /// `[H]`: the log of a decay is `rate · softplus(logit + dt_bias)`. If `G` is `H`, it may be `[H · N]`,
    /// for a decay of each of a key's features.
    pub rates: &'a Array,
    /// As `rates`.
    pub dt_bias: &'a Array,
    /// With this, the log of a decay is `bound · σ(−rate · (logit + dt_bias))`.
    pub decay_bound: Option<f32>,
    /// The weight, `[P]`, and the epsilon of the RMS norm of each head's output.
    pub norm: (&'a Array, f32),
}

struct DeltaParams {
    cpu: Cpu,
    activation: Activation,
    length_epsilon: f32,
    decay_bound: Option<f32>,
    norm: norm::NormParams,
}

impl Cpu {
    /// Convolves `x`, `[B, L, C]`, into queries, keys and values. Then it runs
    /// `memory = decay · memory`, `memory += beta · (value − memory · key) · keyᵀ` and
    /// `y = norm(memory · query)` along `L`. The logits of beta are `[B, L, H]`, and those of the decay
    /// have one for each rate.
    ///
    /// The state is the last `K − 1` of `x`, and the memory, `[B, H, P, N]`. Returns `y`,
    /// `[B, L, H · P]`, and the next state, all in `f32`.
    pub fn gated_delta(
        self,
        layer: DeltaLayer,
        [x, beta, decay]: [&Array; 3],
        [recent, memory]: [&Array; 2],
    ) -> Result<[Array; 3]> {
        let DeltaLayer {
            taps,
            activation,
            length_epsilon,
            rates,
            dt_bias,
            decay_bound,
            norm: (weight, epsilon),
        } = layer;
        let inputs = [x, beta, decay, recent, memory, taps, rates, dt_bias, weight];
        let fits = match (x.shape(), memory.shape(), taps.shape()) {
            (&[batch, length, channels], &[same, heads, width, size @ (1..)], &[all, count, 1]) => {
                let groups = (channels - heads * width) / (2 * size);
                let decays = rates.size() as i32;
                [same, all] == [batch, channels]
                    && groups > 0
                    && heads % groups == 0
                    && channels == 2 * groups * size + heads * width
                    && recent.shape() == [batch, count - 1, channels]
                    && beta.shape() == [batch, length, heads]
                    && (decays == heads || decays == heads * size && groups == heads)
                    && decay.shape() == [batch, length, decays]
                    && [rates, dt_bias].iter().all(|array| array.shape() == [decays])
                    && weight.shape() == [width]
            }
            _ => false,
        };
        require(c"GatedDelta", fits && activation.is_valid() && are_floats(&inputs), &inputs)?;
        let norm = norm::NormParams { epsilon, centred: false };
        let params = DeltaParams { cpu: self, activation, length_epsilon, decay_bound, norm };
        let y = [x.dim(0), x.dim(1), memory.dim(1) * memory.dim(2)];
        self.launch_many(
            c"GatedDelta",
            kernel,
            params,
            &inputs,
            [&y, recent.shape(), memory.shape()],
        )
    }
}

struct Operands<'a> {
    params: &'a DeltaParams,
    x: Rows<'a>,
    beta: Rows<'a>,
    decay: Rows<'a>,
    recent: Rows<'a>,
    memory: Cow<'a, [f32]>,
    taps: Cow<'a, [f32]>,
    rates: Cow<'a, [f32]>,
    dt_bias: Cow<'a, [f32]>,
    norm_weight: Cow<'a, [f32]>,
    y: SharedOutput<'a, f32>,
    next_recent: SharedOutput<'a, f32>,
    next_memory: SharedOutput<'a, f32>,
    shape: Shape,
}

#[derive(Clone, Copy)]
struct Shape {
    length: usize,
    channels: usize,
    tap_count: usize,
    groups: usize,
    heads: usize,
    width: usize,
    size: usize,
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(params: &DeltaParams, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    thread_local!(static SCRATCH: RefCell<[Scratch; 2]> = RefCell::default());
    let [batch, length, channels] = inputs[0].dims();
    let [_, heads, width, size] = inputs[4].dims();
    let groups = (channels - heads * width) / (2 * size);
    let shape =
        Shape { length, channels, tap_count: inputs[5].shape()[1], groups, heads, width, size };
    let [x, beta, decay, recent] = [0, 1, 2, 3].map(|input| inputs[input].rows());
    let [memory, taps, rates, dt_bias, norm_weight] =
        [4, 5, 6, 7, 8].map(|input| inputs[input].dense_f32());
    let [y, next_recent, next_memory] = outputs else { unreachable!("three were launched") };
    let [y, next_recent, next_memory] =
        [y, next_recent, next_memory].map(|output| SharedOutput::new(output));
    let all = &Operands {
        params,
        x,
        beta,
        decay,
        recent,
        memory,
        taps,
        rates,
        dt_bias,
        norm_weight,
        y,
        next_recent,
        next_memory,
        shape,
    };
    pool::for_each(batch * groups, |task| {
        SCRATCH
            .with_borrow_mut(|scratch| Task::new(all, task / groups, task % groups).run(scratch));
    });
}

/// One key head of one sequence, with the value heads that share it. No other task writes their outputs.
struct Task<'a> {
    all: &'a Operands<'a>,
    sequence: usize,
    heads: Range<usize>,
    /// The channels of the query, the key and the values, which the task copies into one row in that order.
    channels: [Range<usize>; 3],
    row_len: usize,
}

impl<'a> Task<'a> {
    fn new(all: &'a Operands, sequence: usize, group: usize) -> Self {
        let Shape { groups, heads, width, size, .. } = all.shape;
        let heads = group * (heads / groups)..(group + 1) * (heads / groups);
        let vector = |index: usize| index * size..(index + 1) * size;
        let values = 2 * groups * size + heads.start * width..2 * groups * size + heads.end * width;
        let row_len = 2 * size + values.len();
        Self {
            all,
            sequence,
            heads,
            channels: [vector(group), vector(groups + group), values],
            row_len,
        }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    fn run(&self, [rows, state]: &mut [Scratch; 2]) {
        let (all, row_len) = (self.all, self.row_len);
        let Shape { length, tap_count, size, .. } = all.shape;
        let rows = rows.take((2 * tap_count + 3 * TOKENS_AT_ONCE) * row_len);
        let (decays, rows) = rows.split_at_mut(TOKENS_AT_ONCE * row_len);
        let (taps, rows) = rows.split_at_mut(tap_count * row_len);
        let (spare, rows) = rows.split_at_mut(row_len);
        let (mixed, window) = rows.split_at_mut(TOKENS_AT_ONCE * row_len);
        for (place, channel) in self.channels.iter().cloned().flatten().enumerate() {
            for tap in 0..tap_count {
                taps[tap * row_len + place] = all.taps[channel * tap_count + tap];
            }
        }
        let state = state.take(self.parts().count() * size * COLUMNS).as_chunks_mut().0;
        for ((head, rows), state) in self.parts().zip(state.chunks_exact_mut(size)) {
            memory::load(state, &all.memory[self.span(head, rows)]);
        }

        let kept = (tap_count - 1) * row_len;
        self.gather(&all.recent, 0..tap_count - 1, window);
        for times in (0..length)
            .step_by(TOKENS_AT_ONCE)
            .map(|first| first..length.min(first + TOKENS_AT_ONCE))
        {
            self.gather(&all.x, times.clone(), &mut window[kept..]);
            let mixed = &mut mixed[..times.len() * row_len];
            for (index, out) in mixed.chunks_exact_mut(row_len).enumerate() {
                self.convolve(&window[index * row_len..], taps, spare, out);
            }
            window.copy_within(mixed.len()..mixed.len() + kept, 0);
            all.params.cpu.vectorised(
                #[inline(always)]
                || {
                    let decays = self.decay_features(times.clone(), mixed, decays);
                    for ((head, rows), state) in self.parts().zip(state.chunks_exact_mut(size)) {
                        self.remember(head, rows, times.clone(), mixed, decays, state);
                    }
                },
            );
            self.normalise(times, spare);
        }
        self.store(&window[..kept], state);
    }

    /// Each head's rows of memory, as many at a time as there are lanes for.
    fn parts(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let width = self.all.shape.width;
        let of_head = move |head| {
            (0..width).step_by(COLUMNS).map(move |first| (head, first..width.min(first + COLUMNS)))
        };
        self.heads.clone().flat_map(of_head)
    }

    fn span(&self, head: usize, rows: Range<usize>) -> Range<usize> {
        let Shape { heads, width, size, .. } = self.all.shape;
        let above = (self.sequence * heads + head) * width;
        (above + rows.start) * size..(above + rows.end) * size
    }

    /// Where some of a head's outputs go.
    fn place(&self, time: usize, head: usize, rows: Range<usize>) -> Range<usize> {
        let Shape { length, heads, width, .. } = self.all.shape;
        let start = ((self.sequence * length + time) * heads + head) * width;
        start + rows.start..start + rows.end
    }

    /// Copies this task's channels. Each token's lie on another page, so later tokens are prefetched.
    #[inline(always)]
    fn gather(&self, source: &Rows, times: Range<usize>, out: &mut [f32]) {
        for (time, mut out) in times.zip(out.chunks_exact_mut(self.row_len)) {
            let row = Strided::new(source.from(&[self.sequence, time]), source.stride(1));
            for channels in &self.channels {
                if time + 4 < self.all.shape.length {
                    row.prefetch(4, channels.start, 1, channels.len());
                }
                let part;
                (part, out) = out.split_at_mut(channels.len());
                panel::copy(part, &row.values[channels.start..]);
            }
        }
    }

    /// One token's query and key, each of length 1, and its values.
    #[target_feature(enable = "avx2,fma,f16c")]
    fn convolve(&self, window: &[f32], taps: &[f32], sums: &mut [f32], out: &mut [f32]) {
        let DeltaParams { cpu, activation, length_epsilon, .. } = *self.all.params;
        sums.fill(0.0);
        for (taps, x) in taps.chunks_exact(self.row_len).zip(window.chunks_exact(self.row_len)) {
            for (sum, (tap, x)) in sums.iter_mut().zip(taps.iter().zip(x)) {
                *sum = tap.mul_add(*x, *sum);
            }
        }
        activation.apply(cpu, sums, None, out);
        for vector in out.chunks_exact_mut(self.all.shape.size).take(2) {
            let scale = 1.0 / (math::sum_of(vector, |x| x * x) + length_epsilon).sqrt();
            vector.iter_mut().for_each(|x| *x *= scale);
        }
    }

    /// If each feature has a decay of its own, writes a row for each of `times`: those decays, and then
    /// the key times them.
    #[inline(always)]
    fn decay_features<'o>(
        &self,
        times: Range<usize>,
        mixed: &[f32],
        out: &'o mut [f32],
    ) -> Option<&'o [f32]> {
        let (all, size) = (self.all, self.all.shape.size);
        if all.rates.len() == all.shape.heads {
            return None;
        }
        let own = self.heads.start * size..self.heads.end * size;
        let rows = mixed.chunks_exact(self.row_len).zip(out.chunks_exact_mut(self.row_len));
        for (time, (token, out)) in times.zip(rows) {
            let (decays, keys) = out.split_at_mut(size);
            let logits = all.decay.from(&[self.sequence, time])[own.clone()]
                .iter()
                .zip(&all.dt_bias[own.clone()]);
            for ((decay, (logit, bias)), &rate) in
                decays.iter_mut().zip(logits).zip(&all.rates[own.clone()])
            {
                *decay = decay_of(logit + bias, rate, all.params.decay_bound);
            }
            for (out, (decay, key)) in keys.iter_mut().zip(decays.iter().zip(&token[size..])) {
                *out = decay * key;
            }
        }
        Some(out)
    }

    /// Takes some `rows` of a head's memory through `times`, whose vectors are in `mixed`. `decays` are
    /// those of [`Self::decay_features`].
    #[inline(always)]
    fn remember(
        &self,
        head: usize,
        rows: Range<usize>,
        times: Range<usize>,
        mixed: &[f32],
        decays: Option<&[f32]>,
        state: &mut [Cells],
    ) {
        let all = self.all;
        let Shape { width, size, .. } = all.shape;
        let start = |index: usize| index.min(times.len() - 1) * self.row_len;
        let token = |index: usize| &mixed[start(index)..];
        // The state is asked before it decays, so a key that asks carries its features' decays.
        let asking = |index: usize| &decays.unwrap_or(mixed)[start(index)..][size..2 * size];
        let first_value = 2 * size + (head - self.heads.start) * width + rows.start;
        let mut recalled = memory::recall(state, asking(0));
        for (index, time) in times.clone().enumerate() {
            let logit = || all.decay.from(&[self.sequence, time])[head] + all.dt_bias[head];
            let decay = if decays.is_some() {
                1.0
            } else {
                decay_of(logit(), all.rates[head], all.params.decay_bound)
            };
            let beta = math::sigmoid(all.beta.from(&[self.sequence, time])[head]);
            let mut update = [0.0; COLUMNS];
            panel::copy(&mut update[..rows.len()], &token(index)[first_value..]);
            for row in 0..COLUMNS {
                update[row] = beta * (update[row] - decay * recalled[row]);
            }
            let vectors = [&token(index)[size..2 * size], &token(index)[..size], asking(index + 1)];
            let answer;
            [answer, recalled] = match decays {
                Some(decays) => {
                    memory::advance(state, decays[start(index)..].iter().copied(), update, vectors)
                }
                None => memory::advance(state, (0..size).map(|_| decay), update, vectors),
            };
            // SAFETY: these outputs belong to this task.
            panel::copy(unsafe { all.y.part(self.place(time, head, rows.clone())) }, &answer);
        }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    fn normalise(&self, times: Range<usize>, spare: &mut [f32]) {
        let (all, width) = (self.all, self.all.shape.width);
        for time in times {
            for head in self.heads.clone() {
                // SAFETY: these outputs belong to this task.
                let y = unsafe { all.y.part(self.place(time, head, 0..width)) };
                panel::copy(&mut spare[..width], y);
                norm::normalise(&all.params.norm, &spare[..width], Some(&all.norm_weight), y);
            }
        }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    fn store(&self, recent: &[f32], state: &[Cells]) {
        let Shape { channels: all_channels, tap_count, size, .. } = self.all.shape;
        for (time, mut row) in recent.chunks_exact(self.row_len).enumerate() {
            let start = (self.sequence * (tap_count - 1) + time) * all_channels;
            for channels in &self.channels {
                // SAFETY: these channels of this sequence belong to this task.
                let out = unsafe {
                    self.all.next_recent.part(start + channels.start..start + channels.end)
                };
                panel::copy(out, row);
                row = &row[channels.len()..];
            }
        }
        for ((head, rows), state) in self.parts().zip(state.chunks_exact(size)) {
            // SAFETY: these heads of this sequence belong to this task.
            memory::store(state, unsafe { self.all.next_memory.part(self.span(head, rows)) });
        }
    }
}

#[inline(always)]
fn decay_of(logit: f32, rate: f32, bound: Option<f32>) -> f32 {
    math::exp(match bound {
        Some(bound) => bound * math::sigmoid(-rate * logit),
        None => rate * (logit.max(0.0) + math::exp(-logit.abs()).ln_1p()),
    })
}
