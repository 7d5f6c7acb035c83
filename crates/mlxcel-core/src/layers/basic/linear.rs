//! The linear layer, with dense or quantised weights.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::Array;

use super::Norm;
use crate::backend::ops::{deinterleave, join, narrow};
use crate::backend::{Before, Fusion, Matrix, Projection};
use crate::lora::{ActiveLora, ExpertRows, LoraRows, LoraTarget, Origin, TargetKind};
use crate::streaming::StoredMatrix;
use crate::{Result, Weights};

/// A linear layer: `x · Wᵀ + b`. A clone shares the weights.
#[derive(Clone)]
pub struct Linear {
    pub(super) weight: Rc<dyn Projection>,
    bias: Option<Array>,
    /// The LoRA target, and the range of its outputs that this layer has. Only a part of a fused
    /// layer has fewer than all.
    target: Option<(Rc<LoraTarget>, Range<i32>)>,
}

impl Linear {
    /// Loads the module's `weight`, `[outputs, inputs]`, and its `bias` if it should have one.
    pub fn load(weights: &Weights, inputs: i32, outputs: i32, bias: bool) -> Result<Self> {
        UnloadedLinear::find(weights, inputs, outputs, bias)?.load(weights)
    }

    /// The layer with the dense weight `matrix`, `[out, in]`.
    pub fn from_floats(matrix: Array, bias: Option<Array>, weights: &Weights) -> Result<Self> {
        let origin = Origin::new(weights.path(), TargetKind::Linear, matrix.dim(1), matrix.dim(0));
        UnloadedLinear { matrix: Matrix::dense(matrix.contiguous()?).into(), bias, origin }
            .load(weights)
    }

    /// A layer of a weight that is loaded already. It becomes a LoRA target if `weights` has
    /// adapters.
    pub(crate) fn new(
        weight: Rc<dyn Projection>,
        bias: Option<Array>,
        origin: Origin,
        weights: &Weights,
    ) -> Self {
        let outputs = 0..origin.outputs() as i32;
        let target = weights
            .lora_target(origin, Some(&weight), bias.as_ref())
            .map(|target| (target, outputs));
        Self { weight, bias, target }
    }

    /// Whether the adapter of any row changes this layer.
    pub(crate) fn is_adapted(&self, lora: &LoraRows) -> bool {
        self.active_lora(lora).is_some()
    }

    fn active_lora<'a>(&'a self, lora: &'a LoraRows) -> Option<(ActiveLora<'a>, &'a Range<i32>)> {
        let (target, outputs) = self.target.as_ref()?;
        Some((target.active(lora)?, outputs))
    }

    /// `[.., in]` to `[.., out]`, with each row's adapter applied.
    pub fn forward(&self, x: &Array, lora: &LoraRows) -> Result<Array> {
        let output = self.weight.multiply(x, self.bias.as_ref())?;
        match self.active_lora(lora) {
            Some((active, outputs)) => active.project(x, output, outputs),
            None => Ok(output),
        }
    }

    /// `forward(norm(x))`, in one kernel where possible.
    pub(crate) fn forward_normed(
        &self,
        x: &Array,
        norm: Option<&Norm>,
        lora: &LoraRows,
    ) -> Result<Array> {
        let Some(norm) = norm else {
            return self.forward(x, lora);
        };
        let fusion = norm.as_fused().map(|before| Fusion { before, residual: None });
        let fused = fusion.and_then(|fusion| self.fused(x, fusion, lora));
        fused.unwrap_or_else(|| self.forward(&norm.forward(x)?, lora))
    }

    /// `residual + forward(x)`, in one kernel where possible.
    pub(crate) fn forward_onto(
        &self,
        x: &Array,
        residual: Option<&Array>,
        lora: &LoraRows,
    ) -> Result<Array> {
        let Some(residual) = residual else {
            return self.forward(x, lora);
        };
        let fused =
            self.fused(x, Fusion { before: Before::Nothing, residual: Some(residual) }, lora);
        fused.unwrap_or_else(|| Ok(residual.add(self.forward(x, lora)?)?))
    }

    /// Runs the layer and the operations of `fusion` as one kernel. Returns `None` if the backend
    /// has no such kernel, or if an adapter needs the intermediate values.
    pub(crate) fn fused(
        &self,
        x: &Array,
        fusion: Fusion,
        lora: &LoraRows,
    ) -> Option<Result<Array>> {
        if self.is_adapted(lora) {
            return None;
        }
        self.weight.multiply_fused(x, self.bias.as_ref(), fusion)
    }

    /// For a stack of experts: multiplies each row of `x`, `[.., 1, in]`, by the matrix of its
    /// expert.
    pub(crate) fn forward_chosen(
        &self,
        x: &Array,
        choices: &ExpertRows,
        lora: &LoraRows,
    ) -> Result<Array> {
        let mut output = self.weight.multiply_chosen(x, choices.chosen)?;
        if let Some((active, _)) = self.active_lora(lora) {
            output = active.project_chosen(x, output, choices)?;
        }
        Ok(match &self.bias {
            Some(biases) => {
                output.add(biases.take_axis(choices.chosen.experts.expand_dims(-1)?, 0)?)?
            }
            None => output,
        })
    }

    /// `x · Wᵀ` for only the outputs `ids`, with no bias and no adapter.
    pub(crate) fn multiply_outputs(&self, x: &Array, ids: &Array) -> Result<Array> {
        Ok(x.matmul(self.weight.rows(ids, x.dtype())?.t())?)
    }

    /// A layer with only a `range` of the outputs. It shares this layer's memory.
    pub(crate) fn outputs(&self, range: Range<i32>) -> Result<Self> {
        let bias = self.bias.as_ref().map(|bias| narrow(bias, -1, range.clone())).transpose()?;
        let within = |all: &Range<i32>| all.start + range.start..all.start + range.end;
        let target = self.target.as_ref().map(|(target, all)| (target.clone(), within(all)));
        Ok(Self { weight: self.weight.outputs(range)?, bias, target })
    }
}

