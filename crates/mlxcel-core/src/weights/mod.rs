//! A checkpoint's tensors: from its files to a model's layers, and to a converted copy.
//!
//! Layers see only [`Weights`]. Tensors stay lazy until a layer takes them, so a model can be
//! measured or checked by the code that loads it, with nothing loaded.

mod checkpoint;
mod convert;
mod files;
mod fp8;
mod hadamard_pack;
mod loader;
mod module;
mod npz;
mod quantization;
mod reader;
mod scope;
mod stacks;
mod store;
mod table;
mod tally;
mod taps;
#[cfg(test)]
mod tests;
mod unused;
mod vendor;
mod writer;

pub use convert::{Conversion, Plan};
pub use loader::Weights;
pub(crate) use stacks::has_transposed_experts;
pub(crate) use table::lookup_table;
pub(crate) use taps::{Input, Tap, Taps};
