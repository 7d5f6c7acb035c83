//! One sequence's side of sampling, which lives on the host.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::boost::EndThinkBoost;
use super::constraint::{Constraint, Forced, Masks};
use super::{LogprobsMode, Sampling};
use crate::Result;
use crate::backend::Filter;

/// Decides how each token of one sequence is sampled. A token's random key depends only on the seed
/// and on its place in the output.
pub(crate) struct Sampler {
    sampling: Sampling,
    seed: u64,
    prompt_len: usize,
    /// How often each of the first `counted` tokens is in the output. A token that is only in the
    /// prompt has a count of 0.
    counts: HashMap<u32, u32>,
    counted: usize,
    /// The boost, until thinking has ended, with the budget of tokens that it counts against.
    boost: Option<(EndThinkBoost, usize)>,
    masks: Option<Masks>,
}

/// How one row of logits becomes a token.
pub(crate) struct Choice {
    /// Whether it takes the likeliest token.
    pub(super) is_greedy: bool,
    pub(super) filter: Filter,
    pub(super) logprobs_mode: LogprobsMode,
    pub(super) key: u64,
    pub(super) edits: BTreeMap<u32, Edit>,
    /// For each token, whether it may be chosen.
    pub(super) allowed: Option<Vec<bool>>,
    /// As [`Constraint::pooled_from`].
    pub(super) pooled_from: Option<u32>,
}

/// What happens to one token's logit, in this order.
#[derive(Clone, Copy)]
pub(super) struct Edit {
    pub bias: f32,
    pub repetition_penalty: f32,
    pub deduction: f32,
}

impl Default for Edit {
    fn default() -> Self {
        Self { bias: 0.0, repetition_penalty: 1.0, deduction: 0.0 }
    }
}

impl Choice {
    fn add_bias(&mut self, token: u32, bias: f32) {
        self.edits.entry(token).or_default().bias += bias;
    }
}

impl Sampler {
    pub fn new(sampling: &Sampling, prompt_len: usize) -> Self {
        Self {
            sampling: sampling.clone(),
            seed: sampling.seed.unwrap_or_else(|| fastrand::u64(..)),
            prompt_len,
            counts: HashMap::new(),
            counted: 0,
            boost: None,
            masks: None,
        }
    }

    /// `budget` is the most tokens that the output can have.
    pub fn with_boost(self, boost: Option<EndThinkBoost>, budget: usize) -> Self {
        Self { boost: boost.map(|boost| (boost, budget.max(1))), ..self }
    }

    pub fn with_constraint(self, constraint: Option<Box<dyn Constraint>>) -> Self {
        Self { masks: constraint.map(Masks::new), ..self }
    }

    pub fn is_greedy(&self) -> bool {
        self.sampling.temperature < f32::MIN_POSITIVE
    }

    /// Takes the last of `tokens` into the output. Says whether that completes the constraint.
    pub fn accept(&mut self, tokens: &[u32]) -> Result<bool> {
        let output = &tokens[self.prompt_len..];
        self.boost.take_if(|(boost, _)| output.ends_with(boost.sequence()));
        match (&mut self.masks, output.last()) {
            (Some(masks), Some(&token)) => masks.accept(token),
            _ => Ok(false),
        }
    }

    /// Whether the constraint, if there is one, allows `token` after `draft`.
    pub fn allows(&mut self, draft: &[u32], token: u32) -> bool {
        let is_in = |mask: &[bool]| mask.get(token as usize) == Some(&true);
        self.masks
            .as_mut()
            .is_none_or(|masks| masks.allowed(draft).ok().flatten().is_some_and(is_in))
    }

    /// The token that the constraint forces after `draft`.
    pub fn forced_after(&mut self, draft: &[u32]) -> Option<Forced> {
        self.masks.as_mut()?.forced(draft)
    }

    /// How to sample the token that follows `tokens` and then `draft`. `tokens` may only ever grow.
    pub fn choice(&mut self, tokens: &[u32], draft: &[u32]) -> Result<Choice> {
        let is_greedy = self.is_greedy();
        // Filters cannot change the likeliest token, and must not change its score in a batch.
        let unfiltered = Sampling::default();
        let Sampling { top_k, top_p, min_p, .. } =
            *if is_greedy { &unfiltered } else { &self.sampling };
        let temperature = if is_greedy { 1.0 } else { self.sampling.temperature };
        let place = tokens.len() - self.prompt_len + draft.len();
        let mut choice = Choice {
            is_greedy,
            filter: Filter { top_k, top_p, min_p, temperature },
            logprobs_mode: self.sampling.logprobs_mode,
            key: scramble(scramble(self.seed).wrapping_add(place as u64)),
            edits: self.penalties(tokens, draft),
            allowed: None,
            pooled_from: self.masks.as_ref().and_then(Masks::pooled_from),
        };
        for &(token, bias) in &self.sampling.logit_bias {
            choice.add_bias(token, bias);
        }
        if let Some((boost, budget)) = &self.boost {
            let output = [&tokens[self.prompt_len..], draft].concat();
            if let Some((token, amount)) = boost.next(&output, *budget) {
                choice.add_bias(token, amount);
            }
        }
        if let Some(masks) = &mut self.masks {
            choice.allowed = masks.allowed(draft)?.map(Vec::from);
        }
        Ok(choice)
    }

    fn penalties(&mut self, tokens: &[u32], draft: &[u32]) -> BTreeMap<u32, Edit> {
        if !self.sampling.penalises() {
            return BTreeMap::new();
        }
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.sampling;
        let latest = |size| tokens.iter().chain(draft).rev().take(size).copied().collect();
        let window: Option<BTreeSet<u32>> = self.sampling.repetition_context_size.map(latest);
        let first = if repetition_penalty == 1.0 || window.is_some() { self.prompt_len } else { 0 };
        for (place, &token) in tokens.iter().enumerate().skip(first.max(self.counted)) {
            *self.counts.entry(token).or_default() += u32::from(place >= self.prompt_len);
        }
        self.counted = tokens.len();
        let mut counts = self.counts.clone();
        for &token in draft {
            *counts.entry(token).or_default() += 1;
        }
        for &token in window.iter().flatten() {
            counts.entry(token).or_default();
        }
        let edit = |token: u32, count: u32| {
            let is_recent = window.as_ref().is_none_or(|window| window.contains(&token));
            let repetition_penalty = if is_recent { repetition_penalty } else { 1.0 };
            let deduction =
                if count > 0 { presence_penalty + count as f32 * frequency_penalty } else { 0.0 };
            Edit { bias: 0.0, repetition_penalty, deduction }
        };
        counts.into_iter().map(|(token, count)| (token, edit(token, count))).collect()
    }
}

/// Maps neighbouring numbers to unrelated ones.
fn scramble(number: u64) -> u64 {
    fastrand::Rng::with_seed(number).u64(..)
}
