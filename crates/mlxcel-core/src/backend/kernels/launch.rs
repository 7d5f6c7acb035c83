//! Hands a graph to the device.

use mlx_rs::{Array, transforms};

use crate::Result;

/// Starts the device on `outputs`, and does not wait for them.
pub(crate) fn launch<'a>(outputs: impl IntoIterator<Item = &'a Array>) -> Result<()> {
    Ok(transforms::async_eval(merged(Vec::from_iter(outputs)))?)
}

/// `outputs`, with the CPU kernels in their graph merged into a few nodes.
pub(in crate::backend) fn merged(outputs: Vec<&Array>) -> Vec<&Array> {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    mlxcel_cpu::merge(&outputs);
    outputs
}
