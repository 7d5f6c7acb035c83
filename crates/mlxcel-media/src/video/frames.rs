//! Decodes the chosen frames of a video, one at a time.

use std::io::BufRead;

use image::RgbImage;
use mlxcel_base::Result;
use mlxcel_image::pixels::Size;

use super::ffmpeg;
use super::file::Video;
use crate::expansion::Limits;

/// Gives `take` the frames at `indices`, which ascend and are not empty, upright and at `size`.
pub(super) fn decode(
    video: &Video,
    indices: &[usize],
    (width, height): Size,
    limits: Limits,
    mut take: impl FnMut(RgbImage) -> Result<()>,
) -> Result<()> {
    // The scaler only converts colours, unless the frames change their size on the way.
    let filters = format!("select='{}',scale={width}:{height}:flags=bilinear", is_among(indices));
    let count = indices.len().to_string();
    let arguments = [
        ["-map", "0:V:0"],
        ["-vf", &filters],
        ["-fps_mode", "passthrough"],
        ["-frames:v", &count],
        ["-pix_fmt", "rgb24"],
        ["-f", "rawvideo"],
    ];
    let arguments = [arguments.as_flattened(), &["pipe:1"]].concat();
    let frame = move |output: &mut dyn BufRead| {
        let mut frame = RgbImage::new(width, height);
        output.read_exact(&mut frame).ok().map(|()| frame)
    };
    let mut missing = indices.len();
    ffmpeg::run("ffmpeg", &arguments, video, limits, frame, |frame| {
        missing = missing.saturating_sub(1);
        take(frame)
    })?;
    if missing > 0 {
        return Err(video.refuse("is damaged: some of its frames cannot be decoded"));
    }
    Ok(())
}

/// An expression that is true of the frames at `indices`. It is a binary search, since ffmpeg limits
/// how deep an expression may be.
fn is_among(indices: &[usize]) -> String {
    match indices.split_at(indices.len() / 2) {
        ([], only) => format!("eq(n,{})", only[0]),
        (early, late) => format!("if(lt(n,{}),{},{})", late[0], is_among(early), is_among(late)),
    }
}
