//! Threaded AVX2 and AVX-512 kernels behind MLX primitives.
//!
//! Each method of [`Cpu`] adds one node to MLX's lazy graph. Kernels compute in `f32` unless told
//! to round to integers, and return the type of their first operand.
//!
//! This crate is a part of `mlxcel-core`, and makes no promise to other callers.

#![cfg(target_arch = "x86_64")]

mod activation;
mod attention;
mod buffer;
mod convert;
mod convolution;
mod delta;
mod filter;
mod forecast;
mod graph;
mod hadamard;
mod kv_cache;
mod lanes;
mod math;
mod matmul;
mod norm;
mod packed;
mod panel;
mod pool;
mod read_ahead;
mod rope;
mod sinkhorn;
mod state_space;
mod tile;
mod vocabulary;

pub use activation::function::Activation;
pub use attention::{Scoring, Visible};
pub use delta::DeltaLayer;
pub use filter::Filter;
pub use graph::merge;
pub use lanes::Cpu;
pub use matmul::{Before, LowRank, Mode, Operands, Packing, Tiled, Tiler, Weight};
pub use pool::{set_threads, threads};
pub use rope::Heads;

use mlx_rs::error::Result;
