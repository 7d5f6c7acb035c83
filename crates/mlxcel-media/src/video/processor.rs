//! From a video to its chosen frames, and the text that stands for them in a prompt.

use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};

use image::RgbImage;
use mlxcel_base::{Config, Result};
use mlxcel_image::pixels::{Resampler, Size};
use mlxcel_image::{FrameNormalizer, Grid};

use super::file::Video;
use super::frames;
use super::metadata::VideoMetadata;
use crate::expansion::{Expansion, Limits, Span};
use crate::recent::Recent;

/// The size limit of the cache of frames. A video with more is not kept.
const CACHE_BYTES: usize = 128 << 20;
/// The most frames that a model is shown of one video.
const MAX_SHOWN_FRAMES: usize = 4096;

/// How one family chooses a video's frames, and tells their times.
pub trait FrameSampler: Send + Sync {
    /// A frame counts as an image for `max_tiles`.
    fn plan(&self, video: &VideoMetadata, max_tiles: usize) -> Result<FramePlan>;
}

/// All that a video becomes but its pixels, so that it can be refused before it is decoded.
pub struct FramePlan {
    /// The sizes that each frame is resized to, one after another.
    pub sizes: Vec<Size>,
    /// The tokens of each group.
    pub tokens: usize,
    /// The rows and columns of those tokens, if the text model gives them positions on three axes.
    pub grid: Option<Grid>,
    /// The groups, of which there is at least one.
    pub groups: Vec<FrameGroup>,
    /// The text after the last group.
    pub ending: String,
}

/// Frames that the vision tower encodes together.
pub struct FrameGroup {
    /// The text before its placeholders.
    pub opening: String,
    /// The indices of its frames.
    pub frames: Vec<usize>,
    /// See [`TileGroup::time`](mlxcel_image::TileGroup::time).
    pub time: Option<usize>,
}

/// Turns videos into frames and placeholder tokens, as one checkpoint wants them.
pub struct VideoProcessor {
    /// What a chat template writes for a video.
    pub marker: String,
    /// The token whose embeddings the frames' features replace.
    pub placeholder: String,
    sampler: Box<dyn FrameSampler>,
    resampler: Resampler,
    normalizer: FrameNormalizer,
    /// Each turn of a conversation brings its videos again, and decoding one can take minutes.
    recent: Mutex<Recent<Expansion>>,
}

impl VideoProcessor {
    /// `settings` are those of transformers' video processor, with the family's defaults.
    pub fn new(
        settings: &Config,
        marker: &str,
        placeholder: &str,
        sampler: impl FrameSampler + 'static,
    ) -> Result<Self> {
        Ok(Self {
            marker: marker.into(),
            placeholder: placeholder.into(),
            sampler: Box::new(sampler),
            resampler: Resampler::read(settings)?,
            normalizer: FrameNormalizer::read(settings)?,
            recent: Recent::new(CACHE_BYTES).into(),
        })
    }

    /// What a video would become.
    pub fn plan(&self, video: &VideoMetadata, max_tiles: NonZeroUsize) -> Result<FramePlan> {
        self.sampler.plan(video, max_tiles.get())
    }

    pub(crate) fn expand(&self, video: &Video, limits: Limits) -> Result<Expansion> {
        let recent = || self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        let key = blake3::keyed_hash(&video.digest, &limits.max_tiles.get().to_le_bytes()).into();
        if let Some(expansion) = recent().get(&key) {
            return Ok(expansion);
        }
        let expansion = self.decode(video, limits)?;
        let bytes = expansion.spans.iter().map(Span::bytes).sum();
        if bytes <= CACHE_BYTES {
            recent().insert(key, expansion.clone(), bytes);
        }
        Ok(expansion)
    }

    fn decode(&self, video: &Video, limits: Limits) -> Result<Expansion> {
        let metadata = VideoMetadata::probe(video, limits)?;
        let plan = self.plan(&metadata, limits.max_tiles)?;
        let shown = Vec::from_iter(plan.groups.iter().flat_map(|group| &group.frames).copied());
        if shown.len() > MAX_SHOWN_FRAMES {
            return Err(video.refuse(format!(
                "would be shown in {} frames by this model's settings; the limit is {MAX_SHOWN_FRAMES}",
                shown.len()
            )));
        }
        (limits.check_tokens)(plan.tokens * plan.groups.len())?;

        let repeats = || shown.chunk_by(usize::eq);
        let indices = Vec::from_iter(repeats().map(|same| same[0]));
        let (mut repeats, mut frames) = (repeats().map(<[_]>::len), Vec::new());
        frames::decode(video, &indices, metadata.size, limits, |frame| {
            let resize = |frame: RgbImage, &size| self.resampler.resize(&frame, size);
            let frame = plan.sizes.iter().try_fold(frame, resize)?;
            frames.extend(std::iter::repeat_n(frame, repeats.next().unwrap_or(0)));
            Ok(())
        })?;

        let mut frames = frames.into_iter();
        let mut expansion = Expansion { text: String::new(), spans: Vec::new() };
        for FrameGroup { opening, frames: indices, time } in plan.groups {
            let frames = frames.by_ref().take(indices.len()).collect();
            let mut group = self.normalizer.group(frames, plan.tokens);
            (group.grid, group.time) = (plan.grid, time);
            expansion.text += &(opening + &self.placeholder.repeat(plan.tokens));
            expansion.spans.push(Span::Tiles(group));
        }
        expansion.text += &plan.ending;
        Ok(expansion)
    }
}
