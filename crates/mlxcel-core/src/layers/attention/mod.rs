//! Attention with a KV cache, and rotary position embedding (RoPE).

mod compressed;
mod cross;
mod gate;
mod grouped_query;
mod indexer;
mod kv_format;
mod latent;
mod pool;
mod qkv;
mod relative;
mod rope;
mod rope_spec;
mod spec;
mod temperature;

pub use compressed::{CompressedAttention, Compression};
pub use cross::{CrossAttention, CrossProjections};
pub use gate::{GateFunction, OutputGate};
pub use grouped_query::{Attention, SharedAttention};
pub use indexer::Indexer;
pub use latent::LatentAttention;
pub(super) use qkv::load_projections;
pub use relative::RelativeAttention;
pub use rope::Rope;
pub use rope_spec::RopeSpec;
pub use spec::{AttentionSpec, layer_types, layers_of_type, sliding_layers};
pub use temperature::Temperature;
