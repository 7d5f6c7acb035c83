//! The parts that audio towers share.

use mlx_rs::{Array, ops};
use mlxcel_core::backend::ops::select_rows;
use mlxcel_core::layers::{Conv2dSpec, Linear, NO_LORA};
use mlxcel_core::{Result, Weights};

use super::squares;

/// A 3 × 3 convolution with a stride of 2, which halves both the frames and the bands. It is a linear
/// layer over gathered patches, since the CPU's direct convolution is slow with many channels.
pub(super) struct Subsampling(Linear);

impl Subsampling {
    pub fn load(weights: &Weights, inputs: i32, outputs: i32, bias: bool) -> Result<Self> {
        let spec = Conv2dSpec { inputs, outputs, size: 3, stride: 2, depthwise: false, bias };
        spec.load_as_linear(weights).map(Self)
    }

    /// What a side of `length` shrinks to.
    pub fn halved(length: i32) -> i32 {
        (length + 1) / 2
    }

    /// Convolves `[1, H, W, C]`.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        let [rows, columns] = [1, 2].map(|axis| Self::halved(x.dim(axis)));
        let taps = |count: i32| Vec::from_iter((0..count).flat_map(|at| 2 * at..2 * at + 3));
        let padded = ops::pad(x, &[(0, 0), (1, 1), (1, 1), (0, 0)], None, None)?;
        let spread = select_rows(&select_rows(&padded, 1, &taps(rows))?, 2, &taps(columns))?;
        Ok(self.0.forward(&squares(&spread, 3)?, NO_LORA)?.reshape(&[1, rows, columns, -1])?)
    }
}

/// The embedding of one `position`, of an even `width`: sines, and then cosines.
pub(super) fn sinusoids(position: i32, width: i32) -> impl Iterator<Item = f32> {
    let pairs = width / 2;
    let step = 10_000f32.ln() / (pairs - 1).max(1) as f32;
    let angles = (0..pairs).map(move |pair| position as f32 * (pair as f32 * -step).exp());
    angles.clone().map(f32::sin).chain(angles.map(f32::cos))
}
