//! Video for the Qwen-VLs, whose towers merge each pair of frames.
//!
//! Qwen3-VL and its successors write the time before each pair. Qwen2-VL and Qwen2.5-VL have one run of
//! placeholders, and tell the time by positions.

use mlxcel_core::{Config, Result};
use mlxcel_image::Grid;
use mlxcel_media::{FrameGroup, FramePlan, FrameSampler, VideoMetadata, VideoProcessor};
use serde_json::json;

use super::config::{TokenNames, frame_count, frame_rate, token};
use super::llava::with_clip_defaults;
use super::qwen2_vl::is_first;
use super::qwen3_vl::{WithinArea, merged_side, pixel_bounds};

/// The rate that Qwen's own tools sample at.
const USUAL_FPS: f64 = 2.0;
/// Qwen2-VL's processor takes every frame unless its settings say otherwise, which makes tens of
/// thousands of tokens of a few seconds. A video that would have more than this is sampled after all.
const MAX_UNSAMPLED_TOKENS: usize = 16_384;

/// The settings that both generations have.
#[derive(Clone)]
struct Settings {
    /// The tokens before and after a run of placeholders.
    tags: [String; 2],
    area: WithinArea,
    /// The frames that the tower merges.
    merged: usize,
    frames: Option<usize>,
    fps: Option<f64>,
    /// The least and the most frames that `fps` gives.
    frame_bounds: [usize; 2],
    /// `max_video_tokens` in pixels. It applies only with `is_capped`.
    cap: f64,
    is_capped: bool,
}

impl Settings {
    fn read(
        config: &Config,
        settings: &Config,
        token_name: TokenNames,
        bounds: [i32; 2],
    ) -> Result<Self> {
        let vision = config.section("vision_config")?;
        let merged = vision.count("temporal_patch_size")?;
        settings.only("temporal_patch_size", merged)?;
        let side = merged_side(&vision, settings)?;
        let tag = |key| token(config, key, token_name);
        let samples = settings.flag("do_sample_frames")?;
        Ok(Self {
            tags: [tag("vision_start_token_id")?, tag("vision_end_token_id")?],
            area: WithinArea::new(side, pixel_bounds(settings, bounds)?, settings)?,
            merged: merged as usize,
            frames: frame_count(settings, "num_frames")?.filter(|_| samples),
            fps: frame_rate(settings)?.filter(|_| samples),
            frame_bounds: [
                frame_count(settings, "min_frames")?.unwrap_or(4),
                frame_count(settings, "max_frames")?.unwrap_or(768),
            ],
            cap: f64::from(settings.length("max_video_tokens")?) * f64::from(side * side),
            is_capped: settings.flag("cap_pixels_per_frame")?,
        })
    }

    /// How many frames the settings ask of `video`, or `None` if they ask for all.
    fn count(&self, video: &VideoMetadata) -> Option<usize> {
        let [least, most] = self.frame_bounds;
        let by_rate = self.fps.map(|fps| (video.timestamp(video.frames) * fps) as usize);
        self.frames.or(by_rate.map(|count| count.max(least).min(most).min(video.frames)))
    }

    /// A plan that shows `frames` in groups, of which the last is filled up with its last frame.
    /// `describe` gives the opening and the time of a group, from its index and its frames.
    fn plan(
        &self,
        frames: &[usize],
        grid: Grid,
        describe: impl Fn(usize, &[usize]) -> (String, Option<usize>),
    ) -> FramePlan {
        let group = |(index, frames): (usize, &[usize])| {
            let mut frames = frames.to_vec();
            frames.resize(self.merged, frames[frames.len() - 1]);
            let (opening, time) = describe(index, &frames);
            FrameGroup { opening, frames, time }
        };
        FramePlan {
            sizes: vec![grid.size(self.area.side)],
            tokens: grid.tokens(),
            grid: Some(grid),
            groups: frames.chunks(self.merged).enumerate().map(group).collect(),
            ending: self.tags[1].clone(),
        }
    }

    /// The area with at most `pixels`, but still a little more than its least, for so many `frames`.
    fn capped_area(&self, pixels: f64, frames: usize) -> WithinArea {
        let mut area = self.area;
        area.bounds[1] = pixels.floor().max((area.bounds[0] * 1.05).floor()) * frames as f64;
        area
    }
}

fn processor(
    config: &Config,
    settings: &Config,
    token_name: TokenNames,
    tags: &[String; 2],
    sampler: impl FrameSampler + 'static,
) -> Result<VideoProcessor> {
    let placeholder = token(config, "video_token_id", token_name)?;
    VideoProcessor::new(settings, &tags.join(&placeholder), &placeholder, sampler)
}

