//! The layers that model families are assembled from.
//!
//! A text family loads [`Residual`] blocks into [`Layers`], and makes a [`Decoder`] of them. The body of
//! a block is a [`Layer`]: attention, a feed-forward network, a mixture of experts or a recurrent layer.
//! Embedding models and rerankers are an [`Encoder`], which keeps no KV cache. Vision towers are built
//! from [`Linear`], [`Norm`], [`Conv2d`] and [`Functions`].
//!
//! A linear layer takes the LoRA adapter of each row as an argument. In a decoder that is
//! [`step.lora()`](crate::Step::lora), and in any other network it is [`NO_LORA`].
//!
//! Shapes are written with `B` for the batch, `L` for tokens, `H` for heads and `D` for a width.

mod attention;
mod basic;
mod decoder;
mod encoder;
mod feed_forward;
mod recurrent;
mod streams;
mod vision;

pub use attention::{
    Attention, AttentionSpec, CompressedAttention, Compression, CrossAttention, CrossProjections,
    GateFunction, Indexer, LatentAttention, OutputGate, RelativeAttention, Rope, RopeSpec,
    SharedAttention, Temperature, layer_types, layers_of_type, sliding_layers,
};
pub use basic::{Conv1d, Layer, Linear, Norm};
pub use decoder::{
    Assistant, BlockConv, DFlash, DFlashLayer, Decoder, Embedding, Head, Layers, LogitScaling,
    Parallel, PerLayerEmbedding, PerLayerGate, PredictionLayer, Residual, Selector,
};
pub use encoder::{
    Encoder, EncoderAttention, EncoderBlock, EncoderPattern, NormPlacement, PackedTexts,
    PerLayerInputs, SharedPrefix,
};
pub use feed_forward::{Balancing, Experts, Mlp, MlpSpec, Router, Scores};
pub use recurrent::{GatedConv, GatedDelta, Mamba1, Mamba1Spec, Mamba2, Mamba2Spec};
pub use streams::{
    DepthLayer, DepthQueries, GatedStreams, MixedStreams, NGrams, NormWeights, mean_of_streams,
    spread_into_streams,
};
pub use vision::{Conv2d, Conv2dSpec, Functions, PatchRope};

pub use crate::backend::{Activation, named_activation};
pub use crate::cache::AttentionPattern;
pub use crate::lora::NO_LORA;
pub use crate::step::ImageSight;
