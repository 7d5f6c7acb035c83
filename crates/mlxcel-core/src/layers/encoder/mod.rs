//! Transformers that take whole texts at once and keep no KV cache: embedding models and rerankers.

mod attention;
mod grouping;
mod per_layer;
mod stack;
mod texts;

pub use attention::EncoderAttention;
pub use grouping::EncoderPattern;
pub use per_layer::PerLayerInputs;
pub use stack::{Encoder, EncoderBlock, NormPlacement};
pub use texts::{PackedTexts, SharedPrefix};
