//! What the user asked of a load, and the settings that a network is built with.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlxcel_core::backend::Optimization;
use mlxcel_core::backend::device;
use mlxcel_core::generate::Limits;
use mlxcel_core::{
    Config, Error, KernelChoice, LanguageModel, PipelineStage, Precision, Result, Weights,
};
use mlxcel_hub::Observer;
use mlxcel_models::retrieval::Purpose;

const DEFAULT_BATCH_SIZE: usize = 32;
/// By default the prefix cache may take a quarter of the memory for caches.
const PREFIX_CACHE_DIVISOR: u64 = 4;

/// Builds a model of a family that the application has registered.
type Family = Arc<dyn Fn(&Config, &Weights) -> Result<Box<dyn LanguageModel>> + Send + Sync>;
type FailureObserver = Arc<dyn Fn(&Error) + Send + Sync>;

/// What the setters of a [`Loader`](crate::Loader) were given. Each setter documents its field.
#[derive(Clone, Default)]
pub(crate) struct LoadOptions {
    pub source: PathBuf,
    /// The kind of retrieval model that the caller has asked for, if it has.
    pub purpose: Option<Purpose>,
    pub draft: Option<PathBuf>,
    pub adapter: Option<PathBuf>,
    pub mtp: bool,
    pub no_mtp: bool,
    pub no_speculation: bool,
    pub precision: Precision,
    pub kernels: Option<KernelChoice>,
    pub threads: Option<NonZeroUsize>,
    pub context_length: Option<NonZeroUsize>,
    pub kv_bits: Option<u8>,
    pub max_image_tiles: Option<NonZeroUsize>,
    pub batch_size: Option<NonZeroUsize>,
    pub pass_tokens: Option<NonZeroUsize>,
    pub memory_limit: Option<u64>,
    pub prefix_cache_bytes: Option<u64>,
    pub prefix_cache_dir: Option<PathBuf>,
    pub prefix_cache_dir_bytes: Option<u64>,
    pub no_wire: bool,
    pub families: HashMap<String, Family>,
    pub on_download: Option<Observer>,
    pub hosts: Option<Vec<String>>,
    pub on_host_failure: Option<FailureObserver>,
    /// Whether these options are for all the models of a server. The memory limit then covers the
    /// models together.
    pub is_shared: bool,
}

impl LoadOptions {
    /// Checks the options, and fills in what the environment decides.
    pub fn settings(&self) -> Result<NetworkSettings> {
        if let Some(bits) = self.kv_bits.filter(|bits| ![4, 8].contains(bits)) {
            return Err(Error::input(format!("kv-bits is {bits}, but must be 4 or 8")));
        }
        if self.mtp && self.draft.is_some() {
            return Err(Error::input(
                "prediction layers and a draft model cannot both draft; choose one",
            ));
        }
        if self.mtp && self.no_mtp {
            return Err(Error::input("mtp and no-mtp are both set; choose one"));
        }
        if self.no_speculation && (self.mtp || self.draft.is_some()) {
            let drafter = if self.mtp { "mtp" } else { "a draft model" };
            return Err(Error::input(format!("{drafter} is set, but speculation is switched off")));
        }
        Optimization::check_env()?;
        Ok(NetworkSettings {
            precision: self.precision,
            kernels: self.kernels.map_or_else(KernelChoice::from_env, Ok)?,
            context_length: self.context_length.map(NonZeroUsize::get),
            kv_bits: self.kv_bits.map(i32::from),
            memory_limit: self.memory_limit,
            wires_weights: !self.no_wire,
            is_for_conversion: false,
            loads_prediction_layers: self.mtp,
            drafter: None,
            target: None,
            families: self.families.clone(),
            stage: PipelineStage::WHOLE,
        })
    }

    /// Whether a prediction layer that nobody asked for may be loaded. An application's own family may
    /// wrap a model without passing its drafts on.
    pub fn welcomes_prediction_layer(&self) -> bool {
        let is_decided = self.mtp || self.no_mtp || self.no_speculation;
        !is_decided && self.draft.is_none() && self.hosts.is_none() && self.families.is_empty()
    }

