//! From a folder or a Hub id to a model, a tokenizer or a description.

mod hosts;
mod retrieval;
pub(super) mod shared;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlxcel_core::generate::{Limits, check_draft};
use mlxcel_core::{
    Config, Error, ErrorKind, KernelChoice, LanguageModel, PipelineStage, Precision, Result,
    Weights, device,
};

use super::generation_config::GenerationConfig;
use super::inspect::WORKING_CONTEXT;
use super::kind::ModelKind;
use super::source::{Located, Source};
use crate::engine::machine::{self, Memory};
use crate::engine::{
    CacheClaim, Checkpoint, Claim, DiskSettings, Engine, EngineConfig, Family, Ledger, Settings,
    cache_pool,
};
use crate::hub::{Download, Observer, Part};
use crate::{Inspection, Model, Tokenizer};

const DEFAULT_BATCH_SIZE: usize = 32;
/// The prefix cache's default share of the memory for caches.
const PREFIX_CACHE_DIVISOR: u64 = 4;
/// Stands in for the cache of a working context, where a family does not say how large that is.
const UNSTATED_CACHE_BYTES: u64 = 256 << 20;

type FailureObserver = Arc<dyn Fn(&Error) + Send + Sync>;

/// Loads a model, or a part of one, with settings other than the defaults.
#[derive(Clone, Default)]
#[must_use]
pub struct Loader {
    source: PathBuf,
    draft: Option<PathBuf>,
    pub(crate) adapter: Option<PathBuf>,
    mtp: bool,
    precision: Precision,
    kernels: Option<KernelChoice>,
    threads: Option<NonZeroUsize>,
    context_length: Option<NonZeroUsize>,
    kv_bits: Option<u8>,
    max_image_tiles: Option<NonZeroUsize>,
    batch_size: Option<NonZeroUsize>,
    pass_tokens: Option<NonZeroUsize>,
    memory_limit: Option<u64>,
    /// Whether the limit is that of a ledger with other models in it.
    shares_memory_limit: bool,
    prefix_cache_bytes: Option<u64>,
    disk: DiskSettings,
    no_wire: bool,
    families: HashMap<String, Family>,
    observer: Option<Observer>,
    hosts: Option<Vec<String>>,
    host_observer: Option<FailureObserver>,
}

/// A model and its draft, and the memory that they ask for.
struct Surveyed {
    target: Located,
    draft: Option<Located>,
    claim: Claim,
}

impl Model {
    /// Loads a folder or a Hub id with the default settings. [`Loader`] offers others.
    pub fn load(source: impl AsRef<Path>) -> Result<Self> {
        Loader::new(source).load()
    }
}

impl Loader {
    /// `source` is a folder, or else a Hub id such as `HuggingFaceTB/SmolLM2-135M-Instruct`, which
    /// may end in `@` and a branch, a tag or a commit.
    pub fn new(source: impl AsRef<Path>) -> Self {
        Self { source: source.as_ref().into(), ..Self::default() }
    }

    /// Sets the type of activations and caches. Loading with [`Precision::F32`] also switches TF32
    /// off for the whole process, unless `MLX_ENABLE_TF32` is set.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Chooses the kernels, in place of the environment variable `MLXCEL_KERNELS`.
    pub fn kernels(self, kernels: KernelChoice) -> Self {
        Self { kernels: Some(kernels), ..self }
    }

    /// Sets the threads of the CPU kernels, for the whole process. Loading fails if the model would
    /// not use those kernels.
    pub fn threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Replaces the context length that the model's config states.
    pub fn context_length(self, tokens: NonZeroUsize) -> Self {
        Self { context_length: Some(tokens), ..self }
    }

