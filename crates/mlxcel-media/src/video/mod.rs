//! From a video file to the frames that a vision tower encodes.

mod ffmpeg;
mod file;
mod frames;
mod metadata;
mod processor;

pub use file::Video;
pub use metadata::VideoMetadata;
pub use processor::{FrameGroup, FramePlan, FrameSampler, VideoProcessor};

#[cfg(test)]
mod tests;
