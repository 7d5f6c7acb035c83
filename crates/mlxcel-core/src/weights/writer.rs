//! Writes safetensors files a tensor at a time: lazy arrays know their sizes before they exist.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use mlx_rs::{Array, Dtype};
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, json};

use super::files::{INDEX_FILE, SINGLE_FILE};
use crate::{Error, Result};

/// As in mlx-lm.
const SHARD_BYTES: usize = 5 << 30;

/// `format` says whose layout the tensors have: `mlx` or `pt`.
pub(super) fn write(folder: &Path, tensors: Vec<(String, Array)>, format: &str) -> Result<()> {
    let (mut shards, mut filled, mut total) = (vec![Vec::new()], 0, 0);
    for (name, tensor) in tensors {
        if filled > 0 && filled + tensor.nbytes() > SHARD_BYTES {
            shards.push(Vec::new());
            filled = 0;
        }
        (filled, total) = (filled + tensor.nbytes(), total + tensor.nbytes());
        shards.last_mut().expect("there is always a shard").push((name, tensor));
    }
    let (count, mut weight_map) = (shards.len(), Map::new());
    for (number, shard) in (1..).zip(shards) {
        let file = if count == 1 {
            SINGLE_FILE.into()
        } else {
            format!("model-{number:05}-of-{count:05}.safetensors")
        };
        weight_map.extend(shard.iter().map(|(name, _)| (name.clone(), file.clone().into())));
        write_shard(&folder.join(file), shard, format)?;
    }
    let (path, index) = (
        folder.join(INDEX_FILE),
        json!({"metadata": {"total_size": total}, "weight_map": weight_map}),
    );
    fs::write(&path, format!("{index:#}\n")).map_err(|error| Error::writing(&path, error))
}

fn write_shard(path: &Path, tensors: Vec<(String, Array)>, format: &str) -> Result<()> {
    let failed = |error| Error::writing(path, error);
    let (mut descriptions, mut end) = (Vec::new(), 0);
    for (name, tensor) in &tensors {
        let shape = tensor.shape().iter().map(|&size| size as usize).collect();
        let data_offsets = (end, end + tensor.nbytes());
        descriptions.push((
            name.clone(),
            TensorInfo { dtype: stored_type(name, tensor.dtype())?, shape, data_offsets },
        ));
        end = data_offsets.1;
    }
    let metadata = Metadata::new(Some([("format".into(), format.into())].into()), descriptions)
        .map_err(Error::model)?;
    let mut header = serde_json::to_vec(&metadata).map_err(Error::model)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = File::create(path).map_err(failed)?;
    file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())
        .map_err(failed)?;
    for (_, tensor) in tensors.into_iter().filter(|(_, tensor)| tensor.size() > 0) {
        // Rows, since an axis cannot count the bytes of a large tensor.
        let rows =
            tensor.reshape(&[-1, tensor.shape().last().copied().unwrap_or(1)])?.contiguous()?;
        let bytes = rows.view_dtype(Dtype::Uint8)?;
        bytes.eval()?;
        file.write_all(bytes.try_as_slice::<u8>().map_err(Error::model)?).map_err(failed)?;
    }
    file.sync_all().map_err(failed)
}

fn stored_type(name: &str, dtype: Dtype) -> Result<safetensors::Dtype> {
    use safetensors::Dtype as Stored;
    Ok(match dtype {
        Dtype::Float32 => Stored::F32,
        Dtype::Float16 => Stored::F16,
        Dtype::Bfloat16 => Stored::BF16,
        Dtype::Uint8 => Stored::U8,
        Dtype::Uint32 => Stored::U32,
        Dtype::Int32 => Stored::I32,
        Dtype::Int64 => Stored::I64,
        Dtype::Bool => Stored::BOOL,
        _ => {
            return Err(Error::model(format!(
                "tensor {name} has type {dtype:?}, which cannot be converted"
            )));
        }
    })
}
