//! From logits to tokens, in one set of operations for any number of rows.

mod boost;
mod choose;
mod constraint;
mod gumbel;
mod sampler;
mod settings;
#[cfg(test)]
mod tests;
mod tokens;

pub use boost::{EndThinkBoost, apply_end_think_logit_boost};
pub use constraint::{Constraint, Forced};
pub(crate) use gumbel::draw;
pub(crate) use sampler::{Choice, Sampler};
pub use settings::{LogprobsMode, Sampling};
pub use tokens::Token;
pub(crate) use tokens::{NextToken, PendingToken, SampledTokens, broken_logits, pack, score};
