//! The one wrapper around the text model of every family that sees or hears.

use std::cell::RefCell;
use std::rc::Rc;

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::{cast, narrow};
use mlxcel_core::backend::sharing;
use mlxcel_core::generate::{ImageEncoder, PromptImage};
use mlxcel_core::{
    BlockHead, Cache, Config, DraftHead, Error, ImageSpan, LanguageModel, Layout, Result,
    SequenceId, Shortlist, Step, Weights,
};
use mlxcel_image::TileGroup;
use mlxcel_media::{MediaKind, Recent, Span};

use crate::encoder::{AudioEncoder, Encoder};
use crate::families;

/// The size limit of the cache of features.
const FEATURE_CACHE_BYTES: usize = 128 << 20;

/// A text model with an image encoder, an audio encoder or both.
///
/// Every method goes to the same method of the text model, so that an override there is never
/// skipped. Media reach it as embeddings.
pub struct VisionLanguageModel {
    text: Box<dyn LanguageModel>,
    encoder: Rc<CachingEncoder>,
}

struct CachingEncoder {
    vision: Option<Box<dyn Encoder>>,
    audio: Option<Box<dyn AudioEncoder>>,
    dtype: Dtype,
    /// This cache spares the tower where the prefix cache cannot, as when the words before an image
    /// change.
    recent: RefCell<Recent<Array>>,
}

impl VisionLanguageModel {
    /// Builds the model that `config` describes. `load_text` builds the text model from its config and
    /// weights, as `mlxcel_models::load` does.
    pub fn load(
        config: &Config,
        weights: &Weights,
        load_text: impl FnOnce(&Config, &Weights) -> Result<Box<dyn LanguageModel>>,
    ) -> Result<Self> {
        let family = families::of(config)?;
        let (config, text) = (family.complete(config)?, text_model(config, weights, load_text)?);
        let tower = &weights.for_tower();
        let vision = family.vision.map(|vision| (vision.encoder)(&config, tower)).transpose()?;
        let audio = family.audio.map_or(Ok(None), |audio| (audio.encoder)(&config, tower))?;
        ignore_audio(weights);
        let recent = Recent::new(FEATURE_CACHE_BYTES).into();
        let encoder = CachingEncoder { vision, audio, dtype: weights.dtype(), recent };
        Ok(Self { text, encoder: encoder.into() })
    }

    /// Whether a checkpoint has a tower to [load](Self::load): its vision tower, or the audio tower of a
    /// family that only hears. mlx-lm's conversions keep the `model_type`, but drop everything except
    /// the text model. Some keep Gemma 4's projector, `embed_vision`, which is not a tower.
    pub fn has_tower(config: &Config, weights: &Weights) -> bool {
        if families::of(config).is_ok_and(|family| family.vision.is_none()) {
            return weights.mentions("audio_tower");
        }
        !families::has_lost_tower(config)
            && (weights.mentions("vision_") || weights.mentions("visual"))
    }

    /// Whether the checkpoint of a family that takes `kind` has the tower for it. Loads no tensor.
    pub fn has_tower_for(kind: MediaKind, config: &Config, weights: &Weights) -> bool {
        // A family that also sees may have lost its audio tower alone. Its encoder then declines.
        let is_declined = || {
            let family = families::of(config).ok().filter(|family| family.vision.is_some())?;
            let encoder =
                (family.audio?.encoder)(&family.complete(config).ok()?, &weights.for_tower());
            Some(matches!(encoder, Ok(None)))
        };
        Self::has_tower(config, weights)
            && (kind != MediaKind::Audio || is_declined() != Some(true))
    }

    /// Builds only the text model of a vision checkpoint, as [`Self::load`] does.
    pub fn load_text_model(
        config: &Config,
        weights: &Weights,
        load_text: impl FnOnce(&Config, &Weights) -> Result<Box<dyn LanguageModel>>,
    ) -> Result<Box<dyn LanguageModel>> {
        let text = text_model(config, weights, load_text);
        ignore_audio(weights);
        text
    }

    /// The encoder that a scheduler needs for this model. It takes each input as a [`Span`].
    pub fn image_encoder(&self) -> Rc<dyn ImageEncoder> {
        self.encoder.clone()
    }

    /// What to call the model's towers.
    pub fn describe_towers(&self) -> &'static str {
        match (&self.encoder.vision, &self.encoder.audio) {
            (Some(_), Some(_)) => "vision and audio towers",
            (None, _) => "audio tower",
            (_, None) => "vision tower",
        }
    }
}

