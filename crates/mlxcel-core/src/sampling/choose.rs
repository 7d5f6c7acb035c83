//! The device's side of sampling. Each row's settings are an entry in an array.

use mlx_rs::{Array, Dtype, ops};

use super::sampler::Edit;
use super::{Choice, LogprobsMode, draw};
use crate::Result;
use crate::backend::ops::{cast, narrow};
use crate::backend::{Filter, Kernels};

pub(super) struct Chosen {
    /// `[R, 1]`.
    pub tokens: Array,
    /// Each row's largest logit in `f32`, `[R, 1]`. Where that is not finite, the token means nothing.
    pub best: Array,
    /// The logits that each row is scored under, `[R, V]`.
    pub scored: Array,
}

/// Chooses a token for each row of `raw`, `[R, V]`.
pub(super) fn choose(raw: &Array, choices: &[Choice], kernels: &dyn Kernels) -> Result<Chosen> {
    let logits = constrain(&edit(raw, choices)?, choices, kernels)?;
    let logits = weigh_pool(logits, choices, kernels)?;
    let best = kernels.max(&logits)?;
    let is_greedy = |choice: &Choice| choice.is_greedy;
    if choices.iter().all(is_greedy) {
        let shifted = || Ok(cast(&logits, Dtype::Float32)?.subtract(&best)?);
        let scored = to_score(raw, choices, shifted)?;
        return Ok(Chosen { tokens: kernels.argmax(&logits)?, best, scored });
    }
    let filters: Vec<Filter> = choices.iter().map(|choice| choice.filter).collect();
    let tempered = kernels.temper(&logits, &best, &filters)?;
    let keys: Vec<u64> = choices.iter().map(|choice| choice.key).collect();
    let mut tokens = draw(&tempered, &keys, kernels)?;
    if choices.iter().any(is_greedy) {
        let is_greedy = Array::from_iter(choices.iter().map(is_greedy), &[choices.len() as i32, 1]);
        tokens = ops::select(is_greedy, kernels.argmax(&logits)?, tokens)?;
    }
    Ok(Chosen { tokens, best, scored: to_score(raw, choices, || Ok(tempered))? })
}

/// The logits that each row's log-probabilities are of: `raw`, or `processed` if the row asks for that.
fn to_score(
    raw: &Array,
    choices: &[Choice],
    processed: impl FnOnce() -> Result<Array>,
) -> Result<Array> {
    let is_processed =
        || choices.iter().map(|choice| choice.logprobs_mode == LogprobsMode::Processed);
    match is_processed().filter(|&is_processed| is_processed).count() {
        0 => Ok(raw.clone()),
        count if count == choices.len() => processed(),
        _ => {
            let mask = Array::from_iter(is_processed(), &[choices.len() as i32, 1]);
            Ok(ops::select(mask, processed()?, cast(raw, Dtype::Float32)?)?)
        }
    }
}

/// Applies biases and penalties, to the few logits that have any.
fn edit(logits: &Array, choices: &[Choice]) -> Result<Array> {
    let mut places = Vec::new();
    let mut edits = Vec::new();
    for (row, choice) in choices.iter().enumerate() {
        places.extend(choice.edits.keys().map(|token| row as u32 * logits.dim(1) as u32 + token));
        edits.extend(choice.edits.values().copied());
    }
    if edits.is_empty() {
        return Ok(logits.clone());
    }
    let shape = [edits.len() as i32];
    let places = Array::from_slice(&places, &shape);
    let each = |field: fn(&Edit) -> f32| Array::from_iter(edits.iter().map(field), &shape);

    let flat = cast(logits, Dtype::Float32)?.reshape(&[-1])?;
    let biased = flat.take_along_axis(&places, 0)?.add(each(|edit| edit.bias))?;
    let penalty = each(|edit| edit.repetition_penalty);
    let is_negative = biased.lt(Array::from_f32(0.0))?;
    let penalised = ops::select(is_negative, biased.multiply(&penalty)?, biased.divide(&penalty)?)?;
    // Extreme settings must not look like a broken model.
    let edited = ops::clip(penalised.subtract(each(|edit| edit.deduction))?, (f32::MIN, f32::MAX))?;
    Ok(flat.put_along_axis(places, edited, 0)?.reshape(logits.shape())?)
}

fn constrain(logits: &Array, choices: &[Choice], kernels: &dyn Kernels) -> Result<Array> {
    if choices.iter().all(|choice| choice.allowed.is_none()) {
        return Ok(logits.clone());
    }
    let mut allowed = vec![true; logits.size()];
    for (row, choice) in allowed.chunks_mut(logits.dim(1) as usize).zip(choices) {
        if let Some(mask) = &choice.allowed {
            row.copy_from_slice(mask);
        }
    }
    kernels.mask(logits, &Array::from_slice(&allowed, logits.shape()))
}

/// Leaves a row only its pooled tokens, if together they are likelier than its best other token. The rows of
/// a pass are of one model, and so have the same pool if they have any.
fn weigh_pool(logits: Array, choices: &[Choice], kernels: &dyn Kernels) -> Result<Array> {
    let Some(first) = choices.iter().find_map(|choice| choice.pooled_from) else {
        return Ok(logits);
    };
    let (first, all) = (first as i32, logits.dim(1));
    let (others, pool) = (narrow(&logits, 1, 0..first)?, narrow(&logits, 1, first..all)?);
    // A pool with no allowed token may sum to NaN, which is greater than nothing.
    let mut pool_wins = kernels.log_sum_exp(&pool)?.gt(kernels.max(&others)?)?;
    if choices.iter().any(|choice| choice.pooled_from.is_none()) {
        let has_pool = choices.iter().map(|choice| choice.pooled_from.is_some());
        pool_wins = pool_wins.logical_and(Array::from_iter(has_pool, &[logits.dim(0), 1]))?;
    }
    let mut is_pooled = vec![false; all as usize];
    is_pooled[first as usize..].fill(true);
    kernels.mask(&logits, &Array::from_slice(&is_pooled, &[all]).ge(pool_wins)?)
}
