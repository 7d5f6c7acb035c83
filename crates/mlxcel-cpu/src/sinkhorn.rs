//! Sinkhorn's rounds, which make small matrices doubly stochastic.

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::graph::{are_floats, require};
use crate::{Cpu, Result, math, pool};

impl Cpu {
    /// Takes a softmax of each row of `logits`, `[.., N, N]`, and adds `epsilon`. Then it divides `rounds`
    /// times by the sums of the columns, and in between by those of the rows, each plus `epsilon`.
    pub fn sinkhorn(self, logits: &Array, rounds: usize, epsilon: f32) -> Result<Array> {
        let is_square = matches!(logits.shape(), [.., rows, columns] if rows == columns);
        require(c"Sinkhorn", is_square && rounds > 0 && are_floats(&[logits]), &[logits])?;
        self.launch(c"Sinkhorn", kernel, (rounds, epsilon), &[logits], logits.shape())
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(&(rounds, epsilon): &(usize, f32), inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (logits, side) = (inputs[0].dense_f32(), inputs[0].width());
    let size = side * side;
    pool::for_each_costly_row(outputs[0], size, 8 * rounds * size, |index, matrix| {
        for (row, logits) in
            matrix.chunks_exact_mut(side).zip(logits[index * size..].chunks_exact(side))
        {
            let total = math::log_sum_exp(logits);
            row.iter_mut()
                .zip(logits)
                .for_each(|(out, logit)| *out = math::exp(logit - total) + epsilon);
        }
        for (between, within) in [(1, side), (side, 1)].into_iter().cycle().take(2 * rounds - 1) {
            for line in 0..side {
                let places = (0..side).map(|place| line * between + place * within);
                let sum = places.clone().map(|place| matrix[place]).sum::<f32>() + epsilon;
                places.for_each(|place| matrix[place] /= sum);
            }
        }
    });
}
