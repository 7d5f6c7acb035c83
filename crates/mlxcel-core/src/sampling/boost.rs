//! The end-of-thinking boost: a logit bias when decoding, and array operations for diffusion.

use mlx_rs::{Array, Dtype, ops};

use crate::backend::ops::{cast, join, narrow};
use crate::{Error, Result};

/// Favours the tokens that end a model's thinking, more strongly as its budget runs out.
#[derive(Clone, Debug, PartialEq)]
pub struct EndThinkBoost {
    sequence: Vec<u32>,
    strength: f64,
    power: f64,
}

impl EndThinkBoost {
    /// `sequence` is the tokens of `</think>`. With a fraction `f` of the budget spent, the next of
    /// them gains `strength · f^power`.
    pub fn new(sequence: Vec<u32>, strength: f64, power: f64) -> Result<Self> {
        for (name, value) in [("boost", strength), ("power", power)] {
            if !(value >= 0.0 && (value as f32).is_finite()) {
                return Err(Error::input(format!(
                    "the end-think {name} is {value}, but must be a number that is 0 or more"
                )));
            }
        }
        if sequence.is_empty() {
            return Err(Error::input("the end-think sequence has no tokens"));
        }
        Ok(Self { sequence, strength, power })
    }

    pub(crate) fn sequence(&self) -> &[u32] {
        &self.sequence
    }

    /// The token to favour after `generated`, and by how much, given a `budget` of tokens.
    pub(super) fn next(&self, generated: &[u32], budget: usize) -> Option<(u32, f32)> {
        if self.is_spent(generated) {
            return None;
        }
        let matched = (0..self.sequence.len())
            .rfind(|&count| generated.ends_with(&self.sequence[..count]))?;
        Some((self.sequence[matched], self.amount(generated.len(), budget)))
    }

    /// The amount is computed on the host, since Metal has no `f64`.
    fn amount(&self, place: usize, budget: usize) -> f32 {
        let spent = ((place + 1) as f64 / budget as f64).min(1.0);
        (self.strength * spent.powf(self.power)) as f32
    }

    /// Whether `generated` has ended its thinking, so that the boost can never apply again.
    pub(crate) fn is_spent(&self, generated: &[u32]) -> bool {
        generated.windows(self.sequence.len()).any(|window| window == self.sequence)
    }
}

/// Returns `logits` with at most one entry of each batch row boosted.
///
/// `tokens` is `[B, T]`, with `mask_token` wherever nothing is chosen yet. `logits` is `[B, R, V]`,
/// for the positions from `block_start` on. `generated` runs from the first generated position to
/// the end of the budget.
///
/// A row is left alone if the sequence lies wholly in its generated part, or its block has no mask.
/// Otherwise the block's first mask favours the token that continues the longest start of the
/// sequence before it.
pub fn apply_end_think_logit_boost(
    logits: &Array,
    tokens: &Array,
    mask_token: u32,
    block_start: usize,
    generated: std::ops::Range<usize>,
    boost: &EndThinkBoost,
) -> Result<Array> {
    let [batch, rows, vocabulary, length] = match (logits.shape(), tokens.shape()) {
        (&[batch @ (1..), rows @ (1..), vocabulary], &[same, length])
            if same == batch
                && !tokens.dtype().is_inexact()
                && block_start.saturating_add(rows as usize) <= length as usize
                && generated.start <= block_start
                && !generated.is_empty() =>
        {
            [batch, rows, vocabulary, length]
        }
        (logits, tokens) => {
            return Err(Error::input(format!(
                "logits {logits:?} from position {block_start} do not lie within the generated part \
                 {generated:?} of tokens {tokens:?}"
            )));
        }
    };
    if let Some(id) = boost.sequence.iter().find(|&&id| id >= vocabulary as u32) {
        return Err(Error::input(format!(
            "the end-think token {id} is outside a vocabulary of {vocabulary}"
        )));
    }
    if boost.strength == 0.0 {
        return Ok(logits.clone());
    }
    let count = boost.sequence.len() as i32;
    let offset = (block_start - generated.start) as i32;
    let id = |id: u32| Array::from_slice(&[id], &[]);

    // A mask in place of the prompt keeps any match from starting there.
    let output = narrow(&cast(tokens, Dtype::Uint32)?, 1, generated.start as i32..length)?;
    let previous = join(&[ops::broadcast_to(id(mask_token), &[batch, 1])?, output.clone()], 1)?;
    // After turn `k`, `ends[i]` says that the sequence's first `k` tokens end just before `output[i]`.
    let mut ends = Array::from_bool(true);
    let mut next = id(boost.sequence[0]);
    for k in 1..=count {
        let last = previous.eq(id(boost.sequence[k as usize - 1]))?;
        ends = if k == 1 {
            last
        } else {
            let shifted = [narrow(&ends, 1, 0..1)?, narrow(&ends, 1, 0..output.dim(1))?];
            join(&shifted, 1)?.logical_and(last)?
        };
        if k < count {
            let continues = narrow(&ends, 1, offset..offset + rows)?;
            next = ops::select(continues, id(boost.sequence[k as usize]), next)?;
        }
    }
    let is_masked = narrow(&output, 1, offset..offset + rows)?.eq(id(mask_token))?;
    let applies =
        is_masked.any_axis(1, true)?.logical_and(ends.any_axis(1, true)?.logical_not()?)?;
    let candidate = ops::indexing::argmax_axis(&is_masked, 1, true)?;

    let amount = |row: i32| boost.amount((offset + row) as usize, generated.len());
    let amounts = Array::from_iter((0..rows).map(amount), &[rows]).take(&candidate)?;
    let amounts = cast(&ops::select(applies, amounts, Array::from_f32(0.0))?, logits.dtype())?;
    let token = ops::broadcast_to(next, &[batch, rows])?.take_along_axis(&candidate, 1)?;
    let entry = candidate.multiply(id(vocabulary as u32))?.add(token)?;
    let flat = logits.reshape(&[batch, -1])?;
    let boosted = flat.take_along_axis(&entry, 1)?.add(amounts)?;
    Ok(flat.put_along_axis(entry, boosted, 1)?.reshape(logits.shape())?)
}
