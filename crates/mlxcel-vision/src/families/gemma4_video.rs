//! Video for Gemma 4: evenly spaced frames, each a small image after its time.

use mlxcel_core::{Config, Result};
use mlxcel_media::{FrameGroup, FramePlan, FrameSampler, VideoMetadata, VideoProcessor};
use serde_json::json;

use super::config::{TokenNames, frame_count, frame_rate, minutes_and_seconds, token};
use super::gemma4::{WithinBudget, with_pixel_defaults};

const MARKER: &str = "<|video|>";

pub(super) fn processor(
    config: &Config,
    settings: &Config,
    token_name: TokenNames,
) -> Result<VideoProcessor> {
    let settings = with_pixel_defaults(settings, 70)
        .with_defaults(json!({"do_sample_frames": true, "num_frames": 32}));
    let samples = settings.flag("do_sample_frames")?;
    let sampler = EvenFrames {
        frames: frame_count(&settings, "num_frames")?.filter(|_| samples),
        fps: frame_rate(&settings)?.filter(|_| samples),
        budget: WithinBudget::read(config, &settings, token_name)?,
    };
    // transformers adds the video token to a tokenizer that lacks it. Its embedding is never read, so the
    // image token serves as well.
    let placeholder = token(config, "video_token_id", token_name)
        .or_else(|_| token(config, "image_token_id", token_name))?;
    VideoProcessor::new(&settings, MARKER, &placeholder, sampler)
}

/// Takes so many `frames`, or else `fps` frames a second, or else all.
struct EvenFrames {
    frames: Option<usize>,
    fps: Option<f64>,
    budget: WithinBudget,
}

impl FrameSampler for EvenFrames {
    fn plan(&self, video: &VideoMetadata, max_tiles: usize) -> Result<FramePlan> {
        let WithinBudget { side, start, end, .. } = &self.budget;
        let by_rate = self.fps.map(|fps| (video.timestamp(video.frames) * fps) as usize);
        let count = self.frames.or(by_rate).unwrap_or(video.frames).clamp(1, video.frames);
        let group = |index: usize| {
            let frame = index * video.frames / count;
            let closing = if index == 0 { String::new() } else { format!("{end} ") };
            let opening =
                format!("{closing}{} {start}", minutes_and_seconds(video.timestamp(frame)));
            FrameGroup { opening, frames: vec![frame], time: None }
        };
        let grid = self.budget.grid(video.size.1, video.size.0).within_tiles(max_tiles);
        Ok(FramePlan {
            sizes: vec![grid.size(*side)],
            tokens: grid.tokens(),
            grid: None,
            groups: (0..count).map(group).collect(),
            ending: end.clone(),
        })
    }
}
