//! Loading the models that embed and rerank.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use mlxcel_base::retrieval::may_retrieve;
use mlxcel_core::{Error, ErrorKind, Result};
use mlxcel_hub::Part;
use mlxcel_models::retrieval::{Purpose, Recipe};

use super::Loader;
use crate::Inspection;
use crate::engine::machine::{self, Memory};
use crate::engine::{
    CacheClaim, Checkpoint, Claim, Ledger, RetrievalConfig, RetrievalSize, default_pass_tokens,
};
use crate::model::inspect::WORKING_CONTEXT;
use crate::model::kind::ModelKind;
use crate::model::retrieval::{Embedder, Reranker, Retriever};
use crate::model::source::Source;

impl Loader {
    /// Loads an embedding model, downloading what the cache lacks. This blocks.
    ///
    /// [`context_length`](Self::context_length) sets where texts are cut. The settings that only
    /// generation has are refused.
    pub fn load_embedder(&self) -> Result<Embedder> {
        Ok(self.load_retriever(ModelKind::Embedding)?.as_embedder())
    }

    /// The same for a cross-encoder.
    pub fn load_reranker(&self) -> Result<Reranker> {
        Ok(self.load_retriever(ModelKind::Reranking)?.as_reranker())
    }

    /// Sets the most tokens in one pass of an embedder or a reranker. A longer text goes alone.
    #[doc(hidden)]
    pub fn pass_tokens(self, tokens: NonZeroUsize) -> Self {
        Self { pass_tokens: Some(tokens), ..self }
    }

    /// Refuses the settings that a retrieval model has no use for.
    fn refuse_generation_settings(&self) -> Result<()> {
        let settings = [
            (self.draft.is_some(), "a draft model"),
            (self.adapter.is_some(), "an adapter"),
            (self.mtp, "mtp"),
            (self.hosts.is_some(), "the list of hosts"),
            (self.kv_bits.is_some(), "kv-bits"),
            (self.max_image_tiles.is_some(), "max-image-tiles"),
            (self.batch_size.is_some(), "the batch size"),
            (self.prefix_cache_bytes.is_some(), "the prefix cache's size"),
            (self.disk.folder.is_some() || self.disk.bytes.is_some(), "the prefix cache on disk"),
        ];
        match settings.into_iter().find(|(is_set, _)| *is_set) {
            Some((_, name)) => Err(Error::input(format!(
                "{name} is set, but applies to generation only, not to embedding or reranking"
            ))),
            None => Ok(()),
        }
    }