    /// Calls `observer`, from any thread, as files download.
    pub fn on_download(self, observer: impl Fn(Download) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// Quantises cached keys and values to 8 or 4 bits, which saves memory and is inexact.
    pub fn kv_bits(self, bits: u8) -> Self {
        Self { kv_bits: Some(bits), ..self }
    }

    /// Loads a smaller model with the same vocabulary, or a Gemma 4 model's assistant, to guess ahead.
    /// Answers stay the same.
    pub fn draft_model(self, source: impl AsRef<Path>) -> Self {
        Self { draft: Some(source.as_ref().into()), ..self }
    }

    /// Loads the LoRA or DoRA adapter in `folder`, for the requests that name none.
    pub fn adapter(self, folder: impl AsRef<Path>) -> Self {
        Self { adapter: Some(folder.as_ref().into()), ..self }
    }

    /// Loads the model's own multi-token prediction layers to guess ahead. Answers stay the same.
    pub fn mtp(self) -> Self {
        Self { mtp: true, ..self }
    }

    /// Lets a model that cuts images into tiles use at most this many for each, the overview
    /// included. Fewer tiles are faster, and show less detail.
    pub fn max_image_tiles(self, tiles: NonZeroUsize) -> Self {
        Self { max_image_tiles: Some(tiles), ..self }
    }

    /// Sets how many sequences run at once; 32 by default. The rest wait their turn.
    pub fn batch_size(self, sequences: NonZeroUsize) -> Self {
        Self { batch_size: Some(sequences), ..self }
    }

    /// Sets the memory for this model's weights and caches, whatever other models take.
    ///
    /// By default the weights must fit in the machine's memory, and the models of a process share
    /// three quarters of what all their weights leave of it, or on Metal of its working set.
    pub fn memory_limit(self, bytes: u64) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// Sets how much of the memory for caches may hold finished requests for later prompts to start
    /// from; a quarter by default.
    pub fn prefix_cache_bytes(self, bytes: u64) -> Self {
        Self { prefix_cache_bytes: Some(bytes), ..self }
    }

    /// Keeps finished requests in `folder` too, so that a later process need not read their prompts
    /// again. Models and processes may share it. Dropping the model waits for the last writes.
    pub fn prefix_cache_dir(mut self, folder: impl AsRef<Path>) -> Self {
        self.disk.folder = Some(folder.as_ref().into());
        self
    }

    /// Sets the most that the files in the [`prefix_cache_dir`](Self::prefix_cache_dir) may take; 10 GB
    /// by default. The least recently used go first.
    pub fn prefix_cache_dir_bytes(mut self, bytes: u64) -> Self {
        self.disk.bytes = Some(bytes);
        self
    }

    /// Lets macOS page the weights out. By default they are wired from macOS 15 on, which keeps a
    /// model that fills the memory fast and leaves other programs less. On a CPU they never are.
    pub fn no_wire(self) -> Self {
        Self { no_wire: true, ..self }
    }

    /// Has `load` build the models of `model_type`, also inside a vision model, in place of any
    /// built-in family.
    ///
    /// It runs twice: first on placeholder weights, to measure the model before any download. So it
    /// should not depend on the values of tensors.
    pub fn family(
        mut self,
        model_type: impl Into<String>,
        load: impl Fn(&Config, &Weights) -> Result<Box<dyn LanguageModel>> + Send + Sync + 'static,
    ) -> Self {
        self.families.insert(model_type.into(), Arc::new(load));
        self
    }

    /// Loads the model, downloading what the cache lacks. This blocks.
    pub fn load(&self) -> Result<Model> {
        self.load_within(&Ledger::of_process())
    }

    /// Downloads what the cache lacks, unless the model could not load.
    fn fetch(&self, memory: Memory) -> Result<Surveyed> {
        let settings = self.settings()?;
        let target = self.survey_own(&settings)?;
        let of_draft = settings.for_draft_of(&target.checkpoint);
        let draft = self.draft.as_ref().map(|name| self.survey(name, &of_draft)).transpose()?;
        self.claim_with_draft(&target, draft.as_ref(), memory)?;
        self.apply_threads(&settings)?;
        let target = target.fetch(&Part::ALL, &settings)?;
        let draft = draft.map(|draft| draft.fetch(&Part::ALL, &of_draft)).transpose()?;
        // Again, since cached commits may have stood in for those that were surveyed.
        let claim = self.claim_with_draft(&target, draft.as_ref(), memory)?;
        Ok(Surveyed { target, draft, claim })
    }

    fn load_within(&self, ledger: &Arc<Ledger>) -> Result<Model> {
        let surveyed = self.fetch(ledger.memory)?;
        if self.hosts.is_some() {
            return self.load_as_first_host(&surveyed, ledger);
        }
        let Surveyed { target, draft, claim } = &surveyed;
        let config = self.engine_config(target, draft.as_ref(), *claim, ledger)?;
        self.start(config, &surveyed, ledger)
    }

    fn start(
        &self,
        config: EngineConfig,
        Surveyed { target, draft, .. }: &Surveyed,
        ledger: &Arc<Ledger>,
    ) -> Result<Model> {
        // Both take a while, so the tokenizer loads while the engine reads the weights.
        let starting = Engine::start(config, ledger)?;
        let tokenizer = self.read_tokenizer(target, draft.as_ref());
        let generation_config = GenerationConfig::read(&target.checkpoint.folder, &target.layout);
        let engine = starting.wait()?;
        if let Some(folder) = &self.adapter {
            engine.load_adapter(folder, true)?;
        }
        Ok(Model::new(engine, tokenizer?, generation_config?))
    }

    fn engine_config(
        &self,
        target: &Located,
        draft: Option<&Located>,
        claim: Claim,
        ledger: &Ledger,
    ) -> Result<EngineConfig> {
        let settings = self.settings()?;
        Ok(EngineConfig {
            checkpoint: target.checkpoint.clone(),
            draft: draft.map(|draft| draft.checkpoint.clone()),
            context_length: self.context_of(target),
            settings,
            limits: self.limits_within(ledger.budget_alone(claim)),
            disk: self.disk.clone(),
            claim,
            ring: None,
        })
    }

    fn claim_with_draft(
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

    fn read_tokenizer(&self, target: &Located, draft: Option<&Located>) -> Result<Tokenizer> {
        let tokenizer = Tokenizer::read(&target.checkpoint.folder, self.max_image_tiles)?;
        // An assistant reads the model's own embeddings, and needs no tokenizer.
        if let Some(draft) = draft.filter(|draft| draft.layout.prediction().is_none()) {
            tokenizer.check_draft(&Tokenizer::read(&draft.checkpoint.folder, None)?)?;
        }
        Ok(tokenizer)
    }

    /// Loads the tokenizer and the chat template. Needs no weights.
    pub fn load_tokenizer(&self) -> Result<Tokenizer> {
        let mut source = self.locate(&self.source)?;
        source.fetch(&[Part::Tokenizer])?;
        Tokenizer::read(&source.folder(), self.max_image_tiles)
    }

    /// Describes the model. Needs only its `config.json`.
    pub fn inspect(&self) -> Result<Inspection> {
        let source = self.locate(&self.source)?;
        let memory_bytes = self.memory_limit.unwrap_or_else(|| Memory::of_machine().usable_bytes);
        if self.kind_in(&source)? != ModelKind::Language {
            return self.inspect_retriever(&source, memory_bytes);
        }
        Inspection::new(&Checkpoint::read(source.folder())?, &self.settings()?, memory_bytes)
    }

    /// Downloads what loading would, and returns the folder that holds it.
    pub fn download(&self) -> Result<PathBuf> {
        let settings = Settings { accepts_fp8: true, ..self.settings()? };
        let source = self.locate(&self.source)?;
        if self.kind_in(&source)? != ModelKind::Language {
            return self.download_retriever(source);
        }
        Located::survey(source, &settings)?.download()
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        if let Some(bits) = self.kv_bits.filter(|bits| ![4, 8].contains(bits)) {
            return Err(Error::input(format!("kv-bits is {bits}, but must be 4 or 8")));
        }
        if self.mtp && self.draft.is_some() {
            return Err(Error::input(
                "prediction layers and a draft model cannot both guess; choose one",
            ));
        }
        Ok(Settings {
            precision: self.precision,
            kernels: self.kernels.map_or_else(KernelChoice::from_env, Ok)?,
            context_length: self.context_length.map(NonZeroUsize::get),
            kv_bits: self.kv_bits.map(i32::from),
            has_memory_limit: self.memory_limit.is_some(),
            wires_weights: !self.no_wire,
            accepts_fp8: false,
            loads_prediction_layers: self.mtp,
            target: None,
            families: self.families.clone(),
            stage: PipelineStage::WHOLE,
        })
    }

    pub(crate) fn survey_own(&self, settings: &Settings) -> Result<Located> {
        self.survey(&self.source, settings)
    }

    fn survey(&self, name: &Path, settings: &Settings) -> Result<Located> {
        let source = self.locate(name)?;
        self.kind_in(&source)?.require(ModelKind::Language)?;
        Located::survey(source, settings)
    }

    /// The limits of a model that has the machine to itself.
    pub(crate) fn limits(&self, target: &Located, draft_bytes: u64) -> Result<Limits> {
        let ledger = Ledger::of_process();
        let claim = self.claim(target, draft_bytes, ledger.memory)?;
        Ok(self.limits_within(ledger.budget_alone(claim)))
    }

    fn limits_within(&self, cache_bytes: u64) -> Limits {
        Limits {
            batch_size: self.batch_size.map_or(DEFAULT_BATCH_SIZE, NonZeroUsize::get),
            cache_bytes,
            prefix_cache_bytes: self
                .prefix_cache_bytes
                .unwrap_or(cache_bytes / PREFIX_CACHE_DIVISOR),
        }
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
    fn check_fits(&self, folder: &Path, needed: u64, memory: Memory) -> Result<u64> {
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

    pub(crate) fn apply_threads(&self, settings: &Settings) -> Result<()> {
        if self.threads.is_some() && settings.kernels.threads().is_none() {
            return Err(Error::input(
                "the thread count applies to mlxcel's CPU kernels only, and MLX's own operations \
                 are in use",
            ));
        }
        if let Some(threads) = self.threads {
            device::set_threads(threads);
        }
        Ok(())
    }

    fn context_of(&self, target: &Located) -> usize {
        self.context_length.map_or(target.layout.context_length(), Into::into)
    }

    fn locate(&self, name: &Path) -> Result<Source> {
        Source::locate(name, self.observer.clone())
    }
}

#[cfg(test)]
mod tests;
