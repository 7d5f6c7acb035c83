//! From a recording to the frames that an audio tower encodes.

use std::sync::Arc;

use mlxcel_audio::Recording;
use mlxcel_base::{Error, Result};

/// How one family prepares sound for its tower.
pub trait FeatureExtractor: Send + Sync {
    /// The longest recording that the family takes.
    fn max_seconds(&self) -> f64;

    /// The spans of one channel of `samples` at 16 kHz. Sound that is too short has none.
    fn extract(&self, samples: Vec<f32>) -> Result<Vec<AudioSpan>>;
}

/// Turns recordings into frames and placeholder tokens, as one checkpoint wants them.
pub struct AudioProcessor {
    /// What a chat template writes for a recording.
    pub marker: String,
    /// The token whose embeddings a recording's features replace.
    pub placeholder: String,
    /// The tokens before and after the placeholders.
    pub tags: [String; 2],
    /// The family's own work.
    pub extractor: Box<dyn FeatureExtractor>,
}

/// Frames of sound that an audio tower encodes together.
#[derive(Clone)]
pub struct AudioSpan {
    /// How many placeholder tokens its features fill.
    pub tokens: usize,
    /// A hash of its frames, by which features and prefixes are cached.
    pub digest: [u8; 32],
    values: Arc<[f32]>,
    width: usize,
}

impl AudioProcessor {
    /// Decodes `recording`, until `check_wanted` fails.
    pub(crate) fn spans(
        &self,
        recording: &Recording,
        check_wanted: &dyn Fn() -> Result<()>,
    ) -> Result<Vec<AudioSpan>> {
        let mut samples = Vec::new();
        recording.decode(self.extractor.max_seconds(), |piece| {
            samples.extend_from_slice(piece);
            check_wanted()
        })?;
        let spans = self.extractor.extract(samples)?;
        if spans.is_empty() {
            return Err(Error::input(format!("{} is too short to be heard", recording.name())));
        }
        Ok(spans)
    }

    /// What takes the place of the marker, for a recording of so many `tokens`.
    pub(crate) fn text(&self, tokens: usize) -> String {
        self.tags.join(&self.placeholder.repeat(tokens))
    }
}

impl AudioSpan {
    /// `values` holds one frame of `width` values after another.
    pub fn new(values: Vec<f32>, width: usize, tokens: usize) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("mlxcel audio frames");
        let digest = hasher.update(bytemuck::cast_slice(&values)).finalize().into();
        Self { tokens, digest, values: values.into(), width }
    }

    /// The values of every frame.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The shape of [`Self::values`]: `[1, frames, width]`.
    pub fn shape(&self) -> [i32; 3] {
        [1, (self.values.len() / self.width) as i32, self.width as i32]
    }
}
