//! The boundary of top-p sampling, without sorting the whole vocabulary.

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::primitive::{are_floats, require};
use crate::{Cpu, Result};

impl Cpu {
    /// The lowest of the fewest `logprobs`, `[1, V]`, that hold `mass` of the probability: `[1, 1]`.
    pub fn nucleus_floor(self, logprobs: &Array, mass: f32) -> Result<Array> {
        require(
            c"Nucleus",
            matches!(logprobs.shape(), [1, _]) && are_floats(&[logprobs]),
            &[logprobs],
        )?;
        self.launch(c"Nucleus", kernel, mass, &[logprobs], &[1, 1])
    }
}

fn kernel(mass: &f32, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let logprobs = inputs[0].dense_f32();
    // Tokens below this hold less than `1 − mass` between them, so the nucleus needs none.
    let negligible = ((1.0 - mass) / logprobs.len() as f32).ln();
    let mut candidates: Vec<f32> =
        logprobs.iter().copied().filter(|&logprob| logprob >= negligible).collect();
    candidates.sort_unstable_by(|a, b| b.total_cmp(a));
    let mut held = 0.0;
    let floor = candidates.into_iter().find(|logprob| {
        held += f64::from(logprob.exp());
        held >= f64::from(*mass)
    });
    outputs[0][0] = floor.unwrap_or(f32::NEG_INFINITY);
}
