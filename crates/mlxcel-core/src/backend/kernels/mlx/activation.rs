//! Activation functions in MLX's own operations, each short enough to compile into one launch.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use mlx_rs::{Array, ops};

use crate::Result;
use crate::backend::Activation;
use crate::backend::ops::{cast, scalar, scale, soft_cap};

/// `activation(x) · factor`.
pub(super) fn times(
    activation: Activation,
    [x]: [&Array; 1],
    [factor]: [Option<&Array>; 1],
) -> Result<[Array; 1]> {
    let activated = activate(activation, x)?;
    let within = |factor, limit: f32| -> Result<_> {
        Ok(ops::maximum(ops::minimum(factor, scalar(limit, x)?)?, scalar(-limit, x)?)?)
    };
    Ok([match (factor, activation) {
        (Some(factor), Activation::ClampedSwiglu { limit, .. }) => {
            activated.multiply(within(factor, limit)?.add(scalar(1.0, x)?)?)?
        }
        (Some(factor), Activation::CappedSilu(limit) | Activation::ClampedSilu(limit)) => {
            activated.multiply(within(factor, limit)?)?
        }
        (Some(factor), Activation::SoftCappedSilu { factor_cap, .. }) => {
            activated.multiply(soft_cap(factor, factor_cap)?)?
        }
        (Some(factor), _) => activated.multiply(factor)?,
        (None, _) => activated,
    }])
}

/// `activation(x)`, as a part of a chain. By itself it is `Kernels::activate`.
pub(crate) fn activate(activation: Activation, x: &Array) -> Result<Array> {
    let gate = match activation {
        Activation::Silu => ops::sigmoid(x)?,
        Activation::Gelu => scale(&ops::erf(scale(x, FRAC_1_SQRT_2)?)?.add(scalar(1.0, x)?)?, 0.5)?,
        Activation::GeluTanh => {
            // (1 + tanh z) / 2 is the sigmoid of 2z. Horner's form would be too deep to fuse.
            let slope = 2.0 * FRAC_2_PI.sqrt();
            let cubic = scale(x, 0.044_715 * slope)?.multiply(x.square()?)?;
            ops::sigmoid(scale(x, slope)?.add(cubic)?)?
        }
        Activation::QuickGelu => ops::sigmoid(scale(x, 1.702)?)?,
        Activation::Relu => cast(&x.gt(scalar(0.0, x)?)?, x.dtype())?,
        Activation::SquaredRelu => ops::maximum(x, scalar(0.0, x)?)?,
        Activation::Sigmoid => return Ok(ops::sigmoid(x)?),
        Activation::Tanh => return Ok(ops::tanh(x)?),
        Activation::ClampedSwiglu { alpha, limit } => {
            let x = ops::minimum(x, scalar(limit, x)?)?;
            return Ok(ops::sigmoid(scale(&x, alpha)?)?.multiply(x)?);
        }
        Activation::ClampedSilu(limit) => {
            return activate(Activation::Silu, &ops::minimum(x, scalar(limit, x)?)?);
        }
        Activation::SoftCappedSilu { cap, .. } => {
            return Ok(soft_cap(x, cap)?.multiply(ops::sigmoid(x)?)?);
        }
        Activation::CappedSilu(limit) => {
            return Ok(ops::minimum(x.multiply(ops::sigmoid(x)?)?, scalar(limit, x)?)?);
        }
    };
    Ok(x.multiply(gate)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::KernelChoice;
    use crate::backend::ffi::pending_operations;

    fn ramp(rows: i32, offset: f32) -> Array {
        Array::from_iter((0..7 * rows).map(|at| 3.0 * (at as f32 + offset).sin()), &[1, rows, 7])
    }

    #[test]
    fn a_compiled_activation_is_one_launch_with_the_same_values() {
        use Activation::*;
        let clamped = |limit| ClampedSwiglu { alpha: 1.5, limit };
        let all = [Silu, Gelu, GeluTanh, QuickGelu, Relu, SquaredRelu, Sigmoid, ClampedSilu(0.5)];
        for activation in all.into_iter().chain([0.5, 0.7].map(clamped)) {
            for rows in [1, 3] {
                let [x, factor] = [0.0, 1.0].map(|offset| ramp(rows, offset));
                let kernels = KernelChoice::Compiled.kernels();
                let got = kernels.activate(activation, &x, Some(&factor)).unwrap();
                let [want] = times(activation, [&x], [Some(&factor)]).unwrap();
                let launches = pending_operations(&[&got]);
                assert_eq!(launches.len(), 1, "{launches:?}");
                assert_eq!(got.shape(), want.shape());
                let error = got.subtract(want).unwrap().abs().unwrap().max(None).unwrap();
                assert!(error.item_exact::<f32>() < 1e-5, "{activation:?}");
            }
        }
    }
}
