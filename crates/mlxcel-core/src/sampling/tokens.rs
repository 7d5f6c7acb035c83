//! Sampled tokens and their log-probabilities, left on the device until the host needs them.

use std::cell::OnceCell;
use std::rc::Rc;

use mlx_rs::Array;

use super::choose::{Chosen, choose};
use super::sampler::Choice;
use crate::backend::Kernels;
use crate::backend::ops::{join, select_rows, token_row, top_indices};
use crate::{Error, Result};

/// A token, with what was asked about it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Its log-probability: under the raw logits, unless the sampling's `logprobs_mode` says otherwise.
    pub logprob: Option<f32>,
    /// The likeliest ids at its position with their log-probabilities, the best first.
    pub top_logprobs: Vec<(u32, f32)>,
    /// Its place among all tokens at its position, from 1. Only a prompt's tokens have one, and only
    /// with `prompt_top_logprobs`.
    pub rank: Option<usize>,
}

/// The tokens that were sampled from one pass, a row each.
pub(crate) struct SampledTokens {
    /// `[R, 1]`.
    ids: Array,
    /// The largest logit of each row. It arrives with the ids, so checking it costs no extra wait.
    best: Array,
    logprobs: Option<Logprobs>,
    /// Each row's token and largest logit, once the host has waited for them.
    on_host: OnceCell<Result<Vec<(Token, f32)>>>,
}

/// Ids and their log-probabilities, both `[R, 1 + K]`: each token, and then the `K` likeliest.
struct Logprobs([Array; 2]);

/// A token that the device may still be computing: one row of [`SampledTokens`].
#[derive(Clone)]
pub(crate) struct PendingToken {
    sampled: Rc<SampledTokens>,
    row: usize,
}

/// A token that a pass takes in.
#[derive(Clone)]
pub(crate) enum NextToken {
    Known(u32),
    Pending(PendingToken),
}

impl Token {
    pub(crate) fn unscored(id: u32) -> Self {
        Self { id, logprob: None, top_logprobs: Vec::new(), rank: None }
    }
}

impl SampledTokens {
    /// Samples from each row of `logits`, `[R, V]`. With `top`, each token gets its log-probability
    /// and that many alternatives.
    pub fn new(
        logits: &Array,
        choices: &[Choice],
        top: Option<usize>,
        kernels: &dyn Kernels,
    ) -> Result<Rc<Self>> {
        let Chosen { tokens: ids, best, scored } = choose(logits, choices, kernels)?;
        let logprobs = top.map(|top| Logprobs::new(&ids, &scored, top, kernels)).transpose()?;
        Ok(Rc::new(Self { ids, best, logprobs, on_host: OnceCell::new() }))
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        let logprobs = self.logprobs.iter().flat_map(|logprobs| &logprobs.0);
        [&self.ids, &self.best].into_iter().chain(logprobs)
    }

    pub fn row(self: &Rc<Self>, row: usize) -> PendingToken {
        PendingToken { sampled: self.clone(), row }
    }

    fn wait(&self) -> Result<&[(Token, f32)]> {
        let fetch = || {
            let tokens = match &self.logprobs {
                Some(logprobs) => logprobs.wait()?,
                None => self.ids.to_vec_exact()?.into_iter().map(Token::unscored).collect(),
            };
            Ok(tokens.into_iter().zip(self.best.to_vec_exact()?).collect())
        };
        self.on_host.get_or_init(fetch).as_deref().map_err(Error::clone)
    }
}

impl Logprobs {
    fn new(ids: &Array, logits: &Array, top: usize, kernels: &dyn Kernels) -> Result<Self> {
        let mut columns = vec![ids.reshape(&[-1, 1])?];
        if top > 0 {
            columns.push(top_indices(logits, logits.dim(-1).min(top as i32))?);
        }
        let scored = join(&columns, 1)?.contiguous()?;
        let logprobs = kernels.logprobs_of(logits, &scored)?;
        Ok(Self([scored, logprobs]))
    }

