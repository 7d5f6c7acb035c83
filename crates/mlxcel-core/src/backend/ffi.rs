//! The C calls that mlx-rs lacks, or offers only in a form that panics.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;

use mlx_rs::{Array, Dtype, Stream};
use mlx_sys::{mlx_array, mlx_optional_dtype, mlx_optional_int, mlx_stream};

use crate::backend::{Format, Mode, Packing};
use crate::{Error, ErrorKind, Result};

/// The null handle, which mlx-c takes for an optional array that is left out.
pub(crate) const ABSENT: mlx_array = mlx_array { ctx: ptr::null_mut() };

/// Makes MLX's errors recoverable. They end the process until mlx-rs installs its handler, which it
/// does in its first fallible call.
pub(crate) fn install_error_handler() {
    static HANDLER: std::sync::Once = std::sync::Once::new();
    HANDLER.call_once(|| drop(Array::from_int(0).reshape(&[1])));
}

/// The user that this process runs as.
pub(crate) fn user_id() -> u32 {
    // SAFETY: it takes nothing, and cannot fail.
    unsafe { libc::geteuid() }
}

fn stream() -> Stream {
    install_error_handler();
    Stream::thread_local_or_default()
}

/// Runs an operation that writes one new array. mlx-rs does not expose MLX's error message,
/// so the error names the operands instead.
fn make(
    name: &str,
    operands: &[&Array],
    call: impl FnOnce(*mut mlx_array, mlx_stream) -> c_int,
) -> Result<Array> {
    make_on(&stream(), name, operands, call)
}

/// Like [`make`], on `stream`.
pub(crate) fn make_on(
    stream: &Stream,
    name: &str,
    operands: &[&Array],
    call: impl FnOnce(*mut mlx_array, mlx_stream) -> c_int,
) -> Result<Array> {
    let mut result = ABSENT;
    if call(&mut result, stream.as_ptr()) != 0 {
        let operands: Vec<_> =
            operands.iter().map(|array| (array.dtype(), array.shape())).collect();
        return Err(Error::new(
            ErrorKind::Backend,
            format!("MLX failed: {name} cannot take {operands:?}"),
        ));
    }
    // SAFETY: on success the handle is a new array that nothing else owns.
    Ok(unsafe { Array::from_ptr(result) })
}

fn some(value: i32) -> mlx_optional_int {
    mlx_optional_int { value, has_value: true }
}

/// Start, stop and stride on every axis.
pub(crate) type Bounds = [Vec<i32>; 3];

pub(crate) fn slice(x: &Array, [start, stop, step]: &Bounds) -> Result<Array> {
    // SAFETY: the handle is live, and each pointer comes with its own length.
    make("slice", &[x], |result, stream| unsafe {
        mlx_sys::mlx_slice(
            result,
            x.as_ptr(),
            start.as_ptr(),
            start.len(),
            stop.as_ptr(),
            stop.len(),
            step.as_ptr(),
            step.len(),
            stream,
        )
    })
}

pub(crate) fn slice_update(
    x: &Array,
    update: &Array,
    [start, stop, step]: &Bounds,
) -> Result<Array> {
    // SAFETY: the handles are live, and each pointer comes with its own length.
    make("slice_update", &[x, update], |result, stream| unsafe {
        mlx_sys::mlx_slice_update(
            result,
            x.as_ptr(),
            update.as_ptr(),
            start.as_ptr(),
            start.len(),
            stop.as_ptr(),
            stop.len(),
            step.as_ptr(),
            step.len(),
            stream,
        )
    })
}

/// `x` with `updates` written where `indices` point along `axes`. In place if no clone of `x` is alive.
pub(crate) fn scatter(
    x: &Array,
    indices: &[Array; 2],
    axes: [i32; 2],
    updates: &Array,
) -> Result<Array> {
    let handles = indices.each_ref().map(Array::as_ptr);
    // SAFETY: the handles are live, each pointer comes with its own length, and the vector is freed once.
    make("scatter", &[x, updates], |result, stream| unsafe {
        let indices = mlx_sys::mlx_vector_array_new_data(handles.as_ptr(), handles.len());
        let status = mlx_sys::mlx_scatter(
            result,
            x.as_ptr(),
            indices,
            updates.as_ptr(),
            axes.as_ptr(),
            axes.len(),
            stream,
        );
        mlx_sys::mlx_vector_array_free(indices);
        status
    })
}

