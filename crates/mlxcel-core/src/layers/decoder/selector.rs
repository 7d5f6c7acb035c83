//! DFlash 2's choice among the likeliest tokens of each position.

use std::rc::Rc;

use mlx_rs::{Array, Dtype};

use crate::backend::ops::{cast, top_indices};
use crate::backend::{Matrix, Projection};
use crate::layers::basic::Linear;
use crate::lora::NO_LORA;
use crate::shortlist::UNLIKELY;
use crate::{Config, Result, Weights};

/// Scores how well each of a position's likeliest tokens follows the token before it.
pub struct Selector {
    candidates: i32,
    /// Each has a short vector for every token.
    predecessors: Rc<dyn Projection>,
    successors: Rc<dyn Projection>,
    projection: Linear,
}

impl Selector {
    /// Loads the two codebooks and `hidden_projection`.
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let (tokens, rank) = (config.size("vocab_size")?, config.size("selector_rank")?);
        let candidates = config.size("selector_top_k")?;
        if candidates > tokens {
            return Err(config.invalid("selector_top_k", format!("is more than {tokens} tokens")));
        }
        // Originals store a codebook as a bare tensor, and conversions as a module.
        let codebook = |name: &str| {
            weights.keep_as_stored(if weights.has(name) {
                Matrix::dense(weights.lazy_floats(name, &[tokens, rank])?)
            } else {
                weights.at(name).matrix(&[tokens, rank])?
            })
        };
        let width = config.size("hidden_size")?;
        Ok(Self {
            candidates,
            predecessors: codebook("predecessor_codebook")?,
            successors: codebook("successor_codebook")?,
            projection: Linear::load(&weights.at("hidden_projection"), width, rank, false)?,
        })
    }

    /// `logits`, `[1, R, V]`, with those scores added. The other tokens fall far behind, but keep their
    /// order, in case a grammar allows no candidate.
    pub(super) fn forward(
        &self,
        previous: &Array,
        states: &Array,
        logits: &Array,
    ) -> Result<Array> {
        let dtype = states.dtype();
        let candidates = top_indices(logits, self.candidates)?;
        let query = self.projection.forward(states, NO_LORA)?;
        let query = query.multiply(self.predecessors.rows(previous, dtype)?)?.expand_dims(3)?;
        let scores = self.successors.rows(&candidates, dtype)?.matmul(query)?.squeeze_axes(&[3])?;
        let logits = cast(logits, Dtype::Float32)?;
        let chosen = logits.take_along_axis(&candidates, -1)?.add(scores)?;
        Ok(logits.add(Array::from_f32(UNLIKELY))?.put_along_axis(candidates, chosen, -1)?)
    }
}