pub(super) fn qwen3_processor(
    config: &Config,
    settings: &Config,
    token_name: TokenNames,
) -> Result<VideoProcessor> {
    let stated = settings.with_defaults(json!({
        "resample": 3, "image_mean": 0.5, "image_std": 0.5, "do_sample_frames": true, "fps": USUAL_FPS,
        "max_video_tokens": 768,
    }));
    let mut settings = Settings::read(config, &stated, token_name, [128 * 32 * 32, 768 * 32 * 32])?;
    settings.area = settings.area.enlarging_slivers();
    processor(config, &stated, token_name, &settings.tags.clone(), Timestamped(settings))
}

/// Qwen3-VL's frames, which share one bound on their pixels.
struct Timestamped(Settings);

impl FrameSampler for Timestamped {
    fn plan(&self, video: &VideoMetadata, max_tiles: usize) -> Result<FramePlan> {
        let Self(settings @ Settings { tags: [start, end], merged, .. }) = self;
        let count = settings.count(video).unwrap_or(video.frames);
        let step = (video.frames - 1) as f64 / (count - 1).max(1) as f64;
        let frames =
            Vec::from_iter((0..count).map(|at| (at as f64 * step).round_ties_even() as usize));
        let area = match settings.is_capped {
            true => settings
                .capped_area(settings.cap.min(settings.area.bounds[1] / count as f64), count),
            false => settings.area,
        };
        let grid = area.grid(video.size, count.next_multiple_of(*merged))?.within_tiles(max_tiles);
        Ok(settings.plan(&frames, grid, |index, frames| {
            let seconds = (video.timestamp(frames[0]) + video.timestamp(frames[merged - 1])) / 2.0;
            let closing = if index == 0 { "" } else { end };
            (format!("{closing}<{seconds:.1} seconds>{start}"), None)
        }))
    }
}

pub(super) fn qwen2_processor(
    config: &Config,
    settings: &Config,
    token_name: TokenNames,
) -> Result<VideoProcessor> {
    let stated = with_clip_defaults(settings).with_defaults(json!({"max_video_tokens": 128_000}));
    let settings = Settings::read(config, &stated, token_name, [128 * 28 * 28, 768 * 28 * 28])?;
    let positions_per_second = match is_first(config)? {
        true => None,
        false => Some(config.section("vision_config")?.count("tokens_per_second")? as f32),
    };
    let tags = settings.tags.clone();
    processor(config, &stated, token_name, &tags, Positioned { settings, positions_per_second })
}

/// Qwen2-VL's frames, which each have the bound on their pixels to themselves.
struct Positioned {
    settings: Settings,
    /// Qwen2.5-VL's positions follow the clock. Without this, each group has the next position.
    positions_per_second: Option<f32>,
}

impl Positioned {
    fn plan_with(
        &self,
        settings: &Settings,
        video: &VideoMetadata,
        max_tiles: usize,
    ) -> Result<FramePlan> {
        let merged = settings.merged;
        let whole_groups = |count: usize| match settings.frames {
            Some(_) => (count as f64 / merged as f64).round_ties_even() as usize * merged,
            None => count / merged * merged,
        };
        let count = settings.count(video).map_or(video.frames, whole_groups).clamp(1, video.frames);
        let step = video.frames as f64 / count as f64;
        // transformers has these in `f32`, which rounds some of them up to a whole number.
        let frames = Vec::from_iter((0..count).map(|at| (at as f64 * step) as f32 as usize));
        let share = (settings.cap * 0.9).floor() * merged as f64 / count as f64;
        let area = match settings.is_capped {
            true => settings.capped_area(share.min(settings.area.bounds[1]), 1),
            false => settings.area,
        };
        let grid = area.grid(video.size, 1)?.within_tiles(max_tiles);
        let seconds = merged as f64 / (count as f64 / video.frames as f64 * video.fps);
        let interval = self.positions_per_second.map_or(1.0, |rate| rate * seconds as f32);
        Ok(settings.plan(&frames, grid, |index, _| match index {
            0 => (settings.tags[0].clone(), None),
            _ => (String::new(), Some((index as f32 * interval) as usize)),
        }))
    }
}

impl FrameSampler for Positioned {
    fn plan(&self, video: &VideoMetadata, max_tiles: usize) -> Result<FramePlan> {
        let settings = &self.settings;
        let tokens =
            settings.area.grid(video.size, 1)?.tokens() * video.frames.div_ceil(settings.merged);
        let is_short = tokens <= MAX_UNSAMPLED_TOKENS && video.frames <= settings.frame_bounds[1];
        if is_short || settings.count(video).is_some() {
            return self.plan_with(settings, video, max_tiles);
        }
        let usual = Settings { fps: Some(USUAL_FPS), is_capped: true, ..settings.clone() };
        self.plan_with(&usual, video, max_tiles)
    }
}
