//! Takes one module's tensors out of a checkpoint, checking each one's shape, type and format.

use std::fmt::Display;

use mlx_rs::{Array, Dtype};

use super::checkpoint::Checkpoint;
use super::files::FLOATS;
use super::quantization::Quantization;
use super::scope::Scope;
use super::stacks::from_mxfp4_blocks;
use super::tally::{byte_size, element_count};
use super::writer::Planned;
use crate::backend::ops::cast;
use crate::backend::{Format, Hadamard, Kernels, Matrix, Mode, Packing, row_scales};
use crate::{Error, Result};

/// What taking a tensor does.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Access {
    /// Checks the tensor and queues it for loading.
    Load,
    /// Checks the tensor and leaves it on the disk.
    Verify,
    /// Makes a placeholder, since there are no files.
    Blueprint,
    /// Makes a placeholder that counts as no memory, for a module that will never run.
    Skip,
}

impl Access {
    pub fn makes_placeholders(self) -> bool {
        matches!(self, Self::Blueprint | Self::Skip)
    }
}

/// One module of a checkpoint, such as `model.layers.0.mlp.up_proj`. Its tensors are returned lazy.
pub(super) struct StoredModule<'a> {
    pub checkpoint: &'a Checkpoint,
    pub scope: &'a Scope,
    pub access: Access,
    pub kernels: &'a dyn Kernels,
    /// The type of activations.
    pub dtype: Dtype,
    /// The type that unquantised matrices are rounded to, if they are.
    pub matrix_dtype: Option<Dtype>,
    /// Whether a placeholder is unquantised, whatever the config says.
    pub usually_dense: bool,
}

