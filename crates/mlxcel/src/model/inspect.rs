//! A model's size and needs, from its config alone.

use mlxcel_core::distributed::Splitter;
use mlxcel_core::{KernelChoice, Precision, Result};
use mlxcel_models::DrafterKind;
use serde::Serialize;

use crate::load::{
    Checkpoint, Depth, Footprint, LoadOptions, MeasuredModel, ModelKind, ModelSpec,
    NetworkSettings, RetrievalSpec, Sources, SpeechSpec, WORKING_CONTEXT, WeightSummary,
    dtype_name,
};
use crate::memory::Memory;

/// What a model is, and how much memory it needs with the loader's settings.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The family.
    pub model_type: String,
    /// `generation`, `embedding`, `reranking` or `transcription`, or `drafting` for a drafter that becomes a part of
    /// another model. A drafter's figures are what it adds to that model.
    pub purpose: String,
    /// The length of an embedding model's vectors.
    pub dimensions: Option<usize>,
    /// The number of weights, counting packed ones singly and a tied head once.
    pub parameters: u64,
    /// How the weights are quantised, if they are.
    pub quantization: Option<String>,
    /// The bits that a weight takes on average as it is stored, scales and unquantised modules
    /// included. `None` for a model that does not generate.
    pub bits_per_weight: Option<f64>,
    /// The type of activations and caches.
    pub dtype: String,
    /// The memory that the weights take, with a prediction layer that would be loaded if its files are
    /// on this disk.
    pub weight_bytes: u64,
    /// What each token adds to the cache, while no sliding window is full.
    pub cache_bytes_per_token: u64,
    /// The cache of a sequence that fills the context, recurrent state included.
    pub cache_bytes_at_full_context: u64,
    /// The most tokens that a sequence can have.
    pub context_length: usize,
    /// The memory limit: by default Metal's working set, or else the machine's or container's memory.
    pub memory_bytes: u64,
    /// Whether that memory holds the weights and a KV cache of 4096 tokens.
    pub fits: bool,
    /// The least memory limit that the model runs under, with all of its weights that can be read from
    /// the disk left there.
    pub least_memory_bytes: u64,
    /// How many machines with that memory would hold both, as [`Loader::hosts`](crate::Loader::hosts)
    /// splits them. `None` if no number would.
    pub machines: Option<usize>,
    /// Why the weights cannot be loaded as they are, if they cannot.
    pub load_error: Option<String>,
}

impl Inspection {
    pub(super) fn new(options: &LoadOptions) -> Result<Self> {
        let checkpoint = Sources::new(options).checkpoint(&options.source)?;
        let memory_bytes =
            options.memory_limit.unwrap_or_else(|| Memory::of_machine().usable_bytes);
        if let Some(kind) = DrafterKind::of(&checkpoint.config) {
            return Self::of_drafter(kind, checkpoint, options, memory_bytes);
        }
        match ModelKind::of(&checkpoint, options, None)? {
            ModelKind::Language => Self::of_language_model(checkpoint, options, memory_bytes),
            ModelKind::Speech => Self::of_speech_model(checkpoint, options, memory_bytes),
            _ => Self::of_retrieval_model(&checkpoint, options, memory_bytes),
        }
    }

    fn of_language_model(
        checkpoint: Checkpoint,
        options: &LoadOptions,
        memory_bytes: u64,
    ) -> Result<Self> {
        let mut model = MeasuredModel::new(checkpoint, options.settings()?, Depth::Config)?;
        let bits_per_weight = Some(bits_per_weight(&model, MeasuredModel::new)?);
        // A load is refused by the config before its download, and by the files after it.
        let mut stored = model.clone();
        stored.remeasure();
        let least_memory_bytes =
            model.footprint().least_bytes().max(stored.footprint().least_bytes());
        model.add_prediction_layer(options, Memory::of_machine());
        let common = Self::of_network(&model, memory_bytes)?;
        let tokens = common.context_length.min(WORKING_CONTEXT);
        let splitter = Splitter::new(&model.layout, model.weights.bytes, tokens);
        Ok(Self {
            purpose: ModelKind::Language.purpose().into(),
            bits_per_weight,
            least_memory_bytes,
            machines: common.machines.or_else(|| splitter?.hosts_needed(memory_bytes)),
            ..common
        })
    }

