//! What image towers need beyond a text model's layers.

use mlx_rs::Array;

use super::{Activation, Linear};
use crate::kernels::{AttentionOptions, Kernels, Visible};
use crate::matrix::Matrix;
use crate::{Result, Weights};

/// The heavy operations that have no weights, on a model's own kernels.
#[derive(Clone, Copy)]
pub struct Functions(&'static dyn Kernels);

impl Functions {
    pub fn of(weights: &Weights) -> Self {
        Self(weights.kernels())
    }

    pub fn activate(self, activation: Activation, x: &Array) -> Result<Array> {
        self.0.activate(activation, x, None)
    }

    /// Every query sees every key: three `[B, H, L, D]` to `[B, L, H · D]`.
    pub fn full_attention(self, [queries, keys, values]: [&Array; 3]) -> Result<Array> {
        let (length, width) = (queries.dim(2), queries.dim(3));
        let seen = [keys, values].map(|x| Matrix::dense(x.clone()));
        let options = AttentionOptions::scaled((width as f32).powf(-0.5));
        let all = vec![0..length; length as usize];
        self.0.attention(queries, &seen, &options, Visible::Ranges(&all))
    }
}

/// The shape of a square convolution.
#[derive(Clone, Copy)]
pub struct Conv2dSpec {
    pub inputs: i32,
    pub outputs: i32,
    pub size: i32,
    pub stride: i32,
    /// Whether each output reads one input channel rather than all.
    pub depthwise: bool,
    pub bias: bool,
}

impl Conv2dSpec {
    /// The weight, channels last, and the bias. PyTorch's layout and MLX's are told apart by shape.
    fn load(&self, weights: &Weights) -> Result<(Array, Option<Array>)> {
        let Self { outputs, size, .. } = *self;
        let inputs = if self.depthwise { 1 } else { self.inputs };
        let channels_last = [outputs, size, size, inputs];
        let ambiguous = inputs == size && !weights.has_channels_last();
        let weight = if weights.shape_of("weight").is_some_and(|shape| shape == channels_last)
            && !ambiguous
        {
            weights.tensor("weight", &channels_last)?
        } else {
            weights
                .tensor("weight", &[outputs, inputs, size, size])?
                .transpose_axes(&[0, 2, 3, 1])?
        };
        Ok((weight, self.bias.then(|| weights.tensor("bias", &[outputs])).transpose()?))
    }

    /// The convolution as a projection of flattened patches, which it is if they do not overlap.
    pub fn load_as_linear(&self, weights: &Weights) -> Result<Linear> {
        let (weight, bias) = self.load(weights)?;
        Linear::from_floats(weight.reshape(&[self.outputs, -1])?, bias, weights)
    }
}

/// A convolution over `[B, H, W, C]`, padded with zeros by half its size.
pub struct Conv2d {
    weight: Array,
    bias: Option<Array>,
    stride: i32,
    kernels: &'static dyn Kernels,
}

impl Conv2d {
    pub fn load(spec: &Conv2dSpec, weights: &Weights) -> Result<Self> {
        let (weight, bias) = spec.load(weights)?;
        let weight = weight.contiguous()?;
        weights.read([&weight])?;
        Ok(Self { weight, bias, stride: spec.stride, kernels: weights.kernels() })
    }

    pub fn forward(&self, x: &Array) -> Result<Array> {
        let convolved = self.kernels.conv2d(x, &self.weight, self.stride)?;
        Ok(match &self.bias {
            Some(bias) => convolved.add(bias)?,
            None => convolved,
        })
    }
}
