//! A checkpoint's tensors: from its files to a model's layers, and to a converted copy.

mod convert;
mod files;
mod loader;
mod quantization;
mod scope;
mod store;
mod tally;
#[cfg(test)]
mod tests;
mod writer;

pub use convert::Conversion;
pub use files::{foreign_weights_hint, shard_names};
pub use loader::Weights;
