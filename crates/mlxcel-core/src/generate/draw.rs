//! Tokens and their scores, left on the device until someone reads them.

use std::cell::OnceCell;
use std::rc::Rc;

use mlx_rs::Array;

use super::Token;
use crate::backend::Kernels;
use crate::backend::ops::{join, select_rows, token_row, top_indices};
use crate::sampling::{Choice, Chosen, choose};
use crate::{Error, Result};

/// The tokens that one pass chose, a row each.
pub(super) struct Draw {
    /// `[R, 1]`.
    ids: Array,
    /// The largest logit of each row. It arrives with the ids, so checking it costs no wait.
    best: Array,
    scores: Option<Scores>,
    rows: OnceCell<Result<Vec<(Token, f32)>>>,
}

/// Ids and their log-probabilities, both `[R, 1 + K]`: each token, then the `K` likeliest.
pub(super) struct Scores([Array; 2]);

/// One row of a draw.
#[derive(Clone)]
pub(super) struct Pending {
    draw: Rc<Draw>,
    row: usize,
}

/// A token that a pass takes in.
#[derive(Clone)]
pub(super) enum NextToken {
    Known(u32),
    Pending(Pending),
}

impl Draw {
    /// Chooses from `logits`, `[R, V]`. With `top`, the tokens are scored beside that many others.
    pub fn new(
        logits: &Array,
        choices: &[Choice],
        top: Option<usize>,
        kernels: &dyn Kernels,
    ) -> Result<Rc<Self>> {
        let Chosen { tokens: ids, best, scored } = choose(logits, choices, kernels)?;
        let scores = top.map(|top| Scores::new(&ids, &scored, top, kernels)).transpose()?;
        Ok(Rc::new(Self { ids, best, scores, rows: OnceCell::new() }))
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        [&self.ids, &self.best].into_iter().chain(self.scores.iter().flat_map(|scores| &scores.0))
    }

    pub fn row(self: &Rc<Self>, row: usize) -> Pending {
        Pending { draw: self.clone(), row }
    }

    fn read(&self) -> Result<Vec<(Token, f32)>> {
        let tokens = match &self.scores {
            Some(scores) => scores.read()?,
            None => self.ids.to_vec_exact()?.into_iter().map(Token::unscored).collect(),
        };
        Ok(tokens.into_iter().zip(self.best.to_vec_exact()?).collect())
    }
}

impl Scores {
    /// Scores `R` ids under `logits`, `[R, V]`, beside the `top` likeliest tokens.
    pub fn new(ids: &Array, logits: &Array, top: usize, kernels: &dyn Kernels) -> Result<Self> {
        let mut columns = vec![ids.reshape(&[-1, 1])?];
        if top > 0 {
            columns.push(top_indices(logits, logits.dim(-1).min(top as i32))?);
        }
        let scored = join(&columns, 1)?.contiguous()?;
        let logprobs = kernels.logprobs_of(logits, &scored)?;
        Ok(Self([scored, logprobs]))
    }

    /// Waits for the device.
    pub fn read(&self) -> Result<Vec<Token>> {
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

/// For each of `R` ids, one more than the number of tokens that `logits`, `[R, V]`, put above it.
pub(super) fn ranks(ids: &Array, logits: &Array) -> Result<Vec<usize>> {
    let own = logits.take_along_axis(ids.reshape(&[-1, 1])?, -1)?;
    let above: Vec<i32> = logits.gt(own)?.sum_axis(-1, false)?.to_vec_exact()?;
    Ok(above.into_iter().map(|count| count as usize + 1).collect())
}

impl Pending {
    /// Waits for the device. The outer error is the whole pass's, and the inner one this row's.
    pub fn read(&self) -> Result<Result<Token>> {
        let (token, best) = self.row()?;
        Ok(if best.is_finite() { Ok(token.clone()) } else { Err(broken_logits()) })
    }

    fn row(&self) -> Result<&(Token, f32)> {
        let rows = self.draw.rows.get_or_init(|| self.draw.read());
        Ok(&rows.as_ref().map_err(Error::clone)?[self.row])
    }
}

impl NextToken {
    /// Waits for the device.
    pub fn id(&self) -> Result<u32> {
        match self {
            Self::Known(id) => Ok(*id),
            Self::Pending(pending) => Ok(pending.row()?.0.id),
        }
    }
}

/// `[1, L]`, without waiting. Tokens that come from one draw, in its order, take no launch.
pub(super) fn pack<'a>(tokens: impl IntoIterator<Item = &'a NextToken>) -> Result<Array> {
    let tokens: Vec<&NextToken> = tokens.into_iter().collect();
    let known = tokens.iter().filter_map(|token| match token {
        NextToken::Known(id) => Some(*id),
        NextToken::Pending(_) => None,
    });
    let known: Vec<u32> = known.collect();
    let mut sources = Vec::from_iter((!known.is_empty()).then(|| token_row(&known)));
    let mut draws: Vec<(&Rc<Draw>, i32)> = Vec::new();
    let mut known_places = 0..;
    let mut places = Vec::new();
    for token in tokens {
        let NextToken::Pending(Pending { draw, row }) = token else {
            places.extend(known_places.next());
            continue;
        };
        let source = draws.iter().position(|(own, _)| Rc::ptr_eq(own, draw)).unwrap_or(draws.len());
        if source == draws.len() {
            draws.push((draw, sources.iter().map(|source| source.dim(1)).sum()));
            sources.push(draw.ids.reshape(&[1, -1])?);
        }
        places.push(draws[source].1 + *row as i32);
    }
    select_rows(&join(&sources, 1)?, 1, &places)
}

pub(super) fn broken_logits() -> Error {
    Error::model(
        "the model's logits are NaN or infinite: its weights are damaged, or its numbers overflow \
         this dtype",
    )
}
