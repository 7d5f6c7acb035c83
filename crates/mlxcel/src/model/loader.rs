//! From a folder or a Hub id to a model, a tokenizer or a description.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlxcel_core::{Config, Error, KernelChoice, LanguageModel, Precision, Result, Weights};
use mlxcel_hub::{Download, Part};
use mlxcel_models::DrafterKind;

use super::embedder::Embedder;
use super::inspect::Inspection;
use super::language::Model;
use super::reranker::Reranker;
use super::retriever::Retriever;
use super::transcriber::Transcriber;
use crate::Tokenizer;
use crate::load::{
    self, Depth, LoadOptions, MeasuredModel, ModelKind, ModelSpec, NetworkSettings, RetrievalSpec,
    Sources, SpeechSpec, read_tokenizer, split,
};
use crate::memory::Ledger;

/// Loads a model, or a part of one, with settings other than the defaults.
#[derive(Clone, Default)]
#[must_use]
pub struct Loader {
    pub(crate) options: LoadOptions,
}

impl Loader {
    /// `source` is a folder, or else a Hub id such as `HuggingFaceTB/SmolLM2-135M-Instruct`, which
    /// may end in `@` and a branch, a tag or a commit.
    pub fn new(source: impl AsRef<Path>) -> Self {
        Self { options: LoadOptions { source: source.as_ref().into(), ..LoadOptions::default() } }
    }

    /// These settings for another model.
    pub(crate) fn for_source(&self, source: &Path) -> Self {
        Self { options: LoadOptions { source: source.into(), ..self.options.clone() } }
    }

