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
    /// Overrides the setting `name` on this thread, until the result is freed on this thread.
    pub fn mlxcel_config_scope_new(
        name: *const std::ffi::c_char,
        value: std::ffi::c_int,
    ) -> *mut std::ffi::c_void;
    /// Ends an override that [`mlxcel_config_scope_new`] began.
    pub fn mlxcel_config_scope_free(scope: *mut std::ffi::c_void);
    /// Whether the GPU has neural accelerators that MLX uses, as an M5 does.
    pub fn mlxcel_metal_is_nax_available() -> bool;
    /// Whether nothing else holds the array's buffer. An array that is not evaluated yet qualifies
    /// if it is the result of a write, and so will get a buffer of its own.
    pub fn mlxcel_array_is_sole_owner(array: mlx_array) -> bool;
    /// Gives an evaluated array a new count of references to its buffer. What holds the buffer now
    /// still keeps it alive, but no longer keeps MLX from writing to it in place.
    pub fn mlxcel_array_restart_count(array: mlx_array);
    /// A new vector of nodes from the graph of `outputs`. Evaluating them in order runs that graph in
    /// pieces of about so many `operations`, but for a rest.
    pub fn mlxcel_graph_cuts(outputs: mlx_vector_array, operations: usize) -> mlx_vector_array;
    /// MLX's `fast::scaled_dot_product_attention` of five `operands`: queries, keys, values, and a
    /// mask and sinks that may be null. A `window_size` of -1 is none. Returns 0 on success.
    pub fn mlxcel_attention(
        output: *mut mlx_array,
        operands: *const mlx_array,
        scale: f32,
        is_causal: bool,
        window_size: std::ffi::c_int,
        force_fused: bool,
        stream: mlx_stream,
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
