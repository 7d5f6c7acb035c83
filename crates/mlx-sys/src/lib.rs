//! Raw bindings to mlx-c, linked against Apple's published MLX build.
//!
//! This crate stands in for the published `mlx-sys` and offers the same items. The few that it
//! adds start with `mlxcel_`. `mlxcel-core` needs those, so a dependent must patch this crate in.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

#[rustfmt::skip]
#[allow(clippy::all, rustdoc::all)]
mod bindings;

pub use bindings::*;

// The headers declare the half types on ARM only. Declared here, one file serves every target.

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
#[repr(transparent)]
pub struct float16_t(pub u16);

pub type bfloat16_t = u16;

unsafe extern "C" {
    pub fn mlx_array_item_float16(res: *mut float16_t, arr: mlx_array) -> std::ffi::c_int;
    pub fn mlx_array_item_bfloat16(res: *mut bfloat16_t, arr: mlx_array) -> std::ffi::c_int;
    pub fn mlx_array_data_float16(arr: mlx_array) -> *const float16_t;
    pub fn mlx_array_data_bfloat16(arr: mlx_array) -> *const bfloat16_t;
}

unsafe extern "C" {
    /// Sets, for the whole process, what MLX would otherwise read from the variable `name`.
    pub fn mlxcel_config_update(name: *const std::ffi::c_char, value: std::ffi::c_int);
    /// The value that MLX would use for the setting `name`.
    pub fn mlxcel_config_get(
        name: *const std::ffi::c_char,
        default_value: std::ffi::c_int,
    ) -> std::ffi::c_int;
    /// MLX's `fast::gated_delta_update` of six `operands`, the state last. Returns 0 on success.
    pub fn mlxcel_gated_delta_update(
        output: *mut mlx_array,
        state: *mut mlx_array,
        operands: *const mlx_array,
        stream: mlx_stream,
    ) -> std::ffi::c_int;
}

/// mlx-rs seeds its implicit random state from this Apple clock.
#[cfg(not(target_vendor = "apple"))]
#[unsafe(no_mangle)]
extern "C" fn mach_approximate_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}