/// A linear layer whose matrix is still on the disk, so that joining or reordering its rows keeps
/// no second copy.
#[derive(Clone)]
pub(crate) struct UnloadedLinear {
    pub matrix: StoredMatrix,
    /// A stack of experts has one row of biases for each expert.
    pub bias: Option<Array>,
    pub origin: Origin,
}

impl UnloadedLinear {
    /// Finds the module's tensors and checks their shapes.
    pub fn find(weights: &Weights, inputs: i32, outputs: i32, bias: bool) -> Result<Self> {
        let matrix = weights.locate(|| weights.matrix(&[outputs, inputs]))?;
        let bias = bias.then(|| weights.tensor("bias", &[outputs])).transpose()?;
        Ok(Self {
            matrix,
            bias,
            origin: Origin::new(weights.path(), TargetKind::Linear, inputs, outputs),
        })
    }

    /// Finds `parts`, each a module's name and its outputs. Some converters store them as the one module
    /// `joined`.
    pub fn find_parts<const N: usize>(
        weights: &Weights,
        joined: &str,
        parts: [(&str, i32); N],
        inputs: i32,
        bias: bool,
    ) -> Result<[Self; N]> {
        let is_joined =
            weights.at(joined).has("weight") && !weights.at(parts[N - 1].0).has("weight");
        let all_outputs = parts.iter().map(|(_, outputs)| outputs).sum();
        let whole = is_joined
            .then(|| Self::find(&weights.at(joined), inputs, all_outputs, bias))
            .transpose()?;
        let (mut found, mut rows) = (Vec::new(), 0..0);
        for (name, outputs) in parts {
            rows = rows.end..rows.end + outputs;
            let module = weights.at(name);
            found.push(match &whole {
                None => Self::find(&module, inputs, outputs, bias)?,
                Some(whole) => Self {
                    matrix: whole.matrix.rows(rows.clone())?,
                    bias: whole
                        .bias
                        .as_ref()
                        .map(|bias| narrow(bias, -1, rows.clone()))
                        .transpose()?,
                    origin: Origin::new(module.path(), TargetKind::Linear, inputs, outputs),
                },
            });
        }
        Ok(std::array::from_fn(|index| found[index].clone()))
    }

    /// Loads the matrix, in the layout that the kernels want.
    pub fn load(self, weights: &Weights) -> Result<Linear> {
        let weight = weights.arrange(self.matrix)?;
        weights.evaluate(&self.bias)?;
        Ok(Linear::new(weight, self.bias, self.origin, weights))
    }

    /// One layer with the outputs of all `parts`. `None` if their types or quantisations differ, or
    /// if only some have a bias.
    pub fn joined(parts: &[Self]) -> Result<Option<Self>> {
        if parts.iter().any(|part| part.bias.is_some() != parts[0].bias.is_some()) {
            return Ok(None);
        }
        let matrices: Vec<StoredMatrix> = parts.iter().map(|part| part.matrix.clone()).collect();
        let biases: Option<Vec<Array>> = parts.iter().map(|part| part.bias.clone()).collect();
        let bias = biases.map(|biases| join(&biases, -1)).transpose()?;
        let matrix = StoredMatrix::joined(&matrices)?;
        let origin = Origin::joined(parts.iter().map(|part| &part.origin));
        Ok(matrix.map(|matrix| Self { matrix, bias, origin }))
    }

    /// Splits the layer into `N` layers, whose outputs are interleaved in it: it has `groups`
    /// groups, each with `sizes[i]` outputs of layer `i`.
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::lora::{Adapters, NO_LORA};
    use crate::{Config, KernelChoice, Precision};

    #[test]
    #[should_panic(expected = "was given NO_LORA")]
    fn a_layer_that_adapters_can_change_refuses_to_run_without_them() {
        let config = Config::from_value(json!({}));
        let weights = Weights::blueprint(&config, Precision::F32, KernelChoice::Mlx).unwrap();
        let weights = weights.with_adapters(&Adapters::default());
        let linear = Linear::load(&weights.at("o_proj"), 2, 2, false).unwrap();
        let _ = linear.forward(&Array::from_slice(&[1.0f32, 2.0], &[1, 2]), NO_LORA);
    }
}
