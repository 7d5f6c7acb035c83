//! A digest of all that a model's answers depend on, whatever its folder is called.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread;

use blake3::Hasher;
use mlxcel_base::shards::weight_files;
use mlxcel_core::{Digest, Result};
use mlxcel_hub::SETTINGS_FILES;

use crate::engine::file_digest;

/// The first of these sets that is there is the one that a tokenizer is read from.
const TOKENIZER_FILES: [&[&str]; 3] =
    [&["tokenizer.json"], &["vocab.json", "merges.txt"], &["tokenizer.model"]];
const ADAPTER_FILES: [&str; 3] =
    ["adapter_config.json", "adapter_model.safetensors", "adapters.safetensors"];

/// It reads every weight, so it is worked out on a thread of its own while the model runs.
pub struct ModelDigest(Arc<OnceLock<Result<Digest>>>);

impl ModelDigest {
    /// `settings` describes those of the loader that can change an answer.
    pub(super) fn begin(settings: String, folder: PathBuf, adapter: Option<PathBuf>) -> Self {
        let outcome = Arc::new(OnceLock::new());
        let digest = Self(outcome.clone());
        thread::spawn(move || _ = outcome.set(compute(&settings, &folder, adapter.as_deref())));
        digest
    }

    /// Blocks until it is known.
    pub fn wait(&self) -> Result<Digest> {
        self.0.wait().clone()
    }
}

fn compute(settings: &str, folder: &Path, adapter: Option<&Path>) -> Result<Digest> {
    let mut hasher = Hasher::new();
    hasher.update(settings.as_bytes());
    let is_there = |names: &&[&str]| names.iter().all(|name| folder.join(name).exists());
    let tokenizer = TOKENIZER_FILES.into_iter().find(is_there).unwrap_or_default();
    let weights = weight_files(folder)?;
    let names = ["config.json"].iter().chain(&SETTINGS_FILES).chain(tokenizer).copied();
    add_files(&mut hasher, folder, names.chain(weights.iter().map(String::as_str)))?;
    if let Some(folder) = adapter {
        // An adapter may bring the template that it was trained with.
        add_files(&mut hasher, folder, ADAPTER_FILES.into_iter().chain(SETTINGS_FILES))?;
    }
    Ok(hasher.finalize().into())
}

fn add_files<'a>(
    hasher: &mut Hasher,
    folder: &Path,
    names: impl Iterator<Item = &'a str>,
) -> Result<()> {
    for (name, path) in names.map(|name| (name, folder.join(name))) {
        if path.exists() {
            hasher.update(name.as_bytes()).update(&file_digest(&path)?);
        }
    }
    Ok(())
}
