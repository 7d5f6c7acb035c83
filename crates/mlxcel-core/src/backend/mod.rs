//! What the layers compute with: the device, array operations, quantised matrices and kernels.
//!
//! It imports no other folder of this crate.

pub mod device;
pub(crate) mod ffi;
mod format;
mod fused_attention;
mod hadamard;
pub mod heap;
mod kernels;
mod matrix;
pub mod ops;
mod optimization;
pub mod sharing;

pub use device::Device;
pub(crate) use format::{Format, Mode, Packing};
pub(crate) use fused_attention::{AttentionShape, FusedAttention};
pub(crate) use hadamard::Hadamard;
pub use kernels::{Activation, KernelChoice, Precision, named_activation};
pub(crate) use kernels::{
    AttentionOptions, Before, Block, Chosen, Delta, DeltaLayer, Filter, Fusion, HeadsSpec, Kernels,
    LowRank, MlxKernels, Positions, Projection, Rotated, Rotation, RowScaled, SORT_FROM, Scan,
    TILE_ROWS, Tiling, Visible, activate, gated_delta, launch,
};
pub(crate) use matrix::{LARGEST_NVFP4, Matrix, row_scales};
pub use optimization::Optimization;
