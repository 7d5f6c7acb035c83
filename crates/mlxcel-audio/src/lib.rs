//! Sound on its way to a speech model: decoding, resampling and log-mel frames.
//!
//! - A [`Recording`] is an audio file, or the sound of a video file. It is decoded piece by piece, to
//!   one channel at [`SAMPLE_RATE`].
//! - A [`MelBank`] turns one frame of samples into mel bands.
//! - A [`Spectrogram`] is Whisper's log-mel frames for a whole recording, in bounded memory.
//!
//! The crate needs no MLX, so this work is done on the caller's thread.

mod decode;
mod mel;
mod opus;
mod recording;
mod resample;
mod source;
mod spectrogram;

pub use mel::{MelBank, MelScale, MelSpec};
pub use recording::{MAX_RECORDING_BYTES, Recording, seekable};
pub use resample::SAMPLE_RATE;
pub use source::Source;
pub use spectrogram::{FRAMES_PER_SECOND, Spectrogram, SpectrogramWriter};
