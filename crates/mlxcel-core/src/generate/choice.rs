//! From a row of logits to a token and its scores, all left on the device until they are read.

use mlx_rs::{Array, Dtype, ops};

use super::{EndThinkBoost, Options, Token, apply_end_think_logit_boost};
use crate::kernels::Kernels;
use crate::ops::{cast, join, narrow, token_row, top_indices};
use crate::sampling::Sampler;
use crate::{Layout, Result};

/// Stands for the position that is being chosen. No vocabulary reaches it.
const UNCHOSEN: u32 = u32::MAX;

/// Limits the output to a language, such as the JSON that fits a schema.
pub trait Constraint {
    /// For each token of the vocabulary, whether it may come next.
    fn allowed(&mut self) -> Result<Vec<bool>>;

    /// Takes the next token, and says whether the output is now complete.
    fn accept(&mut self, token: u32) -> Result<bool>;
}

/// Tokens and their scores, which the device may still be computing.
pub(super) struct Pending {
    /// `[1, R]`.
    pub ids: Array,
    /// Ids and their log-probabilities, both `[R, 1 + K]`: each token, then the `K` likeliest.
    scores: Option<[Array; 2]>,
}

impl Pending {
    /// Scores `ids`, `[1, R]`, under `logits`, `[R, V]`, beside the `top` likeliest tokens.
    pub fn scored(ids: Array, logits: &Array, top: usize, kernels: &dyn Kernels) -> Result<Self> {
        let mut columns = vec![ids.reshape(&[-1, 1])?];
        if top > 0 {
            columns.push(top_indices(logits, logits.dim(-1).min(top as i32))?);
        }
        let scored = join(&columns, 1)?.contiguous()?;
        let logprobs = kernels.logprobs_of(logits, &scored)?;
        Ok(Self { ids, scores: Some([scored, logprobs]) })
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        [&self.ids].into_iter().chain(self.scores.iter().flatten())
    }

    /// Waits for the device.
    pub fn read(&self) -> Result<Vec<Token>> {
        let Some([ids, logprobs]) = &self.scores else {
            return Ok(self.ids.to_vec_exact()?.into_iter().map(Token::unscored).collect());
        };
        let pairs: Vec<(u32, f32)> =
            ids.to_vec_exact()?.into_iter().zip(logprobs.to_vec_exact()?).collect();
        let token = |row: &[(u32, f32)]| {
            let mut top_logprobs = row[1..].to_vec();
            top_logprobs.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
            Token { id: row[0].0, logprob: Some(row[0].1), top_logprobs }
        };
        Ok(pairs.chunks_exact(ids.dim(1) as usize).map(token).collect())
    }
}

impl Token {
    pub(super) fn unscored(id: u32) -> Self {
        Self { id, logprob: None, top_logprobs: Vec::new() }
    }
}

/// Chooses one sequence's tokens in turn. A clone goes on from the same state.
#[derive(Clone)]
pub(super) struct Chooser {
    sampler: Sampler,
    thinking: Option<Thinking>,
    /// How many alternatives to score, if tokens are scored at all.
    top: Option<usize>,
    kernels: &'static dyn Kernels,
}

#[derive(Clone)]
struct Thinking {
    boost: EndThinkBoost,
    budget: usize,
    /// `[1, T]`: the tokens chosen so far, read or not, then `UNCHOSEN`.
    canvas: Array,
}

impl Chooser {
    pub fn new(options: &Options, prompt: &[u32], budget: usize, layout: &Layout) -> Result<Self> {
        let thinking =
            |boost| Thinking { boost, budget: budget.max(1), canvas: token_row(&[UNCHOSEN]) };
        Ok(Self {
            sampler: Sampler::new(&options.sampling, prompt, layout.vocab_size(), options.kernels)?,
            thinking: options.end_think.clone().map(thinking),
            top: options.logprobs.then_some(options.top_logprobs),
            kernels: options.kernels.kernels(),
        })
    }

    /// Chooses from `[1, 1, V]` logits, among the tokens that are `allowed`.
    pub fn choose(&mut self, logits: &Array, allowed: Option<&[bool]>) -> Result<Pending> {
        let mut steered = logits.clone();
        if let Some(Thinking { boost, budget, canvas }) = &self.thinking {
            let position = canvas.dim(1) as usize - 1;
            steered =
                apply_end_think_logit_boost(logits, canvas, UNCHOSEN, position, 0..*budget, boost)?;
        }
        if let Some(allowed) = allowed {
            let allowed = Array::from_slice(allowed, &[allowed.len() as i32]);
            steered = ops::select(
                allowed,
                cast(&steered, Dtype::Float32)?,
                Array::from_f32(f32::NEG_INFINITY),
            )?;
        }
        let ids = self.sampler.sample(&steered.reshape(&[1, -1])?)?;
        if let Some(Thinking { canvas, .. }) = &mut self.thinking {
            let chosen = narrow(canvas, 1, 0..canvas.dim(1) - 1)?;
            *canvas = join(&[chosen, ids.clone(), token_row(&[UNCHOSEN])], 1)?;
        }
        match self.top {
            Some(top) => Pending::scored(ids, &logits.reshape(&[1, -1])?, top, self.kernels),
            None => Ok(Pending { ids, scores: None }),
        }
    }

    /// Notes the output that has been read, so that a boost which is spent stops costing anything.
    pub fn observe(&mut self, generated: &[u32]) {
        self.thinking.take_if(|Thinking { boost, .. }| generated.ends_with(boost.sequence()));
    }
}
