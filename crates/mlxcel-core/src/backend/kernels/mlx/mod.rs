//! The kernels written in MLX's own operations. This is what Metal runs.

mod activation;
mod attention;
pub(super) mod delta;
mod filter;
mod kernels;
mod scan;
mod sinkhorn;
mod sparse;

pub(crate) use activation::activate;
pub(crate) use delta::gated_delta;
pub(crate) use kernels::MlxKernels;
