//! Threaded AVX2 and AVX-512 kernels behind MLX primitives.
//!
//! Each method of [`Cpu`] adds one node to MLX's lazy graph. Kernels read weights as they are
//! stored, compute in `f32` unless told to round to integers, and return the type of their first operand.
//!
//! This crate is a part of `mlxcel-core`, and makes no promise to other callers.

#![cfg(target_arch = "x86_64")]
#![doc(hidden)]

mod activation;
mod attention;
mod buffer;
mod convolution;
mod delta;
mod integer;
mod lanes;
mod linear;
mod math;
mod matrix;
mod norm;
mod pool;
mod primitive;
mod rope;
mod state_space;
mod tile;
mod vocabulary;

pub use activation::Activation;
pub use lanes::Cpu;
pub use linear::{Affine, Weight};
pub use pool::{set_threads, threads};

use mlx_rs::error::Result;
