//! What MLX knows and sets about Metal. These calls work on any device, so that Linux runs them.

#![allow(unsafe_code)]

use std::ffi::CStr;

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