    fn of_drafter(
        kind: DrafterKind,
        checkpoint: Checkpoint,
        options: &LoadOptions,
        memory_bytes: u64,
    ) -> Result<Self> {
        let measure = |checkpoint, settings, depth| {
            MeasuredModel::of_drafter(kind, checkpoint, settings, depth)
        };
        let drafter = measure(checkpoint, options.settings()?, Depth::Config)?;
        Ok(Self {
            model_type: kind.name().into(),
            purpose: "drafting".into(),
            bits_per_weight: Some(bits_per_weight(&drafter, measure)?),
            ..Self::of_network(&drafter, memory_bytes)?
        })
    }

    /// Fills in what every network with a cache has.
    fn of_network(model: &MeasuredModel, memory_bytes: u64) -> Result<Self> {
        let MeasuredModel { checkpoint, layout, weights, .. } = model;
        let context_length = model.context_length();
        let working_bytes = layout.cache_bytes(context_length.min(WORKING_CONTEXT));
        let footprint = Footprint { working_bytes, ..model.footprint() };
        Ok(Self {
            cache_bytes_per_token: layout.cache_bytes(1) - layout.cache_bytes(0),
            cache_bytes_at_full_context: layout.cache_bytes(context_length),
            context_length,
            ..Self::of_weights(checkpoint, weights, footprint, memory_bytes)?
        })
    }

    fn of_retrieval_model(
        checkpoint: &Checkpoint,
        options: &LoadOptions,
        memory_bytes: u64,
    ) -> Result<Self> {
        options.refuse_generation_options(false)?;
        let spec = RetrievalSpec::from_config(checkpoint, options)?;
        let footprint = spec.memory_need().footprint;
        Ok(Self {
            model_type: spec.recipe.config.model_type()?,
            purpose: spec.kind().purpose().into(),
            dimensions: (spec.kind() == ModelKind::Embedding).then_some(spec.dimensions),
            context_length: spec.context_length(),
            ..Self::of_weights(checkpoint, &spec.weights, footprint, memory_bytes)?
        })
    }

    fn of_speech_model(
        checkpoint: Checkpoint,
        options: &LoadOptions,
        memory_bytes: u64,
    ) -> Result<Self> {
        options.refuse_generation_options(true)?;
        let spec = SpeechSpec::new(checkpoint, options.settings()?, Depth::Config)?;
        let [cross_kv, cache] = spec.window_bytes;
        let footprint = spec.memory_need().footprint;
        Ok(Self {
            purpose: spec.kind().purpose().into(),
            cache_bytes_per_token: cache / spec.context_length() as u64,
            cache_bytes_at_full_context: cross_kv + cache,
            context_length: spec.context_length(),
            ..Self::of_weights(&spec.checkpoint, &spec.weights, footprint, memory_bytes)?
        })
    }

    /// Fills in what every kind of model has, and leaves the other fields empty.
    fn of_weights(
        checkpoint: &Checkpoint,
        weights: &WeightSummary,
        footprint: Footprint,
        memory_bytes: u64,
    ) -> Result<Self> {
        let fits = weights.bytes.saturating_add(footprint.working_bytes) <= memory_bytes;
        Ok(Self {
            model_type: checkpoint.config.model_type()?,
            purpose: String::new(),
            dimensions: None,
            parameters: weights.parameters,
            quantization: weights.quantization.clone(),
            bits_per_weight: None,
            dtype: dtype_name(weights.dtype).into(),
            weight_bytes: weights.bytes,
            cache_bytes_per_token: 0,
            cache_bytes_at_full_context: 0,
            context_length: 0,
            memory_bytes,
            fits,
            least_memory_bytes: footprint.least_bytes(),
            machines: fits.then_some(1),
            load_error: weights.loadable.as_ref().err().map(ToString::to_string),
        })
    }
}

/// Measured from the headers of the weights' files, or from the config if they are not there.
fn bits_per_weight(
    model: &MeasuredModel,
    measure: impl Fn(Checkpoint, NetworkSettings, Depth) -> Result<MeasuredModel>,
) -> Result<f64> {
    // With these settings, every tensor keeps the type that it is stored in.
    let settings = NetworkSettings {
        precision: Precision::Auto,
        kernels: KernelChoice::Mlx,
        ..model.settings.clone()
    };
    let measure = |depth| measure(model.checkpoint.clone(), settings.clone(), depth);
    let weights = measure(Depth::Headers).or_else(|_| measure(Depth::Config))?.weights;
    Ok(8.0 * weights.bytes as f64 / weights.parameters as f64)
}