type Bitwise = unsafe extern "C" fn(*mut mlx_array, mlx_array, mlx_array, mlx_stream) -> c_int;

/// An operation on two arrays of integers, which mlx-rs lacks.
fn bitwise(operation: Bitwise, a: &Array, b: &Array) -> Result<Array> {
    // SAFETY: the handles are live.
    make("a bitwise operation", &[a, b], |result, stream| unsafe {
        operation(result, a.as_ptr(), b.as_ptr(), stream)
    })
}

pub(crate) fn xor(a: &Array, b: &Array) -> Result<Array> {
    bitwise(mlx_sys::mlx_bitwise_xor, a, b)
}

pub(crate) fn and(a: &Array, b: &Array) -> Result<Array> {
    bitwise(mlx_sys::mlx_bitwise_and, a, b)
}

pub(crate) fn shift_left(x: &Array, bits: &Array) -> Result<Array> {
    bitwise(mlx_sys::mlx_left_shift, x, bits)
}

pub(crate) fn shift_right(x: &Array, bits: &Array) -> Result<Array> {
    bitwise(mlx_sys::mlx_right_shift, x, bits)
}

/// `x`, with `others` as dependencies: evaluating the result evaluates them too.
pub(crate) fn depends(x: &Array, others: &[Array]) -> Result<Array> {
    let handles = Vec::from_iter(others.iter().map(Array::as_ptr));
    // SAFETY: the handles are live, the pointer comes with its length, the results are read only if
    // they were made, and each vector is freed once.
    make("depends", &[x], |result, _| unsafe {
        let inputs = mlx_sys::mlx_vector_array_new_value(x.as_ptr());
        let others = mlx_sys::mlx_vector_array_new_data(handles.as_ptr(), handles.len());
        let mut results = mlx_sys::mlx_vector_array_new();
        let status = match mlx_sys::mlx_depends(&mut results, inputs, others) {
            0 => mlx_sys::mlx_vector_array_get(result, results, 0),
            failure => failure,
        };
        for vector in [inputs, others, results] {
            mlx_sys::mlx_vector_array_free(vector);
        }
        status
    })
}

/// `x · weightᵀ`, or `x · weight`, in any quantisation mode.
pub(crate) fn quantized_matmul(
    x: &Array,
    codes: &Array,
    packing: &Packing,
    transposed: bool,
) -> Result<Array> {
    let (format, biases) = (packing.format, packing.biases.as_ref().map_or(ABSENT, Array::as_ptr));
    // SAFETY: the handles are live, biases may be absent, and the mode is a C string.
    make("quantized_matmul", &[x, codes], |result, stream| unsafe {
        mlx_sys::mlx_quantized_matmul(
            result,
            x.as_ptr(),
            codes.as_ptr(),
            packing.scales.as_ptr(),
            biases,
            transposed,
            some(format.group),
            some(format.bits),
            format.mode.name().as_ptr(),
            stream,
        )
    })
}

/// `x · weight[choices]ᵀ` in any quantisation mode.
pub(crate) fn gather_qmm(
    x: &Array,
    codes: &Array,
    packing: &Packing,
    rows: Option<&Array>,
    choices: &Array,
    sorted: bool,
) -> Result<Array> {
    let (format, biases) = (packing.format, packing.biases.as_ref().map_or(ABSENT, Array::as_ptr));
    // SAFETY: the handles are live, biases and left indices may be absent, and the mode is a C string.
    make("gather_qmm", &[x, codes, choices], |result, stream| unsafe {
        mlx_sys::mlx_gather_qmm(
            result,
            x.as_ptr(),
            codes.as_ptr(),
            packing.scales.as_ptr(),
            biases,
            rows.map_or(ABSENT, Array::as_ptr),
            choices.as_ptr(),
            true,
            some(format.group),
            some(format.bits),
            format.mode.name().as_ptr(),
            sorted,
            stream,
        )
    })
}

