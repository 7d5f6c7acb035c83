//! The steps from a pooled vector to an embedding or a score.

use mlx_rs::{Array, Dtype, ops};
use mlxcel_core::backend::ops::{cast, narrow, token_row};
use mlxcel_core::layers::{Embedding, NO_LORA, Norm};
use mlxcel_core::{Config, Error, Result, Weights};

use super::dense::{Dense, Function};

/// The smallest norm that a vector is divided by, as in PyTorch's `normalize`.
const MIN_NORM: f32 = 1e-12;

pub(super) enum Output {
    Dense(Dense),
    Norm(Norm),
    Normalize,
    /// The logit of one token less that of another: the difference of their rows of the LM head, in `f32`.
    Margin(Array, Function),
}

impl Output {
    /// Takes the rows of `answers`, yes and no, from the LM head. That is `words` if the two are tied.
    pub fn margin(
        config: &Config,
        weights: &Weights,
        words: &Embedding,
        answers: [u32; 2],
        function: Function,
    ) -> Result<Self> {
        let tokens = config.size("vocab_size")? as u32;
        if let Some(id) = answers.iter().find(|&&id| id >= tokens) {
            return Err(Error::model(format!(
                "the answer's token {id} is outside the vocabulary of {tokens}"
            )));
        }
        let is_tied = config.flag("tie_word_embeddings")? && !weights.has("lm_head.weight");
        let head =
            (!is_tied).then(|| Embedding::load(config, &weights.at("lm_head"))).transpose()?;
        let rows = head.as_ref().unwrap_or(words).forward(&token_row(&answers), NO_LORA)?;
        let rows = cast(&rows, Dtype::Float32)?;
        let difference =
            narrow(&rows, 1, 0..1)?.subtract(narrow(&rows, 1, 1..2)?)?.reshape(&[-1])?;
        // Once this is computed, nothing holds the rest of an untied head.
        weights.evaluate([&difference])?;
        Ok(Self::Margin(difference, function))
    }

    /// The width of its result, for `inputs` values.
    pub fn width(&self, inputs: i32) -> i32 {
        match self {
            Self::Dense(dense) => dense.outputs,
            Self::Margin(..) => 1,
            Self::Norm(_) | Self::Normalize => inputs,
        }
    }

    /// From `f32` to `f32`.
    pub fn forward(&self, vectors: &Array) -> Result<Array> {
        match self {
            Self::Dense(dense) => dense.forward(vectors),
            Self::Norm(norm) => norm.forward(vectors),
            Self::Normalize => {
                let lengths = vectors.square()?.sum_axis(-1, true)?.sqrt()?;
                Ok(vectors.divide(ops::maximum(lengths, Array::from_f32(MIN_NORM))?)?)
            }
            Self::Margin(difference, function) => {
                function.apply(vectors.multiply(difference)?.sum_axis(-1, true)?)
            }
        }
    }
}
