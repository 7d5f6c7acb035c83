//! Checks a checkpoint's safetensors files before MLX reads them.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use mlx_rs::{Array, Dtype};
use safetensors::tensor::Metadata;

use super::shards::weight_files;
use crate::{Error, Result};

pub(super) const FLOATS: [Dtype; 3] = [Dtype::Float32, Dtype::Float16, Dtype::Bfloat16];
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Every tensor in `folder`, not yet read from the disk.
pub(super) fn open(folder: &Path) -> Result<HashMap<String, Array>> {
    let mut tensors = HashMap::new();
    for name in weight_files(folder)? {
        let path = folder.join(name);
        check(&path)?;
        let loaded =
            Array::load_safetensors(&path).map_err(|error| damaged(&path, Error::from(error)))?;
        tensors.extend(loaded);
    }
    Ok(tensors)
}

/// Reads tensors from the disk, which must be done before anything is computed from them. Metal
/// would wait for the disk inside a command buffer, and macOS ends one that takes too long.
pub(super) fn read(tensors: Vec<Array>) -> Result<()> {
    Ok(mlx_rs::transforms::eval(&tensors)?)
}

/// MLX trusts a header, and would find a short file only in the middle of an evaluation.
fn check(path: &Path) -> Result<()> {
    let unreadable = |error| Error::reading(path, error);
    let mut file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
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
        expected if expected == size => Ok(()),
        expected => {
            Err(damaged(path, format!("it has {size} bytes, but its header describes {expected}")))
        }
    }
}

fn damaged(path: &Path, reason: impl std::fmt::Display) -> Error {
    Error::model(format!("{} is damaged: {reason}; download it again", path.display()))
}
