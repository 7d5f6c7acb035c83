//! Rotary position embedding.

use std::sync::Arc;

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::primitive::{are_floats, require};
use crate::{Cpu, Result, pool};

struct Settings {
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
            Settings { frequencies, interleaved, positions },
            &[x],
            x.shape(),
        )
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(settings: &Settings, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (x, [_, _, length, width]) = (inputs[0].rows(), inputs[0].dims());
    let pairs = settings.frequencies.len();
    let mut turns = vec![0.0; length * 2 * pairs];
    pool::for_each_row(&mut turns, 2 * pairs, |row, turn| {
        let position = settings.positions[row] as f32;
        for (pair, frequency) in settings.frequencies.iter().enumerate() {
            (turn[pair], turn[pairs + pair]) = (position * frequency).sin_cos();
        }
    });
    pool::for_each_row(outputs[0], width, |row, out| {
        let (sines, cosines) = turns[row % length * 2 * pairs..][..2 * pairs].split_at(pairs);
        let turn = sines.iter().zip(cosines);
        out.copy_from_slice(x.row(row));
        if settings.interleaved {
            for ([a, b], (sin, cos)) in out.as_chunks_mut().0.iter_mut().zip(turn) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        } else {
            let (firsts, seconds) = out.split_at_mut(pairs);
            for ((a, b), (sin, cos)) in firsts.iter_mut().zip(seconds).zip(turn) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
    });
}
