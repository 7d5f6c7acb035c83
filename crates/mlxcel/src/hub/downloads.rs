//! The models in the download cache.

use std::fs;
use std::path::PathBuf;

use hf_hub::HFClient;
use mlxcel_core::{Error, ErrorKind, Result};
use serde::Serialize;

#[derive(Serialize)]
pub struct Downloaded {
    pub id: String,
    pub bytes: u64,
    /// False where only a config or a tokenizer was fetched.
    pub has_weights: bool,
    pub folder: PathBuf,
}

/// Every model in the cache, whichever program put it there, by id.
pub fn list_downloads() -> Result<Vec<Downloaded>> {
    let failed =
        |error| Error::new(ErrorKind::Io, format!("cannot read the download cache: {error}"));
    let cache =
        HFClient::builder().build_sync().map_err(failed)?.scan_cache().send().map_err(failed)?;
    let mut models = Vec::new();
    for repository in cache.repos.into_iter().filter(|repository| repository.repo_type == "model") {
        let mut files = repository.revisions.iter().flat_map(|revision| &revision.files);
        let has_weights = files.any(|file| file.file_name.ends_with(".safetensors"));
        models.push(Downloaded {
            id: repository.repo_id,
            bytes: repository.size_on_disk,
            has_weights,
            folder: repository.repo_path,
        });
    }
    models.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(models)
}

/// Deletes every revision of `id` from the cache, and returns the bytes that this freed.
pub fn remove_download(id: &str) -> Result<u64> {
    let model = list_downloads()?.into_iter().find(|model| model.id == id).ok_or_else(|| {
        Error::new(
            ErrorKind::NotFound,
            format!("{id} is not in the download cache; `mlxcel models list` shows what is"),
        )
    })?;
    fs::remove_dir_all(&model.folder).map_err(|error| Error::writing(&model.folder, error))?;
    Ok(model.bytes)
}
