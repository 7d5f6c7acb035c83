//! Whether a model fits, and what its caches get.

use std::num::NonZeroUsize;
use std::path::Path;

use mlxcel_core::generate::{Limits, check_draft};
use mlxcel_core::{Error, ErrorKind, Result};

use super::{DEFAULT_BATCH_SIZE, Loader};
use crate::engine::machine::{self, Memory};
use crate::engine::{CacheClaim, Claim, Ledger, Settings, cache_pool};
use crate::model::inspect::WORKING_CONTEXT;
use crate::model::source::Located;

/// The prefix cache's default share of the memory for caches.
const PREFIX_CACHE_DIVISOR: u64 = 4;
/// Stands in for the cache of a working context, where a family does not say how large that is.
const UNSTATED_CACHE_BYTES: u64 = 256 << 20;

/// A config may name a narrower type than its files have, and a limit leaves no room for that error.
/// Files that cannot be weighed are left to the loading, which says what is wrong with them.
pub(super) fn weighed(mut model: Located, settings: &Settings) -> Located {
    if settings.memory_limit.is_some()
        && let Ok((layout, bytes)) = model.checkpoint.weigh(settings)
        && bytes > model.weight_bytes
    {
        model.layout = layout;
        model.weight_bytes = bytes;
    }
    model
}

impl Loader {
    pub(super) fn claim_with_draft(
        &self,
        target: &Located,
        draft: Option<&Located>,
        memory: Memory,
    ) -> Result<Claim> {
        self.disk.check(&target.layout)?;
        if let Some(draft) = draft {
            check_draft(&target.layout, Some(&draft.layout))?;
        }
        if self.hosts.is_some() {
            self.check_split(target, draft)?;
            // Its share is known only once the hosts have met.
            return Ok(Claim { weight_bytes: 0, caches: CacheClaim::Fixed(0) });
        }
        self.claim(target, draft.map_or(0, |draft| draft.weight_bytes), memory)
    }

    /// Refuses only what could never run. Beyond Metal's working set a model is merely slow.
    fn claim(&self, target: &Located, draft_bytes: u64, memory: Memory) -> Result<Claim> {
        let weights = target.weight_bytes.saturating_add(draft_bytes);
        let needed = weights.saturating_add(target.layout.cache_bytes(1));
        let limit = self.check_fits(&target.checkpoint.folder, needed, memory)?;
        let caches = match self.memory_limit {
            Some(limit) if !self.shares_memory_limit => CacheClaim::Fixed(limit - weights),
            common_limit => {
                let tokens = self.context_of(target);
                let working = match target.layout.cache_bytes(tokens.min(WORKING_CONTEXT)) {
                    0 => UNSTATED_CACHE_BYTES,
                    bytes => bytes,
                };
                let alone = common_limit.map_or(cache_pool(limit, weights), |all| all - weights);
                CacheClaim::Shared { at_least: working.min(alone) }
            }
        };
        Ok(Claim { weight_bytes: weights, caches })
    }

    /// Returns the limit that the model in `folder` stays within.
    pub(super) fn check_fits(&self, folder: &Path, needed: u64, memory: Memory) -> Result<u64> {
        let limit = self.memory_limit.unwrap_or(memory.total_bytes);
        if needed > limit {
            let whose = if self.memory_limit.is_some() {
                "the memory limit is"
            } else {
                "this machine has"
            };
            return Err(Error::new(
                ErrorKind::OutOfMemory,
                format!(
                    "the model in {} needs {} of memory, but {whose} {}\nchoose a smaller or \
                     quantised model, split it with --hosts, or pass a higher --memory-limit to try anyway",
                    folder.join("config.json").display(),
                    machine::describe_bytes(needed),
                    machine::describe_bytes(limit),
                ),
            ));
        }
        Ok(limit)
    }

    /// The limits of a model that has the machine to itself.
    pub(crate) fn limits(&self, target: &Located, draft_bytes: u64) -> Result<Limits> {
        let ledger = Ledger::of_process();
        let claim = self.claim(target, draft_bytes, ledger.memory)?;
        Ok(self.limits_within(ledger.budget_alone(claim)))
    }

    pub(super) fn limits_within(&self, cache_bytes: u64) -> Limits {
        Limits {
            batch_size: self.batch_size.map_or(DEFAULT_BATCH_SIZE, NonZeroUsize::get),
            cache_bytes,
            prefix_cache_bytes: self
                .prefix_cache_bytes
                .unwrap_or(cache_bytes / PREFIX_CACHE_DIVISOR),
        }
    }
}
