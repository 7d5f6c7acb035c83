//! The parts that families are assembled from.

mod attention;
mod attention_spec;
mod clusters;
mod decoder;
mod embedding;
mod encoder;
mod expert_stack;
mod experts;
mod gated_conv;
mod gated_delta;
mod latent;
mod layer;
mod linear;
mod mamba;
mod mlp;
mod norm;
mod packing;
mod per_layer;
mod prediction;
mod qkv;
mod residual;
mod rope;
mod rope_spec;
mod router;
mod short_conv;
mod spatial;
mod stack;

pub use attention::{Attention, SharedAttention};
pub use attention_spec::{AttentionSpec, Temperature, layers_of_type, sliding_layers};
pub use decoder::Decoder;
pub use embedding::{Embedding, Head};
pub use encoder::{Encoder, EncoderAttention, EncoderBlock, NormPlacement, PackedTexts, Sight};
pub use experts::Experts;
pub use gated_conv::GatedConv;
pub use gated_delta::GatedDelta;
pub use latent::LatentAttention;
pub use layer::Layer;
use layer::bytes_per_value;
pub use linear::Linear;
pub use mamba::{Mamba1, Mamba1Spec, Mamba2, Mamba2Spec};
pub use mlp::{Mlp, MlpSpec};
pub use norm::Norm;
pub use per_layer::{PerLayerEmbedding, PerLayerGate};
pub use prediction::{Assistant, PredictionLayer};
pub use residual::{Parallel, Residual};
pub use rope::Rope;
pub use rope_spec::RopeSpec;
pub use router::{Balancing, Router};
pub use spatial::{Conv2d, Conv2dSpec, Functions, PatchRope};
pub use stack::Layers;

pub use crate::cache::{AttentionPattern, ImageSight};

pub use crate::backend::{Activation, named_activation};
pub use crate::lora::NO_LORA;
