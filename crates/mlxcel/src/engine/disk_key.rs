//! The key of a network's entries in the prefix cache on disk: all that its states depend on.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use blake3::Hasher;
use mlxcel_base::shards::weight_files;
use mlxcel_core::backend::{Device, device};
use mlxcel_core::{Config, Digest, DiskKey, Error, Precision, Result};
use serde_json::Value;

use super::file_digest::file_digest;
use super::network::{Checkpoint, Settings};
use super::revision::revision;

/// These say how pixels reach the model. What it sees of an image is in that image's digest.
const CONFIG_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
/// A larger file is read only once, and not again to see that it has stayed the same.
const MAX_HASHED_BYTES: u64 = 64 << 20;

pub(super) fn disk_key(checkpoint: &Checkpoint, settings: &Settings) -> Result<DiskKey> {
    let name = key_name(checkpoint, settings)?;
    // Times miss a write through a mapping, and some file systems give all files the same.
    let mut weights: Option<Hasher> = None;
    for file in weight_files(&checkpoint.folder)? {
        let path = checkpoint.folder.join(file);
        if fs::metadata(&path).is_ok_and(|own| own.len() > MAX_HASHED_BYTES) {
            weights.get_or_insert_default().update(&file_digest(&path)?);
        }
    }
    Ok(DiskKey { name, weights: weights.map(|hasher| hasher.finalize().into()) })
}

/// See [`DiskKey::name`].
pub(super) fn key_name(checkpoint: &Checkpoint, settings: &Settings) -> Result<Digest> {
    let mut hasher = Hasher::new();
    hasher.update(describe(&checkpoint.config, settings).as_bytes());
    // Not its file, as new weights may come without one.
    hasher.update(Value::from(checkpoint.config.fields().clone()).to_string().as_bytes());
    let folder = &checkpoint.folder;
    let configs = CONFIG_FILES.into_iter().filter(|name| folder.join(name).exists());
    for name in configs.map(String::from).chain(weight_files(folder)?) {
        hasher.update(name.as_bytes());
        hasher.update(&identify(&folder.join(name))?);
    }
    // Our revisions do not tell when an embedder's family has changed.
    if !settings.families.is_empty() {
        let program = std::env::current_exe();
        let program = program.map_err(|error| Error::reading(Path::new("this program"), error))?;
        hasher.update(&identify(&program)?);
    }
    Ok(hasher.finalize().into())
}

fn describe(config: &Config, settings: &Settings) -> String {
    // Every field is named, so that a new one cannot be forgotten.
    let Settings {
        precision,
        kernels,
        kv_bits,
        loads_prediction_layers,
        target,
        context_length: _,
        memory_limit: _,
        wires_weights: _,
        accepts_fp8: _,
        families: _,
        stage: _,
    } = settings;
    let rounds_products =
        Device::CURRENT.is_metal() && *precision == Precision::F32 && device::allows_tf32();
    let code = (revision(config), kernels.name(), Device::CURRENT.is_metal(), rounds_products);
    format!("{:?}", (code, precision, kv_bits, loads_prediction_layers, target.is_some()))
}

fn identify(path: &Path) -> Result<Digest> {
    let mut hasher = Hasher::new();
    let mut read = || -> io::Result<()> {
        let file = fs::metadata(path)?;
        if file.len() <= MAX_HASHED_BYTES {
            hasher.update_reader(File::open(path)?)?;
        } else {
            // No program can set back the time of the last change.
            let times = [file.ctime(), file.ctime_nsec(), file.mtime(), file.mtime_nsec()];
            hasher.update(format!("{:?}", (file.ino(), file.len(), times)).as_bytes());
        }
        Ok(())
    };
    read().map_err(|error| Error::reading(path, error))?;
    Ok(hasher.finalize().into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_large_file_that_is_rewritten_with_its_size_and_time_is_another() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(MAX_HASHED_BYTES + 1).unwrap();
        let before = identify(file.path()).unwrap();
        assert_eq!(identify(file.path()).unwrap(), before);

        let stamp = file.as_file().metadata().unwrap();
        // Longer than a tick of the file system's clock.
        std::thread::sleep(std::time::Duration::from_millis(50));
        file.as_file().write_all_at(&[1], 1000).unwrap();
        file.as_file().set_modified(stamp.modified().unwrap()).unwrap();
        assert_ne!(identify(file.path()).unwrap(), before);
    }
}
