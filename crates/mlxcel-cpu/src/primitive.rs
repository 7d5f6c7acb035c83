//! Puts a Rust function into MLX's graph, through the class in `primitive.cpp`.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::{ptr, slice};

use mlx_rs::error::Exception;
use mlx_rs::{Array, Dtype};
use mlx_sys::mlx_array;

use crate::buffer::{Buffer, MAX_RANK};
use crate::{Cpu, Result};

/// A kernel, which takes its parameters, its inputs and its outputs. The pointer is `unsafe` only because the function enables
/// the target features that [`Cpu`] vouches for.
pub(crate) type Kernel<S> = unsafe fn(&S, &[Buffer], &mut [&mut [f32]]);

type Run = unsafe extern "C" fn(*const c_void, *const Buffer, usize, usize);

#[repr(C)]
struct OutputShape {
    dims: *const i32,
    rank: usize,
}

unsafe extern "C" {
    fn mlxcel_launch(
        name: *const c_char,
        run: Run,
        closure: *mut c_void,
        drop: unsafe extern "C" fn(*mut c_void),
        inputs: *const mlx_array,
        input_count: usize,
        shapes: *const OutputShape,
        outputs: *mut mlx_array,
        output_count: usize,
    ) -> bool;
}

impl Cpu {
    /// Adds a node with one output, in the type of the first input.
    pub(crate) fn launch<S: Send + Sync + 'static>(
        self,
        name: &'static CStr,
        kernel: Kernel<S>,
        params: S,
        inputs: &[&Array],
        shape: &[i32],
    ) -> Result<Array> {
        let [output] = self.launch_many(name, kernel, params, inputs, [shape])?;
        match inputs[0].dtype() {
            Dtype::Float32 => Ok(output),
            dtype => output.as_dtype(dtype),
        }
    }

    /// Adds a node with `f32` outputs.
    pub(crate) fn launch_many<S: Send + Sync + 'static, const N: usize>(
        self,
        name: &'static CStr,
        kernel: Kernel<S>,
        params: S,
        inputs: &[&Array],
        shapes: [&[i32]; N],
    ) -> Result<[Array; N]> {
        let mut all_shapes = inputs.iter().map(|input| input.shape()).chain(shapes);
        let readable = |shape: &[i32]| (1..=MAX_RANK).contains(&shape.len()) && !shape.contains(&0);
        require(name, all_shapes.all(readable), inputs)?;

        let handles: Vec<mlx_array> = inputs.iter().map(|input| input.as_ptr()).collect();
        let shapes = shapes.map(|shape| OutputShape { dims: shape.as_ptr(), rank: shape.len() });
        let mut outputs = [mlx_array { ctx: ptr::null_mut() }; N];
        let closure = Box::into_raw(Box::new((kernel, params)));
        // SAFETY: each pointer is valid for its count, and `run::<S>` and `release::<S>` expect
        // the type that `closure` points to.
        let launched = unsafe {
            mlxcel_launch(
                name.as_ptr(),
                run::<S>,
                closure.cast(),
                release::<S>,
                handles.as_ptr(),
                handles.len(),
                shapes.as_ptr(),
                outputs.as_mut_ptr(),
                N,
            )
        };
        if !launched {
            return Err(Exception::custom(format!("MLX refused the {name:?} kernel")));
        }
        // SAFETY: on success each handle is a new array that nothing else owns.
        Ok(outputs.map(|handle| unsafe { Array::from_ptr(handle) }))
    }
}

/// Refuses operands while the graph is built: a running kernel has no way to report an error.
pub(crate) fn require(kernel: &CStr, acceptable: bool, operands: &[&Array]) -> Result<()> {
    if acceptable {
        return Ok(());
    }
    let operands: Vec<_> = operands.iter().map(|array| (array.dtype(), array.shape())).collect();
    Err(Exception::custom(format!("the {kernel:?} kernel cannot take {operands:?}")))
}

pub(crate) fn are_floats(operands: &[&Array]) -> bool {
    operands
        .iter()
        .all(|array| matches!(array.dtype(), Dtype::Float32 | Dtype::Bfloat16 | Dtype::Float16))
}

/// # Safety
/// `closure` comes from `launch_many::<S>`, and `buffers` describes live inputs, then outputs.
unsafe extern "C" fn run<S>(
    closure: *const c_void,
    buffers: *const Buffer,
    inputs: usize,
    outputs: usize,
) {
    // SAFETY: by the contract above. Outputs are fresh, contiguous `f32` allocations that nothing
    // reads before this task ends, and a `Cpu` was needed to launch the kernel.
    unsafe {
        let (kernel, params) = &*closure.cast::<(Kernel<S>, S)>();
        let (inputs, outputs) = slice::from_raw_parts(buffers, inputs + outputs).split_at(inputs);
        let mut outputs: Vec<&mut [f32]> = outputs
            .iter()
            .map(|output| slice::from_raw_parts_mut(output.address().cast(), output.len()))
            .collect();
        kernel(params, inputs, &mut outputs);
    }
}

/// # Safety
/// `closure` comes from `launch_many::<S>` and is not used again.
unsafe extern "C" fn release<S>(closure: *mut c_void) {
    // SAFETY: by the contract above.
    drop(unsafe { Box::from_raw(closure.cast::<(Kernel<S>, S)>()) });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_output_that_cannot_be_allocated_is_an_error() {
        let Some(cpu) = Cpu::detect() else { return };
        let write_first = |shape: &[i32]| {
            let kernel: Kernel<()> = |(), _, outputs| outputs[0][0] = 7.0;
            cpu.launch(c"WriteFirst", kernel, (), &[&Array::from_slice(&[0_f32], &[1])], shape)
        };
        let error = write_first(&[1 << 30, 1 << 25]).unwrap().eval().unwrap_err();
        assert!(error.what().contains("out of memory"), "{error}");
        assert_eq!(write_first(&[1]).unwrap().as_slice::<f32>(), [7.0]);
    }
}
