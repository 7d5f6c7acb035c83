//! Every projection, dense or quantised.

use std::ops::Range;

use mlx_rs::Array;

use crate::kernels::Kernels;
use crate::matrix::Matrix;
use crate::ops::{cast, deinterleave, join, narrow, split_all};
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

    /// A stack has a bias for each of its matrices.
    pub(crate) fn with_bias(self, bias: Option<Array>) -> Self {
        Self { bias, ..self }
    }

    pub(crate) fn read(self, weights: &Weights) -> Result<Self> {
        weights.read(self.matrix.arrays().chain(&self.bias))?;
        Ok(self)
    }

    pub fn forward(&self, x: &Array) -> Result<Array> {
        match (self.matrix.row_scales(), &self.bias) {
            (None, Some(bias)) => self.kernels.biased_linear(x, &self.matrix, bias),
            (None, None) => self.kernels.linear(x, &self.matrix),
            (Some(scales), None) => rescale(&self.kernels.linear(x, &self.matrix)?, scales),
            (Some(scales), Some(bias)) => {
                Ok(rescale(&self.kernels.linear(x, &self.matrix)?, scales)?.add(bias)?)
            }
        }
    }

    /// For a stack: row `i` of `x`, `[R, 1, in]`, times matrix `choices[i]`.
    pub(crate) fn forward_chosen(&self, x: &Array, choices: &Array, sorted: bool) -> Result<Array> {
        let mut product = self.kernels.chosen_linear(x, &self.matrix, choices, sorted)?;
        if let Some(scales) = self.matrix.row_scales() {
            product = rescale(&product, &scales.take_axis(choices, 0)?)?;
        }
        if let Some(biases) = &self.bias {
            product = product.add(biases.take_axis(choices.expand_dims(1)?, 0)?)?;
        }
        Ok(product)
    }

    /// One projection with the outputs of all `parts`. `None` if they are not stored alike.
    pub(crate) fn joined(parts: &[Self]) -> Result<Option<Self>> {
        let matrices: Vec<Matrix> = parts.iter().map(|part| part.matrix.clone()).collect();
        let biases: Option<Vec<Array>> = parts.iter().map(|part| part.bias.clone()).collect();
        let bias = biases.map(|biases| join(&biases, -1)).transpose()?;
        let matrix = Matrix::combine(&matrices, |arrays| join(arrays, -2))?;
        Ok(matrix.map(|matrix| Self { matrix, bias, kernels: parts[0].kernels }))
    }

    /// Sorts out outputs that come as `groups` repeats of one run of each of these sizes.
    pub(crate) fn deinterleave<const N: usize>(
        &self,
        groups: i32,
        sizes: [i32; N],
    ) -> Result<[Self; N]> {
        let matrices = self.matrix.deinterleave(groups, sizes)?;
        let biases = self.bias.as_ref().map(|bias| deinterleave(bias, -1, groups, sizes));
        let biases = biases.transpose()?;
        Ok(std::array::from_fn(|part| Self {
            matrix: matrices[part].clone(),
            bias: biases.as_ref().map(|biases| biases[part].clone()),
            kernels: self.kernels,
        }))
    }

    /// The projection onto some of the outputs. It shares this one's memory.
    fn outputs(&self, range: Range<i32>) -> Result<Self> {
        let bias = self.bias.as_ref().map(|bias| narrow(bias, -1, range.clone())).transpose()?;
        Ok(Self { matrix: self.matrix.rows(range)?, bias, kernels: self.kernels })
    }
}

fn rescale(product: &Array, row_scales: &Array) -> Result<Array> {
    cast(&product.multiply(row_scales.swap_axes(-1, -2)?)?, product.dtype())
}

/// Projections of one input, run as a single product if they are stored alike.
pub(crate) struct Fused {
    whole: Option<Linear>,
    pub parts: Vec<Linear>,
}

impl Fused {
    /// Joins projections that have not been read yet.
    pub fn join(parts: impl Into<Vec<Linear>>, weights: &Weights) -> Result<Self> {
        let parts = parts.into();
        let Some(whole) = Linear::joined(&parts)?.filter(|whole| is_safely_joined(&whole.matrix))
        else {
            return Self::apart(parts, weights);
        };
        Self::divide(whole.read(weights)?, parts.iter().map(|part| part.matrix.outputs()))
    }

