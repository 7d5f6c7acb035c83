//! An embedder or a reranker, as its configs describe it.

use std::num::NonZeroUsize;

use mlxcel_base::retrieval::{may_retrieve, model_types};
use mlxcel_base::speech::is_whisper;
use mlxcel_core::{Error, ErrorKind, Result, Streaming, Weights};
use mlxcel_models::retrieval::{Recipe, RetrievalModel};

use super::checkpoint::{Checkpoint, Resident, WeightSummary};
use super::kind::ModelKind;
use super::options::{Depth, LoadOptions, NetworkSettings};
use super::source::Sources;
use super::spec::{MemoryNeed, ModelSpec, WORKING_CONTEXT};
use super::streaming::Footprint;
use super::tokenizers::read_passage_tokenizer;
use crate::threads;

#[derive(Clone)]
pub(crate) struct RetrievalSpec {
    pub recipe: Recipe,
    pub settings: NetworkSettings,
    pub weights: WeightSummary,
    /// The length of an output vector.
    pub dimensions: usize,
    /// The activations for each token, and for each pair of tokens in one text.
    activation_bytes: [u64; 2],
}

impl ModelSpec for RetrievalSpec {
    fn measure(sources: &mut Sources, options: &LoadOptions) -> Result<Self> {
        let spec = Self::from_config(&sources.checkpoint(&options.source)?, options)?;
        spec.weights.loadable.clone()?;
        Ok(spec)
    }

    fn kind(&self) -> ModelKind {
        ModelKind::from_purpose(Some(self.recipe.purpose))
    }

    #[expect(clippy::misnamed_getters, reason = "texts are cut before the model's positions end")]
    fn context_length(&self) -> usize {
        self.recipe.max_tokens
    }

    fn memory_need(&self) -> MemoryNeed<'_> {
        let footprint = Footprint {
            weight_bytes: self.weights.bytes,
            streamable: None,
            short_bytes: self.pass_bytes(1, 1),
            working_bytes: self.pass_bytes(1, self.recipe.max_tokens.min(WORKING_CONTEXT)),
        };
        MemoryNeed { folder: &self.recipe.folder, footprint, includes_activations: true }
    }
}

impl RetrievalSpec {
    /// Refuses a checkpoint that is not of the `wanted` kind, or of no architecture that mlxcel has.
    pub fn require(
        checkpoint: &Checkpoint,
        options: &LoadOptions,
        wanted: ModelKind,
    ) -> Result<()> {
        if is_whisper(&checkpoint.config) {
            return ModelKind::Speech.require(wanted);
        }
        let model_type = checkpoint.config.model_type()?;
        let mut generating = mlxcel_models::model_types().chain(mlxcel_vision::model_types());
        if !may_retrieve(&model_type) && !generating.any(|known| known == model_type) {
            let message = format!(
                "the architecture `{model_type}` (model_type in config.json) is not supported\n\
                 supported for retrieval: {}",
                Vec::from_iter(model_types()).join(", ")
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        ModelKind::of(checkpoint, options, Some(wanted))?.require(wanted)
    }

    /// Measures the model, even if its weights are in a format that cannot load.
    pub fn from_config(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Self> {
        let Checkpoint { folder, config } = checkpoint;
        let changed = || Error::model(format!("{} holds no retrieval model", folder.display()));
        let wanted = options.purpose.map(|purpose| ModelKind::from_purpose(Some(purpose)));
        let purpose = ModelKind::of(checkpoint, options, wanted)?.as_purpose();
        let mut recipe = Recipe::read(folder, config, purpose.ok_or_else(changed)?)?;
        match options.context_length.map(NonZeroUsize::get) {
            // A server's context length is for all its models, and so is only a ceiling.
            Some(tokens) if options.is_shared => recipe.max_tokens = recipe.max_tokens.min(tokens),
            Some(tokens) if tokens > recipe.context_length => {
                return Err(Error::input(format!(
                    "the context length is {tokens}, but this model has positions for {} tokens",
                    recipe.context_length
                )));
            }
            Some(tokens) => recipe.max_tokens = tokens,
            None => {}
        }
        Self::new(recipe, options.settings()?, Depth::Config)
    }

    /// Checks that every tensor is there with its shape, and loads none.
    pub fn verify(&self) -> Result<()> {
        Self::new(self.recipe.clone(), self.settings.clone(), Depth::Headers).map(drop)
    }

    pub fn load(&self) -> Result<Resident<RetrievalModel>> {
        let (recipe, settings) = (&mut self.recipe.clone(), &self.settings);
        if recipe.judges() && recipe.answer_tokens.is_none() {
            recipe.answer_tokens = Some(read_passage_tokenizer(recipe)?.answer_tokens()?);
        }
        Resident::load(settings, Streaming::default(), || {
            let (model, main, modules) = build(recipe, settings, Depth::Tensors)?;
            let checkpoint =
                Checkpoint { folder: recipe.folder.clone(), config: recipe.config.clone() };
            for weights in [&main].into_iter().chain(&modules) {
                checkpoint.check_unused(weights, settings)?;
            }
            Ok((model, WeightSummary::of(&main, &modules).bytes))
        })
    }

    /// About the memory that a pass takes beside the weights, for `texts` of `longest` tokens each.
    pub fn pass_bytes(&self, texts: usize, longest: usize) -> u64 {
        let [token, pair] = self.activation_bytes;
        let tokens = (texts * longest) as u64;
        tokens.saturating_mul(token.saturating_add(pair.saturating_mul(longest as u64)))
    }

    fn new(recipe: Recipe, settings: NetworkSettings, depth: Depth) -> Result<Self> {
        threads::run(move || {
            let (model, main, modules) = build(&recipe, &settings, depth)?;
            Ok(Self {
                weights: WeightSummary::of(&main, &modules),
                dimensions: model.dimensions(),
                activation_bytes: model.working_bytes(),
                recipe,
                settings,
            })
        })
    }
}

/// Returns the model, the transformer's weights, and the weights of each module that follows it.
fn build(
    recipe: &Recipe,
    settings: &NetworkSettings,
    depth: Depth,
) -> Result<(RetrievalModel, Weights, Vec<Weights>)> {
    let main = settings.open_weights(&recipe.folder, &recipe.config, depth)?;
    let mut modules = Vec::new();
    let model = RetrievalModel::load(recipe, &main, |folder, config| {
        let weights = settings.open_weights(folder, config, depth)?;
        modules.push(weights.clone());
        Ok(weights)
    })?;
    Ok((model, main, modules))
}
