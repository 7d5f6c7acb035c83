//! A checkpoint's tensors: from its files to a model's layers, and to a converted copy.

mod convert;
mod files;
mod fp8;
mod loader;
mod quantization;
mod reader;
mod scope;
mod stacks;
mod store;
mod tally;
#[cfg(test)]
mod tests;
mod unread;
mod writer;

pub use convert::Conversion;
pub use loader::Weights;
pub(crate) use stacks::has_transposed_experts;
