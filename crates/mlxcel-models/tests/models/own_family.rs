//! A family as an application would write it, on `Step::attend`.

use mlx_rs::{Array, ops};
use mlxcel_core::backend::ops::split_heads;
use mlxcel_core::{LanguageModel, Layout, Result, Step};

use crate::support::run::{ROOMY, Run, with_kernels};
use crate::support::*;

/// Two layers of keys and values, 16 floats wide.
pub const BYTES_PER_TOKEN: u64 = 2 * 2 * 16 * 4;

pub struct OwnFamily {
    layout: Layout,
    table: Array,
    /// If not, attention is built and never computed, which makes a long prompt quick.
    uses_attention: bool,
}

impl OwnFamily {
    pub fn new(uses_attention: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let table = Array::from_iter((0..320 * 16).map(|_| rng.f32() - 0.5), &[320, 16]);
        Self { layout: Layout::new(320, 1 << 20), table, uses_attention }
    }
}

impl LanguageModel for OwnFamily {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        Ok(self.table.take_axis(ids, 0)?)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        let mut x = embeddings.add(ops::sin(step.positions().expand_dims(1)?)?)?;
        for layer in 0..2 {
            let heads = split_heads(&x, 2)?;
            let attended = step.attend(layer, [&heads; 3], 0.5)?;
            if self.uses_attention {
                x = ops::sin(x.add(attended.multiply(Array::from_f32(9.0))?)?)?;
            }
        }
        Ok(x)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        Ok(hidden.matmul(self.table.swap_axes(0, 1)?)?)
    }
}

#[test]
fn in_a_batch_it_answers_as_a_pass_over_each_whole_text_would() {
    let model = OwnFamily::new(true);
    let recomputed = |mut tokens: Vec<u32>, count: usize| {
        for _ in 0..count {
            let logits = row(&full_logits(&model, &tokens), tokens.len() - 1);
            tokens.push(ops::indexing::argmax(logits, None).unwrap().item_exact());
        }
        tokens.split_off(tokens.len() - count)
    };
    for kernels in BOTH_KERNELS {
        let mut run = Run::with(&model, with_kernels(kernels, ROOMY));
        let requests = [(3, 12), (9, 4), (17, 12)].map(|(len, count)| {
            let prompt = prompt(2 * len).split_off(len);
            (run.submit(&prompt, &up_to(count)), prompt, count)
        });
        for (id, prompt, count) in requests {
            assert_eq!(run.finish(id).tokens, recomputed(prompt, count), "{kernels:?}");
        }
    }
}
