//! Checks a checkpoint's safetensors files before MLX reads them.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use mlx_rs::{Array, Dtype};
use mlxcel_base::shards::{NPZ_FILE, weight_files};
use safetensors::Dtype as Stored;
use safetensors::tensor::Metadata;
use serde_json::json;

use super::npz;
use super::reader::{self, Masked};
use crate::streaming::{Extent, WeightFile};
use crate::{Error, ErrorKind, Result};

pub(super) const FLOATS: [Dtype; 3] = [Dtype::Float32, Dtype::Float16, Dtype::Bfloat16];
/// The limit that the safetensors format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The stored types that MLX loads, each with the `Dtype` that it becomes. 8-bit floats become bytes.
pub(super) const TYPES: [(Stored, Dtype); 15] = [
    (Stored::F32, Dtype::Float32),
    (Stored::F16, Dtype::Float16),
    (Stored::BF16, Dtype::Bfloat16),
    (Stored::U8, Dtype::Uint8),
    (Stored::U16, Dtype::Uint16),
    (Stored::U32, Dtype::Uint32),
    (Stored::U64, Dtype::Uint64),
    (Stored::I8, Dtype::Int8),
    (Stored::I16, Dtype::Int16),
    (Stored::I32, Dtype::Int32),
    (Stored::I64, Dtype::Int64),
    (Stored::BOOL, Dtype::Bool),
    (Stored::C64, Dtype::Complex64),
    (Stored::F8_E4M3, Dtype::Uint8),
    (Stored::F8_E8M0, Dtype::Uint8),
];

/// What a checkpoint's files hold.
#[derive(Default)]
pub(super) struct Contents {
    /// Lazy arrays, whose data is still on the disk.
    pub tensors: HashMap<String, Array>,
    /// Where each of those lies.
    pub extents: HashMap<String, Extent>,
    /// The tensors whose type is not in [`TYPES`].
    pub unreadable: HashMap<String, Stored>,
}

pub(super) fn open(folder: &Path) -> Result<Contents> {
    let mut contents = Contents::default();
    for name in weight_files(folder)? {
        let path = folder.join(name);
        if path.ends_with(NPZ_FILE) {
            let (file, status) = open_file(&path)?;
            let tensors = npz::open(&path, file, status.len());
            contents.tensors.extend(tensors.map_err(|error| damaged(&path, error))?);
            continue;
        }
        let Header { file, status, length, metadata } = check(&path)?;
        let (size, shared) = (status.len(), WeightFile::new(&path, status));
        let (readable, others): (HashMap<_, _>, HashMap<_, _>) = (metadata.tensors().into_iter())
            .partition(|(_, tensor)| TYPES.iter().any(|(stored, _)| *stored == tensor.dtype));
        if let Some(name) = readable.keys().find(|name| !fits_an_array(&readable[*name].shape)) {
            return Err(damaged(&path, format!("tensor {name} has an impossible shape")));
        }
        contents.extents.extend(readable.iter().filter_map(|(name, tensor)| {
            let (_, dtype) = *TYPES.iter().find(|(stored, _)| *stored == tensor.dtype)?;
            let (start, end) = tensor.data_offsets;
            let (start, bytes) = ((8 + length + start) as u64, (end - start) as u64);
            Some((name.clone(), Extent { file: shared.clone(), start, bytes, dtype }))
        }));
        // MLX refuses a whole file for one tensor of a type that it lacks, so such tensors are
        // left out of the header that it sees.
        let masked = (!others.is_empty()).then(|| {
            let mut header = json!(readable).to_string().into_bytes();
            header.resize(length, b' ');
            Masked::replacing(&header, file, size)
        });
        let tensors = reader::open(&path, masked, readable.into_keys().collect());
        contents.tensors.extend(tensors.map_err(|error| damaged(&path, error))?);
        contents.unreadable.extend(others.into_iter().map(|(name, tensor)| (name, tensor.dtype)));
    }
    view_codes_as_words(&mut contents.tensors)?;
    Ok(contents)
}

/// Some publishers store a quantised matrix's codes as bytes, in the order of MLX's 32-bit words.
fn view_codes_as_words(tensors: &mut HashMap<String, Array>) -> Result<()> {
    let quantised = tensors.keys().filter_map(|name| name.strip_suffix(".scales"));
    for name in Vec::from_iter(quantised.map(|module| format!("{module}.weight"))) {
        if let Some(codes) = tensors.get_mut(&name)
            && codes.dtype() == Dtype::Uint8
            && codes.shape().last().is_some_and(|&bytes| bytes > 0 && bytes % 4 == 0)
        {
            *codes = codes.view_dtype(Dtype::Uint32)?;
        }
    }
    Ok(())
}

fn fits_an_array(shape: &[usize]) -> bool {
    shape.iter().all(|&size| i32::try_from(size).is_ok())
}

/// Loads tensors from the disk. Do this before computing anything from them: otherwise Metal
/// would wait for the disk inside a command buffer, and macOS ends one that takes too long.
pub(super) fn load(tensors: Vec<Array>) -> Result<()> {
    Ok(mlx_rs::transforms::eval(&tensors)?)
}

/// Replaces MLX's load error, which names no file, if a file has been damaged since `open`.
pub(super) fn explain(folder: &Path, error: Error) -> Error {
    match error.kind() {
        ErrorKind::Backend => open(folder).err().unwrap_or(error),
        _ => error,
    }
}

struct Header {
    file: File,
    status: std::fs::Metadata,
    /// The size of the JSON header in bytes.
    length: usize,
    metadata: Metadata,
}

fn open_file(path: &Path) -> Result<(File, std::fs::Metadata)> {
    let opened = File::open(path).and_then(|file| Ok((file.metadata()?, file)));
    opened.map(|(status, file)| (file, status)).map_err(|error| Error::reading(path, error))
}

/// Checks a file against its header. MLX would notice a truncated file only during an evaluation.
fn check(path: &Path) -> Result<Header> {
    let unreadable = |error| Error::reading(path, error);
    let (mut file, status) = open_file(path)?;
    let size = status.len();
    let mut start = [0; 8];
    if size < start.len() as u64 {
        return Err(damaged(path, format!("it has only {size} bytes")));
    }
    file.read_exact(&mut start).map_err(unreadable)?;
    if &start == b"version " {
        return Err(Error::model(format!(
            "{} is a Git LFS pointer, not the weights; run `git lfs pull`",
            path.display()
        )));
    }
    let header_size = u64::from_le_bytes(start);
    if header_size > MAX_HEADER_BYTES.min(size - 8) {
        return Err(damaged(path, "it does not start with a whole safetensors header"));
    }
    let mut header = vec![0; header_size as usize];
    file.read_exact(&mut header).map_err(unreadable)?;
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|error| damaged(path, error))?;
    match (8 + header_size).saturating_add(metadata.data_len() as u64) {
        expected if expected == size => Ok(Header { file, status, length: header.len(), metadata }),
        expected => {
            Err(damaged(path, format!("it has {size} bytes, but its header describes {expected}")))
        }
    }
}

fn damaged(path: &Path, reason: impl std::fmt::Display) -> Error {
    Error::model(format!("{} is damaged: {reason}; download it again", path.display()))
}
