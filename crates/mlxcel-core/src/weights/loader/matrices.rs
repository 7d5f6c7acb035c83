//! Taking a module's matrix in whatever format it is stored, and handing it to the kernels.

use std::rc::Rc;

use mlx_rs::{Array, Dtype};

use super::{Access, Weights};
use crate::Result;
use crate::backend::ops::cast;
use crate::backend::{
    Format, Kernels, Matrix, MlxKernels, Mode, Packing, Projection, RowScaled, row_scales,
};
use crate::weights::files::FLOATS;
use crate::weights::quantization::Quantization;
use crate::weights::stacks::from_mxfp4_blocks;
use crate::weights::tally::{byte_size, element_count};

#[doc(hidden)]
impl Weights {
    /// This module's small matrix in the type of activations, unpacked if it is quantised.
    pub fn table(&self, shape: &[i32]) -> Result<Array> {
        let table = self.matrix(shape)?.to_floats(self.dtype())?;
        self.read([&table])?;
        Ok(table)
    }

    /// The stack `name`, which is stored as `_blocks` and `_scales`. It is not read yet.
    pub(crate) fn mxfp4_blocks(&self, name: &str, shape: [i32; 3]) -> Result<Matrix> {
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

    /// This module's `weight`, quantised if it has `scales`. It is not read yet, so that matrices
    /// can be joined without holding the whole model twice.
    pub(crate) fn matrix(&self, shape: &[i32]) -> Result<Matrix> {
        let (leading, inputs) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        let matrix = match self.format(inputs)? {
            None => Matrix::dense(self.take_floats("weight", shape)?),
            Some((format, widths)) => {
                let [packed, grouped] = widths.map(|width| [leading, &[width]].concat());
                self.take_packed(format, &packed, &grouped)?
            }
        };
        let bytes = match self.checkpoint.quantization {
            Quantization::Fp8(_) => element_count(shape),
            Quantization::Foreign { bits, .. } => {
                element_count(shape).saturating_mul(bits as u64) / 8
            }
            _ => matrix.arrays().map(byte_size).fold(0, u64::saturating_add),
        };
        self.count(shape, bytes);
        Ok(matrix)
    }

    /// Reads `matrix` into the form that the kernels multiply.
    pub(crate) fn arrange(&self, matrix: Matrix) -> Result<Rc<dyn Projection>> {
        self.read_for(self.kernels(), matrix)
    }

    /// Reads a `matrix` of which only rows are looked up.
    pub(crate) fn keep_as_stored(&self, matrix: Matrix) -> Result<Rc<dyn Projection>> {
        self.read_for(&MlxKernels, matrix)
    }

    fn read_for(&self, kernels: &dyn Kernels, mut matrix: Matrix) -> Result<Rc<dyn Projection>> {
        let row_scales = matrix.packing.as_mut().and_then(|packing| packing.row_scales.take());
        let mut projection = match self.access {
            Access::Read => kernels.arrange(matrix)?,
            _ => Rc::new(matrix),
        };
        if let Some(scales) = row_scales {
            projection = Rc::new(RowScaled { inner: projection, scales });
        }
        self.read(projection.arrays())?;
        Ok(projection)
    }

    /// Whether this module stores a matrix, and another than `matrix`. A mere copy is let go.
    pub(crate) fn differs_from(&self, matrix: &Matrix) -> Result<bool> {
        let store = &self.checkpoint.store;
        let stored: Vec<Array> =
            ["weight", "scales", "biases"].iter().filter_map(|name| self.peek(name)).collect();
        if stored.is_empty() {
            return Ok(false);
        }
        if !stored.iter().map(Array::shape).eq(matrix.arrays().map(Array::shape)) {
            return Ok(true);
        }
        if self.access == Access::Read {
            for (own, other) in stored.iter().zip(matrix.arrays()) {
                store.queue(own.clone());
                store.read_queued()?;
                if !cast(own, other.dtype())?.eq_values(other)? {
                    return Ok(true);
                }
            }
        }
        for name in ["weight", "scales", "biases"] {
            store.discard(&self.scope.full_name(name));
        }
        Ok(false)
    }

    /// This module's format, with the widths of its values and scales.
    fn format(&self, inputs: i32) -> Result<Option<(Format, [i32; 2])>> {
        let quantization = &self.checkpoint.quantization;
        let declared = quantization.of(self.scope.path());
        if self.is_blueprint() {
            let format = declared.filter(|_| !self.hints.usually_dense);
            return Ok(format.and_then(|format| Some((format, format.widths(inputs)?))));
        }
        let Some(scales) = self.peek("scales") else {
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
                format,
            },
            _ => Packing {
                scales: self.take("scales", grouped, &[Dtype::Uint8])?,
                biases: None,
                row_scales: self.take_row_scales(format, &values)?,
                format,
            },
        };
        Ok(Matrix { values, packing: Some(packing) })
    }

    fn take_row_scales(&self, format: Format, values: &Array) -> Result<Option<Array>> {
        if format.mode != Mode::Nvfp4 || !self.has("global_scale") {
            return Ok(None);
        }
        let matrices = &values.shape()[..values.ndim() - 2];
        row_scales(&self.take("global_scale", matrices, &FLOATS)?, values).map(Some)
    }
}
