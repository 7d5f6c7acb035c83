//! Threaded AVX2 kernels behind MLX primitives.
//!
//! Each method of [`Cpu`] adds one node to MLX's lazy graph. Kernels read weights as they are
//! stored, compute in `f32`, and return the type of their first operand.
//!
//! This crate is a part of `mlxcel-core`, and makes no promise to other callers.

#![cfg(target_arch = "x86_64")]
#![doc(hidden)]

mod activation;
mod attention;
mod buffer;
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
pub use linear::{Affine, Weight};
pub use pool::{set_threads, threads};

type Result<T> = std::result::Result<T, mlx_rs::error::Exception>;

/// Proof that this processor has the instructions that the kernels use.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Cpu(());

impl Cpu {
    /// `None` on a processor without AVX2, FMA and F16C.
    pub fn detect() -> Option<Self> {
        let capable = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        capable.then_some(Self(()))
    }
}
