//! A digest of all that a model's answers depend on, whatever its folder is called.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread;

use blake3::Hasher;
use mlxcel_base::shards::shard_files;
use mlxcel_core::{Digest, Result};
use mlxcel_hub::OPTIONAL_CONFIGS;

use crate::load::{self, Fetched, LanguageSpec, MeasuredModel, Sources, file_digest, revision};
use crate::memory::Ledger;
use crate::{Loader, Model};

/// A tokenizer is loaded from the first of these sets of files that the folder has.
const TOKENIZER_FILES: [&[&str]; 4] =
    [&["tokenizer.json"], &["vocab.json", "merges.txt"], &["tokenizer.model"], &["tiktoken.model"]];
const ADAPTER_FILES: [&str; 3] =
    ["adapter_config.json", "adapter_model.safetensors", "adapters.safetensors"];

/// A digest of a model's files and of the settings that can change an answer. It reads every weight,
/// so it is computed on a thread of its own while the model runs.
pub struct ModelDigest(Arc<OnceLock<Result<Digest>>>);

/// Loads the model, and begins to compute its digest.
pub fn load_with_digest(loader: &Loader) -> Result<(Model, ModelDigest)> {
    let options = &loader.options;
    let fetched: Fetched<LanguageSpec> =
        load::fetch(Sources::new(options), options, &Ledger::of_process())?;
    let MeasuredModel { checkpoint, settings, .. } = fetched.spec.target.clone();
    let model = Model::start(fetched)?;
    // The variant of the CPU kernels is left out, so that a batch can resume on another processor.
    let code = (revision(&checkpoint.config), settings.kernels.name() == "mlx");
    let limits = (model.context_length(), options.max_image_tiles);
    // Batches' records store a hash of this text, so it must not change.
    let settings = format!("{:?}", (code, settings.precision, settings.kv_bits, limits));

    let adapter = options.adapter.clone();
    let outcome = Arc::new(OnceLock::new());
    let digest = ModelDigest(outcome.clone());
    thread::spawn(move || {
        _ = outcome.set(compute(&settings, &checkpoint.folder, adapter.as_deref()));
    });
    Ok((model, digest))
}

impl ModelDigest {
    /// Blocks until the digest is known.
    pub fn wait(&self) -> Result<Digest> {
        self.0.wait().clone()
    }
}

fn compute(settings: &str, folder: &Path, adapter: Option<&Path>) -> Result<Digest> {
    let mut hasher = Hasher::new();
    hasher.update(settings.as_bytes());
    let is_there = |names: &&[&str]| names.iter().all(|name| folder.join(name).exists());
    let tokenizer = TOKENIZER_FILES.into_iter().find(is_there).unwrap_or_default();
    let weights = shard_files(folder)?;
    let names = ["config.json"].iter().chain(&OPTIONAL_CONFIGS).chain(tokenizer).copied();
    add_files(&mut hasher, folder, names.chain(weights.iter().map(String::as_str)))?;
    if let Some(folder) = adapter {
        // An adapter may bring the template that it was trained with.
        add_files(&mut hasher, folder, ADAPTER_FILES.into_iter().chain(OPTIONAL_CONFIGS))?;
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
