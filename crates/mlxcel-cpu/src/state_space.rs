//! The two recurrences of a Mamba layer, each as one node however long the input.

#![allow(unsafe_code)]

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::graph::{are_floats, require};
use crate::pool::{self, SharedOutput};
use crate::{Cpu, Result, math};

/// Channels that one task carries through time.
const CHANNELS_PER_TASK: usize = 64;

impl Cpu {
    /// Convolves each channel of `x`, `[B, K − 1 + L, C]`, with its row of `taps`, `[C, K, 1]`.
    pub fn depthwise_conv(self, x: &Array, taps: &Array) -> Result<Array> {
        let fits = match (x.shape(), taps.shape()) {
            (&[_, length, channels], &[rows, size, 1]) => rows == channels && size <= length,
            _ => false,
        };
        require(c"DepthwiseConv", fits && are_floats(&[x, taps]), &[x, taps])?;
        let shape = [x.dim(0), x.dim(1) + 1 - taps.dim(1), x.dim(2)];
        self.launch(c"DepthwiseConv", convolve, (), &[x, taps], &shape)
    }

    /// Runs `state = exp(dt · a) · state + dt · x · b` and `y = state · c` along `L`, and returns
    /// `y` and the last state in `f32`.
    ///
    /// `x` is `[B, L, H, P]`, `dt` `[B, L, H]`, `a` `[H, N]` or `[H, 1]`, `b` and `c`
    /// `[B, L, G, N]`, and `state` `[B, H, P, N]`.
    pub fn selective_scan(self, inputs: [&Array; 6]) -> Result<[Array; 2]> {
        let [x, dt, a, b, c, state] = inputs;
        let fits = match (x.shape(), b.shape()) {
            (&[batch, length, heads, width], &[_, _, groups @ (1..), size]) => {
                heads % groups == 0
                    && dt.shape() == [batch, length, heads]
                    && (a.shape() == [heads, size] || a.shape() == [heads, 1])
                    && [b, c].iter().all(|array| array.shape() == [batch, length, groups, size])
                    && state.shape() == [batch, heads, width, size]
            }
            _ => false,
        };
        require(c"SelectiveScan", fits && are_floats(&inputs), &inputs)?;
        self.launch_many(c"SelectiveScan", scan, (), &inputs, [x.shape(), state.shape()])
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn convolve(_: &(), inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (x, taps) = (inputs[0].rows(), inputs[1].dense_f32());
    let ([_, padded, channels], [_, size, _]) = (inputs[0].dims(), inputs[1].dims());
    let length = padded + 1 - size;
    let mut by_tap = vec![0.0; size * channels];
    for (tap, out) in by_tap.chunks_exact_mut(channels).enumerate() {
        out.iter_mut().zip(taps.chunks_exact(size)).for_each(|(out, taps)| *out = taps[tap]);
    }
    pool::for_each_row(outputs[0], channels, |row, out| {
        out.fill(0.0);
        for (tap, weights) in by_tap.chunks_exact(channels).enumerate() {
            let x = x.from(&[row / length, row % length + tap]);
            for (out, (weight, x)) in out.iter_mut().zip(weights.iter().zip(x)) {
                *out = weight.mul_add(*x, *out);
            }
        }
    });
}

#[target_feature(enable = "avx2,fma,f16c")]
fn scan(_: &(), inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let [x, dt, a, b, c, initial] = [0, 1, 2, 3, 4, 5].map(|input| inputs[input].dense_f32());
    let ([batch, length, heads, width], [_, _, groups, size]) =
        (inputs[0].dims(), inputs[3].dims());
    let rates = inputs[2].width();
    let [y, state] = outputs else { unreachable!("two outputs were launched") };
    let (y, state) = (SharedOutput::new(y), SharedOutput::new(state));
    let heads_per_task = CHANNELS_PER_TASK.div_ceil(width);
    let tasks_per_sequence = heads.div_ceil(heads_per_task);
    pool::for_each(batch * tasks_per_sequence, |task| {
        let (sequence, first) =
            (task / tasks_per_sequence, task % tasks_per_sequence * heads_per_task);
        let task_heads = first..heads.min(first + heads_per_task);
        let span = (sequence * heads + task_heads.start) * width * size
            ..(sequence * heads + task_heads.end) * width * size;
        // SAFETY: each sequence and head belongs to one task.
        let state = unsafe { state.part(span.clone()) };
        state.copy_from_slice(&initial[span]);
        let mut decay = vec![0.0; size];
        for step in sequence * length..(sequence + 1) * length {
            for (head, state) in task_heads.clone().zip(state.chunks_exact_mut(width * size)) {
                let (at, group) =
                    (step * heads + head, (step * groups + head / (heads / groups)) * size);
                let (dt, b, c) = (dt[at], &b[group..][..size], &c[group..][..size]);
                match &a[head * rates..][..rates] {
                    [rate] => decay.fill(math::exp(dt * rate)),
                    rates => decay
                        .iter_mut()
                        .zip(rates)
                        .for_each(|(decay, rate)| *decay = math::exp(dt * rate)),
                }
                // SAFETY: as above.
                let y = unsafe { y.part(at * width..(at + 1) * width) };
                for ((y, x), state) in
                    y.iter_mut().zip(&x[at * width..]).zip(state.chunks_exact_mut(size))
                {
                    for (state, (decay, b)) in state.iter_mut().zip(decay.iter().zip(b)) {
                        *state = decay.mul_add(*state, dt * x * b);
                    }
                    *y = math::dot(state, c);
                }
            }
        }
    });
}