    /// Sets the type of activations and caches. Loading with [`Precision::F32`] also switches TF32
    /// off for the whole process, unless `MLX_ENABLE_TF32` is set.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.options.precision = precision;
        self
    }

    /// Chooses the kernels, in place of the environment variables `MLXCEL_KERNELS` and `MLXCEL_COMPILE`.
    pub fn kernels(mut self, kernels: KernelChoice) -> Self {
        self.options.kernels = Some(kernels);
        self
    }

    /// Sets the threads of the CPU kernels, for the whole process. Loading fails if the model would
    /// not use those kernels.
    pub fn threads(mut self, threads: NonZeroUsize) -> Self {
        self.options.threads = Some(threads);
        self
    }

    /// Replaces the context length that the model's config states.
    pub fn context_length(mut self, tokens: NonZeroUsize) -> Self {
        self.options.context_length = Some(tokens);
        self
    }

    /// Calls `observer`, from any thread, as files download.
    pub fn on_download(mut self, observer: impl Fn(Download) + Send + Sync + 'static) -> Self {
        self.options.on_download = Some(Arc::new(observer));
        self
    }

    /// Quantises cached keys and values to 8 or 4 bits, which saves memory and is inexact.
    pub fn kv_bits(mut self, bits: u8) -> Self {
        self.options.kv_bits = Some(bits);
        self
    }

    /// Loads a drafter for speculative decoding: a smaller model with the same vocabulary, or this
    /// model's Gemma 4 assistant, `qwen3_5_mtp` layer or DFlash drafter. Answers stay the same.
    pub fn draft_model(mut self, source: impl AsRef<Path>) -> Self {
        self.options.draft = Some(source.as_ref().into());
        self
    }

    /// Loads the LoRA or DoRA adapter in `folder`, for the requests that name no adapter.
    pub fn adapter(mut self, folder: impl AsRef<Path>) -> Self {
        self.options.adapter = Some(folder.as_ref().into());
        self
    }

    /// Insists on the model's own multi-token prediction layers, for speculative decoding. By default
    /// they are loaded only if the checkpoint has them and memory allows. Answers stay the same.
    pub fn mtp(mut self) -> Self {
        self.options.mtp = true;
        self
    }

    /// Leaves the model's own multi-token prediction layers unloaded. Drafts from text go on.
    pub fn no_mtp(mut self) -> Self {
        self.options.no_mtp = true;
        self
    }

    /// Switches speculative decoding off, so that each pass yields one token. Loading fails if a
    /// [`draft_model`](Self::draft_model) or [`mtp`](Self::mtp) is set too.
    pub fn no_speculation(mut self) -> Self {
        self.options.no_speculation = true;
        self
    }

    /// Lets a model that cuts images into tiles use at most this many for each, the overview
    /// included. Fewer tiles are faster, and show less detail.
    pub fn max_image_tiles(mut self, tiles: NonZeroUsize) -> Self {
        self.options.max_image_tiles = Some(tiles);
        self
    }

    /// Sets how many sequences run at once; 32 by default. The rest wait their turn.
    pub fn batch_size(mut self, sequences: NonZeroUsize) -> Self {
        self.options.batch_size = Some(sequences);
        self
    }

    /// Sets the memory for this model's weights and caches, whatever other models take.
    ///
    /// By default the models of a process share three quarters of what all their weights leave of the
    /// machine's memory, or on Metal of its working set. A model that does not fit reads its tower, its
    /// tables and then its experts from the disk, so its files must not change while it is loaded.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.options.memory_limit = Some(bytes);
        self
    }

    /// Sets how much of the memory for caches may hold finished requests for later prompts to start
    /// from; a quarter by default.
    pub fn prefix_cache_bytes(mut self, bytes: u64) -> Self {
        self.options.prefix_cache_bytes = Some(bytes);
        self
    }

    /// Keeps finished requests in `folder` too, so that a later process need not prefill their
    /// prompts again. Models and processes may share it. Dropping the model waits for the last writes.
    pub fn prefix_cache_dir(mut self, folder: impl AsRef<Path>) -> Self {
        self.options.prefix_cache_dir = Some(folder.as_ref().into());
        self
    }

    /// Sets the most that the files in the [`prefix_cache_dir`](Self::prefix_cache_dir) may take; 10 GB
    /// by default. The least recently used go first.
    pub fn prefix_cache_dir_bytes(mut self, bytes: u64) -> Self {
        self.options.prefix_cache_dir_bytes = Some(bytes);
        self
    }

    /// Lets macOS page the weights out. By default they are wired from macOS 15 on, which keeps a
    /// model that fills the memory fast and leaves other programs less. On a CPU they never are.
    pub fn no_wire(mut self) -> Self {
        self.options.no_wire = true;
        self
    }

    /// Has `load` build the models of `model_type`, also inside a vision model, in place of any
    /// built-in family.
    ///
    /// `load` runs twice: first on placeholder weights, to measure the model before any download. So
    /// it should not depend on the values of tensors.
    pub fn family(
        mut self,
        model_type: impl Into<String>,
        load: impl Fn(&Config, &Weights) -> Result<Box<dyn LanguageModel>> + Send + Sync + 'static,
    ) -> Self {
        self.options.families.insert(model_type.into(), Arc::new(load));
        self
    }

    /// Sets the most tokens in one pass of an embedder or a reranker. A longer text goes alone.
    pub fn pass_tokens(mut self, tokens: NonZeroUsize) -> Self {
        self.options.pass_tokens = Some(tokens);
        self
    }

    /// Splits the model by layers over the machines at these addresses, each a host and a port.
    /// The first is this one's, and each other one must be in [`run_worker`](Self::run_worker) within
    /// 30 seconds. Nothing between them is authenticated or encrypted.
    ///
    /// A process can do this once. It sets environment variables for MLX, so while it loads, no other
    /// thread may read the environment through C. Once a host has failed, every request is an
    /// [`ErrorKind::Host`](crate::ErrorKind::Host).
    pub fn hosts(mut self, addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.hosts = Some(addresses.into_iter().map(Into::into).collect());
        self
    }

    /// Calls `observer`, from any thread, if one of the [`hosts`](Self::hosts) fails.
    pub fn on_host_failure(mut self, observer: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        self.options.on_host_failure = Some(Arc::new(observer));
        self
    }

    /// Loads the model, downloading what the cache lacks. This blocks.
    pub fn load(&self) -> Result<Model> {
        Model::load_within(&self.options, &Ledger::of_process())
    }

    /// Loads an embedding model, downloading what the cache lacks. This blocks.
    ///
    /// [`context_length`](Self::context_length) sets where texts are cut. The settings that only
    /// generation has are refused.
    pub fn load_embedder(&self) -> Result<Embedder> {
        Ok(Embedder { model: self.load_retriever(ModelKind::Embedding)? })
    }

    /// Loads a cross-encoder, as [`load_embedder`](Self::load_embedder) loads an embedding model.
    pub fn load_reranker(&self) -> Result<Reranker> {
        Ok(Reranker { model: self.load_retriever(ModelKind::Reranking)? })
    }

    /// Loads a Whisper model, downloading what the cache lacks. This blocks.
    ///
    /// [`batch_size`](Self::batch_size) sets how many recordings are decoded at once. The other settings that
    /// only generation has are refused.
    pub fn load_transcriber(&self) -> Result<Transcriber> {
        let options = &self.options;
        options.refuse_generation_options(true)?;
        let mut sources = Sources::new(options);
        ModelKind::of(&sources.checkpoint(&options.source)?, options, None)?
            .require(ModelKind::Speech)?;
        Transcriber::load(&load::fetch(sources, options, &Ledger::of_process())?)
    }

    /// Loads the tokenizer and the chat template. Needs no weights.
    pub fn load_tokenizer(&self) -> Result<Tokenizer> {
        let LoadOptions { source, adapter, max_image_tiles, .. } = &self.options;
        let folder = Sources::new(&self.options)
            .check_and_fetch(&[Part::Tokenizer], |sources| sources.folder(source))?;
        if let Some(adapter) = adapter {
            adapter.read_dir().map_err(|error| Error::reading(adapter, error))?;
        }
        read_tokenizer(&folder, *max_image_tiles, |_| Vec::new())?
            .with_default_adapter(adapter.as_deref())
    }

    /// Describes the model. Needs only its `config.json`.
    pub fn inspect(&self) -> Result<Inspection> {
        Inspection::new(&self.options)
    }

    /// Downloads what loading needs, and returns the folder that holds it. Unlike loading, this asks
    /// the Hub for a newer commit than the cache has.
    pub fn download(&self) -> Result<PathBuf> {
        let options = &self.options;
        let settings = NetworkSettings { is_for_conversion: true, ..options.settings()? };
        let mut sources = Sources::newest(options);
        // Measuring refuses a model that could not load, before its weights are downloaded.
        let checkpoint = sources.checkpoint(&options.source)?;
        let mut speech = None;
        match (DrafterKind::of(&checkpoint.config), ModelKind::of(&checkpoint, options, None)?) {
            (Some(kind), _) => {
                _ = MeasuredModel::of_drafter(kind, checkpoint, settings, Depth::Config)?
            }
            (_, ModelKind::Language) => {
                MeasuredModel::find(&mut sources, &options.source, options, settings)?;
            }
            (_, ModelKind::Speech) => speech = Some(SpeechSpec::measure(&mut sources, options)?),
            _ => _ = RetrievalSpec::measure(&mut sources, options)?,
        }
        sources.fetch_exactly()?;
        speech.iter_mut().try_for_each(|speech| speech.fetch_more(&sources))?;
        sources.folder(&options.source)
    }

    /// Runs the layers of the host at `rank`, from 1, among the [`hosts`](Self::hosts). It waits for
    /// the first host, and returns when that one drops its model.
    pub fn run_worker(&self, rank: usize) -> Result<()> {
        split::run_worker(&self.options, rank)
    }

    fn load_retriever(&self, wanted: ModelKind) -> Result<Arc<Retriever>> {
        let options = &LoadOptions { purpose: wanted.as_purpose(), ..self.options.clone() };
        options.refuse_generation_options(false)?;
        let mut sources = Sources::new(options);
        RetrievalSpec::require(&sources.checkpoint(&options.source)?, options, wanted)?;
        Retriever::start(&load::fetch(sources, options, &Ledger::of_process())?)
    }
}
