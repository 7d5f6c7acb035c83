//! The images, videos and recordings of a prompt, on their way to a model.
//!
//! - [`Media`] is any of the three. A [`Video`] is decoded by an installed `ffmpeg`.
//! - A checkpoint's [`Processor`] turns each into an [`Expansion`]: the text that replaces its
//!   marker in a prompt, and the [`Span`]s whose features fill that text's placeholder tokens.
//! - A [`FrameSampler`] is one family's choice of a video's frames, and a [`FeatureExtractor`] is its
//!   way to prepare sound. `mlxcel-vision` has those of each family.
//!
//! The crate needs no MLX, so the tokenizer can expand media on the caller's thread.

mod audio;
mod expansion;
mod media;
mod processor;
mod recent;
mod video;

pub use audio::{AudioProcessor, AudioSpan, FeatureExtractor};
pub use expansion::{Expansion, Limits, Span};
pub use media::{Media, MediaKind};
pub use processor::{Processor, Tags};
pub use recent::Recent;
pub use video::{FrameGroup, FramePlan, FrameSampler, Video, VideoMetadata, VideoProcessor};
