//! The models in the download cache.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use mlxcel_base::{Error, ErrorKind, Result};
use serde::Serialize;
use walkdir::WalkDir;

use crate::cache::{MODEL_PREFIX, Repository, try_lock};
use crate::{HubName, Snapshot, environment};

/// Python marks its cache-wide `blobs` folder with the version of its layout.
const SHARED_BLOBS_MARKER: (&str, &str) = (".huggingface-shared-blobs", "1\n");

/// A model in the download cache.
#[derive(Serialize)]
pub struct Downloaded {
    /// `owner/name`.
    pub id: String,
    /// The size of all its revisions on disk.
    pub bytes: u64,
    /// False if only a config or a tokenizer was downloaded.
    pub has_weights: bool,
    /// The repository's folder in the cache.
    pub folder: PathBuf,
}

/// Every model in the cache, whichever program put it there, sorted by id.
pub fn list_downloads() -> Result<Vec<Downloaded>> {
    let describe = |id: String| {
        let folder = Repository::new(&id).folder();
        let files = files_in(&folder);
        let has_weights = files.iter().any(|file| {
            file.extension().is_some_and(|extension| extension == "safetensors") && file.exists()
        });
        let blobs = [folder.join("blobs"), folder.join("snapshots")];
        let bytes = real_files(blobs.iter().flat_map(|folder| files_in(folder))).values().sum();
        Downloaded { id, bytes, has_weights, folder }
    };
    Ok(cached_ids()?.into_iter().map(describe).collect())
}

/// The id and the folder of each model whose config, tokenizer and weights are all in the cache.
pub fn whole_downloads() -> Result<Vec<(String, PathBuf)>> {
    let with_folder = |id: String| {
        let folder = Snapshot::whole_in_cache(&id)?.folder();
        let folder = std::path::absolute(folder).ok()?;
        Some((id, folder))
    };
    Ok(cached_ids()?.into_iter().filter_map(with_folder).collect())
}

/// The id of the one cached model whose name, without its owner, is `name` in any letter case.
pub fn find_download(name: &str) -> Result<Option<String>> {
    let mut ids = cached_ids()?;
    ids.retain(|id| {
        id.split_once('/').is_some_and(|(_, short_name)| short_name.eq_ignore_ascii_case(name))
    });
    if ids.len() > 1 {
        return Err(Error::input(format!("`{name}` could be {}; name one", ids.join(" or "))));
    }
    Ok(ids.pop())
}

/// Deletes every revision of a model from the cache, and returns the bytes that this freed.
pub fn remove_download(name: &str) -> Result<u64> {
    let id = match HubName::parse(name) {
        Ok(parsed) if parsed.has_default_revision() => parsed.id,
        Ok(HubName { id, .. }) => {
            return Err(Error::input(format!(
                "every revision is removed at once; name {id} alone"
            )));
        }
        Err(_) => find_download(name)?.unwrap_or(name.into()),
    };
    if !cached_ids()?.contains(&id) {
        return Err(Error::new(
            ErrorKind::NotFound,
            format!("{name} is not in the download cache; `mlxcel models list` shows what is"),
        ));
    }
    let folder = Repository::new(&id).folder();
    let files = real_files(files_in(&folder));
    fs::remove_dir_all(&folder).map_err(|error| Error::writing(&folder, error))?;
    for file in files.keys() {
        remove_if_shared_and_unused(file).map_err(|error| Error::writing(file, error))?;
    }
    Ok(files.iter().filter(|(file, _)| !file.exists()).map(|(_, bytes)| bytes).sum())
}

fn cached_ids() -> Result<Vec<String>> {
    let cache = environment::cache_folder();
    let folders = entries(&cache).map_err(|error| Error::reading(&cache, error))?;
    let id = |folder: &PathBuf| {
        Some(folder.file_name()?.to_str()?.strip_prefix(MODEL_PREFIX)?.replace("--", "/"))
    };
    let mut ids: Vec<_> = folders.iter().filter(|folder| folder.is_dir()).filter_map(id).collect();
    ids.sort();
    Ok(ids)
}

/// Python keeps large files once for the whole cache, and links each repository's blobs to them.
fn remove_if_shared_and_unused(file: &Path) -> io::Result<()> {
    let cache = environment::cache_folder().canonicalize()?;
    let (store, (marker, version)) = (cache.join("blobs"), SHARED_BLOBS_MARKER);
    let is_known_layout = fs::read_to_string(store.join(marker)).is_ok_and(|text| text == version);
    if !file.starts_with(&store) || !is_known_layout {
        return Ok(());
    }
    // A process that holds the lock is about to link to the file.
    let Some(_lock) = try_lock(&file.with_extension("lock"))? else {
        return Ok(());
    };
    let mut linked = HashSet::new();
    for repository in entries(&cache)? {
        linked.extend(real_files(entries(&repository.join("blobs"))?).into_keys());
    }
    if !linked.contains(file) {
        fs::remove_file(file)?;
        _ = fs::remove_file(file.with_extension("refs"));
    }
    Ok(())
}

/// What `folder` holds, or nothing if there is no such folder.
fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    WalkDir::new(folder).into_iter().flatten().map(walkdir::DirEntry::into_path).collect()
}

/// The size of each file that `paths` lead to. Links to one file count once.
fn real_files(paths: impl IntoIterator<Item = PathBuf>) -> HashMap<PathBuf, u64> {
    let resolve = |path: PathBuf| {
        let size = path.metadata().ok().filter(fs::Metadata::is_file)?.len();
        Some((path.canonicalize().ok()?, size))
    };
    paths.into_iter().filter_map(resolve).collect()
}
