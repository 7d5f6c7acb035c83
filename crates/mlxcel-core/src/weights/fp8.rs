//! Turns a checkpoint's 8-bit floats, which MLX cannot compute with, into wider ones.

use mlx_rs::{Array, Dtype};
use serde_json::Value;

use super::files::FLOATS;
use super::writer::{Planned, Tensors};
use crate::backend::ops::{cast, join, select_rows, split_all};
use crate::{Config, Error, Result};

/// The scales for activations and KV caches, which mlxcel does not keep in FP8.
const DROPPED: [&str; 4] = ["activation_scale", ".input_scale", ".k_scale", ".v_scale"];

/// FP8 in E4M3, with a scale for each matrix, row or block.
#[derive(Clone, Copy)]
pub(crate) struct Fp8 {
    /// The rows and columns that share a scale.
    block: Option<[i32; 2]>,
    /// Whether the routed experts are in MXFP4, as DeepSeek V4's are.
    pub has_fp4_experts: bool,
}

impl Fp8 {
    /// `None` if `settings`, the `quantization_config` of `config`, describe something else.
    pub fn read(method: &str, settings: &Config, config: &Config) -> Result<Option<Self>> {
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
        let has_fp4_experts = config.raw("expert_dtype").is_some_and(|name| name == "fp4");
        Ok(Some(Self { block, has_fp4_experts }))
    }

    pub(super) fn in_blocks(block: Option<[i32; 2]>) -> Self {
        Self { block, has_fp4_experts: false }
    }

    /// Replaces each FP8 matrix and its scales with the dequantised matrix in `dtype`. A matrix in FP4
    /// becomes a module in MLX's `mxfp4`, which has the same bits.
    pub(super) fn widen(self, tensors: &mut Tensors, dtype: Dtype) -> Result<()> {
        tensors.retain(|name, _| !DROPPED.iter().any(|ending| name.ends_with(ending)));
        let is_narrow = |name: &&String| match tensors[*name].array.dtype() {
            Dtype::Uint8 => !name.ends_with("scale") && !name.ends_with("scale_inv"),
            Dtype::Int8 => self.has_fp4_experts,
            _ => false,
        };
        for name in Vec::from_iter(tensors.keys().filter(is_narrow).cloned()) {
            let module = name.strip_suffix(".weight").unwrap_or(&name);
            // Every kind of scale multiplies.
            let scales =
                [format!("{name}_scale_inv"), format!("{name}_scale"), format!("{module}.scale")]
                    .iter()
                    .find_map(|name| tensors.remove(name))
                    .filter(|scales| {
                        scales.array.dtype() == Dtype::Uint8
                            || FLOATS.contains(&scales.array.dtype())
                    })
                    .ok_or_else(|| {
                        Error::model(format!("tensor {name} is in FP8 or FP4, but has no scales"))
                    })?;
            if tensors[&name].array.dtype() == Dtype::Int8 {
                let words = fp4_words(&name, &tensors[&name], &scales.array)?;
                tensors.insert(format!("{module}.scales"), scales);
                tensors.insert(name, words);
                continue;
            }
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
            tensors.insert(name, Planned::new(array, sources));
        }
        Ok(())
    }

    /// `codes` times `scales`, or `None` if their shapes do not agree.
    pub(super) fn dequantize(
        self,
        codes: &Array,
        scales: &Array,
        dtype: Dtype,
    ) -> Result<Option<Array>> {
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
            let scales = select_rows(&select_rows(&as_floats(&scales)?, 2, &columns)?, 1, &rows)?;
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

/// Scales in bytes are E8M0: a power of two, with the exponent bits of an `f32`.
fn as_floats(scales: &Array) -> Result<Array> {
    if scales.dtype() != Dtype::Uint8 {
        return Ok(scales.clone());
    }
    let bits = cast(scales, Dtype::Int32)?.multiply(Array::from_int(1 << 23))?;
    Ok(bits.view_dtype(Dtype::Float32)?)
}

/// MLX's packed words from `codes`, which has two weights in a byte.
fn fp4_words(name: &str, codes: &Planned, scales: &Array) -> Result<Planned> {
    match (codes.array.shape(), scales.shape(), scales.dtype()) {
        (&[rows, bytes], &[scaled_rows, groups], Dtype::Uint8)
            if rows == scaled_rows && groups > 0 && Some(bytes) == groups.checked_mul(16) =>
        {
            Ok(codes.with(codes.array.view_dtype(Dtype::Uint32)?))
        }
        _ => Err(Error::model(format!(
            "tensor {name} is in FP4, but its scales are not one E8M0 byte for every 32 weights"
        ))),
    }
}
