//! Layers whose state has a fixed size: Mamba, Gated DeltaNet and gated convolutions.

mod gated_conv;
mod gated_delta;
mod mamba;
mod short_conv;
mod token_mixer;

pub use gated_conv::GatedConv;
pub use gated_delta::GatedDelta;
pub use mamba::{Mamba1, Mamba1Spec, Mamba2, Mamba2Spec};
pub(super) use short_conv::ShortConv;
pub(super) use token_mixer::TokenMixer;
