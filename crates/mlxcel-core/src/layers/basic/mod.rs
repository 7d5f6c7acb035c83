//! What every other layer is built on: linear layers, norms and the [`Layer`] trait.

mod conv1d;
mod fused;
mod layer;
mod linear;
mod norm;

pub use conv1d::Conv1d;
pub(super) use fused::FusedLinear;
pub use layer::Layer;
pub(super) use layer::bytes_per_value;
pub use linear::Linear;
pub(super) use linear::UnloadedLinear;
pub use norm::Norm;
pub(super) use norm::{normed, normed_heads};
