//! The Walsh-Hadamard transform of each block of a row, after a change of signs.

use std::array::from_fn;

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::graph::{are_floats, require};
use crate::{Cpu, Result, pool};

/// The values in one vector, within which the first three rounds of sums take place.
const LANES: usize = 8;

impl Cpu {
    /// The orthonormal transform of each `block` values of `x · signs`. `block` is a power of two.
    pub fn hadamard(self, x: &Array, signs: &Array, block: usize) -> Result<Array> {
        let inputs = [x, signs];
        let fits = signs.ndim() == 1
            && x.shape().ends_with(signs.shape())
            && block >= LANES
            && block.is_power_of_two()
            && signs.size().is_multiple_of(block);
        require(c"Hadamard", fits && are_floats(&inputs), &inputs)?;
        self.launch(c"Hadamard", kernel, block, &inputs, x.shape())
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(&block: &usize, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (x, signs) = (inputs[0].rows(), inputs[1].dense_f32());
    let scale = (block as f32).sqrt().recip();
    pool::for_each_row(outputs[0], signs.len(), |row, out| {
        let operands = x.row(row).as_chunks::<LANES>().0.iter().zip(signs.as_chunks::<LANES>().0);
        for (out, (x, signs)) in out.as_chunks_mut().0.iter_mut().zip(operands) {
            let signed = from_fn(|lane| x[lane] * signs[lane] * scale);
            *out = butterflies::<4>(butterflies::<2>(butterflies::<1>(signed)));
        }
        for half in (LANES.ilog2()..block.ilog2()).map(|round| 1 << round) {
            for pair in out.chunks_exact_mut(2 * half) {
                let (low, high) = pair.split_at_mut(half);
                for (low, high) in low.iter_mut().zip(high) {
                    (*low, *high) = (*low + *high, *low - *high);
                }
            }
        }
    });
}

/// The sum and the difference of each two values that lie `HALF` lanes apart.
#[inline]
fn butterflies<const HALF: usize>(values: [f32; LANES]) -> [f32; LANES] {
    from_fn(|lane| values[lane ^ HALF] + values[lane] * if lane & HALF == 0 { 1.0 } else { -1.0 })
}
