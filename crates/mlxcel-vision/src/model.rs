//! The one wrapper around every vision family's text model.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::{cast, narrow};
use mlxcel_core::backend::sharing;
use mlxcel_core::generate::{ImageEncoder, PromptImage};
use mlxcel_core::{
    BlockHead, Cache, Config, Digest, DraftHead, Error, ImageSpan, LanguageModel, Layout, Result,
    SequenceId, Shortlist, Step, Weights,
};
use mlxcel_image::TileGroup;

use crate::encoder::Encoder;
use crate::families;

/// The size limit of the cache of image features.
const FEATURE_CACHE_BYTES: usize = 128 << 20;

/// A text model with an image encoder.
///
/// Every method goes to the same method of the text model, so that an override there is never
/// skipped. Images reach it as embeddings.
pub struct VisionLanguageModel {
    text: Box<dyn LanguageModel>,
    vision: Rc<CachingEncoder>,
}

struct CachingEncoder {
    encoder: Box<dyn Encoder>,
    dtype: Dtype,
    /// Features by their pixels' digest, the least recently used first. This cache spares the tower
    /// where the prefix cache cannot, as when the words before an image change.
    recent: RefCell<VecDeque<(Digest, Array)>>,
}

impl VisionLanguageModel {
    /// Builds the vision model that `config` describes. `load_text` builds the text model from its
    /// config and weights, as `mlxcel_models::load` does.
    pub fn load(
        config: &Config,
        weights: &Weights,
        load_text: impl FnOnce(&Config, &Weights) -> Result<Box<dyn LanguageModel>>,
    ) -> Result<Self> {
        let text = Self::load_text_model(config, weights, load_text)?;
        let family = families::of(config)?;
        let config = family.complete(config)?;
        let encoder = (family.encoder)(&config, &weights.for_tower())?;
        Ok(Self {
            text,
            vision: CachingEncoder { encoder, dtype: weights.dtype(), recent: RefCell::default() }
                .into(),
        })
    }

    /// Whether a checkpoint has its vision tower. mlx-lm's conversions keep the `model_type`, but
    /// drop everything except the text model. Some keep Gemma 4's projector, `embed_vision`, which
    /// is not a tower.
    pub fn has_tower(config: &Config, weights: &Weights) -> bool {
        !families::has_lost_tower(config)
            && (weights.mentions("vision_") || weights.mentions("visual"))
    }

    /// Builds only the text model of a vision checkpoint, as [`Self::load`] does.
    pub fn load_text_model(
        config: &Config,
        weights: &Weights,
        load_text: impl FnOnce(&Config, &Weights) -> Result<Box<dyn LanguageModel>>,
    ) -> Result<Box<dyn LanguageModel>> {
        for module in ["audio", "audio_tower", "embed_audio"] {
            weights.ignore(module);
            weights.at("model").ignore(module);
        }
        let text = families::of(config)?.complete(config)?.section("text_config")?;
        load_text(&text, &weights.text_model())
    }

    /// The encoder that a scheduler needs for this model. It takes each image as a [`TileGroup`].
    pub fn image_encoder(&self) -> Rc<dyn ImageEncoder> {
        self.vision.clone()
    }
}

fn tiles_of(image: &PromptImage) -> Result<&TileGroup> {
    image.input.downcast_ref().ok_or_else(|| Error::input("the image is not a `TileGroup`"))
}

impl ImageEncoder for CachingEncoder {
    fn span(&self, image: &PromptImage) -> Result<ImageSpan> {
        let group = tiles_of(image)?;
        Ok(ImageSpan {
            digest: group.digest,
            positions: image.start..image.start + group.tokens,
            bidirectional: self.encoder.is_bidirectional(),
            grid: group.grid.map(|grid| [1, grid.rows, grid.columns]),
            time: None,
        })
    }

    fn encode(&self, image: &PromptImage) -> Result<Array> {
        let group = tiles_of(image)?;
        let mut recent = self.recent.borrow_mut();
        let known = recent
            .iter()
            .position(|(digest, _)| *digest == group.digest)
            .and_then(|place| recent.remove(place));
        let features = match known {
            Some((_, features)) => features,
            None => {
                let pixels = Array::from_iter(group.pixels(), &group.shape());
                self.encoder.encode(&cast(&pixels, self.dtype)?, group)?
            }
        };
        // Evaluating one group at a time bounds the tower's memory. Any tower's pass is a long one.
        sharing::eval([&features], usize::MAX)?;
        while recent.iter().map(|(_, features)| features.nbytes()).sum::<usize>()
            > FEATURE_CACHE_BYTES
        {
            recent.pop_front();
        }
        recent.push_back((group.digest, features.clone()));
        let Some(row) = group.row else {
            return Ok(features);
        };
        narrow(&features, 1, (row * group.tokens) as i32..((row + 1) * group.tokens) as i32)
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
