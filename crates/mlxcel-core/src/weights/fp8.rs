//! Turns a checkpoint's 8-bit floats, which MLX cannot compute with, into wider ones.

use mlx_rs::{Array, Dtype};
use serde_json::Value;

use super::files::FLOATS;
use super::writer::{Planned, Tensors};
use crate::backend::ops::{cast, join, select_rows, split_all};
use crate::{Config, Error, Result};

/// The suffixes that turn a weight's name into its scales' name. Both kinds of scale multiply.
const SCALES: [&str; 2] = ["_scale_inv", "_scale"];
/// The scales for activations and KV caches, which mlxcel does not keep in FP8.
const DROPPED: [&str; 4] = ["activation_scale", ".input_scale", ".k_scale", ".v_scale"];

/// FP8 in E4M3, with a scale for each matrix, row or block.
#[derive(Clone, Copy)]
pub(crate) struct Fp8 {
    /// The rows and columns that share a scale.
    block: Option<[i32; 2]>,
}

impl Fp8 {
    /// `None` if `settings`, a `quantization_config`, describe something else.
    pub fn read(method: &str, settings: &Config) -> Result<Option<Self>> {
        const BLOCK: &str = "weight_block_size";
        let says = |key: &str, value: &str| settings.raw(key).is_some_and(|found| found == value);
        let block = match method {
            "fp8" => settings.optional(BLOCK)?,
            "compressed-tensors" if says("format", "float-quantized") => {
                let groups = settings.raw("config_groups").and_then(Value::as_object);
                groups.into_iter().flatten().find_map(|(_, group)| {
                    serde_json::from_value(group["weights"]["block_structure"].clone()).ok()
                })
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { block }))
    }

    /// Replaces each matrix and its scales with the dequantised matrix in `dtype`.
    pub(super) fn widen(self, tensors: &mut Tensors, dtype: Dtype) -> Result<()> {
        tensors.retain(|name, _| !DROPPED.iter().any(|ending| name.ends_with(ending)));
        let is_narrow = |name: &&String| tensors[*name].array.dtype() == Dtype::Uint8;
        for name in Vec::from_iter(tensors.keys().filter(is_narrow).cloned()) {
            let scales =
                SCALES.iter().find_map(|ending| tensors.remove(&format!("{name}{ending}")));
            let scales = scales
                .filter(|scales| FLOATS.contains(&scales.array.dtype()))
                .ok_or_else(|| {
                    Error::model(format!("tensor {name} is in FP8, but has no scales in floats"))
                })?;
            let codes = &tensors[&name];
            let array = self.dequantize(&codes.array, &scales.array, dtype)?.ok_or_else(|| {
                Error::model(format!(
                    "tensor {name} has shape {:?}, which scales of shape {:?} do not cover in the \
                     blocks that quantization_config gives",
                    codes.array.shape(),
                    scales.array.shape()
                ))
            })?;
            let sources = [&codes.sources[..], &scales.sources].concat();
            tensors.insert(name, Planned { array, sources });
        }
        Ok(())
    }

    /// `codes` times `scales`, or `None` if their shapes do not agree.
    fn dequantize(self, codes: &Array, scales: &Array, dtype: Dtype) -> Result<Option<Array>> {
        if codes.ndim() < 2 || codes.size() == 0 {
            return Ok(None);
        }
        let (stack, sizes) = codes.shape().split_at(codes.ndim() - 2);
        let count: i32 = stack.iter().fold(1, |count, &size| count.saturating_mul(size));
        let grid = match *scales.shape() {
            _ if scales.size() == count as usize => [1, 1],
            [ref leading @ .., rows, columns] if leading == stack => [rows, columns],
            _ => return Ok(None),
        };
        let scale_indices = [0, 1].map(|axis| self.scale_indices(axis, sizes[axis], grid[axis]));
        let [Some(rows), Some(columns)] = scale_indices else {
            return Ok(None);
        };

        // A matrix at a time, since a whole stack may not fit in `f32`.
        let matrices = |all: &Array, [rows, columns]: [i32; 2]| {
            split_all(&all.reshape(&[count, rows, columns])?, 0, &vec![1; count as usize])
        };
        let mut widened = Vec::new();
        for (codes, scales) in
            matrices(codes, [sizes[0], sizes[1]])?.iter().zip(matrices(scales, grid)?)
        {
            let scales = select_rows(&select_rows(&scales, 2, &columns)?, 1, &rows)?;
            widened.push(cast(&codes.from_fp8(Dtype::Float32)?.multiply(scales)?, dtype)?);
        }
        Ok(Some(join(&widened, 0)?.reshape(codes.shape())?))
    }

    /// The index of each weight's scale along `axis`, for `size` weights and `scales` scales.
    /// The last block may be short.
    fn scale_indices(self, axis: usize, size: i32, scales: i32) -> Option<Vec<i32>> {
        let mut blocks = [size, 1].into_iter().chain(self.block.map(|block| block[axis]));
        let block = blocks.find(|&block| block > 0 && (size - 1) / block + 1 == scales)?;
        Some((0..size).map(|index| index / block).collect())
    }
}
