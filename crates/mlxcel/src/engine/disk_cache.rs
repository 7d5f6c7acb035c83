//! Opens the prefix cache on disk for the networks that an engine loads.

use std::path::PathBuf;

use mlxcel_core::{DiskCache, DiskKeys, Error, Layout, Result};

use super::disk_key::{disk_key, key_name};
use super::network::{Checkpoint, Settings};

const DEFAULT_BYTES: u64 = 10_000_000_000;

#[derive(Clone, Default)]
pub(crate) struct DiskSettings {
    pub folder: Option<PathBuf>,
    pub bytes: Option<u64>,
}

impl DiskSettings {
    pub fn check(&self, layout: &Layout) -> Result<()> {
        match (&self.folder, self.bytes) {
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

    /// Runs `load`, which reads these checkpoints, and opens their cache if there is a folder.
    pub(super) fn open_around<T>(
        &self,
        target: &Checkpoint,
        draft: Option<&Checkpoint>,
        settings: &Settings,
        load: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Option<DiskCache>)> {
        let Some(folder) = &self.folder else {
            return Ok((load()?, None));
        };
        let of_draft = settings.for_draft_of(target);
        let keys = DiskKeys {
            model: disk_key(target, settings)?,
            draft: draft.map(|draft| disk_key(draft, &of_draft)).transpose()?,
        };
        let cache = DiskCache::open(folder, self.bytes.unwrap_or(DEFAULT_BYTES), keys)?;
        let loaded = load()?;
        // Otherwise the states of one set of weights would be stored as those of another.
        if key_name(target, settings)? != keys.model.name
            || draft.map(|draft| key_name(draft, &of_draft)).transpose()?
                != keys.draft.map(|key| key.name)
        {
            return Err(Error::model(
                "the model's files changed while they were read; load it again",
            ));
        }
        Ok((loaded, Some(cache)))
    }
}
