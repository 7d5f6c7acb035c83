//! From logits to tokens, in one set of operations for any number of rows.

mod choose;
mod gumbel;
mod sampler;
mod settings;
#[cfg(test)]
mod tests;

pub(crate) use choose::{Chosen, choose};
pub(crate) use gumbel::draw;
pub(crate) use sampler::{Choice, Sampler};
pub use settings::{LogprobsMode, Sampling};
