//! Opens the prefix cache on disk, under a key that only the same network can match.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use blake3::Hasher;
use mlxcel_base::shards::weight_files;
use mlxcel_core::backend::{Device, device};
use mlxcel_core::{
    Config, Digest, DiskCache, DiskKey, DiskKeys, Error, Layout, Precision, Result, Weights,
};
use mlxcel_vision::VisionLanguageModel;
use serde_json::Value;

use super::checkpoint::Checkpoint;
use super::file_digest::file_digest;
use super::options::{LoadOptions, NetworkSettings};
use super::revision::revision;

const DEFAULT_BYTES: u64 = 10_000_000_000;
/// These files say how images are processed, which changes the states of a prompt with images.
const CONFIG_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
/// A larger file is hashed only once. After the load, its times show whether it has changed.
const MAX_HASHED_BYTES: u64 = 64 << 20;

/// Refuses options for the cache that contradict each other or the model.
pub(super) fn check_disk_cache(options: &LoadOptions, layout: &Layout) -> Result<()> {
    match (&options.prefix_cache_dir, options.prefix_cache_dir_bytes) {
        (Some(_), _) if layout.diffusion().is_some() => Err(Error::input(
            "a diffusion model has no prefixes to keep on disk; drop --prefix-cache-dir",
        )),
        (None, Some(_)) => {
            Err(Error::input("a size for the prefix cache on disk is set, but no folder"))
        }
        (_, Some(0)) => Err(Error::input(
            "the size of the prefix cache on disk is 0; to keep nothing, name no folder",
        )),
        _ => Ok(()),
    }
}

/// Runs `load`, which loads `target` and `draft`, and opens their cache if `options` name a folder.
pub(crate) fn load_with_disk_cache<T>(
    options: &LoadOptions,
    target: (&Checkpoint, &NetworkSettings),
    draft: Option<(&Checkpoint, &NetworkSettings)>,
    load: impl FnOnce() -> Result<T>,
) -> Result<(T, Option<DiskCache>)> {
    let Some(folder) = &options.prefix_cache_dir else {
        return Ok((load()?, None));
    };
    let key = |(checkpoint, settings)| disk_key(checkpoint, settings);
    let keys = DiskKeys { model: key(target)?, draft: draft.map(key).transpose()? };
    let bytes = options.prefix_cache_dir_bytes.unwrap_or(DEFAULT_BYTES);
    let cache = DiskCache::open(folder, bytes, keys)?;
    let loaded = load()?;
    // If the files changed meanwhile, the states of the new weights would go under the old key.
    let name = |(checkpoint, settings)| key_name(checkpoint, settings);
    if name(target)? != keys.model.name
        || draft.map(name).transpose()? != keys.draft.map(|key| key.name)
    {
        return Err(Error::model("the model's files changed while they were read; load it again"));
    }
    Ok((loaded, Some(cache)))
}

/// Whether the folder that `options` name has prefixes of a network with these `settings`.
pub(super) fn has_prefixes(
    options: &LoadOptions,
    checkpoint: &Checkpoint,
    settings: &NetworkSettings,
) -> bool {
    options.prefix_cache_dir.as_ref().is_some_and(|folder| {
        key_name(checkpoint, settings).is_ok_and(|name| DiskCache::has_entries(folder, &name))
    })
}

/// The key of a network's entries: a digest of everything that its states depend on.
fn disk_key(checkpoint: &Checkpoint, settings: &NetworkSettings) -> Result<DiskKey> {
    let name = key_name(checkpoint, settings)?;
    // Large files are hashed too, because a time stamp misses a write through a memory map, and
    // some file systems give all files the same time.
    let mut weights: Option<Hasher> = None;
    let drafter = Checkpoint::of_drafter(settings);
    for Checkpoint { folder, .. } in [checkpoint].into_iter().chain(&drafter) {
        for file in weight_files(folder)? {
            let path = folder.join(file);
            if fs::metadata(&path).is_ok_and(|file| file.len() > MAX_HASHED_BYTES) {
                weights.get_or_insert_default().update(&file_digest(&path)?);
            }
        }
    }
    Ok(DiskKey { name, weights: weights.map(|hasher| hasher.finalize().into()) })
}

/// See [`DiskKey::name`].
fn key_name(checkpoint: &Checkpoint, settings: &NetworkSettings) -> Result<Digest> {
    let mut hasher = Hasher::new();
    hasher.update(describe(&checkpoint.config, settings).as_bytes());
    for rounding in roundings(checkpoint, settings)? {
        hasher.update(rounding.as_bytes());
    }
    let drafter = Checkpoint::of_drafter(settings);
    for Checkpoint { folder, config } in [checkpoint].into_iter().chain(&drafter) {
        // The parsed config and not its file, since a trainer's new weights may come without one.
        hasher.update(Value::from(config.fields().clone()).to_string().as_bytes());
        let configs = CONFIG_FILES.into_iter().filter(|name| folder.join(name).exists());
        for name in configs.map(String::from).chain(weight_files(folder)?) {
            hasher.update(name.as_bytes());
            hasher.update(&identify(&folder.join(name))?);
        }
    }
    // `revision` cannot tell when an application's own family has changed, but its binary can.
    if !settings.families.is_empty() {
        let program = std::env::current_exe();
        let program = program.map_err(|error| Error::reading(Path::new("this program"), error))?;
        hasher.update(&identify(&program)?);
    }
    Ok(hasher.finalize().into())
}

/// How the kernels round for this checkpoint, where the settings alone do not tell. A network that does
/// none of these adds nothing to its key, so the entries of releases that never did still serve it.
fn roundings(checkpoint: &Checkpoint, settings: &NetworkSettings) -> Result<Vec<&'static str>> {
    let Checkpoint { folder, config } = checkpoint;
    let weights = Weights::open(folder, config, settings.precision, settings.kernels)?;
    let in_cache = settings.kv_bits.is_none() && weights.kv_dtype() != weights.dtype();
    let in_tower = weights.rounds_in_tower() && VisionLanguageModel::has_tower(config, &weights);
    let all =
        [(in_cache, "KV cache"), (in_tower, "tower"), (weights.widens_linear_layers(), "f32")];
    Ok(all.into_iter().filter_map(|(holds, name)| holds.then_some(name)).collect())
}

fn describe(config: &Config, settings: &NetworkSettings) -> String {
    // Every field is named, so that a new one cannot be forgotten.
    let NetworkSettings {
        precision,
        kernels,
        kv_bits,
        loads_prediction_layers,
        target,
        // Its files are a part of the key.
        drafter: _,
        context_length: _,
        memory_limit: _,
        wires_weights: _,
        is_for_conversion: _,
        families: _,
        stage: _,
    } = settings;
    let uses_tf32 =
        Device::CURRENT.is_metal() && *precision == Precision::F32 && device::allows_tf32();
    let code = (revision(config), kernels.name(), Device::CURRENT.is_metal(), uses_tf32);
    format!("{:?}", (code, precision, kv_bits, loads_prediction_layers, target.is_some()))
}

/// A digest of a small file's content, or of a large file's identity and times.
fn identify(path: &Path) -> Result<Digest> {
    let mut hasher = Hasher::new();
    let mut read = || -> io::Result<()> {
        let file = fs::metadata(path)?;
        if file.len() <= MAX_HASHED_BYTES {
            hasher.update_reader(File::open(path)?)?;
        } else {
            // Unlike `mtime`, `ctime` cannot be set back.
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
