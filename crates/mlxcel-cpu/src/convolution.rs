//! Two-dimensional convolutions that do little work for each output: depthwise ones, and the first
//! convolution of a vision tower.

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::graph::{are_floats, require};
use crate::{Cpu, Result, pool};

impl Cpu {
    /// Convolves `[B, H, W, C]` with `[out, K, K, C or 1]`, padded with zeros by `K / 2`.
    pub fn conv2d(self, x: &Array, weight: &Array, stride: i32) -> Result<Array> {
        let fits = match (x.shape(), weight.shape()) {
            (&[_, _, _, channels @ (1..)], &[outputs, size, same, inputs]) => {
                let is_depthwise = inputs == 1 && outputs % channels == 0;
                size == same && size % 2 == 1 && (inputs == channels || is_depthwise)
            }
            _ => false,
        };
        require(c"Conv2d", fits && stride > 0 && are_floats(&[x, weight]), &[x, weight])?;
        let shape =
            [x.dim(0), (x.dim(1) - 1) / stride + 1, (x.dim(2) - 1) / stride + 1, weight.dim(0)];
        self.launch(c"Conv2d", kernel, (self, stride as usize), &[x, weight], &shape)
    }
}

fn kernel(&(cpu, stride): &(Cpu, usize), inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (x, weight) = (inputs[0].dense_f32(), inputs[1].dense_f32());
    let ([_, height, width, channels], [count, size, _, read]) =
        (inputs[0].dims(), inputs[1].dims());
    let (out_height, out_width, taps) =
        (height.div_ceil(stride), width.div_ceil(stride), size * size * read);
    let by_tap: Vec<f32> =
        (0..taps).flat_map(|tap| weight[tap..].iter().step_by(taps).copied()).collect();
    // Each input channel is repeated for every output that uses it, so inputs and outputs line up.
    let (x, channels) = match count / channels {
        copies @ 2.. if read < channels => {
            (x.iter().flat_map(|&x| std::iter::repeat_n(x, copies)).collect(), count)
        }
        _ => (x, channels),
    };
    pool::for_each_costly_row(outputs[0], count, count * taps / 8 + 1, |pixel, out| {
        let (image, row, column) =
            (pixel / out_width / out_height, pixel / out_width % out_height, pixel % out_width);
        let within = |centre: usize, limit: usize| {
            (size / 2).saturating_sub(centre)..size.min(limit + size / 2 - centre)
        };
        out.fill(0.0);
        cpu.vectorised(
            #[inline(always)]
            || {
                for down in within(row * stride, height) {
                    for across in within(column * stride, width) {
                        let source = (image * height + row * stride + down - size / 2) * width
                            + column * stride
                            + across
                            - size / 2;
                        let (x, weights) = (
                            &x[source * channels..][..channels],
                            &by_tap[(down * size + across) * read * count..],
                        );
                        if read < channels {
                            for (out, (weight, x)) in out.iter_mut().zip(weights.iter().zip(x)) {
                                *out = weight.mul_add(*x, *out);
                            }
                            continue;
                        }
                        for (x, weights) in x.iter().zip(weights.chunks_exact(count)) {
                            for (out, weight) in out.iter_mut().zip(weights) {
                                *out = weight.mul_add(*x, *out);
                            }
                        }
                    }
                }
            },
        );
    });
}
