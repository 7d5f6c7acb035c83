//! Finds a checkpoint's safetensors files, and checks them before MLX reads them.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path};

use mlx_rs::{Array, Dtype};
use safetensors::tensor::Metadata;

use crate::{Config, Error, ErrorKind, Result};

pub(super) const SINGLE_FILE: &str = "model.safetensors";
pub(super) const INDEX_FILE: &str = "model.safetensors.index.json";
pub(super) const FLOATS: [Dtype; 3] = [Dtype::Float32, Dtype::Float16, Dtype::Bfloat16];
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Every tensor in `folder`, not yet read from the disk.
pub(super) fn open(folder: &Path) -> Result<HashMap<String, Array>> {
    let mut tensors = HashMap::new();
    for name in file_names(folder)? {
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

/// The files that a shard index names.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let index = Config::read(index)?;
    let names: BTreeSet<String> =
        index.get::<HashMap<String, String>>("weight_map")?.into_values().collect();
    match names
        .iter()
        .find(|name| !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))))
    {
        Some(name) => Err(index
            .invalid("weight_map", format!("names {name}, which is outside the model's folder"))),
        None => Ok(names),
    }
}

fn file_names(folder: &Path) -> Result<BTreeSet<String>> {
    // As in transformers, a single file wins: conversions often keep the original's stale index.
    if folder.join(SINGLE_FILE).exists() {
        return Ok([SINGLE_FILE.to_owned()].into());
    }
    if folder.join(INDEX_FILE).exists() {
        return shard_names(&folder.join(INDEX_FILE));
    }
    let entries = fs::read_dir(folder).map_err(|error| Error::reading(folder, error))?;
    let names: Vec<String> =
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    let shards: BTreeSet<String> = names
        .iter()
        .filter(|name| name.starts_with("model") && name.ends_with(".safetensors"))
        .cloned()
        .collect();
    if !shards.is_empty() {
        return Ok(shards);
    }
    let message = format!(
        "{} is missing{}",
        folder.join(SINGLE_FILE).display(),
        foreign_weights_hint(folder)
    );
    Err(Error::new(ErrorKind::NotFound, message))
}

/// The end of a message about a missing file, if `folder` holds weights of another kind.
pub fn foreign_weights_hint(folder: &Path) -> String {
    let mut names = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let foreign =
        names.find(|name| [".gguf", ".bin", ".pt", ".pth"].iter().any(|end| name.ends_with(end)));
    foreign.map_or(String::new(), |name| {
        format!("; {name} is a GGUF or PyTorch file, and only safetensors weights are supported")
    })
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
