//! Several projections of one input.

use mlx_rs::Array;

use super::{Linear, Norm, UnreadLinear, normed};
use crate::backend::Matrix;
use crate::backend::ops::split_all;
use crate::lora::LoraRows;
use crate::{Result, Weights};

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

/// Metal copies each part of a join with 32-bit indices unless that part is itself too large for
/// them. The parts of a stack interleave, so their indices reach the end of the whole.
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
