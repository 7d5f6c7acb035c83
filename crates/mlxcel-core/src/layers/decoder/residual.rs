//! The block that a decoder is a stack of.

use mlx_rs::Array;

use crate::backend::ops::scale;
use crate::layers::basic::{Layer, Norm, normed};
use crate::{Result, StateSize, Step};

/// `x + body(norm(x))`, perhaps with a second norm after the body.
pub struct Residual {
    before: Option<Norm>,
    body: Box<dyn Layer>,
    after: Option<Norm>,
    /// A factor on the body's output.
    update_scale: f32,
    /// A factor on the sum.
    gain: Option<Array>,
    /// Whether the body does its own adding, so that its output is the block's.
    replaces: bool,
}

impl Residual {
    /// `x + body(before(x))`.
    pub fn new(before: Norm, body: impl Layer + 'static) -> Self {
        Self { before: Some(before), ..Self::bare(body) }
    }

    /// `x + body(x)`.
    pub fn bare(body: impl Layer + 'static) -> Self {
        let body = Box::new(body);
        Self { before: None, body, after: None, update_scale: 1.0, gain: None, replaces: false }
    }

    /// `body(x)`, for a body that has its own way of joining its update to `x`.
    pub(crate) fn replacing(body: impl Layer + 'static) -> Self {
        Self { replaces: true, ..Self::bare(body) }
    }

    /// Whether the block's input or output may be wider than the model.
    pub(super) fn replaces(&self) -> bool {
        self.replaces
    }

    /// Normalises the body's output before it is added.
    pub fn with_output_norm(self, after: Norm) -> Self {
        Self { after: Some(after), ..self }
    }

    /// Multiplies the body's output by `factor` before it is added.
    pub fn with_update_scale(self, factor: f32) -> Self {
        Self { update_scale: factor, ..self }
    }

    /// Multiplies the sum by `gain`.
    pub fn with_gain(self, gain: Array) -> Self {
        Self { gain: Some(gain), ..self }
    }

    pub(super) fn states(&self) -> Vec<StateSize> {
        self.body.states()
    }

    pub(super) fn source(&self) -> Option<usize> {
        self.body.source()
    }

    /// The body takes `x`, and its output is added to `residual`: the rows of `x` that the body
    /// returns.
    pub(super) fn forward(&self, x: &Array, residual: &Array, step: &mut Step) -> Result<Array> {
        if self.replaces {
            return self.body.forward(x, step);
        }
        let is_plain = self.update_scale == 1.0 && self.gain.is_none();
        if let (Some(before), None, true) = (&self.before, &self.after, is_plain) {
            return self.body.forward_residual(x, before, residual, step);
        }
        let update = self.body.forward(&normed(x, self.before.as_ref())?, step)?;
        let update = normed(&update, self.after.as_ref())?;
        let (operands, gain) = ([residual, &update], [self.gain.as_ref()]);
        let [sum] = match self.before.as_ref().or(self.after.as_ref()) {
            Some(norm) if !is_plain => {
                norm.kernels().elementwise(self.update_scale, operands, gain, add_update)?
            }
            _ => add_update(self.update_scale, operands, gain)?,
        };
        Ok(sum)
    }
}

/// `(residual + update · factor) · gain`.
fn add_update(
    factor: f32,
    [residual, update]: [&Array; 2],
    [gain]: [Option<&Array>; 1],
) -> Result<[Array; 1]> {
    let sum = residual.add(scale(update, factor)?)?;
    Ok([match gain {
        Some(gain) => sum.multiply(gain)?,
        None => sum,
    }])
}

/// The sum of a layer with state and one without, on the same input.
pub struct Parallel<M, F>(pub M, pub F);

impl<M: Layer, F: Layer> Layer for Parallel<M, F> {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        Ok(self.0.forward(x, step)?.add(self.1.forward(&step.output_rows(x)?, step)?)?)
    }

    fn states(&self) -> Vec<StateSize> {
        self.0.states()
    }
}
