//! What vision towers need beyond a text model's layers.

use mlx_rs::Array;

use crate::backend::{Activation, AttentionOptions, Kernels, Matrix, Positions, Rotation, Visible};
use crate::layers::basic::Linear;
use crate::{Result, Weights};

/// Operations without weights, like `torch.nn.functional`, on the kernels that the model uses.
#[derive(Clone, Copy)]
pub struct Functions(&'static dyn Kernels);

impl Functions {
    /// The operations on the kernels that `weights` were opened for.
    pub fn of(weights: &Weights) -> Self {
        Self(weights.kernels())
    }

    /// `activation(x)`.
    pub fn activate(self, activation: Activation, x: &Array) -> Result<Array> {
        self.0.activate(activation, x, None)
    }

    /// `activation(gate) · x`.
    pub fn gate(self, activation: Activation, gate: &Array, x: &Array) -> Result<Array> {
        self.0.activate(activation, gate, Some(x))
    }

    /// Bidirectional attention: queries, keys and values of `[B, H, L, D]` to `[B, L, H · D]`.
    pub fn full_attention(self, heads: [&Array; 3]) -> Result<Array> {
        self.full_attention_scaled(heads, (heads[0].dim(3) as f32).powf(-0.5))
    }

    /// Like [`Self::full_attention`], with `scale` as the factor on the scores.
    pub fn full_attention_scaled(
        self,
        [queries, keys, values]: [&Array; 3],
        scale: f32,
    ) -> Result<Array> {
        let length = queries.dim(2);
        let kv = [keys, values].map(|x| Matrix::dense(x.clone()));
        let all = vec![0..length; length as usize];
        self.0.attention(queries, &kv, &AttentionOptions::scaled(scale), Visible::Ranges(&all, 0))
    }

    /// RoPE for patches at these rows and columns. `frequencies` has those of each pair for the row, and for the
    /// column. A pair is two neighbours if `interleaved`, and otherwise one feature from each half of a head.
    pub fn patch_rope(
        self,
        frequencies: [Vec<f32>; 2],
        places: &[[i32; 2]],
        interleaved: bool,
    ) -> PatchRope {
        let turn = |(axis, frequencies)| {
            let positions = places.iter().map(|place: &[i32; 2]| place[axis]).collect();
            (Rotation::new(frequencies, interleaved), Positions::new(positions))
        };
        PatchRope {
            turns: frequencies.into_iter().enumerate().map(turn).collect(),
            kernels: self.0,
        }
    }

    /// RoPE by one position for each row. A pair is one feature from each half of a head.
    pub fn rope(self, frequencies: Vec<f32>, positions: Vec<i32>) -> PatchRope {
        let turn = (Rotation::new(frequencies, false), Positions::new(positions.into()));
        PatchRope { turns: vec![turn], kernels: self.0 }
    }

    /// RoPE for patches in reading order. The first pairs turn with the row, the others with the column.
    pub fn axial_rope(self, [down, across]: [&[f32]; 2], [rows, columns]: [i32; 2]) -> PatchRope {
        let still = |frequencies: &[f32]| vec![0.0; frequencies.len()];
        let places =
            Vec::from_iter((0..rows * columns).map(|patch| [patch / columns, patch % columns]));
        self.patch_rope(
            [[down, &still(across)].concat(), [&still(down), across].concat()],
            &places,
            false,
        )
    }
}

/// RoPE for the patches of one image.
pub struct PatchRope {
    turns: Vec<(Rotation, Positions)>,
    kernels: &'static dyn Kernels,
}

impl PatchRope {
    /// Rotates `[1, H, L, D]`.
    pub fn forward(&self, mut x: Array) -> Result<Array> {
        for (rotation, positions) in &self.turns {
            x = self.kernels.rope(&x, rotation, positions)?;
        }
        Ok(x)
    }
}

/// The shape of a square convolution.
#[derive(Clone, Copy)]
pub struct Conv2dSpec {
    /// The number of input channels.
    pub inputs: i32,
    /// The number of output channels.
    pub outputs: i32,
    /// The side of the kernel.
    pub size: i32,
    /// The stride along both axes.
    pub stride: i32,
    /// Whether each output channel takes one input channel rather than all.
    pub depthwise: bool,
    /// Whether the convolution has a bias.
    pub bias: bool,
}

impl Conv2dSpec {
    /// The convolution that embeds each square of `size` RGB pixels as `width` values.
    pub fn of_patches(size: i32, width: i32, bias: bool) -> Self {
        Self { inputs: 3, outputs: width, size, stride: size, depthwise: false, bias }
    }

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

    /// Loads the convolution as a linear layer over flattened patches, which it is if they do not
    /// overlap.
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
    /// Loads the weight and the bias, in PyTorch's layout or in MLX's.
    pub fn load(spec: &Conv2dSpec, weights: &Weights) -> Result<Self> {
        let (weight, bias) = spec.load(weights)?;
        let weight = weight.contiguous()?;
        weights.evaluate([&weight])?;
        Ok(Self { weight, bias, stride: spec.stride, kernels: weights.kernels() })
    }

    /// Convolves `[B, H, W, C]`.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        let convolved = self.kernels.conv2d(x, &self.weight, self.stride)?;
        Ok(match &self.bias {
            Some(bias) => convolved.add(bias)?,
            None => convolved,
        })
    }
}