    fn wait(&self) -> Result<Vec<Token>> {
        let [ids, logprobs] = &self.0;
        let pairs: Vec<(u32, f32)> =
            ids.to_vec_exact()?.into_iter().zip(logprobs.to_vec_exact()?).collect();
        let token = |row: &[(u32, f32)]| {
            let mut top_logprobs = row[1..].to_vec();
            top_logprobs.retain(|(_, logprob)| *logprob != f32::NEG_INFINITY);
            top_logprobs.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
            Token { id: row[0].0, logprob: Some(row[0].1), top_logprobs, rank: None }
        };
        Ok(pairs.chunks_exact(ids.dim(1) as usize).map(token).collect())
    }
}

impl PendingToken {
    /// Waits for the device. The outer error is the whole pass's, and the inner one is this row's.
    pub fn wait(&self) -> Result<Result<Token>> {
        let (token, best) = &self.sampled.wait()?[self.row];
        Ok(if best.is_finite() { Ok(token.clone()) } else { Err(broken_logits()) })
    }
}

impl NextToken {
    /// The ids of `tokens`. This waits for the device if any of them is pending.
    pub fn wait_for_all(tokens: &[Self]) -> Result<Vec<u32>> {
        let id = |token: &Self| match token {
            Self::Known(id) => Ok(*id),
            Self::Pending(PendingToken { sampled, row }) => Ok(sampled.wait()?[*row].0.id),
        };
        tokens.iter().map(id).collect()
    }
}

/// The ids of `tokens` as `[1, L]`, without waiting. If they are the rows of one [`SampledTokens`],
/// in order, this takes no launch.
pub(crate) fn pack<'a>(tokens: impl IntoIterator<Item = &'a NextToken>) -> Result<Array> {
    let tokens: Vec<&NextToken> = tokens.into_iter().collect();
    let known = tokens.iter().filter_map(|token| match token {
        NextToken::Known(id) => Some(*id),
        NextToken::Pending(_) => None,
    });
    let known: Vec<u32> = known.collect();
    let mut sources = Vec::from_iter((!known.is_empty()).then(|| token_row(&known)));
    // Each set of sampled tokens, with the place of its first row among the joined sources.
    let mut starts: Vec<(&Rc<SampledTokens>, i32)> = Vec::new();
    let mut known_places = 0..;
    let mut places = Vec::new();
    for token in tokens {
        let NextToken::Pending(PendingToken { sampled, row }) = token else {
            places.extend(known_places.next());
            continue;
        };
        let source = starts.iter().position(|(other, _)| Rc::ptr_eq(other, sampled));
        let source = source.unwrap_or(starts.len());
        if source == starts.len() {
            starts.push((sampled, sources.iter().map(|source| source.dim(1)).sum()));
            sources.push(sampled.ids.reshape(&[1, -1])?);
        }
        places.push(starts[source].1 + *row as i32);
    }
    select_rows(&join(&sources, 1)?, 1, &places)
}

/// Gives each of `R` known `tokens` its log-probability under `logits`, `[R, V]`, with `top`
/// alternatives, and its rank if `with_ranks`. This waits for the device.
pub(crate) fn score(
    tokens: &[u32],
    logits: &Array,
    top: usize,
    with_ranks: bool,
    kernels: &dyn Kernels,
) -> Result<Vec<Token>> {
    let ids = token_row(tokens);
    let mut scored = Logprobs::new(&ids, logits, top, kernels)?.wait()?;
    if scored.iter().any(|token| token.logprob.is_some_and(f32::is_nan)) {
        return Err(broken_logits());
    }
    if with_ranks {
        let of_tokens = logits.take_along_axis(ids.reshape(&[-1, 1])?, -1)?;
        let above: Vec<i32> = logits.gt(of_tokens)?.sum_axis(-1, false)?.to_vec_exact()?;
        for (token, above) in scored.iter_mut().zip(above) {
            token.rank = Some(above as usize + 1);
        }
    }
    Ok(scored)
}

pub(crate) fn broken_logits() -> Error {
    Error::model(
        "the model's logits are NaN or infinite: its weights are damaged, or its numbers overflow \
         this dtype",
    )
}