    /// Sets the number of threads of the CPU kernels, for the whole process.
    pub fn apply_threads(&self) -> Result<()> {
        let kernels = self.settings()?.kernels;
        let Some(threads) = self.threads else {
            return Ok(());
        };
        if kernels.threads().is_none() {
            return Err(Error::input(
                "the thread count applies to mlxcel's CPU kernels only, and MLX's own operations \
                 are in use",
            ));
        }
        device::set_threads(threads);
        Ok(())
    }

    pub fn batch_size(&self) -> usize {
        self.batch_size.map_or(DEFAULT_BATCH_SIZE, NonZeroUsize::get)
    }

    /// The scheduler's limits, for a model that has `cache_bytes` for its caches.
    pub fn limits(&self, cache_bytes: u64) -> Limits {
        let prefix_cache_bytes =
            self.prefix_cache_bytes.unwrap_or(cache_bytes / PREFIX_CACHE_DIVISOR);
        Limits { batch_size: self.batch_size(), cache_bytes, prefix_cache_bytes }
    }

    /// Refuses the options that an embedder or a reranker has no use for, or else a speech model.
    pub fn refuse_generation_options(&self, is_speech: bool) -> Result<()> {
        let has_disk_cache =
            self.prefix_cache_dir.is_some() || self.prefix_cache_dir_bytes.is_some();
        let options = [
            (self.draft.is_some(), "a draft model"),
            (self.adapter.is_some(), "an adapter"),
            (self.mtp, "mtp"),
            (self.no_mtp, "no-mtp"),
            (self.no_speculation, "no-speculation"),
            (self.hosts.is_some(), "the list of hosts"),
            (self.kv_bits.is_some(), "kv-bits"),
            (self.max_image_tiles.is_some(), "max-image-tiles"),
            (self.batch_size.is_some() && !is_speech, "the batch size"),
            (self.context_length.is_some() && is_speech, "the context length"),
            (self.pass_tokens.is_some() && is_speech, "the size of a pass"),
            (self.prefix_cache_bytes.is_some(), "the prefix cache's size"),
            (has_disk_cache, "the prefix cache on disk"),
        ];
        match options.into_iter().find(|(is_set, _)| *is_set) {
            Some((_, name)) => Err(Error::input(format!(
                "{name} is set, but {}",
                if is_speech {
                    "does not apply to transcription"
                } else {
                    "applies to generation only, not to embedding or reranking"
                }
            ))),
            None => Ok(()),
        }
    }
}

/// How one network is built from its checkpoint.
#[derive(Clone)]
pub(crate) struct NetworkSettings {
    pub precision: Precision,
    pub kernels: KernelChoice,
    pub context_length: Option<usize>,
    pub kv_bits: Option<i32>,
    pub memory_limit: Option<u64>,
    pub wires_weights: bool,
    /// Set for a download or a conversion. Some formats can be converted, but not run.
    pub is_for_conversion: bool,
    pub loads_prediction_layers: bool,
    /// The folder and the config of a drafter that becomes a part of this network.
    pub drafter: Option<(PathBuf, Config)>,
    /// For a draft model, the config of the model that it drafts for.
    pub target: Option<Config>,
    pub families: HashMap<String, Family>,
    /// The layers that this host runs.
    pub stage: PipelineStage,
}

/// How much of a checkpoint is opened. The same code builds the network at each depth.
#[derive(Clone, Copy)]
pub(crate) enum Depth {
    /// Only the config. Tensors are placeholders, which count the parameters and bytes asked for.
    Config,
    /// Also the headers of the weights' files, to check that each tensor is there with its shape.
    Headers,
    /// The tensors themselves.
    Tensors,
}

impl NetworkSettings {
    /// The settings for the draft model of the model whose config is `target`.
    pub fn for_draft_of(&self, target: &Config) -> Self {
        Self { loads_prediction_layers: false, target: Some(target.clone()), ..self.unsplit() }
    }

    /// These settings with every layer on this host.
    pub fn unsplit(&self) -> Self {
        Self { stage: PipelineStage::WHOLE, ..self.clone() }
    }

    pub fn open_weights(&self, folder: &Path, config: &Config, depth: Depth) -> Result<Weights> {
        match depth {
            Depth::Config => Weights::blueprint(config, self.precision, self.kernels),
            Depth::Headers => Weights::to_verify(folder, config, self.precision, self.kernels),
            Depth::Tensors => Weights::open(folder, config, self.precision, self.kernels),
        }
    }
}