fn text_model(
    config: &Config,
    weights: &Weights,
    load_text: impl FnOnce(&Config, &Weights) -> Result<Box<dyn LanguageModel>>,
) -> Result<Box<dyn LanguageModel>> {
    let family = families::of(config)?;
    let weights = match family.tensor_name {
        Some(new_name) => weights.rename_tensors(new_name)?,
        None => weights.text_model(),
    };
    load_text(&family.complete(config)?.section("text_config")?, &weights)
}

/// Passes over the audio tensors that nothing has taken, as in a family whose audio is not supported.
fn ignore_audio(weights: &Weights) {
    for module in ["audio", "audio_tower", "embed_audio"] {
        weights.ignore(module);
        weights.at("model").ignore(module);
    }
}

fn span_of(image: &PromptImage) -> Result<&Span> {
    image.input.downcast_ref().ok_or_else(|| Error::input("the image is not a `Span`"))
}

impl CachingEncoder {
    fn vision(&self) -> Result<&dyn Encoder> {
        self.vision.as_deref().ok_or_else(|| Error::input("this model has no vision tower"))
    }

    fn audio(&self) -> Result<&dyn AudioEncoder> {
        self.audio.as_deref().ok_or_else(|| Error::input("this model has no audio tower"))
    }

    fn run_tower(&self, span: &Span) -> Result<Array> {
        match span {
            Span::Tiles(group) => {
                let pixels = Array::from_iter(group.pixels(), &group.shape());
                self.vision()?.encode(&cast(&pixels, self.dtype)?, group)
            }
            Span::Audio(sound) => {
                let frames = Array::from_slice(sound.values(), &sound.shape());
                self.audio()?.encode(&cast(&frames, self.dtype)?)
            }
        }
    }
}

impl ImageEncoder for CachingEncoder {
    fn span(&self, image: &PromptImage) -> Result<ImageSpan> {
        let span = span_of(image)?;
        let causal = ImageSpan {
            digest: span.digest(),
            positions: image.start..image.start + span.tokens(),
            bidirectional: false,
            grid: None,
            time: None,
        };
        match span {
            Span::Tiles(group) => Ok(ImageSpan {
                bidirectional: self.vision()?.is_bidirectional(),
                grid: group.grid.map(|grid| [1, grid.rows, grid.columns]),
                time: group.time,
                ..causal
            }),
            Span::Audio(_) => self.audio().map(|_| causal),
        }
    }

    fn encode(&self, image: &PromptImage) -> Result<Array> {
        let span = span_of(image)?;
        let mut recent = self.recent.borrow_mut();
        let features = match recent.get(&span.digest()) {
            Some(features) => features,
            None => {
                let features = self.run_tower(span)?;
                // Evaluating one span at a time bounds the tower's memory. Any tower's pass is a long one.
                sharing::eval([&features], usize::MAX)?;
                recent.insert(span.digest(), features.clone(), features.nbytes());
                features
            }
        };
        let Span::Tiles(TileGroup { row: Some(row), tokens, .. }) = span else {
            return Ok(features);
        };
        narrow(&features, 1, (row * tokens) as i32..((row + 1) * tokens) as i32)
    }
}

impl LanguageModel for VisionLanguageModel {
    fn layout(&self) -> &Layout {
        self.text.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.text.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.text.hidden_states(embeddings, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.text.head(hidden)
    }

    fn shares_prompt_ends(&self) -> bool {
        self.text.shares_prompt_ends()
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        self.text.draft_head()
    }

    fn block_head(&self) -> Option<&dyn BlockHead> {
        self.text.block_head()
    }

    fn shortlisted_head(&self, hidden: &Array, shortlist: &Shortlist) -> Result<Array> {
        self.text.shortlisted_head(hidden, shortlist)
    }

    fn forward(&self, ids: &Array, cache: &mut Cache) -> Result<Array> {
        self.text.forward(ids, cache)
    }

    fn forward_last_logits(
        &self,
        ids: &Array,
        cache: &mut Cache,
        last_pos: usize,
    ) -> Result<Array> {
        self.text.forward_last_logits(ids, cache, last_pos)
    }

    fn forward_last_logits_with_sequence_id(
        &self,
        ids: &Array,
        cache: &mut Cache,
        sequence: SequenceId,
        last_pos: usize,
    ) -> Result<Array> {
        self.text.forward_last_logits_with_sequence_id(ids, cache, sequence, last_pos)
    }

    fn forward_last_logits_with_embeddings_and_sequence_id(
        &self,
        ids: &Array,
        embeddings: Option<&Array>,
        cache: &mut Cache,
        sequence: SequenceId,
        last_pos: usize,
    ) -> Result<Array> {
        self.text.forward_last_logits_with_embeddings_and_sequence_id(
            ids, embeddings, cache, sequence, last_pos,
        )
    }
}
