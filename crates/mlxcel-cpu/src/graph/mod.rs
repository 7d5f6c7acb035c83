//! Puts Rust functions into MLX's graph, through the C++ in this folder.

#![allow(unsafe_code)]

#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::{ptr, slice};

use bytemuck::Pod;
use mlx_rs::error::Exception;
use mlx_rs::{Array, Dtype};
use mlx_sys::mlx_array;

use crate::buffer::{Buffer, MAX_RANK};
use crate::{Cpu, Result};

/// A kernel, which takes its parameters, its inputs and its outputs. The pointer is `unsafe` only because the function enables
/// the target features that [`Cpu`] vouches for.
pub(crate) type Kernel<S, T = f32> = unsafe fn(&S, &[Buffer], &mut [&mut [T]]);

type Run = unsafe extern "C" fn(*const c_void, *const Buffer, usize, usize);

/// What a node yields.
#[derive(Clone, Copy)]
pub(crate) enum Outputs<'a> {
    /// New arrays of these shapes and types.
    New(&'a [(&'a [i32], Dtype)]),
    /// New versions of this many of the first inputs. The kernel gets them as outputs that hold the
    /// old values, and not as inputs. Each is copied only if something else still holds it.
    Overwritten(usize),
}

#[repr(C)]
struct Output {
    dims: *const i32,
    rank: usize,
    dtype: u32,
}

struct Closure<S, T> {
    kernel: Kernel<S, T>,
    params: S,
    overwritten: usize,
}

unsafe extern "C" {
    fn mlxcel_launch(
        name: *const c_char,
        run: Run,
        closure: *mut c_void,
        drop: unsafe extern "C" fn(*mut c_void),
        inputs: *const mlx_array,
        input_count: usize,
        wanted: *const Output,
        outputs: *mut mlx_array,
        output_count: usize,
        overwritten: usize,
    ) -> bool;

    fn mlxcel_joined_part(whole: mlx_array, index: usize, part: *mut mlx_array) -> bool;

    fn mlxcel_merge(outputs: *const mlx_array, count: usize) -> usize;
}

thread_local! {
    /// Whether this thread has ever launched a kernel. If not, its graphs need no search for any.
    static HAS_LAUNCHED: Cell<bool> = const { Cell::new(false) };
}

/// Merges each run of kernels that `outputs` need into one node, which MLX evaluates much faster than
/// it would its parts. No value changes. Returns how many nodes are left, if it looked for any.
pub fn merge(outputs: &[&Array]) -> Option<usize> {
    HAS_LAUNCHED.get().then(|| {
        let handles: Vec<mlx_array> = outputs.iter().map(|output| output.as_ptr()).collect();
        // SAFETY: the handles are live, and a lazy array is used only by the thread that made it.
        unsafe { mlxcel_merge(handles.as_ptr(), handles.len()) }
    })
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
            dtype => self.convert(&output, dtype),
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
        self.launch_typed(name, kernel, params, inputs, shapes.map(|shape| (shape, Dtype::Float32)))
    }

    /// Adds a node whose outputs have the given shapes and types. The kernel sees them as `T`.
    pub(crate) fn launch_typed<S: Send + Sync + 'static, T: Pod, const N: usize>(
        self,
        name: &'static CStr,
        kernel: Kernel<S, T>,
        params: S,
        inputs: &[&Array],
        outputs: [(&[i32], Dtype); N],
    ) -> Result<[Array; N]> {
        let outputs = self.add_node(name, kernel, params, inputs, Outputs::New(&outputs))?;
        Ok(outputs.try_into().expect("there is an array for each shape"))
    }

    pub(crate) fn add_node<S: Send + Sync + 'static, T: Pod>(
        self,
        name: &'static CStr,
        kernel: Kernel<S, T>,
        params: S,
        inputs: &[&Array],
        outputs: Outputs,
    ) -> Result<Vec<Array>> {
        let is_readable =
            |shape: &[i32]| (1..=MAX_RANK).contains(&shape.len()) && !shape.contains(&0);
        let mut fits = inputs.iter().all(|input| is_readable(input.shape()));
        let mut output = |shape: &[i32], dtype: Dtype| {
            fits &= is_readable(shape);
            Output { dims: shape.as_ptr(), rank: shape.len(), dtype: dtype as u32 }
        };
        let (wanted, overwritten): (Vec<Output>, _) = match outputs {
            Outputs::New(new) => {
                (new.iter().map(|(shape, dtype)| output(shape, *dtype)).collect(), 0)
            }
            Outputs::Overwritten(count) => (
                inputs[..count].iter().map(|old| output(old.shape(), old.dtype())).collect(),
                count,
            ),
        };
        require(name, fits, inputs)?;
        HAS_LAUNCHED.set(true);

        let handles: Vec<mlx_array> = inputs.iter().map(|input| input.as_ptr()).collect();
        let mut outputs = vec![mlx_array { ctx: ptr::null_mut() }; wanted.len()];
        let closure = Box::into_raw(Box::new(Closure { kernel, params, overwritten }));
        // SAFETY: each pointer is valid for its count, and `run` and `release` expect the type that
        // `closure` points to.
        let launched = unsafe {
            mlxcel_launch(
                name.as_ptr(),
                run::<S, T>,
                closure.cast(),
                release::<S, T>,
                handles.as_ptr(),
                handles.len(),
                wanted.as_ptr(),
                outputs.as_mut_ptr(),
                outputs.len(),
                overwritten,
            )
        };
        if !launched {
            return Err(Exception::custom(format!("MLX refused the {name:?} kernel")));
        }
        // SAFETY: on success each handle is a new array that nothing else owns.
        Ok(outputs.into_iter().map(|handle| unsafe { Array::from_ptr(handle) }).collect())
    }
}

