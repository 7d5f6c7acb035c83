//! The one place that chooses between MLX's operations and mlxcel's CPU kernels.

use std::env;

use mlx_rs::Dtype;

use super::{Kernels, MlxKernels};
use crate::{Error, Result};

/// The type of activations and caches.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Precision {
    /// The checkpoint's type with MLX's operations. With the CPU kernels it is `f32`, rounded to
    /// 8 bits on its way into a linear layer with quantised weights other than mxfp8.
    #[default]
    Auto,
    /// 32-bit floats: exact, and what references are compared in.
    F32,
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
}

/// Which kernels compute linear layers, attention and the other heavy operations.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum KernelChoice {
    /// mlxcel's kernels on an x86-64 processor with AVX2, and MLX's operations elsewhere.
    #[default]
    Auto,
    /// MLX's own operations only, as on Metal.
    Mlx,
}

impl KernelChoice {
    /// The choice that the environment variable `MLXCEL_KERNELS` names.
    pub fn from_env() -> Result<Self> {
        match env::var_os("MLXCEL_KERNELS").unwrap_or_default().to_string_lossy().as_ref() {
            "" | "auto" => Ok(Self::Auto),
            "mlx" => Ok(Self::Mlx),
            other => {
                Err(Error::input(format!("MLXCEL_KERNELS is `{other}`; set it to `mlx` or `auto`")))
            }
        }
    }

    pub(crate) fn kernels(self) -> &'static dyn Kernels {
        self.kernels_for(Precision::F32)
    }

    pub(crate) fn kernels_for(self, precision: Precision) -> &'static dyn Kernels {
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        if let (Self::Auto, Some(cpu)) = (self, super::cpu::detect(precision == Precision::Auto)) {
            return cpu;
        }
        let _ = precision;
        &MlxKernels
    }

    /// The name of the kernels that this choice gives here: `mlx`, `avx2` or `avx512`.
    pub fn name(self) -> &'static str {
        self.kernels().name()
    }

    /// The threads that these kernels use, or `None` if MLX decides that.
    pub fn threads(self) -> Option<usize> {
        self.kernels().threads()
    }
}

impl Precision {
    pub(crate) fn dtype(self, kernels: &dyn Kernels, checkpoint: Dtype) -> Dtype {
        match self {
            Self::Auto => kernels.fastest_dtype(checkpoint),
            Self::F32 => Dtype::Float32,
            Self::Bf16 => Dtype::Bfloat16,
            Self::F16 => Dtype::Float16,
        }
    }
}
