//! Which files of a folder hold the weights.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::{Component, Path};

use crate::{Config, Error, ErrorKind, Result, speech};

/// The file of a checkpoint whose weights are not cut into shards.
pub const SINGLE_FILE: &str = "model.safetensors";
/// The file that says which shard holds each tensor.
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// The files in which mlx-whisper keeps a model's weights, the newer first.
pub const WHISPER_FILES: [&str; 2] = ["weights.safetensors", NPZ_FILE];
/// The one file of weights that is not in the safetensors format.
pub const NPZ_FILE: &str = "weights.npz";
/// Where NVIDIA's Model Optimizer states the format of the weights, when `config.json` does not.
pub const MODELOPT_FILE: &str = "hf_quant_config.json";

/// The names of the weight files in `folder`: its shards, and those of its sidecars that are there.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    let mut files = shard_files(folder)?;
    for name in sidecar_names(folder)? {
        // Some downloaders put the files of a subfolder beside the others.
        let places = [&name[..], name.rsplit('/').next().unwrap_or_default()];
        files.extend(places.into_iter().find(|name| folder.join(name).is_file()).map(String::from));
    }
    Ok(files)
}

/// The files in which OptiQ keeps a vision tower and a prediction layer, as `config.json` names them.
pub fn sidecar_names(folder: &Path) -> Result<BTreeSet<String>> {
    let config = Config::read_if_present(&folder.join("config.json"))?;
    let places = [
        (config.maybe("optiq_vision", Config::section)?, "sidecar"),
        (config.maybe("mlx_lm_extra_tensors", Config::section)?, "mtp_file"),
        (Some(config), "mtp_file"),
    ];
    let mut names = BTreeSet::new();
    for (section, key) in places {
        if let Some(section) = section
            && let Some(name) = section.optional::<String>(key)?
        {
            check_inside(&name, &section, key)?;
            names.insert(name);
        }
    }
    Ok(names)
}

/// The names of the files with the model's own weights in `folder`. An error if one is missing.
pub fn shard_files(folder: &Path) -> Result<BTreeSet<String>> {
    // As in transformers, a single file wins over an index: converted checkpoints often keep the
    // original's stale index.
    if folder.join(SINGLE_FILE).exists() {
        return Ok([SINGLE_FILE.to_owned()].into());
    }
    let of_whisper = WHISPER_FILES.into_iter().find(|name| folder.join(name).exists());
    if let Some(name) = of_whisper.filter(|_| speech::is_in(folder)) {
        return Ok([name.to_owned()].into());
    }
    let present = file_names(folder);
    let missing = if folder.join(INDEX_FILE).exists() {
        let indexed = shard_names(&folder.join(INDEX_FILE))?;
        match indexed.iter().find(|name| !folder.join(name).exists()) {
            Some(name) => name.clone(),
            None => return Ok(indexed),
        }
    } else {
        let loose: BTreeSet<_> = present.iter().filter(|name| is_weights(name)).cloned().collect();
        match loose.iter().find_map(|name| shard_count(name)) {
            Some(count) => first_gap(&present, count),
            None if loose.is_empty() => SINGLE_FILE.to_owned(),
            None => return Ok(loose),
        }
    };
    whole_shard_set(&present).ok_or_else(|| {
        let hint = foreign_weights_hint(folder);
        let message = format!("{} is missing{hint}", folder.join(missing).display());
        Error::new(ErrorKind::NotFound, message)
    })
}

/// The files that a shard index names.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let index = Config::read(index)?;
    let names: BTreeSet<String> =
        index.get::<HashMap<String, String>>("weight_map")?.into_values().collect();
    if names.is_empty() {
        return Err(index.invalid("weight_map", "is empty"));
    }
    names.iter().try_for_each(|name| check_inside(name, &index, "weight_map"))?;
    Ok(names)
}

/// Refuses a file's `name`, from the field `key` of `config`, that leads out of the model's folder.
fn check_inside(name: &str, config: &Config, key: &str) -> Result<()> {
    if Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
        return Ok(());
    }
    Err(config.invalid(key, format!("names {name}, which is outside the model's folder")))
}

/// Every `model-i-of-n.safetensors`, if `names` has them all for exactly one `n`.
pub fn whole_shard_set(names: &[String]) -> Option<BTreeSet<String>> {
    let mut sets = BTreeMap::<usize, BTreeSet<String>>::new();
    for name in names {
        if let Some(count) = shard_count(name) {
            sets.entry(count).or_default().insert(name.clone());
        }
    }
    sets.retain(|count, shards| shards.len() == *count);
    sets.pop_first().filter(|_| sets.is_empty()).map(|(_, shards)| shards)
}

/// What to add to an error about missing weights, if `folder` holds an adapter or weights in
/// another format. Otherwise empty.
pub fn foreign_weights_hint(folder: &Path) -> String {
    if let Some(hint) = adapter_hint(folder) {
        return hint.into();
    }
    let is_foreign =
        |name: &String| [".gguf", ".bin", ".pt", ".pth"].iter().any(|end| name.ends_with(end));
    file_names(folder).into_iter().find(is_foreign).map_or(String::new(), |name| {
        format!("; {name} is a GGUF or PyTorch file, and only safetensors weights are supported")
    })
}

/// What to add to an error about a missing file, if `folder` is an adapter's.
pub fn adapter_hint(folder: &Path) -> Option<&'static str> {
    folder.join("adapter_config.json").exists().then_some(
        "; this folder holds an adapter, so name its base as the model, and pass the folder with \
         --adapter-path",
    )
}

/// The file name of shard `number` of `count`. Shards are numbered from 1.
pub fn shard_name(number: usize, count: usize) -> String {
    format!("model-{number:05}-of-{count:05}.safetensors")
}

fn shard_count(name: &str) -> Option<usize> {
    let (number, count) =
        name.strip_prefix("model")?.strip_suffix(".safetensors")?.split_once("-of-")?;
    let is_numbered = number.rsplit('-').next()?.parse::<usize>().is_ok() && !name.contains('/');
    count.parse().ok().filter(|_| is_numbered)
}

fn first_gap(present: &[String], count: usize) -> String {
    let mut expected = (1..=count).map(|number| shard_name(number, count));
    expected.find(|name| !present.contains(name)).unwrap_or(INDEX_FILE.into())
}

fn is_weights(name: &str) -> bool {
    name.starts_with("model") && name.ends_with(".safetensors")
}

/// The names in `folder`, without broken symbolic links.
fn file_names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let files = entries.filter(|entry| entry.path().exists());
    files.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}
