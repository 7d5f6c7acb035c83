//! Transformers that read whole texts at once, and keep no cache.

mod attention;
mod grouping;
mod stack;
mod texts;

pub use attention::EncoderAttention;
pub use grouping::Sight;
pub use stack::{Encoder, EncoderBlock, NormPlacement};
pub use texts::PackedTexts;
