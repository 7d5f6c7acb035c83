//! From a folder or a Hub id to a model, a tokenizer or a description.

mod hosts;
mod language;
mod memory;
mod retrieval;
pub(super) mod shared;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlxcel_core::backend::device;
use mlxcel_core::{
    Config, Error, KernelChoice, LanguageModel, PipelineStage, Precision, Result, Weights,
};
use mlxcel_hub::{Download, Observer, Part};

use super::kind::ModelKind;
use super::source::{Located, Source};
use crate::engine::machine::Memory;
use crate::engine::{Checkpoint, Claim, DiskSettings, Family, Ledger, Settings};
use crate::request::read_tokenizer;
use crate::{Inspection, Model, Tokenizer};

const DEFAULT_BATCH_SIZE: usize = 32;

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

    /// Loads the tokenizer and the chat template. Needs no weights.
    pub fn load_tokenizer(&self) -> Result<Tokenizer> {
        let mut source = self.locate(&self.source)?;
        source.fetch(&[Part::Tokenizer])?;
        if let Some(folder) = &self.adapter {
            folder.read_dir().map_err(|error| Error::reading(folder, error))?;
        }
        read_tokenizer(&source.folder(), self.max_image_tiles)?
            .with_default_adapter(self.adapter.as_deref())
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
            memory_limit: self.memory_limit,
            wires_weights: !self.no_wire,
            accepts_fp8: false,
            loads_prediction_layers: self.mtp,
            target: None,
            families: self.families.clone(),
            stage: PipelineStage::WHOLE,
        })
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
