//! The kernels written in MLX's own operations. This is what Metal runs.

mod attention;
pub(super) mod delta;
mod elementwise;
mod kernels;
mod scan;

pub(crate) use delta::gated_delta;
pub(crate) use kernels::MlxKernels;
