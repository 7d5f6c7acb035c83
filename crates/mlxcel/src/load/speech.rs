//! A speech model, as its configs describe it.

use std::path::{Path, PathBuf};

use mlxcel_core::{Config, Error, LanguageModel, Result, Streaming, Weights};
use mlxcel_models::speech::{Whisper, WhisperConfig};
use mlxcel_text::speech::SpeechVocabulary;

use super::checkpoint::{Checkpoint, Resident, WeightSummary};
use super::kind::ModelKind;
use super::options::{Depth, LoadOptions, NetworkSettings};
use super::source::Sources;
use super::spec::{MemoryNeed, ModelSpec};
use super::streaming::Footprint;
use crate::threads;

/// For each size of vocabulary, the model whose tokenizer serves a checkpoint that has none.
const ORIGINALS: [(usize, &str); 3] = [
    (51_864, "openai/whisper-tiny.en"),
    (51_865, "openai/whisper-tiny"),
    (51_866, "openai/whisper-large-v3"),
];

#[derive(Clone)]
pub(crate) struct SpeechSpec {
    pub checkpoint: Checkpoint,
    pub config: WhisperConfig,
    pub settings: NetworkSettings,
    pub weights: WeightSummary,
    /// The memory of one window while it is decoded: its cross-attention's keys and values, and its KV cache.
    pub window_bytes: [u64; 2],
    /// The memory of the encoder while it runs, which it does for one window at a time.
    pub encoding_bytes: u64,
    /// The checkpoint's own folder, or that of one of the [`ORIGINALS`].
    tokenizer_folder: PathBuf,
}

impl ModelSpec for SpeechSpec {
    fn measure(sources: &mut Sources, options: &LoadOptions) -> Result<Self> {
        let checkpoint = sources.checkpoint(&options.source)?;
        let spec = Self::new(checkpoint, options.settings()?, Depth::Config)?;
        spec.weights.loadable.clone()?;
        Ok(spec)
    }

    fn fetch_more(&mut self, sources: &Sources) -> Result<()> {
        let Checkpoint { folder, .. } = &self.checkpoint;
        let size = self.config.vocab_size;
        let original = ORIGINALS.into_iter().find(|(tokens, _)| *tokens == size);
        let Some((_, original)) = original.filter(|_| !has_tokenizer(folder)) else {
            return Ok(());
        };
        let lacking = |error: Error| {
            let message = format!(
                "{} has no tokenizer, and that of {original} is not at hand: {error}",
                folder.display()
            );
            Error::new(error.kind(), message)
        };
        self.tokenizer_folder = sources.tokenizer_of(original).map_err(lacking)?;
        Ok(())
    }

    fn kind(&self) -> ModelKind {
        ModelKind::Speech
    }

    fn context_length(&self) -> usize {
        self.config.context_length
    }

    fn memory_need(&self) -> MemoryNeed<'_> {
        let one_window = self.encoding_bytes + self.window_bytes.iter().sum::<u64>();
        let footprint = Footprint {
            weight_bytes: self.weights.bytes,
            streamable: None,
            short_bytes: one_window,
            working_bytes: one_window,
        };
        MemoryNeed { folder: &self.checkpoint.folder, footprint, includes_activations: true }
    }
}

impl SpeechSpec {
    /// Builds the network at `depth`, and keeps only its size.
    pub fn new(checkpoint: Checkpoint, settings: NetworkSettings, depth: Depth) -> Result<Self> {
        let config = WhisperConfig::read(&checkpoint.config)?;
        threads::run(move || {
            let (model, weights) = Self::open(&checkpoint, &settings, depth)?;
            let cache_bytes = model.decoder.layout().cache_bytes(config.context_length);
            Ok(Self {
                weights: WeightSummary::of(&weights, &[]),
                window_bytes: [model.cross_kv_bytes(), cache_bytes],
                encoding_bytes: model.encoding_bytes(),
                tokenizer_folder: checkpoint.folder.clone(),
                checkpoint,
                config,
                settings,
            })
        })
    }

    /// Builds the network, and returns it with the weights, which record what it asked for.
    pub fn open(
        checkpoint: &Checkpoint,
        settings: &NetworkSettings,
        depth: Depth,
    ) -> Result<(Whisper, Weights)> {
        let weights = checkpoint.open(settings, depth)?.trained_in_f16();
        let generation =
            Config::read_if_present(&checkpoint.folder.join("generation_config.json"))?;
        Ok((
            Whisper::load(&WhisperConfig::read(&checkpoint.config)?, &generation, &weights)?,
            weights,
        ))
    }

    /// Checks that every tensor is there with its shape, and loads none.
    pub fn verify(&self) -> Result<Self> {
        Self::new(self.checkpoint.clone(), self.settings.clone(), Depth::Headers)
    }

    pub fn load(&self) -> Result<Resident<Whisper>> {
        Resident::load(&self.settings, Streaming::default(), || {
            let (model, weights) = Self::open(&self.checkpoint, &self.settings, Depth::Tensors)?;
            self.checkpoint.check_unused(&weights, &self.settings)?;
            Ok((model, weights.bytes()))
        })
    }

    pub fn load_vocabulary(&self) -> Result<SpeechVocabulary> {
        SpeechVocabulary::read(
            &self.tokenizer_folder,
            &self.checkpoint.config,
            self.config.vocab_size,
        )
    }
}

fn has_tokenizer(folder: &Path) -> bool {
    ["tokenizer.json", "vocab.json"].iter().any(|name| folder.join(name).exists())
}
