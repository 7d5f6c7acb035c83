//! Writes safetensors files a tensor at a time: lazy arrays know their sizes before they exist.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use mlx_rs::{Array, Dtype};
use mlxcel_base::shards::{INDEX_FILE, SINGLE_FILE, shard_name};
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, json};

use super::files;
use crate::backend::Format;
use crate::{Error, Result};

/// The largest shard, as in mlx-lm.
const SHARD_BYTES: usize = 5 << 30;

/// A tensor that has not been computed yet.
#[derive(Clone)]
pub(super) struct Planned {
    pub array: Array,
    /// The stored tensors that it is computed from.
    pub sources: Vec<Array>,
    /// The format of its module, if that is quantised and the config does not say how.
    pub format: Option<Format>,
}

impl Planned {
    pub fn new(array: Array, sources: Vec<Array>) -> Self {
        Self { array, sources, format: None }
    }

    pub fn all_stored(tensors: HashMap<String, Array>) -> Tensors {
        let stored = |array: Array| Self::new(array.clone(), vec![array]);
        tensors.into_iter().map(|(name, array)| (name, stored(array))).collect()
    }

    /// Another tensor from the same sources.
    pub fn with(&self, array: Array) -> Self {
        Self { array, ..self.clone() }
    }

    /// Loads the sources from the disk, and returns the tensor, which is still lazy.
    pub fn load_sources(self) -> Result<Array> {
        files::load(self.sources)?;
        Ok(self.array)
    }
}

pub(super) type Tensors = BTreeMap<String, Planned>;
pub(super) type Named = Vec<(String, Planned)>;

/// `format` says whose layout the tensors have: `mlx` or `pt`.
pub(super) fn write(folder: &Path, tensors: Named, format: &str) -> Result<()> {
    let total: usize = tensors.iter().map(|(_, tensor)| tensor.array.nbytes()).sum();
    let shards = into_shards(tensors);
    let count = shards.len();
    let mut weight_map = Map::new();
    for (number, shard) in (1..).zip(shards) {
        let file = if count == 1 { SINGLE_FILE.into() } else { shard_name(number, count) };
        weight_map.extend(shard.iter().map(|(name, _)| (name.clone(), file.clone().into())));
        write_shard(&folder.join(file), shard, format)?;
    }
    let path = folder.join(INDEX_FILE);
    let index = json!({"metadata": {"total_size": total}, "weight_map": weight_map});
    fs::write(&path, format!("{index:#}\n")).map_err(|error| Error::writing(&path, error))
}

fn into_shards(tensors: Named) -> Vec<Named> {
    let mut shards = Vec::new();
    let mut shard = Vec::new();
    let mut filled = 0;
    for (name, tensor) in tensors {
        let bytes = tensor.array.nbytes();
        if filled > 0 && filled + bytes > SHARD_BYTES {
            shards.push(std::mem::take(&mut shard));
            filled = 0;
        }
        filled += bytes;
        shard.push((name, tensor));
    }
    shards.push(shard);
    shards
}

fn write_shard(path: &Path, tensors: Named, format: &str) -> Result<()> {
    let failed = |error| Error::writing(path, error);
    let header = header(&tensors, format)?;
    let mut file = File::create(path).map_err(failed)?;
    file.write_all(&header).map_err(failed)?;
    for (_, tensor) in tensors.into_iter().filter(|(_, tensor)| tensor.array.size() > 0) {
        let tensor = tensor.load_sources()?;
        // Kept as rows, since a large tensor has more bytes than one axis can hold.
        let rows =
            tensor.reshape(&[-1, tensor.shape().last().copied().unwrap_or(1)])?.contiguous()?;
        let bytes = rows.view_dtype(Dtype::Uint8)?;
        bytes.eval()?;
        file.write_all(bytes.try_as_slice::<u8>().map_err(Error::model)?).map_err(failed)?;
    }
    file.sync_all().map_err(failed)
}

/// The safetensors header: its length, and each tensor's name, type, shape and offsets.
fn header(tensors: &Named, format: &str) -> Result<Vec<u8>> {
    let mut descriptions = Vec::new();
    let mut end = 0;
    for (name, Planned { array, .. }) in tensors {
        let dtype = stored_type(name, array.dtype())?;
        let shape = array.shape().iter().map(|&size| size as usize).collect();
        let data_offsets = (end, end + array.nbytes());
        descriptions.push((name.clone(), TensorInfo { dtype, shape, data_offsets }));
        end = data_offsets.1;
    }
    let metadata = Metadata::new(Some([("format".into(), format.into())].into()), descriptions)
        .map_err(Error::model)?;
    let mut json = serde_json::to_vec(&metadata).map_err(Error::model)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
}

fn stored_type(name: &str, dtype: Dtype) -> Result<safetensors::Dtype> {
    let stored =
        files::TYPES.iter().find(|(_, loaded)| *loaded == dtype).map(|(stored, _)| *stored);
    stored.ok_or_else(|| {
        Error::model(format!("tensor {name} has type {dtype:?}, which cannot be converted"))
    })
}