impl StoredModule<'_> {
    /// The tensor `name`, left in the checkpoint.
    pub fn peek(&self, name: &str) -> Option<Array> {
        if self.access.makes_placeholders() {
            return None;
        }
        self.checkpoint.store.peek(&self.scope.full_name(name))
    }

    /// Removes the tensor `name`, which must have `shape` and one of the `allowed` types.
    pub fn take(&self, name: &str, shape: &[i32], allowed: &[Dtype]) -> Result<Array> {
        let Checkpoint { store, stored_dtype, .. } = self.checkpoint;
        let name = self.scope.full_name(name);
        let placeholder = || {
            let dtype = if allowed.contains(stored_dtype) { *stored_dtype } else { allowed[0] };
            Ok(mlx_rs::ops::zeros_dtype(shape, dtype)?)
        };
        match self.access {
            Access::Load => {
                let Planned { array, sources, .. } = store.take(&name, shape, allowed)?;
                store.queue(name, sources);
                Ok(array)
            }
            Access::Verify => Ok(store.take(&name, shape, allowed)?.array),
            Access::Blueprint => {
                let tensor: Array = placeholder()?;
                store.placeholders.borrow_mut().push((name, tensor.clone()));
                Ok(tensor)
            }
            Access::Skip => {
                store.skip(&name);
                placeholder()
            }
        }
    }

    /// Takes a float tensor, in the type that the kernels keep matrices in.
    pub fn take_floats(&self, name: &str, shape: &[i32]) -> Result<Array> {
        let stored = self.take(name, shape, &FLOATS)?;
        cast(&stored, self.kernels.weight_dtype(stored.dtype(), self.dtype))
    }

    /// Like [`Self::take_floats`], for the values of an unquantised matrix.
    pub fn take_dense(&self, name: &str, shape: &[i32]) -> Result<Array> {
        match self.matrix_dtype {
            Some(dtype) => self.kernels.cast(&self.take(name, shape, &FLOATS)?, dtype),
            None => self.take_floats(name, shape),
        }
    }

    /// Adds a tensor to the totals of parameters and bytes.
    pub fn count(&self, shape: &[i32], bytes: u64) {
        self.checkpoint.tally.add(shape, if self.access == Access::Skip { 0 } else { bytes });
    }

    pub fn invalid(&self, name: &str, complaint: impl Display) -> Error {
        self.checkpoint.store.invalid(&self.scope.full_name(name), complaint)
    }

    /// The module's `weight`, which is quantised if the module has `scales`.
    pub fn matrix(&self, shape: &[i32]) -> Result<Matrix> {
        let (leading, inputs) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        let matrix = match self.format(inputs)? {
            None => Matrix::dense(self.take_dense("weight", shape)?),
            Some((format, widths)) => {
                let [packed, grouped] = widths.map(|width| [leading, &[width]].concat());
                self.take_packed(format, &packed, &grouped)?
            }
        };
        let bytes = match self.checkpoint.quantization {
            Quantization::Fp8(_) if matrix.packing.is_none() => element_count(shape),
            Quantization::Foreign { bits, .. } => {
                element_count(shape).saturating_mul(bits as u64) / 8
            }
            _ => matrix.arrays().map(byte_size).fold(0, u64::saturating_add),
        };
        self.count(shape, bytes);
        Ok(matrix)
    }

    /// gpt-oss's stack of experts `name`, which is stored as `_blocks` and `_scales`.
    pub fn mxfp4_blocks(&self, name: &str, shape: [i32; 3]) -> Result<Matrix> {
        let [count, outputs, inputs] = shape;
        let blocks_name = format!("{name}_blocks");
        let Some([_, groups]) = Format::MXFP4.widths(inputs) else {
            return Err(self.invalid(&blocks_name, format!("cannot hold rows of {inputs} weights")));
        };
        let blocks = self.take(&blocks_name, &[count, outputs, groups, 16], &[Dtype::Uint8])?;
        let scales =
            self.take(&format!("{name}_scales"), &[count, outputs, groups], &[Dtype::Uint8])?;
        self.count(&shape, byte_size(&blocks) + byte_size(&scales));
        from_mxfp4_blocks(&blocks, scales)
    }

    /// Whether the module stores a matrix that differs from `matrix`. An equal copy is discarded.
    pub fn differs_from(&self, matrix: &Matrix) -> Result<bool> {
        let store = &self.checkpoint.store;
        let stored: Vec<Array> =
            ["weight", "scales", "biases"].iter().filter_map(|name| self.peek(name)).collect();
        if stored.is_empty() {
            return Ok(false);
        }
        if !stored.iter().map(Array::shape).eq(matrix.arrays().map(Array::shape)) {
            return Ok(true);
        }
        if self.access == Access::Load {
            for (tensor, other) in stored.iter().zip(matrix.arrays()) {
                store.load(vec![tensor.clone()])?;
                store.load_queued()?;
                if !cast(tensor, other.dtype())?.eq_values(other)? {
                    return Ok(true);
                }
            }
        }
        for name in ["weight", "scales", "biases"] {
            store.discard(&self.scope.full_name(name));
        }
        Ok(false)
    }

    /// The module's quantisation format, with the widths of its packed values and of its scales.
    fn format(&self, inputs: i32) -> Result<Option<(Format, [i32; 2])>> {
        let quantization = &self.checkpoint.quantization;
        let declared = quantization.of(self.scope.path());
        if self.access.makes_placeholders() {
            let mut format = declared.filter(|_| !self.usually_dense);
            // A vendor's group may be a whole row, which loads as the largest group that divides it.
            if matches!(quantization, Quantization::Vendor(_)) {
                format = format.and_then(|format| format.fitted_to(inputs));
            }
            return Ok(format.and_then(|format| Some((format, format.widths(inputs)?))));
        }
        let Some(scales) = self.peek("scales") else {
            if quantization.hadamard_block(self.scope.path()).is_some() {
                return Err(self.invalid("scales", "is missing"));
            }
            return Ok(None);
        };
        let values = self.peek("weight").ok_or_else(|| self.invalid("weight", "is missing"))?;

        // The shapes decide, whatever the config says of this module.
        let widths = [&values, &scales].map(|tensor| tensor.shape().last().copied().unwrap_or(0));
        for format in quantization.candidates(self.scope.path()) {
            if format.widths(inputs) == Some(widths)
                && (format.mode == Mode::Affine) == scales.dtype().is_float()
            {
                return Ok(Some((format, widths)));
            }
        }
        let declared = declared.map_or("no quantization".into(), |format| format.to_string());
        let stored = format!("shape {:?} and scales {:?}", values.shape(), scales.shape());
        let complaint =
            format!("has {stored}, but the config gives it {inputs} inputs and {declared}");
        Err(self.invalid("weight", complaint))
    }

    fn take_packed(&self, format: Format, packed: &[i32], grouped: &[i32]) -> Result<Matrix> {
        let values = self.take("weight", packed, &[Dtype::Uint32])?;
        let packing = match format.mode {
            Mode::Affine => Packing {
                scales: self.take_floats("scales", grouped)?,
                biases: Some(self.take_floats("biases", grouped)?),
                row_scales: None,
                hadamard: self.take_hadamard(grouped[grouped.len() - 1] * format.group)?,
                format,
            },
            _ => Packing {
                scales: self.take("scales", grouped, &[Dtype::Uint8])?,
                biases: None,
                row_scales: self.take_row_scales(format, &values)?,
                hadamard: None,
                format,
            },
        };
        Ok(Matrix { values, packing: Some(packing) })
    }

    fn take_hadamard(&self, inputs: i32) -> Result<Option<Hadamard>> {
        let Some(block) = self.checkpoint.quantization.hadamard_block(self.scope.path()) else {
            return Ok(None);
        };
        let stored = self.take("signs", &[inputs], &FLOATS)?;
        let signs = cast(&stored, Dtype::Float32)?;
        self.count(&[0], byte_size(&signs));
        let hadamard = Hadamard { signs, block };
        if !self.access.makes_placeholders() {
            self.checkpoint.store.load(vec![stored])?;
            if let Some(complaint) = hadamard.complaint()? {
                return Err(self.invalid("signs", complaint));
            }
        }
        Ok(Some(hadamard))
    }

    fn take_row_scales(&self, format: Format, values: &Array) -> Result<Option<Array>> {
        // No file has these. They are made from a vendor's scale for a whole matrix or for each row.
        let is_expected = self.access.makes_placeholders() && format.mode != Mode::Mxfp4;
        if matches!(self.checkpoint.quantization, Quantization::Vendor(_))
            && (is_expected || self.peek("row_scales").is_some())
        {
            let shape = [&values.shape()[..values.ndim() - 1], &[1]].concat();
            return self.take("row_scales", &shape, &[Dtype::Float32]).map(Some);
        }
        if format.mode != Mode::Nvfp4 || self.peek("global_scale").is_none() {
            return Ok(None);
        }
        let matrices = &values.shape()[..values.ndim() - 2];
        row_scales(&self.take("global_scale", matrices, &FLOATS)?, values).map(Some)
    }
}