/// The codes of `weights`, their scales and, in the affine mode, their biases.
pub(crate) fn quantize(weights: &Array, format: Format) -> Result<Vec<Array>> {
    let count = if format.mode == Mode::Affine { 3 } else { 2 };
    let (group, bits, mode) = (some(format.group), some(format.bits), format.mode.name());
    let mut parts = mlx_sys::mlx_vector_array { ctx: ptr::null_mut() };
    // SAFETY: the handle is live, the global scale may be absent, and the mode is a C string. The
    // vector is read only if it was filled, and is freed once.
    unsafe {
        let status = mlx_sys::mlx_quantize(
            &mut parts,
            weights.as_ptr(),
            group,
            bits,
            mode.as_ptr(),
            ABSENT,
            stream().as_ptr(),
        );
        let part = |index| {
            make("quantize", &[weights], |result, _| {
                if status == 0 {
                    mlx_sys::mlx_vector_array_get(result, parts, index)
                } else {
                    status
                }
            })
        };
        let arrays = (0..count).map(part).collect();
        mlx_sys::mlx_vector_array_free(parts);
        arrays
    }
}

pub(crate) fn dequantize(values: &Array, packing: &Packing, dtype: Dtype) -> Result<Array> {
    let (format, biases) = (packing.format, packing.biases.as_ref().map_or(ABSENT, Array::as_ptr));
    let dtype = mlx_optional_dtype { value: dtype.into(), has_value: true };
    // SAFETY: the handles are live, biases and the global scale may be absent, and the mode is a C
    // string.
    make("dequantize", &[values], |result, stream| unsafe {
        mlx_sys::mlx_dequantize(
            result,
            values.as_ptr(),
            packing.scales.as_ptr(),
            biases,
            some(format.group),
            some(format.bits),
            format.mode.name().as_ptr(),
            ABSENT,
            dtype,
            stream,
        )
    })
}

/// MLX's gated delta rule, on queries, keys, values, decays, update rates and a state. Where MLX
/// has no kernel for their shapes, it builds a graph for each token.
pub(crate) fn gated_delta_update(operands: [&Array; 6]) -> Result<[Array; 2]> {
    let handles = operands.map(Array::as_ptr);
    let mut state = ABSENT;
    // SAFETY: the six handles are live.
    let output = make("gated_delta_update", &operands, |result, stream| unsafe {
        mlx_sys::mlxcel_gated_delta_update(result, &mut state, handles.as_ptr(), stream)
    })?;
    // SAFETY: on success the handle is a new array that nothing else owns.
    Ok([output, unsafe { Array::from_ptr(state) }])
}

/// The keys that MLX's attention hides from a query. The last query is at the last key.
#[derive(Clone, Copy, Default)]
pub(crate) struct Masking<'a> {
    /// Hides the later keys.
    pub is_causal: bool,
    /// Hides the keys that are at least this far away.
    pub window: Option<i32>,
    /// Hides the keys where it is false.
    pub array: Option<&'a Array>,
}

/// MLX's attention. It builds the graph of the parts where it has no fused kernel, or expects them to
/// be quicker. With `force_fused` it takes the kernel, and fails where there is none.
pub(crate) fn attention(
    operands @ [queries, keys, values]: [&Array; 3],
    scale: f32,
    masking: Masking,
    sinks: Option<&Array>,
    force_fused: bool,
) -> Result<Array> {
    let handles = [Some(queries), Some(keys), Some(values), masking.array, sinks]
        .map(|operand| operand.map_or(ABSENT, Array::as_ptr));
    // SAFETY: there are five handles, of which the first three are live and the others may be absent.
    make("attention", &operands, |result, stream| unsafe {
        mlx_sys::mlxcel_attention(
            result,
            handles.as_ptr(),
            scale,
            masking.is_causal,
            masking.window.unwrap_or(-1),
            force_fused,
            stream,
        )
    })
}

/// Whether `x` can be read without waiting for the device.
pub(crate) fn is_ready(x: &Array) -> bool {
    let mut ready = false;
    // SAFETY: the handle is live and the pointer is to a local.
    unsafe { mlx_sys::_mlx_array_is_available(&mut ready, x.as_ptr()) == 0 && ready }
}

