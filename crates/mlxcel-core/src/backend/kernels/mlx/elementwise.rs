//! Chains of element-wise operations, which MLX compiles into a launch or two on Metal.

use std::cell::RefCell;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use mlx_rs::error::Exception;
use mlx_rs::transforms::compile::compile;
use mlx_rs::{Array, ops};

use crate::Result;
use crate::backend::ops::{cast, scalar, scale};
use crate::backend::{Activation, Device};

type Compiled = dyn FnMut(&[Array]) -> Result<Vec<Array>, Exception>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Elementwise {
    /// `[x]` or `[x, factor]` to `[activation(x) · factor]`.
    Activate(Activation),
    /// One token of a scan: `[x, dt, a, b, state]` to the next state.
    ScanStep,
}

impl Elementwise {
    /// Compiles the chain on Metal only. On a CPU, MLX would need a C++ compiler at run time.
    pub fn run(self, device: Device, inputs: &[Array]) -> Result<Vec<Array>> {
        if device.is_metal() { self.compiled(inputs) } else { self.plain(inputs) }
    }

    fn compiled(self, inputs: &[Array]) -> Result<Vec<Array>> {
        // Leaked, since MLX's own cache may be gone by the time that the thread drops its functions.
        thread_local! {
            static KNOWN: RefCell<Vec<(Elementwise, &'static mut Compiled)>> = RefCell::default();
        }
        KNOWN.with_borrow_mut(|known| {
            let place = known.iter().position(|(chain, _)| *chain == self).unwrap_or(known.len());
            if place == known.len() {
                let traced = move |inputs: &[Array]| {
                    self.plain(inputs).map_err(|error| Exception::custom(error.to_string()))
                };
                // A scan broadcasts its operands, so it is traced again for each batch size.
                let is_shapeless = self != Self::ScanStep;
                let function = compile::<_, &[Array], _, Exception>(traced, is_shapeless);
                known.push((self, Box::leak(Box::new(function))));
            }
            Ok(known[place].1(inputs)?)
        })
    }

    fn plain(self, inputs: &[Array]) -> Result<Vec<Array>> {
        match (self, inputs) {
            (Self::Activate(activation), [x]) => Ok(vec![activate(activation, x)?]),
            (Self::Activate(activation @ Activation::ClampedSwiglu { limit, .. }), [x, factor]) => {
                let at_most = ops::minimum(factor, scalar(limit, x)?)?;
                let factor = ops::maximum(at_most, scalar(-limit, x)?)?.add(scalar(1.0, x)?)?;
                Ok(vec![activate(activation, x)?.multiply(factor)?])
            }
            (Self::Activate(activation), [x, factor]) => {
                Ok(vec![activate(activation, x)?.multiply(factor)?])
            }
            (Self::ScanStep, [x, dt, a, b, state]) => {
                let kept = dt.multiply(a)?.exp()?.multiply(state)?;
                Ok(vec![kept.add(dt.multiply(x)?.multiply(b)?)?])
            }
            _ => unreachable!("{self:?} takes no {} operands", inputs.len()),
        }
    }
}

fn activate(activation: Activation, x: &Array) -> Result<Array> {
    let gate = match activation {
        Activation::Silu => ops::sigmoid(x)?,
        Activation::Gelu => scale(&ops::erf(scale(x, FRAC_1_SQRT_2)?)?.add(scalar(1.0, x)?)?, 0.5)?,
        Activation::GeluTanh => {
            // (1 + tanh z) / 2 is the sigmoid of 2z.
            let slope = 2.0 * FRAC_2_PI.sqrt();
            let polynomial = scale(&x.multiply(x)?, 0.044_715 * slope)?.add(scalar(slope, x)?)?;
            ops::sigmoid(x.multiply(polynomial)?)?
        }
        Activation::QuickGelu => ops::sigmoid(scale(x, 1.702)?)?,
        Activation::Relu => cast(&x.gt(scalar(0.0, x)?)?, x.dtype())?,
        Activation::SquaredRelu => ops::maximum(x, scalar(0.0, x)?)?,
        Activation::Sigmoid => return Ok(ops::sigmoid(x)?),
        Activation::ClampedSwiglu { alpha, limit } => {
            let x = ops::minimum(x, scalar(limit, x)?)?;
            return Ok(ops::sigmoid(scale(&x, alpha)?)?.multiply(x)?);
        }
    };
    Ok(x.multiply(gate)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::device::pending_operations;

    fn ramp(shape: &[i32], offset: f32) -> Array {
        let values = (0..shape.iter().product()).map(|at: i32| (at as f32 + offset).sin());
        Array::from_iter(values, shape)
    }

    fn assert_compiles(chain: Elementwise, inputs: &[Array], expected_launches: usize) {
        let compiled = chain.run(Device::Metal, inputs).unwrap();
        let launches = pending_operations(&compiled.iter().collect::<Vec<_>>());
        assert_eq!(launches.len(), expected_launches, "{launches:?}");
        for (got, want) in compiled.iter().zip(chain.run(Device::Cpu, inputs).unwrap()) {
            assert_eq!(got.shape(), want.shape());
            let error = got.subtract(want).unwrap().abs().unwrap().max(None).unwrap();
            assert!(error.item_exact::<f32>() < 1e-5, "{chain:?}");
        }
    }

    #[test]
    fn a_compiled_chain_takes_few_launches_for_the_same_values() {
        for rows in [1, 3] {
            let clamped = |limit| Activation::ClampedSwiglu { alpha: 1.5, limit };
            for (activation, launches) in [
                (Activation::Silu, 1),
                (Activation::GeluTanh, 2),
                (clamped(0.5), 1),
                (clamped(0.7), 1),
            ] {
                let inputs = [0.0, 1.0].map(|offset| ramp(&[1, rows, 7], offset));
                assert_compiles(Elementwise::Activate(activation), &inputs, launches);
            }
            let shapes: [&[i32]; 5] =
                [&[rows, 2, 1], &[rows, 1, 1], &[1, 4], &[rows, 1, 4], &[rows, 2, 4]];
            let inputs: Vec<_> = (0..5).map(|at| ramp(shapes[at], at as f32)).collect();
            assert_compiles(Elementwise::ScanStep, &inputs, 1);
        }
    }
}
