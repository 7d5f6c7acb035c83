//! Every projection, dense or quantised.

use std::ops::Range;

use mlx_rs::Array;

use crate::kernels::Kernels;
use crate::ops::{join, narrow};
use crate::weights::Matrix;
use crate::{Result, Weights};

/// `x · Wᵀ + b`.
#[derive(Clone)]
pub struct Linear {
    matrix: Matrix,
    bias: Option<Array>,
    kernels: &'static dyn Kernels,
}

impl Linear {
    pub fn load(weights: &Weights, inputs: i32, outputs: i32, bias: bool) -> Result<Self> {
        Self::unread(weights, inputs, outputs, bias)?.read(weights)
    }

    /// The projection by `matrix`, `[out, in]`.
    pub fn from_floats(matrix: Array, bias: Option<Array>, weights: &Weights) -> Result<Self> {
        Self { bias, ..Self::new(Matrix::dense(matrix.contiguous()?), weights) }.read(weights)
    }

    /// A projection whose matrix is still on the disk.
    pub(crate) fn unread(weights: &Weights, inputs: i32, outputs: i32, bias: bool) -> Result<Self> {
        let matrix = weights.matrix(&[outputs, inputs])?;
        let bias = bias.then(|| weights.tensor("bias", &[outputs])).transpose()?;
        Ok(Self { bias, ..Self::new(matrix, weights) })
    }

    pub(crate) fn new(matrix: Matrix, weights: &Weights) -> Self {
        Self { matrix, bias: None, kernels: weights.kernels() }
    }

    pub(crate) fn read(self, weights: &Weights) -> Result<Self> {
        weights.read(self.matrix.arrays().chain(&self.bias))?;
        Ok(self)
    }

    pub fn forward(&self, x: &Array) -> Result<Array> {
        match &self.bias {
            Some(bias) => self.kernels.biased_linear(x, &self.matrix, bias),
            None => self.kernels.linear(x, &self.matrix),
        }
    }

    /// For a stack: row `i` of `x`, `[R, 1, in]`, times matrix `choices[i]`.
    pub(crate) fn forward_chosen(&self, x: &Array, choices: &Array, sorted: bool) -> Result<Array> {
        self.kernels.chosen_linear(x, &self.matrix, choices, sorted)
    }

    /// The projection onto some of the outputs. It shares this one's memory.
    fn outputs(&self, range: Range<i32>) -> Result<Self> {
        let bias = self.bias.as_ref().map(|bias| narrow(bias, 0, range.clone())).transpose()?;
        Ok(Self { matrix: self.matrix.rows(range)?, bias, kernels: self.kernels })
    }
}

/// Projections of one input, run as a single product if they are stored alike.
pub(crate) struct Fused<const N: usize> {
    whole: Option<Linear>,
    pub parts: [Linear; N],
}

impl<const N: usize> Fused<N> {
    /// Joins projections that have not been read yet.
    pub fn join(parts: [Linear; N], weights: &Weights) -> Result<Self> {
        let matrices = parts.each_ref().map(|part| part.matrix.clone());
        let Some(matrix) = Matrix::combine(&matrices, |arrays| join(arrays, -2))? else {
            weights.read(matrices.iter().flat_map(Matrix::arrays))?;
            return Ok(Self { whole: None, parts });
        };
        let biases: Option<Vec<Array>> = parts.iter().map(|part| part.bias.clone()).collect();
        let bias = biases.map(|biases| join(&biases, 0)).transpose()?;
        let whole = Linear { bias, ..Linear::new(matrix, weights) }.read(weights)?;
        Self::divide(whole, matrices.map(|matrix| matrix.outputs()))
    }

    /// Divides one stored projection into parts of the given sizes.
    pub fn divide(whole: Linear, sizes: [i32; N]) -> Result<Self> {
        let mut parts = sizes.map(|_| whole.clone());
        let mut start = 0;
        for (part, size) in parts.iter_mut().zip(sizes) {
            *part = whole.outputs(start..start + size)?;
            start += size;
        }
        Ok(Self { whole: Some(whole), parts })
    }

    /// All parts as one projection, if they are stored alike.
    pub fn whole(&self) -> Option<&Linear> {
        self.whole.as_ref()
    }

    /// The output of each part, given the way to apply a projection.
    pub fn apply(&self, project: impl Fn(&Linear) -> Result<Array>) -> Result<[Array; N]> {
        let Some(whole) = &self.whole else {
            let outputs = self.parts.iter().map(project).collect::<Result<Vec<_>>>()?;
            return Ok(outputs.try_into().expect("one output a part"));
        };
        crate::ops::split(
            &project(whole)?,
            -1,
            self.parts.each_ref().map(|part| part.matrix.outputs()),
        )
    }
}
