//! A tensor of an adapter, in the host's memory.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::{bf16, f16};
use mlx_rs::Array;
use safetensors::{Dtype, SafeTensors};

use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    file: Arc<(PathBuf, Vec<u8>)>,
    range: Range<usize>,
}

impl Tensor {
    /// The tensors in `bytes`, the contents of the file at `path`, sorted by name.
    pub fn all_in(path: &Path, bytes: Vec<u8>) -> Result<Vec<Self>> {
        let (header, metadata) = SafeTensors::read_metadata(&bytes)
            .map_err(|error| Error::model(format!("{} is damaged: {error}", path.display())))?;
        let start = size_of::<u64>() + header;
        let file = Arc::new((path.to_owned(), bytes));
        let mut tensors = Vec::new();
        for (name, info) in metadata.tensors() {
            let range = start + info.data_offsets.0..start + info.data_offsets.1;
            let shape = info.shape.clone();
            tensors.push(Self { name, shape, dtype: info.dtype, file: file.clone(), range });
        }
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        tensors.iter().try_for_each(Self::check)?;
        Ok(tensors)
    }

    /// Refuses NaN and infinity. A training run that diverged saves those, and must not replace an
    /// adapter that works.
    fn check(&self) -> Result<()> {
        let halves = || self.bytes().as_chunks().0.iter().map(|&bytes| u16::from_le_bytes(bytes));
        // No early exit, so that the loops are vectorised.
        let is_finite = match self.dtype {
            Dtype::F32 => self.singles().fold(true, |all, value| all & value.is_finite()),
            Dtype::BF16 => halves().fold(true, |all, bits| all & bf16::from_bits(bits).is_finite()),
            Dtype::F16 => halves().fold(true, |all, bits| all & f16::from_bits(bits).is_finite()),
            other => return Err(self.invalid(format!("has type {other}, not F32, F16 or BF16"))),
        };
        if is_finite { Ok(()) } else { Err(self.invalid("holds a value that is not finite")) }
    }

    pub fn invalid(&self, complaint: impl Display) -> Error {
        Error::model(format!("{}: tensor {} {complaint}", self.file.0.display(), self.name))
    }

    /// Checks the tensor's shape.
    pub fn expect(&self, shape: &[usize]) -> Result<&Self> {
        if self.shape == shape {
            return Ok(self);
        }
        Err(self.invalid(format!(
            "has shape {:?}, but this model and adapter_config.json imply {shape:?}",
            self.shape
        )))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.file.1[self.range.clone()]
    }

    pub fn floats(&self) -> Vec<f32> {
        let halves = self.bytes().as_chunks().0.iter();
        match self.dtype {
            Dtype::BF16 => halves.map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
            Dtype::F16 => halves.map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
            _ => self.singles().collect(),
        }
    }

    /// An MLX array in the stored type. The tensor's shape must have been checked.
    pub fn to_array(&self) -> Array {
        let shape = Vec::from_iter(self.shape.iter().map(|&size| size as i32));
        let halves = self.bytes().as_chunks().0.iter();
        match self.dtype {
            Dtype::BF16 => {
                Array::from_iter(halves.map(|&bytes| bf16::from_le_bytes(bytes)), &shape)
            }
            Dtype::F16 => Array::from_iter(halves.map(|&bytes| f16::from_le_bytes(bytes)), &shape),
            _ => Array::from_iter(self.singles(), &shape),
        }
    }

    fn singles(&self) -> impl Iterator<Item = f32> {
        self.bytes().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
    }
}
