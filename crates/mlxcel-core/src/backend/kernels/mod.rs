//! The [`Kernels`] trait and its two implementations: `mlx`, which is what Metal runs, and `cpu`,
//! which calls `mlxcel-cpu` on x86-64 Linux.

mod activation;
mod choice;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod cpu;
mod elementwise;
mod interface;
mod launch;
mod low_rank;
mod mlx;
mod projection;
mod rotated;
#[cfg(all(test, target_arch = "x86_64", target_os = "linux"))]
mod tests;

pub use activation::{Activation, named_activation};
pub use choice::{KernelChoice, Precision};
pub(crate) use interface::{
    AttentionOptions, Delta, DeltaLayer, Filter, HeadsSpec, Kernels, Positions, Rotation, Scan,
    Visible,
};
pub(crate) use launch::launch;
pub(super) use launch::merged;
pub(crate) use low_rank::{Block, LowRank};
pub(crate) use mlx::{MlxKernels, activate, gated_delta};
pub(crate) use projection::{
    Before, Chosen, EmptyStack, Fusion, Projection, RowScaled, SORT_FROM, TILE_ROWS, Tiling,
};
pub(crate) use rotated::Rotated;