    fn load_retriever(&self, wanted: ModelKind) -> Result<Retriever> {
        self.refuse_generation_settings()?;
        let source = self.locate(&self.source)?;
        let Checkpoint { folder, config } = Checkpoint::read(source.folder())?;
        let model_type = config.model_type()?;
        let mut generating = mlxcel_models::model_types().chain(mlxcel_vision::model_types());
        if !may_retrieve(&model_type) && !generating.any(|known| known == model_type) {
            let message = format!(
                "the architecture `{model_type}` (model_type in config.json) is not supported\n\
                 supported for retrieval: {}",
                Vec::from_iter(mlxcel_base::retrieval::model_types()).join(", ")
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        ModelKind::of(Purpose::of(&folder, &config)?).require(wanted)?;
        let ledger = Ledger::of_process();
        self.apply_threads(&self.settings()?)?;
        Retriever::load(self.fetch_retriever(source, ledger.memory)?, &ledger)
    }

    /// A family of the program's own takes the place of any built-in one.
    pub(super) fn kind_in(&self, source: &Source) -> Result<ModelKind> {
        let Checkpoint { folder, config } = Checkpoint::read(source.folder())?;
        if self.families.contains_key(&config.model_type()?) {
            return Ok(ModelKind::Language);
        }
        Purpose::of(&folder, &config).map(ModelKind::of)
    }

    /// Downloads what the cache lacks, unless the model could not load.
    pub(super) fn fetch_retriever(
        &self,
        mut source: Source,
        memory: Memory,
    ) -> Result<RetrievalConfig> {
        let survey = |source: &Source| {
            let (recipe, size) = self.measure_retriever(source)?;
            size.loadable.clone()?;
            self.retrieval_config(recipe, size, memory)
        };
        let config = survey(&source)?;
        source.fetch(&Part::ALL)?;
        // A cached commit may have stood in for the one that was surveyed.
        if source.folder() == config.recipe.folder { Ok(config) } else { survey(&source) }
    }

    pub(super) fn download_retriever(&self, source: Source) -> Result<PathBuf> {
        self.measure_retriever(&source)?.1.loadable?;
        source.download()
    }

    pub(super) fn inspect_retriever(
        &self,
        source: &Source,
        memory_bytes: u64,
    ) -> Result<Inspection> {
        self.refuse_generation_settings()?;
        let (recipe, size) = self.measure_retriever(source)?;
        let working = size.pass_bytes(1, recipe.max_tokens.min(WORKING_CONTEXT));
        let fits = size.weight_bytes.saturating_add(working) <= memory_bytes;
        let is_embedder = recipe.purpose == Purpose::Embedding;
        Ok(Inspection {
            model_type: recipe.config.model_type()?,
            purpose: ModelKind::of(Some(recipe.purpose)).purpose().into(),
            dimensions: is_embedder.then_some(size.dimensions),
            parameters: size.parameters,
            quantization: size.quantization,
            bits_per_weight: None,
            dtype: machine::dtype_name(size.dtype).into(),
            weight_bytes: size.weight_bytes,
            cache_bytes_per_token: 0,
            cache_bytes_at_full_context: 0,
            context_length: recipe.max_tokens,
            memory_bytes,
            fits,
            machines: fits.then_some(1),
            load_error: size.loadable.err().map(|error| error.to_string()),
        })
    }

    fn measure_retriever(&self, source: &Source) -> Result<(Recipe, RetrievalSize)> {
        let Checkpoint { folder, config } = Checkpoint::read(source.folder())?;
        let changed = || Error::model(format!("{} holds no retrieval model", folder.display()));
        let mut recipe = Recipe::read(&folder, &config)?.ok_or_else(changed)?;
        match self.context_length.map(NonZeroUsize::get) {
            // A server's is for all its models, and so only a ceiling.
            Some(tokens) if self.shares_memory_limit => {
                recipe.max_tokens = recipe.max_tokens.min(tokens)
            }
            Some(tokens) if tokens > recipe.context_length => {
                return Err(Error::input(format!(
                    "the context length is {tokens}, but this model has positions for {} tokens",
                    recipe.context_length
                )));
            }
            Some(tokens) => recipe.max_tokens = tokens,
            None => {}
        }
        let size = RetrievalSize::measure(&recipe, &self.settings()?)?;
        Ok((recipe, size))
    }

    /// Its share of the memory for caches holds the activations of a pass.
    fn retrieval_config(
        &self,
        recipe: Recipe,
        size: RetrievalSize,
        memory: Memory,
    ) -> Result<RetrievalConfig> {
        let settings = self.settings()?;
        let weight_bytes = size.weight_bytes;
        let limit = self.check_fits(
            &recipe.folder,
            weight_bytes.saturating_add(size.pass_bytes(1, 1)),
            memory,
        )?;
        let pass_tokens =
            self.pass_tokens.map_or(default_pass_tokens(settings.kernels), Into::into);
        let left = limit - weight_bytes;
        let caches = if self.memory_limit.is_some() && !self.shares_memory_limit {
            CacheClaim::Fixed(left)
        } else {
            let longest = size.pass_bytes(1, recipe.max_tokens.min(WORKING_CONTEXT));
            CacheClaim::Shared { at_least: longest.min(left) }
        };
        let claim = Claim { weight_bytes, caches };
        Ok(RetrievalConfig { recipe, settings, size, pass_tokens, claim })
    }
}
