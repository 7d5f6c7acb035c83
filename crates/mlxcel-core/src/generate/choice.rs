//! From a row of logits to a token and its scores, all left on the device until they are read.

use mlx_rs::Array;

use super::{EndThinkBoost, Options, Token};
use crate::Result;
use crate::kernels::Kernels;
use crate::ops::{join, top_indices};
use crate::sampling::{Sampler, choose};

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
    tokens: Vec<u32>,
    prompt_len: usize,
    last: Option<Array>,
    boost: Option<(EndThinkBoost, usize)>,
    /// How many alternatives to score, if tokens are scored at all.
    top: Option<usize>,
    kernels: &'static dyn Kernels,
}

impl Chooser {
    pub fn new(options: &Options, prompt: &[u32], budget: usize) -> Self {
        Self {
            sampler: Sampler::new(&options.sampling, prompt.len()),
            tokens: prompt.to_vec(),
            prompt_len: prompt.len(),
            last: None,
            boost: options.end_think.clone().map(|boost| (boost, budget)),
            top: options.logprobs.then_some(options.top_logprobs),
            kernels: options.kernels.kernels(),
        }
    }

    /// Chooses from `[1, 1, V]` logits, among the tokens that are `allowed`.
    pub fn choose(&mut self, logits: &Array, allowed: Option<&[bool]>) -> Result<Pending> {
        if let Some(last) = self.last.take() {
            self.tokens.extend(last.to_vec_exact::<u32>()?);
        }
        let mut choice = self.sampler.choice(&self.tokens, &[]);
        choice.allowed = allowed.map(Vec::from);
        if let Some((boost, budget)) = &self.boost
            && let Some((token, amount)) = boost.next(&self.tokens[self.prompt_len..], *budget)
        {
            choice.add_bias(token, amount);
        }
        let logits = logits.reshape(&[1, -1])?;
        let [ids, _] = choose(&logits, &[choice], self.kernels)?;
        self.last = Some(ids.clone());
        match self.top {
            Some(top) => Pending::scored(ids, &logits, top, self.kernels),
            None => Ok(Pending { ids, scores: None }),
        }
    }
}
