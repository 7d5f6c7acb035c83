//! Every projection, dense or quantised.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::Array;

use super::Norm;
use super::norm::normed;
use crate::adapter::{Choices, InUse, Kind, Origin, Selection, Site};
use crate::kernels::{Before, Fusion, Projection};
use crate::matrix::Matrix;
use crate::ops::{deinterleave, join, narrow, split_all};
use crate::{Result, Weights};

/// `x · Wᵀ + b`.
#[derive(Clone)]
pub struct Linear {
    weight: Rc<dyn Projection>,
    bias: Option<Array>,
    /// What adapters do to the whole product, and which of its outputs these are.
    site: Option<(Rc<Site>, Range<i32>)>,
}

impl Linear {
    pub fn load(weights: &Weights, inputs: i32, outputs: i32, bias: bool) -> Result<Self> {
        UnreadLinear::take(weights, inputs, outputs, bias)?.read(weights)
    }

    /// The projection by `matrix`, `[out, in]`.
    pub fn from_floats(matrix: Array, bias: Option<Array>, weights: &Weights) -> Result<Self> {
        let origin = Origin::new(weights.path(), Kind::Linear, matrix.dim(1), matrix.dim(0));
        UnreadLinear { matrix: Matrix::dense(matrix.contiguous()?), bias, origin }.read(weights)
    }

    pub(super) fn new(
        weight: Rc<dyn Projection>,
        bias: Option<Array>,
        origin: Origin,
        weights: &Weights,
    ) -> Self {
        let outputs = 0..origin.outputs() as i32;
        let site = weights.site(origin, Some(&weight), bias.as_ref()).map(|site| (site, outputs));
        Self { weight, bias, site }
    }

    /// Whether an adapter changes the product for some row of the running pass.
    pub(super) fn is_adapted(&self) -> bool {
        self.adapters().is_some()
    }

    pub(super) fn selection(&self) -> Option<&Selection> {
        self.site.as_ref().map(|(site, _)| &site.selection)
    }

    fn adapters(&self) -> Option<(InUse<'_>, &Range<i32>)> {
        let (site, outputs) = self.site.as_ref()?;
        Some((site.in_use()?, outputs))
    }

    pub fn forward(&self, x: &Array) -> Result<Array> {
        let product = self.weight.multiply(x, self.bias.as_ref())?;
        match self.adapters() {
            Some((adapters, outputs)) => adapters.project(x, product, outputs),
            None => Ok(product),
        }
    }

    /// The projection of `norm(x)`.
    pub(super) fn forward_normed(&self, x: &Array, norm: Option<&Norm>) -> Result<Array> {
        let Some(norm) = norm else {
            return self.forward(x);
        };
        let fused =
            norm.as_fused().and_then(|before| self.fused(x, Fusion { before, residual: None }));
        fused.unwrap_or_else(|| self.forward(&norm.forward(x)?))
    }

    /// The projection of `x`, added to `residual`.
    pub(super) fn forward_onto(&self, x: &Array, residual: Option<&Array>) -> Result<Array> {
        let Some(kept) = residual else {
            return self.forward(x);
        };
        let fused = self.fused(x, Fusion { before: Before::Nothing, residual });
        fused.unwrap_or_else(|| Ok(kept.add(self.forward(x)?)?))
    }

    /// `None` if the kernels want separate operations, or an adapter needs what lies between them.
    pub(super) fn fused(&self, x: &Array, fusion: Fusion) -> Option<Result<Array>> {
        if self.is_adapted() {
            return None;
        }
        self.weight.multiply_fused(x, self.bias.as_ref(), fusion)
    }

    /// For a stack: row `i` of `x`, `[R, 1, in]`, times the matrix of its expert.
    pub(crate) fn forward_chosen(&self, x: &Array, choices: &Choices) -> Result<Array> {
        let mut product = self.weight.multiply_chosen(x, choices.experts, choices.are_sorted)?;
        if let Some((adapters, _)) = self.adapters() {
            product = adapters.project_chosen(x, product, choices)?;
        }
        Ok(match &self.bias {
            Some(biases) => product.add(biases.take_axis(choices.experts.expand_dims(1)?, 0)?)?,
            None => product,
        })
    }

    /// The projection onto some of the outputs. It shares this one's memory.
    fn outputs(&self, range: Range<i32>) -> Result<Self> {
        let bias = self.bias.as_ref().map(|bias| narrow(bias, -1, range.clone())).transpose()?;
        let within = |all: &Range<i32>| all.start + range.start..all.start + range.end;
        let site = self.site.as_ref().map(|(site, all)| (site.clone(), within(all)));
        Ok(Self { weight: self.weight.outputs(range)?, bias, site })
    }
}

/// A projection whose matrix is still on the disk, and so can be joined and sorted out for nothing.
#[derive(Clone)]
pub(crate) struct UnreadLinear {
    pub matrix: Matrix,
    /// A stack has one for each of its matrices.
    pub bias: Option<Array>,
    pub origin: Origin,
}

impl UnreadLinear {
    pub fn take(weights: &Weights, inputs: i32, outputs: i32, bias: bool) -> Result<Self> {
        let matrix = weights.matrix(&[outputs, inputs])?;
        let bias = bias.then(|| weights.tensor("bias", &[outputs])).transpose()?;
        Ok(Self {
            matrix,
            bias,
            origin: Origin::new(weights.path(), Kind::Linear, inputs, outputs),
        })
    }