    fn apart(mut parts: Vec<Linear>, weights: &Weights) -> Result<Self> {
        for part in &mut parts {
            // A part may be a transposed view, which every product would copy.
            part.matrix = part.matrix.map(|array| Ok(array.contiguous()?))?;
        }
        weights.read(parts.iter().flat_map(|part| part.matrix.arrays().chain(&part.bias)))?;
        Ok(Self { whole: None, parts })
    }

    /// Divides one stored projection into parts of the given sizes.
    pub fn divide(whole: Linear, sizes: impl IntoIterator<Item = i32>) -> Result<Self> {
        let mut parts = Vec::new();
        let mut start = 0;
        for size in sizes {
            parts.push(whole.outputs(start..start + size)?);
            start += size;
        }
        Ok(Self { whole: Some(whole), parts })
    }

    /// All parts as one projection, if they could be joined.
    pub fn whole(&self) -> Option<&Linear> {
        self.whole.as_ref()
    }

    /// The output of each of the `N` parts, given the way to apply a projection.
    pub fn apply<const N: usize>(
        &self,
        project: impl Fn(&Linear) -> Result<Array>,
    ) -> Result<[Array; N]> {
        Ok(self.apply_all(project)?.try_into().expect("one output a part"))
    }

    pub fn apply_all(&self, project: impl Fn(&Linear) -> Result<Array>) -> Result<Vec<Array>> {
        let Some(whole) = &self.whole else {
            return self.parts.iter().map(project).collect();
        };
        let sizes: Vec<i32> = self.parts.iter().map(|part| part.matrix.outputs()).collect();
        split_all(&project(whole)?, -1, &sizes)
    }
}

/// Metal copies each part of a join with 32-bit indices unless that part is itself too large for
/// them. The parts of a stack interleave, so their indices reach the end of the whole.
fn is_safely_joined(joined: &Matrix) -> bool {
    joined.values.ndim() == 2 || joined.values.size() <= i32::MAX as usize
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::ffi::pending_operations;
    use crate::{Config, KernelChoice, Precision};

    /// Placeholders, so no test allocates these stacks.
    fn gate_and_up(config: serde_json::Value, shape: [i32; 3]) -> Fused {
        let config = Config::from_value(config);
        let weights = Weights::blueprint(&config, Precision::Auto, KernelChoice::Mlx).unwrap();
        let part = |name| Linear::new(weights.at(name).matrix(&shape).unwrap(), &weights);
        Fused::join(["gate_proj", "up_proj"].map(part), &weights).unwrap()
    }

    #[test]
    fn stacks_are_joined_only_while_32_bits_can_index_them() {
        let in_bits = |bits: i32| json!({"quantization": {"bits": bits, "group_size": 64}});
        // The experts of Llama 4 Maverick, whose codes are packed into 32-bit values.
        let maverick = [128, 8192, 5120];
        for (config, shape, is_joined) in [
            (json!({}), [127, 8192, 1024], true),
            (json!({}), [129, 8192, 1024], false),
            (in_bits(4), maverick, true),
            (in_bits(8), maverick, false),
        ] {
            let fused = gate_and_up(config, shape);
            let operations = pending_operations(&[&fused.parts[0].matrix.values]);
            assert_eq!(operations.contains(&"Concatenate".into()), is_joined, "{shape:?}");
            assert_eq!(fused.whole().is_some(), is_joined, "{shape:?}");
        }
    }

    #[test]
    fn transposed_parts_that_stay_apart_are_laid_out_by_rows() {
        let config = Config::from_value(json!({}));
        let weights = Weights::blueprint(&config, Precision::F32, KernelChoice::Mlx).unwrap();
        let stack = Array::from_iter((0..6).map(|value| value as f32), &[1, 2, 3]);
        let part = Linear::new(Matrix::dense(stack.swap_axes(1, 2).unwrap()), &weights);
        let part = Fused::apart(vec![part], &weights).unwrap().parts.remove(0);
        part.matrix.values.eval().unwrap();
        assert_eq!(part.matrix.values.strides()[1..], [2, 1]);
    }
}
