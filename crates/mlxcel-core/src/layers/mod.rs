//! The parts that families are assembled from.

mod attention;
mod decoder;
mod embedding;
mod experts;
mod latent;
mod linear;
mod mamba;
mod mlp;
mod norm;
mod packing;
mod rope;
mod router;
mod spatial;

pub use attention::{Attention, AttentionSpec, sliding_layers};
pub use decoder::{Decoder, Parallel, Residual};
pub use embedding::{Embedding, Head};
pub use experts::Experts;
pub use latent::LatentAttention;
pub use linear::Linear;
pub use mamba::{Mamba1, Mamba1Spec, Mamba2, Mamba2Spec};
pub use mlp::{Activation, Mlp, MlpSpec};
use mlx_rs::Array;
pub use norm::Norm;
pub use rope::{Rope, RopeSpec};
pub use router::Router;
pub use spatial::{Conv2d, Conv2dSpec, Functions};

pub use crate::cache::Reach;

use crate::{Result, StateSize, Step};

/// The body of a residual block: `[B, L, D]` to `[B, L, D]`.
pub trait Layer {
    /// A layer with state yields the rows that `step` asks of it; any other yields every row.
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array>;

    /// What the layer keeps of a sequence, or `None` if it treats each row on its own.
    fn state(&self) -> Option<StateSize> {
        None
    }
}

impl Layer for Box<dyn Layer> {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        self.as_ref().forward(x, step)
    }

    fn state(&self) -> Option<StateSize> {
        self.as_ref().state()
    }
}

fn bytes_per_value(dtype: mlx_rs::Dtype) -> u64 {
    if dtype == mlx_rs::Dtype::Float32 { 4 } else { 2 }
}
