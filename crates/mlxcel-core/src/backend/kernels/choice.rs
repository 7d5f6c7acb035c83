//! The one place that chooses between MLX's operations and mlxcel's CPU kernels.

use std::env;

use mlx_rs::{Array, Dtype};

use super::{Activation, Kernels, MlxKernels};
use crate::backend::ffi::pending_operations;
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
    /// MLX's own operations, with all that Metal compiles compiled on a CPU too. There, MLX runs
    /// `g++` to build each kernel.
    Compiled,
}

impl KernelChoice {
    /// The choice that the environment variables `MLXCEL_KERNELS` and `MLXCEL_COMPILE` name.
    pub fn from_env() -> Result<Self> {
        let read = |name| env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
        let choice = match read("MLXCEL_KERNELS").as_str() {
            "" | "auto" => Self::Auto,
            "mlx" => Self::Mlx,
            other => {
                let complaint = format!("MLXCEL_KERNELS is `{other}`; set it to `mlx` or `auto`");
                return Err(Error::input(complaint));
            }
        };
        let complaint = match read("MLXCEL_COMPILE").as_str() {
            "" => return Ok(choice),
            "0" if !choice.kernels().compiles() => return Ok(choice),
            "0" => "is 0, but Metal compiles unless MLX_DISABLE_COMPILE is set".into(),
            "1" if !choice.kernels().is_mlx() => {
                "applies to MLX's operations only; set MLXCEL_KERNELS=mlx too".into()
            }
            "1" if can_compile()? => return Ok(Self::Compiled),
            "1" => {
                "is 1, but MLX does not compile: MLX_DISABLE_COMPILE is set, or `g++` is missing"
                    .into()
            }
            other => format!("is `{other}`; set it to `1` or `0`"),
        };
        Err(Error::input(format!("MLXCEL_COMPILE {complaint}")))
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
        if self == Self::Compiled { &MlxKernels::COMPILED } else { &MlxKernels::DEFAULT }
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

/// Where MLX cannot compile, it runs a chain's operations one by one, and only the graph shows that.
fn can_compile() -> Result<bool> {
    let activated = MlxKernels::COMPILED.activate(Activation::Silu, &Array::from_f32(0.0), None)?;
    Ok(pending_operations(&[&activated]).len() == 1)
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
