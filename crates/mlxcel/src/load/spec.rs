//! The steps that come before a model's thread: measuring, claiming memory and downloading.

use std::path::Path;
use std::sync::Arc;

use mlxcel_base::describe_bytes;
use mlxcel_core::{Error, ErrorKind, Result, Streaming};
use mlxcel_hub::Part;

use super::kind::ModelKind;
use super::options::LoadOptions;
use super::source::Sources;
use super::streaming::Footprint;
use crate::memory::{CacheClaim, Claim, Ledger, Memory, cache_pool};

/// The tokens that a loaded model always has memory for, and that `inspect` leaves room for.
pub(crate) const WORKING_CONTEXT: usize = 4096;

/// What is known of a model before its weights are downloaded. Each kind of model has one.
pub(crate) trait ModelSpec {
    /// Reads the configs, and builds the network from placeholders. Refuses a model that cannot load.
    fn measure(sources: &mut Sources, options: &LoadOptions) -> Result<Self>
    where
        Self: Sized;

    /// Downloads what the model's own files show that it needs of other repositories.
    fn fetch_more(&mut self, _sources: &Sources) -> Result<()> {
        Ok(())
    }

    /// Corrects the measurement once the weights' files are on this disk.
    fn remeasure(&mut self, _options: &LoadOptions, _memory: Memory) {}

    fn kind(&self) -> ModelKind;

    /// The most tokens that a sequence or a text can have.
    fn context_length(&self) -> usize;

    fn memory_need(&self) -> MemoryNeed<'_>;

    /// The KV cache of a sequence of `tokens`. It is 0 for a model that keeps none.
    fn cache_bytes(&self, _tokens: usize) -> u64 {
        0
    }
}

pub(crate) struct MemoryNeed<'a> {
    /// Names the model in an error.
    pub folder: &'a Path,
    pub footprint: Footprint<'a>,
    /// Whether those figures include activations, so that no memory need be held back for them.
    pub includes_activations: bool,
}

/// A model that is measured and wholly on this disk, with what it needs to be started.
#[derive(Clone)]
pub(crate) struct Fetched<S> {
    pub spec: S,
    pub options: LoadOptions,
    pub claim: Claim,
    /// Where the claim is entered when the model starts.
    pub ledger: Arc<Ledger>,
}

/// Downloads what the cache lacks of a model, unless its config shows that it could not load.
pub(crate) fn fetch<S: ModelSpec>(
    mut sources: Sources,
    options: &LoadOptions,
    ledger: &Arc<Ledger>,
) -> Result<Fetched<S>> {
    let mut spec = sources.check_and_fetch(&Part::ALL, |sources| {
        let spec = S::measure(sources, options)?;
        claim(&spec, options, ledger.memory)?;
        options.apply_threads()?;
        Ok(spec)
    })?;
    spec.fetch_more(&sources)?;
    spec.remeasure(options, ledger.memory);
    let claim = claim(&spec, options, ledger.memory)?;
    Ok(Fetched { spec, options: options.clone(), claim, ledger: ledger.clone() })
}

/// The memory that a model asks for, with the weights that must stay on the disk for it to fit.
pub(crate) fn claim(spec: &impl ModelSpec, options: &LoadOptions, memory: Memory) -> Result<Claim> {
    if options.hosts.is_some() && spec.kind() == ModelKind::Language {
        // This host's part is known only once the hosts have connected; see `split`.
        return Ok(Claim::resident(0, CacheClaim::Fixed(0)));
    }
    let MemoryNeed { folder, footprint, includes_activations } = spec.memory_need();
    let limit = options.memory_limit.unwrap_or(memory.total_bytes);
    let streaming = match options.memory_limit {
        Some(limit) => footprint.fit_limit(limit),
        None => footprint.fit_machine(memory),
    };
    let streaming = streaming.ok_or_else(|| too_large(folder, &footprint, options, limit))?;
    let (weight_bytes, working_bytes) =
        (footprint.resident_bytes(&streaming), footprint.working_bytes);
    let left = limit - weight_bytes;
    let caches = match options.memory_limit {
        Some(_) if !options.is_shared => CacheClaim::Fixed(left),
        None if !includes_activations => {
            CacheClaim::Shared { at_least: working_bytes.min(cache_pool(limit, weight_bytes)) }
        }
        _ => CacheClaim::Shared { at_least: working_bytes.min(left) },
    };
    Ok(Claim { weight_bytes, caches, streaming })
}

fn too_large(folder: &Path, footprint: &Footprint, options: &LoadOptions, limit: u64) -> Error {
    let least = footprint.least_bytes();
    let (needed, advice) = if least <= limit {
        let advice = format!(
            "under a quarter of its experts fit; to read the rest from the disk, slowly, pass a \
             --memory-limit above {}",
            describe_bytes(least)
        );
        (footprint.resident_bytes(&Streaming::default()), advice)
    } else {
        let advice = "choose a smaller or quantised model, split it with --hosts, or pass a higher \
                      --memory-limit to try anyway";
        (least, advice.into())
    };
    let whose =
        if options.memory_limit.is_some() { "the memory limit is" } else { "this machine has" };
    let message = format!(
        "the model in {} needs {} of memory, but {whose} {}\n{advice}",
        folder.join("config.json").display(),
        describe_bytes(needed),
        describe_bytes(limit),
    );
    Error::new(ErrorKind::OutOfMemory, message)
}
