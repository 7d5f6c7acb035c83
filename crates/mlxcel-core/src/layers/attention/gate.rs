//! A gate on attention's output, before the output projection.

use mlx_rs::{Array, Dtype, ops};

use crate::Result;
use crate::backend::ops::{cast, softplus};
use crate::backend::{Activation, Kernels};

/// Where the logits of a gate on attention's output come from, and what turns them into factors.
#[derive(Clone, Copy, PartialEq)]
pub enum OutputGate {
    /// `q_proj` holds a logit for each feature after each head, and a sigmoid follows.
    WithQueries,
    /// `g_proj` gives a logit for each feature.
    ByFeature(GateFunction),
    /// `g_proj` gives a logit for each head.
    ByHead(GateFunction),
}

/// The function from a gate's logit to its factor.
#[derive(Clone, Copy, PartialEq)]
pub enum GateFunction {
    /// `1 / (1 + exp(−x))`.
    Sigmoid,
    /// `ln(1 + exp(x))`.
    Softplus,
}

impl OutputGate {
    /// The number of logits for a token.
    pub(super) fn width(self, heads: i32, head_dim: i32) -> i32 {
        if matches!(self, Self::ByHead(_)) { heads } else { heads * head_dim }
    }

    /// Multiplies `attended`, `[B, L, H · D]`, by the factors of `logits`.
    pub(super) fn apply(
        self,
        attended: &Array,
        logits: &Array,
        kernels: &(dyn Kernels + 'static),
    ) -> Result<Array> {
        let (function, [values, logits]) = match self {
            Self::WithQueries | Self::ByFeature(GateFunction::Sigmoid) => {
                return kernels.activate(Activation::Sigmoid, logits, Some(attended));
            }
            Self::ByFeature(function) => (function, [attended.clone(), logits.clone()]),
            Self::ByHead(function) => {
                let heads = attended.reshape(&[logits.shape(), &[-1]].concat())?;
                (function, [heads, logits.expand_dims(-1)?])
            }
        };
        let [gated] = kernels.elementwise(function, [&values, &logits], [], gate)?;
        Ok(gated.reshape(attended.shape())?)
    }
}

fn gate(
    function: GateFunction,
    [values, logits]: [&Array; 2],
    []: [Option<&Array>; 0],
) -> Result<[Array; 1]> {
    let logits = cast(logits, Dtype::Float32)?;
    let factors = match function {
        GateFunction::Sigmoid => ops::sigmoid(logits)?,
        GateFunction::Softplus => softplus(&logits)?,
    };
    Ok([values.multiply(cast(&factors, values.dtype())?)?])
}
