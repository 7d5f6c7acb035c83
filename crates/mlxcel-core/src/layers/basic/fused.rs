//! Several linear layers of one input, such as Q, K and V.

use mlx_rs::Array;

use super::{Linear, Norm, UnloadedLinear, normed};
use crate::backend::ops::split_all;
use crate::backend::{Kernels, Matrix};
use crate::lora::LoraRows;
use crate::{Result, Weights};

/// Linear layers that take the same input. They run as one multiplication if they are stored alike.
pub(crate) struct FusedLinear {
    /// All parts as one layer, if they could be joined.
    whole: Option<Linear>,
    pub parts: Vec<Linear>,
    /// The number of outputs of each part.
    sizes: Vec<i32>,
}

impl FusedLinear {
    /// Loads `parts` as one matrix if they can be joined, and separately if not.
    pub fn join(parts: impl Into<Vec<UnloadedLinear>>, weights: &Weights) -> Result<Self> {
        let parts = parts.into();
        let sizes: Vec<i32> = parts.iter().map(|part| part.matrix.lazy.outputs()).collect();
        match UnloadedLinear::joined(&parts)?.filter(|whole| is_safely_joined(&whole.matrix.lazy)) {
            Some(whole) => {
                // Frees the parts now, or they would stay in memory beside the joined copy.
                drop(parts);
                Self::split(whole.load(weights)?, sizes)
            }
            None => Self::separate(parts, weights),
        }
    }

    fn separate(parts: Vec<UnloadedLinear>, weights: &Weights) -> Result<Self> {
        let sizes = parts.iter().map(|part| part.matrix.lazy.outputs()).collect();
        let load = |mut part: UnloadedLinear| {
            // A part may be a transposed view, which every multiplication would copy.
            part.matrix.lazy = part.matrix.lazy.map(|array| Ok(array.contiguous()?))?;
            part.load(weights)
        };
        Ok(Self { whole: None, parts: parts.into_iter().map(load).collect::<Result<_>>()?, sizes })
    }

    /// For a checkpoint that stores the parts as one layer already. `sizes` are their outputs.
    pub fn split(whole: Linear, sizes: impl Into<Vec<i32>>) -> Result<Self> {
        let sizes = sizes.into();
        let mut parts = Vec::new();
        let mut start = 0;
        for size in &sizes {
            parts.push(whole.outputs(start..start + size)?);
            start += size;
        }
        Ok(Self { whole: Some(whole), parts, sizes })
    }

    /// All parts as one layer, if they could be joined.
    pub fn whole(&self) -> Option<&Linear> {
        self.whole.as_ref()
    }

    /// The output of each of the `N` parts. `project` runs one linear layer on the input.
    pub fn apply<const N: usize>(
        &self,
        project: impl Fn(&Linear) -> Result<Array>,
    ) -> Result<[Array; N]> {
        Ok(self.apply_all(project)?.try_into().expect("one output a part"))
    }

    /// The output of each of the `N` parts, for a norm or a RoPE to take.
    pub fn apply_unsliced<const N: usize>(
        &self,
        x: &Array,
        lora: &LoraRows,
        kernels: &dyn Kernels,
    ) -> Result<[Array; N]> {
        let project = |linear: &Linear| linear.forward(x, lora);
        if !kernels.avoids_slices() || x.size() == x.dim(-1) as usize {
            return self.apply(project);
        }
        let outputs = self.parts.iter().map(project).collect::<Result<Vec<_>>>()?;
        Ok(outputs.try_into().expect("one output a part"))
    }

    /// The output of each part for `norm(x)`.
    pub fn apply_normed(
        &self,
        x: &Array,
        norm: Option<&Norm>,
        lora: &LoraRows,
    ) -> Result<Vec<Array>> {
        if self.whole.is_some() {
            return self.apply_all(|whole| whole.forward_normed(x, norm, lora));
        }
        let x = normed(x, norm)?;
        self.apply_all(|part| part.forward(&x, lora))
    }

    fn apply_all(&self, project: impl Fn(&Linear) -> Result<Array>) -> Result<Vec<Array>> {
        let Some(whole) = &self.whole else {
            return self.parts.iter().map(project).collect();
        };
        split_all(&project(whole)?, -1, &self.sizes)
    }
}

/// Whether Metal can concatenate this matrix correctly. It copies each part with 32-bit indices,
/// unless that part alone is too large for them. The parts of a stack of experts interleave, so
/// their indices reach the end of the whole stack.
fn is_safely_joined(joined: &Matrix) -> bool {
    joined.values.ndim() == 2 || joined.values.size() <= i32::MAX as usize
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::backend::ffi::pending_operations;
    use crate::lora::Origin;
    use crate::{Config, KernelChoice, Precision};

    /// A blueprint's tensors are placeholders, so these stacks are never allocated.
    fn gate_and_up(config: serde_json::Value, shape: [i32; 3]) -> FusedLinear {
        let config = Config::from_value(config);
        let weights = Weights::blueprint(&config, Precision::Auto, KernelChoice::Mlx).unwrap();
        let part = |name| UnloadedLinear {
            matrix: weights.at(name).matrix(&shape).unwrap().into(),
            bias: None,
            origin: Origin::default(),
        };
        FusedLinear::join(["gate_proj", "up_proj"].map(part), &weights).unwrap()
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
        let part = UnloadedLinear {
            matrix: Matrix::dense(stack.swap_axes(1, 2).unwrap()).into(),
            bias: None,
            origin: Origin::default(),
        };
        let part = FusedLinear::separate(vec![part], &weights).unwrap().parts.remove(0);
        let values = part.weight.arrays()[0];
        values.eval().unwrap();
        assert_eq!(values.strides()[1..], [2, 1]);
    }
}
