//! What a server needs to load and drop models within one budget.

pub(in crate::model) mod servable;
mod update;

use std::path::{self, Path, PathBuf};
use std::sync::{Arc, OnceLock};

use mlx_rs::memory;
use mlxcel_core::{Error, Layout, Result};

use super::{DEFAULT_BATCH_SIZE, Loader, Surveyed};
use crate::engine::{self, Claim, Ledger, Settings};
use crate::model::source::Located;
use crate::{GenerateOptions, Model};

/// Loads models with the same settings. Its memory limit covers them all together.
#[derive(Clone)]
pub struct SharedLoader {
    loader: Loader,
    ledger: Arc<Ledger>,
}

/// A model that is measured and wholly on this disk, so that loading it downloads nothing.
pub struct LocalModel {
    shared: SharedLoader,
    target: Located,
    draft: Option<Located>,
    claim: Claim,
    takes_images: OnceLock<bool>,
}

impl SharedLoader {
    /// The source of `loader` is not used.
    pub fn new(mut loader: Loader) -> Result<Self> {
        loader.apply_threads(&loader.settings()?)?;
        loader.shares_memory_limit = true;
        let ledger = loader.memory_limit.map_or_else(Ledger::of_process, Ledger::with_limit);
        Ok(Self { loader, ledger })
    }

    /// The most sequences that each model runs at once.
    pub fn batch_size(&self) -> usize {
        self.loader.batch_size.map_or(DEFAULT_BATCH_SIZE, Into::into)
    }

    /// Downloads what the cache lacks of a model, unless it could not load even alone.
    fn fetch(&self, source: &Path) -> Result<LocalModel> {
        let loader = Loader { source: source.into(), ..self.loader.clone() };
        let Surveyed { target, draft, claim } = loader.fetch(self.ledger.memory)?;
        Ok(LocalModel { shared: self.clone(), target, draft, claim, takes_images: OnceLock::new() })
    }

    /// What MLX holds now, for all models.
    pub fn memory_bytes(&self) -> u64 {
        memory::active_memory().unwrap_or(0) as u64
    }
}

impl LocalModel {
    /// The most tokens that a sequence can have.
    pub fn context_length(&self) -> usize {
        self.shared.loader.context_of(&self.target)
    }

    /// Finds what is wrong with the files, or with `options` for this tokenizer. Reads no weights.
    pub fn check(&self, options: &GenerateOptions) -> Result<()> {
        let loader = &self.shared.loader;
        options.resolve(&loader.read_tokenizer(&self.target, self.draft.as_ref())?, 1)?;
        let checkpoint = self.target.checkpoint.clone();
        let settings = loader.settings()?;
        engine::run(move || checkpoint.verify(&settings).map(drop))
    }

    /// Loads it beside the others, whether or not there is room. This blocks.
    pub fn load(&self) -> Result<Model> {
        let loader = Loader {
            source: absolute_folder(&self.target)?,
            draft: self.draft.as_ref().map(absolute_folder).transpose()?,
            ..self.shared.loader.clone()
        };
        loader.load_within(&self.shared.ledger)
    }

    /// A conversion may keep a vision model's config and drop its tower, so this looks at the tensors.
    fn takes_images(&self) -> bool {
        *self.takes_images.get_or_init(|| {
            let checkpoint = self.target.checkpoint.clone();
            let has_tower =
                |settings: Settings| engine::run(move || checkpoint.has_tower(&settings));
            self.shared.loader.settings().and_then(has_tower).unwrap_or(false)
        })
    }

    fn layout(&self) -> &Layout {
        &self.target.layout
    }
}

/// A relative folder that has gone could pass for a Hub id.
fn absolute_folder(model: &Located) -> Result<PathBuf> {
    let folder = &model.checkpoint.folder;
    let readable = folder.read_dir().and_then(|_| path::absolute(folder));
    readable.map_err(|error| Error::reading(folder, error))
}