/// Calls `launch`, and then lets MLX write to `buffers` in place although the launched work may still
/// read them. A buffer that anything else held before the call is left alone.
///
/// The caller must not keep a view of a buffer that `launch` evaluates, or a later write shows in it.
pub(crate) fn launch_and_release<'a>(
    buffers: impl Iterator<Item = &'a Array>,
    launch: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // SAFETY: the handle is live.
    let is_sole_owner = |x: &&Array| unsafe { mlx_sys::mlxcel_array_is_sole_owner(x.as_ptr()) };
    let owners = Vec::from_iter(buffers.filter(is_sole_owner));
    launch()?;
    for owner in owners {
        // SAFETY: the handle is live, and no other thread has the array. Whatever holds its buffer
        // keeps that alive as before.
        unsafe { mlx_sys::mlxcel_array_restart_count(owner.as_ptr()) };
    }
    Ok(())
}

/// Nodes of the graph of `outputs`. Evaluating them in order runs that graph, but for a rest, in pieces
/// of about so many `operations`. The outputs of later layers must come later.
pub(crate) fn graph_cuts(outputs: &[&Array], operations: usize) -> Result<Vec<Array>> {
    // The walk counts from each output apart, so from the first layer up it would find no long path.
    let handles = Vec::from_iter(outputs.iter().rev().map(|array| array.as_ptr()));
    // SAFETY: the handles are live, the pointer comes with its length, each index is within the
    // vector, and each vector is freed once.
    unsafe {
        let outputs = mlx_sys::mlx_vector_array_new_data(handles.as_ptr(), handles.len());
        let cuts = mlx_sys::mlxcel_graph_cuts(outputs, operations);
        let cut = |index| {
            make("graph_cuts", &[], |result, _| mlx_sys::mlx_vector_array_get(result, cuts, index))
        };
        let arrays = (0..mlx_sys::mlx_vector_array_size(cuts)).map(cut).collect();
        mlx_sys::mlx_vector_array_free(outputs);
        mlx_sys::mlx_vector_array_free(cuts);
        arrays
    }
}

/// Where the values of a launched array lie. This does not wait for them.
#[cfg(test)]
pub(crate) fn address(x: &Array) -> usize {
    assert!(pending_operations(&[x]).is_empty(), "the array has no buffer yet");
    // SAFETY: the handle is live and has a buffer, which is not read.
    unsafe { mlx_sys::mlx_array_data_uint8(x.as_ptr()) as usize }
}

/// Waits for everything that this thread has queued.
pub fn synchronize() -> Result<()> {
    let stream = stream();
    // SAFETY: the handle is live.
    match unsafe { mlx_sys::mlx_synchronize(stream.as_ptr()) } {
        0 => Ok(()),
        _ => Err(Error::new(ErrorKind::Backend, "MLX failed while finishing queued work")),
    }
}

/// The most memory that this process has had resident.
pub fn peak_resident_bytes() -> u64 {
    // SAFETY: the struct is plain numbers, so zeros are valid, and the call only writes to it.
    let peak = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_maxrss as u64
    };
    if cfg!(target_os = "macos") { peak } else { peak * 1024 }
}

/// The name of each operation that evaluating `outputs` would run.
pub fn pending_operations(outputs: &[&Array]) -> Vec<String> {
    let handles: Vec<mlx_array> = outputs.iter().map(|array| array.as_ptr()).collect();
    let (mut text, mut length) = (ptr::null_mut(), 0);
    // SAFETY: the handles are live; the stream owns `text` until it is closed, and everything
    // made here is freed here.
    let listing = unsafe {
        let file = libc::open_memstream(&mut text, &mut length);
        assert!(!file.is_null(), "out of memory");
        let namer = mlx_sys::mlx_node_namer_new();
        let arrays = mlx_sys::mlx_vector_array_new_data(handles.as_ptr(), handles.len());
        mlx_sys::mlx_print_graph(file.cast(), namer, arrays);
        mlx_sys::mlx_vector_array_free(arrays);
        mlx_sys::mlx_node_namer_free(namer);
        libc::fclose(file);
        let listing = std::ffi::CStr::from_ptr(text).to_string_lossy().into_owned();
        libc::free(text.cast());
        listing
    };
    let operations = listing.lines().filter(|line| line.contains(" -> "));
    operations.filter_map(|line| Some(line.split_whitespace().next()?.to_owned())).collect()
}