    pub fn read(self, weights: &Weights) -> Result<Linear> {
        let weight = weights.arrange(self.matrix)?;
        weights.read(&self.bias)?;
        Ok(Linear::new(weight, self.bias, self.origin, weights))
    }

    /// One projection with the outputs of all `parts`. `None` if they are not stored alike.
    pub fn joined(parts: &[Self]) -> Result<Option<Self>> {
        let matrices: Vec<Matrix> = parts.iter().map(|part| part.matrix.clone()).collect();
        let biases: Option<Vec<Array>> = parts.iter().map(|part| part.bias.clone()).collect();
        let bias = biases.map(|biases| join(&biases, -1)).transpose()?;
        let matrix = Matrix::combine(&matrices, |arrays| join(arrays, -2))?;
        let origin = Origin::joined(parts.iter().map(|part| &part.origin));
        Ok(matrix.map(|matrix| Self { matrix, bias, origin }))
    }

    /// Sorts out outputs that come as `groups` repeats of one run of each of these sizes.
    pub fn deinterleave<const N: usize>(&self, groups: i32, sizes: [i32; N]) -> Result<[Self; N]> {
        let matrices = self.matrix.deinterleave(groups, sizes)?;
        let biases = self.bias.as_ref().map(|bias| deinterleave(bias, -1, groups, sizes));
        let biases = biases.transpose()?;
        Ok(std::array::from_fn(|part| Self {
            matrix: matrices[part].clone(),
            bias: biases.as_ref().map(|biases| biases[part].clone()),
            origin: self.origin.deinterleaved(groups, &sizes, part),
        }))
    }
}

/// Projections of one input, run as a single product if they are stored alike.
pub(crate) struct Fused {
    whole: Option<Linear>,
    pub parts: Vec<Linear>,
    /// The outputs of each part.
    sizes: Vec<i32>,
}

impl Fused {
    pub fn join(parts: impl Into<Vec<UnreadLinear>>, weights: &Weights) -> Result<Self> {
        let parts = parts.into();
        let sizes: Vec<i32> = parts.iter().map(|part| part.matrix.outputs()).collect();
        match UnreadLinear::joined(&parts)?.filter(|whole| is_safely_joined(&whole.matrix)) {
            Some(whole) => {
                // Or they would outlive the join, beside its arranged copy.
                drop(parts);
                Self::divide(whole.read(weights)?, sizes)
            }
            None => Self::apart(parts, weights),
        }
    }

    fn apart(parts: Vec<UnreadLinear>, weights: &Weights) -> Result<Self> {
        let sizes = parts.iter().map(|part| part.matrix.outputs()).collect();
        let read = |UnreadLinear { matrix, bias, origin }| {
            // A part may be a transposed view, which every product would copy.
            UnreadLinear { matrix: matrix.map(|array| Ok(array.contiguous()?))?, bias, origin }
                .read(weights)
        };
        Ok(Self { whole: None, parts: parts.into_iter().map(read).collect::<Result<_>>()?, sizes })
    }

    /// Divides one stored projection into parts of the given sizes.
    pub fn divide(whole: Linear, sizes: impl Into<Vec<i32>>) -> Result<Self> {
        let sizes = sizes.into();
        let mut parts = Vec::new();
        let mut start = 0;
        for size in &sizes {
            parts.push(whole.outputs(start..start + size)?);
            start += size;
        }
        Ok(Self { whole: Some(whole), parts, sizes })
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

    /// The output of each part for `norm(x)`.
    pub fn apply_normed(&self, x: &Array, norm: Option<&Norm>) -> Result<Vec<Array>> {
        if self.whole.is_some() {
            return self.apply_all(|whole| whole.forward_normed(x, norm));
        }
        let x = normed(x, norm)?;
        self.apply_all(|part| part.forward(&x))
    }

    fn apply_all(&self, project: impl Fn(&Linear) -> Result<Array>) -> Result<Vec<Array>> {
        let Some(whole) = &self.whole else {
            return self.parts.iter().map(project).collect();
        };
        split_all(&project(whole)?, -1, &self.sizes)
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
        let part = |name| UnreadLinear {
            matrix: weights.at(name).matrix(&shape).unwrap(),
            bias: None,
            origin: Origin::default(),
        };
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
            let operations = pending_operations(&fused.parts[0].weight.arrays());
            assert_eq!(operations.contains(&"Concatenate".into()), is_joined, "{shape:?}");
            assert_eq!(fused.whole().is_some(), is_joined, "{shape:?}");
        }
    }

    #[test]
    fn transposed_parts_that_stay_apart_are_laid_out_by_rows() {
        let config = Config::from_value(json!({}));
        let weights = Weights::blueprint(&config, Precision::F32, KernelChoice::Mlx).unwrap();
        let stack = Array::from_iter((0..6).map(|value| value as f32), &[1, 2, 3]);
        let part = UnreadLinear {
            matrix: Matrix::dense(stack.swap_axes(1, 2).unwrap()),
            bias: None,
            origin: Origin::default(),
        };
        let part = Fused::apart(vec![part], &weights).unwrap().parts.remove(0);
        let values = part.weight.arrays()[0];
        values.eval().unwrap();
        assert_eq!(values.strides()[1..], [2, 1]);
    }
}
