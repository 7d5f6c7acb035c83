//! Small networks that draft the token after next, from a model's last hidden state and the next
//! token.

use mlx_rs::{Array, Dtype, ops};

use super::Residual;
use crate::backend::ops::{join, split};
use crate::layers::basic::{Linear, Norm, bytes_per_value};
use crate::lora::{LoraRows, NO_LORA};
use crate::step::Recurrence;
use crate::{Result, StateSize, Step, Weights};

/// Qwen's multi-token prediction (MTP): one more decoder layer, whose keys and values lie in the
/// model's own cache.
///
/// The entry at a position is made from that position's token and the hidden state before it. It
/// depends on no later token, so a cached prefix serves any prompt. The first token has no hidden
/// state before it, so the attention must skip the first entry.
pub struct PredictionLayer {
    token_norm: Norm,
    hidden_norm: Norm,
    mix: Linear,
    attention: Residual,
    feed_forward: Residual,
    norm: Norm,
    delay: Delay,
}

impl PredictionLayer {
    /// Loads the parts around the layer's two blocks. `norm` loads a norm of the family's kind.
    pub fn load(
        weights: &Weights,
        width: i32,
        norm: impl Fn(Weights) -> Result<Norm>,
        [attention, feed_forward]: [Residual; 2],
    ) -> Result<Self> {
        Ok(Self {
            token_norm: norm(weights.at("pre_fc_norm_embedding"))?,
            hidden_norm: norm(weights.at("pre_fc_norm_hidden"))?,
            mix: Linear::load(&weights.at("fc"), 2 * width, width, false)?,
            attention,
            feed_forward,
            norm: norm(weights.at("norm"))?,
            delay: Delay { width, dtype: weights.dtype() },
        })
    }

    /// What the layer keeps for a sequence.
    pub fn states(&self) -> impl Iterator<Item = StateSize> {
        let fixed_bytes = self.delay.width as u64 * bytes_per_value(self.delay.dtype);
        self.attention
            .states()
            .into_iter()
            .chain([StateSize { fixed_bytes, ..StateSize::default() }])
    }

    /// Appends the keys and values of the rows that the model has just run. `index` is the first of
    /// this layer's two places in the cache.
    pub(super) fn append_kv(
        &self,
        index: usize,
        embeddings: &Array,
        hidden: &Array,
        step: &mut Step,
    ) -> Result<()> {
        step.enter(index, false);
        let previous = step.recur(&self.delay, std::slice::from_ref(hidden))?;
        let x = self.mix(embeddings, &previous, &step.lora())?;
        step.enter(index + 1, true);
        // Nothing uses the attention's output, so MLX computes only the keys and values.
        self.attention.forward(&x, &step.output_rows(&x)?, step).map(drop)
    }

    /// The hidden states from which the model's head drafts the next tokens.
    pub(super) fn predict(
        &self,
        index: usize,
        embeddings: &Array,
        previous: &Array,
        step: &mut Step,
    ) -> Result<Array> {
        let x = self.mix(embeddings, previous, &step.lora())?;
        step.enter(index + 1, false);
        let x = self.attention.forward(&x, &x, step)?;
        self.norm.forward(&self.feed_forward.forward(&x, &x, step)?)
    }

    fn mix(&self, embeddings: &Array, previous: &Array, lora: &LoraRows) -> Result<Array> {
        let both = [self.token_norm.forward(embeddings)?, self.hidden_norm.forward(previous)?];
        self.mix.forward(&join(&both, -1)?, lora)
    }
}

/// Shifts hidden states by one position. Its state is the last row that it has seen.
struct Delay {
    width: i32,
    dtype: Dtype,
}

impl Recurrence for Delay {
    fn initial(&self, batch: i32) -> Result<Vec<Array>> {
        Ok(vec![ops::zeros_dtype(&[batch, 1, self.width], self.dtype)?])
    }

    fn advance(
        &self,
        inputs: &[Array],
        state: &[Array],
        _lora: &LoraRows,
    ) -> Result<(Array, Vec<Array>)> {
        let length = inputs[0].dim(1);
        if length == 1 {
            return Ok((state[0].clone(), inputs.to_vec()));
        }
        let [earlier, _] = split(&inputs[0], 1, [length - 1, 1])?;
        // A view would keep all the rows alive in the cache.
        let last = inputs[0].take_axis(Array::from_slice(&[length - 1], &[1]), 1)?;
        Ok((join(&[state[0].clone(), earlier], 1)?, vec![last]))
    }
}

/// The input and output projections of Gemma 4's assistant, between its own width and that of the
/// target model.
pub struct Assistant {
    input: Linear,
    output: Linear,
}

impl Assistant {
    /// Loads `pre_projection` and `post_projection`.
    pub fn load(weights: &Weights, width: i32, model_width: i32) -> Result<Self> {
        Ok(Self {
            input: Linear::load(&weights.at("pre_projection"), 2 * model_width, width, false)?,
            output: Linear::load(&weights.at("post_projection"), width, model_width, false)?,
        })
    }

    /// The input of the assistant's layers, from the target model's embeddings and hidden states.
    pub(super) fn project_in(&self, embeddings: &Array, previous: &Array) -> Result<Array> {
        self.input.forward(&join(&[embeddings.clone(), previous.clone()], -1)?, NO_LORA)
    }

    /// The assistant's hidden states, in the width of the target model's.
    pub(super) fn project_out(&self, hidden: &Array) -> Result<Array> {
        self.output.forward(hidden, NO_LORA)
    }
}
