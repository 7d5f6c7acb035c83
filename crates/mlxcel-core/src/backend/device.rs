//! The device that MLX computes on. The calls about Metal work on any device, so Linux tests them.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::num::NonZeroUsize;

pub use super::ffi::{peak_resident_bytes, pending_operations, synchronize};

/// What computes MLX's arrays.
///
/// A decision that depends on the device takes one of these, so that a test on Linux can ask what
/// a Mac would do.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Device {
    /// The processor, through mlxcel's kernels or MLX's CPU back end.
    Cpu,
    /// The GPU of an Apple Silicon Mac.
    Metal,
}

impl Device {
    /// The device of this build.
    pub const CURRENT: Self = if cfg!(target_os = "macos") { Self::Metal } else { Self::Cpu };

    /// Whether this is [`Device::Metal`].
    pub const fn is_metal(self) -> bool {
        matches!(self, Self::Metal)
    }

    /// `cpu` or `metal`, as reports spell it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Metal => "metal",
        }
    }
}

const TF32: &CStr = c"MLX_ENABLE_TF32";

/// Whether the GPU has neural accelerators, as an M5 does.
pub(crate) fn has_neural_accelerators() -> bool {
    // SAFETY: it takes nothing, and a build without Metal has it too.
    unsafe { mlx_sys::mlxcel_metal_is_nax_available() }
}

/// Whether the user has given one of MLX's settings a value.
pub(crate) fn is_set_by_user(setting: &CStr) -> bool {
    std::env::var_os(&*setting.to_string_lossy()).is_some()
}

/// The value that MLX would use on this thread for `setting`.
pub(crate) fn setting(setting: &CStr, default: i32) -> i32 {
    // SAFETY: the name is a C string.
    unsafe { mlx_sys::mlxcel_config_get(setting.as_ptr(), default) }
}

/// Gives one of MLX's settings a value on this thread, until it is dropped.
pub(crate) struct Override(*mut c_void);

impl Override {
    pub fn new(setting: &CStr, value: i32) -> Self {
        // SAFETY: the name is a C string.
        Self(unsafe { mlx_sys::mlxcel_config_scope_new(setting.as_ptr(), value) })
    }
}

impl Drop for Override {
    fn drop(&mut self) {
        // SAFETY: the scope is freed once, and the pointer keeps this value on its thread.
        unsafe { mlx_sys::mlxcel_config_scope_free(self.0) }
    }
}

/// Turns TF32 off for the whole process, so that an M5 multiplies `f32` matrices exactly. It does
/// nothing if the user has set `MLX_ENABLE_TF32`.
pub fn forbid_tf32() {
    if !is_set_by_user(TF32) {
        // SAFETY: the name is a C string.
        unsafe { mlx_sys::mlxcel_config_update(TF32.as_ptr(), 0) };
    }
}

/// Whether MLX may round the operands of an `f32` matmul to TF32, on a device that has it.
pub fn allows_tf32() -> bool {
    setting(TF32, 1) != 0
}

/// Metal's recommended working set: the memory that it can use without swapping. `None` on a CPU.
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

/// Keeps this thread from interrupting another when it wakes. A CPU kernel waits for each of its threads,
/// so one that is interrupted stops them all.
pub(crate) fn run_in_background() {
    #[cfg(target_os = "linux")]
    // SAFETY: the parameters are valid for the call, and all zeros is a valid value of them.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
    }
}