/// The parts of `whole`, if it is a concatenation that has not been evaluated.
pub(crate) fn joined_parts(whole: &Array) -> Vec<Array> {
    let part = |index| {
        let mut part = mlx_array { ctx: ptr::null_mut() };
        // SAFETY: the handle is live, and on success `part` is a new array that nothing else owns.
        unsafe {
            mlxcel_joined_part(whole.as_ptr(), index, &mut part).then(|| Array::from_ptr(part))
        }
    };
    (0..).map_while(part).collect()
}

/// Adds `array` to a kernel's inputs, and returns its index.
pub(crate) fn place<'a>(array: &'a Array, inputs: &mut Vec<&'a Array>) -> usize {
    inputs.push(array);
    inputs.len() - 1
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
/// `closure` comes from `add_node::<S, T>`, and `buffers` describes live inputs, then outputs.
unsafe extern "C" fn run<S, T: Pod>(
    closure: *const c_void,
    buffers: *const Buffer,
    inputs: usize,
    outputs: usize,
) {
    // SAFETY: by the contract above. Outputs are contiguous, and nothing reads them before this call
    // ends. One shares memory only with the input that it overwrites, which is then not read. A
    // `Cpu` was needed to launch the kernel.
    unsafe {
        let Closure { kernel, params, overwritten } = &*closure.cast::<Closure<S, T>>();
        let (inputs, outputs) = slice::from_raw_parts(buffers, inputs + outputs).split_at(inputs);
        let (old, inputs) = inputs.split_at(*overwritten);
        let bytes = |output: &Buffer| -> &mut [u8] {
            slice::from_raw_parts_mut(output.address().cast(), output.len() * output.item_size())
        };
        for (old, new) in
            old.iter().zip(outputs).filter(|(old, new)| old.address() != new.address())
        {
            bytes(new).copy_from_slice(&old.bytes());
        }
        let mut outputs: Vec<&mut [T]> =
            outputs.iter().map(|output| bytemuck::cast_slice_mut(bytes(output))).collect();
        kernel(params, inputs, &mut outputs);
    }
}

/// # Safety
/// `closure` comes from `add_node::<S, T>` and is not used again.
unsafe extern "C" fn release<S, T>(closure: *mut c_void) {
    // SAFETY: by the contract above.
    drop(unsafe { Box::from_raw(closure.cast::<Closure<S, T>>()) });
}
