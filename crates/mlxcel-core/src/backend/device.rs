//! The device that MLX computes on. The calls about Metal work on any device, so Linux tests them.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::num::NonZeroUsize;

pub use super::ffi::{peak_resident_bytes, pending_operations, synchronize};

/// Whether arrays are computed by Metal rather than by the processor.
pub const IS_METAL: bool = cfg!(target_os = "macos");

const TF32: &CStr = c"MLX_ENABLE_TF32";

/// Has the whole process multiply `f32` matrices exactly, which an M5 otherwise does not. The
/// user's own `MLX_ENABLE_TF32` wins, and is the only way with the published mlx-sys.
pub fn forbid_tf32() {
    if std::env::var_os(&*TF32.to_string_lossy()).is_none() {
        // SAFETY: the name is a C string.
        #[cfg(mlx_extensions)]
        unsafe {
            mlx_sys::mlxcel_config_update(TF32.as_ptr(), 0);
        }
    }
}

/// Whether MLX may round the operands of `f32` products, on a device that can.
pub fn allows_tf32() -> bool {
    // SAFETY: the name is a C string.
    #[cfg(mlx_extensions)]
    return unsafe { mlx_sys::mlxcel_config_get(TF32.as_ptr(), 1) != 0 };
    #[cfg(not(mlx_extensions))]
    std::env::var_os(&*TF32.to_string_lossy()).is_none_or(|value| value != "0")
}

/// The memory that Metal can use without swapping: a part of the machine's. `None` on a CPU.
pub fn working_set_bytes() -> Option<u64> {
    // This also installs mlx-rs's error handler, without which a failure ends the process.
    mlx_rs::Device::try_default().ok()?;
    let key = c"max_recommended_working_set_size";
    let mut bytes = 0;
    // SAFETY: each handle is made here, read only once it is filled, and freed once.
    unsafe {
        let mut device = mlx_sys::mlx_device_new();
        let mut info = mlx_sys::mlx_device_info_new();
        let is_known = mlx_sys::mlx_get_default_device(&mut device) == 0
            && mlx_sys::mlx_device_info_get(&mut info, device) == 0
            && mlx_sys::mlx_device_info_get_size(&mut bytes, info, key.as_ptr()) == 0;
        mlx_sys::mlx_device_info_free(info);
        mlx_sys::mlx_device_free(device);
        is_known.then_some(bytes as u64)
    }
}

/// Sets how many threads the CPU kernels of this process use, where there are such kernels.
pub fn set_threads(count: NonZeroUsize) {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    mlxcel_cpu::set_threads(count);
    #[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
    let _ = count;
}
