//! The device that MLX computes on.

mod metal;

use std::num::NonZeroUsize;

pub use metal::{allows_tf32, forbid_tf32, working_set_bytes};

pub use crate::ffi::{peak_resident_bytes, pending_operations, synchronize};

/// Whether arrays are computed by Metal rather than by the processor.
pub const IS_METAL: bool = cfg!(target_os = "macos");

/// Sets how many threads the CPU kernels of this process use, where there are such kernels.
pub fn set_threads(count: NonZeroUsize) {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    mlxcel_cpu::set_threads(count);
    #[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
    let _ = count;
}
