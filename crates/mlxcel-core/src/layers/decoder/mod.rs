//! The [`Decoder`] that every text family is: its embedding, its residual blocks and its head.

mod block_conv;
mod clusters;
mod dflash;
mod embedding;
mod model;
mod per_layer;
mod prediction;
mod residual;
mod selector;
mod stack;

pub use block_conv::BlockConv;
pub use dflash::{DFlash, DFlashLayer};
pub use embedding::{Embedding, Head, LogitScaling};
pub use model::Decoder;
pub use per_layer::{PerLayerEmbedding, PerLayerGate};
pub use prediction::{Assistant, PredictionLayer};
pub use residual::{Parallel, Residual};
pub use selector::Selector;
pub use stack::Layers;
