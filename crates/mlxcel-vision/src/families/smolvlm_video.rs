//! Video for SmolVLM2: a sentence about the video, and then each frame as one tile after its time.

use mlxcel_core::{Config, Result};
use mlxcel_media::{FrameGroup, FramePlan, FrameSampler, VideoMetadata, VideoProcessor};
use serde_json::json;

use super::config::{TokenNames, frame_count, frame_rate, minutes_and_seconds, token};
use super::idefics3::{FENCE, OVERVIEW, Tagged};

/// No token, and the published templates never write it.
const MARKER: &str = "<video>";

pub(super) fn processor(
    config: &Config,
    settings: &Config,
    token_name: TokenNames,
) -> Result<VideoProcessor> {
    let sampling = settings.maybe("video_sampling", Config::section)?;
    let sampling =
        sampling.unwrap_or_else(|| settings.clone()).with_alias("max_frames", "num_frames");
    // The size for images outranks the one for video, as in transformers.
    let size = sampling.raw("video_size").map(|size| json!({"size": size}));
    let (tiling, settings) =
        Tagged::read(config, &settings.with_defaults(size.unwrap_or_default()))?;
    let sampler = Captioned {
        tiling,
        fps: frame_rate(&sampling)?.unwrap_or(1.0),
        max_frames: frame_count(&sampling, "max_frames")?.unwrap_or(64),
    };
    VideoProcessor::new(&settings, MARKER, &token(config, "image_token_id", token_name)?, sampler)
}

struct Captioned {
    tiling: Tagged,
    fps: f64,
    max_frames: usize,
}

impl Captioned {
    /// Evenly spaced frames. A long video's first and last seconds are passed over.
    fn frames(&self, video: &VideoMetadata) -> Vec<usize> {
        let count =
            ((self.fps * video.duration).round_ties_even() as usize).clamp(1, self.max_frames);
        let whole = [0, video.frames - 1];
        let inner =
            [video.fps, video.frames as f64 - video.fps].map(|at| (at as usize).min(whole[1]));
        let is_long = video.duration - 2.0 > self.max_frames as f64 * self.fps;
        let [first, last] = if is_long && inner[0] < inner[1] { inner } else { whole };
        let step = (last - first) as f64 / (count - 1).max(1) as f64;
        let mut frames =
            Vec::from_iter((0..count).map(|at| (at as f64 * step + first as f64) as usize));
        if count > 1 {
            frames[count - 1] = last;
        }
        frames.dedup();
        frames
    }
}

impl FrameSampler for Captioned {
    fn plan(&self, video: &VideoMetadata, _max_tiles: usize) -> Result<FramePlan> {
        let Tagged { side, longest_edge, tokens, .. } = self.tiling;
        let frames = self.frames(video);
        let introduction = format!(
            "You are provided the following series of {} frames from a {}:{} [H:MM:SS] video.\n",
            in_words(frames.len()),
            video.duration as u64 / 3600,
            minutes_and_seconds(video.duration % 3600.0),
        );
        let group = |(index, frame): (usize, usize)| {
            let before = if index == 0 { &introduction } else { FENCE };
            let time = minutes_and_seconds(video.timestamp(frame));
            let opening = format!("{before}\nFrame from {time}:{FENCE}{OVERVIEW}");
            FrameGroup { opening, frames: vec![frame], time: None }
        };
        Ok(FramePlan {
            sizes: vec![self.tiling.sizes(video.size, longest_edge)[0], (side, side)],
            tokens,
            grid: None,
            groups: frames.into_iter().enumerate().map(group).collect(),
            ending: format!("{FENCE}\n\n"),
        })
    }
}

/// A number below a million as Python's num2words spells it, which the model was trained on.
fn in_words(number: usize) -> String {
    const SMALL: [&str; 20] = [
        "zero",
        "one",
        "two",
        "three",
        "four",
        "five",
        "six",
        "seven",
        "eight",
        "nine",
        "ten",
        "eleven",
        "twelve",
        "thirteen",
        "fourteen",
        "fifteen",
        "sixteen",
        "seventeen",
        "eighteen",
        "nineteen",
    ];
    const TENS: [&str; 8] =
        ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"];
    let (head, rest) = match number {
        ..20 => return SMALL[number].into(),
        20..100 => (TENS[number / 10 - 2].into(), number % 10),
        100..1000 => (format!("{} hundred", in_words(number / 100)), number % 100),
        _ => (format!("{} thousand", in_words(number / 1000)), number % 1000),
    };
    match rest {
        0 => head,
        _ if number < 100 => format!("{head}-{}", in_words(rest)),
        1..100 => format!("{head} and {}", in_words(rest)),
        _ => format!("{head}, {}", in_words(rest)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_spelt_as_num2words_does() {
        assert_eq!(
            [13, 40, 64, 100, 128, 1001, 2110].map(in_words).join("; "),
            "thirteen; forty; sixty-four; one hundred; one hundred and twenty-eight; one thousand and one; \
             two thousand, one hundred and ten"
        );
    }
}
