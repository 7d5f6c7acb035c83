//! The [`Decoder`] that every text family is: its embedding, its residual blocks and its head.

mod clusters;
mod embedding;
mod model;
mod per_layer;
mod prediction;
mod residual;
mod stack;

pub use embedding::{Embedding, Head};
pub use model::Decoder;
pub use per_layer::{PerLayerEmbedding, PerLayerGate};
pub use prediction::{Assistant, PredictionLayer};
pub use residual::{Parallel, Residual};
pub use stack::Layers;
