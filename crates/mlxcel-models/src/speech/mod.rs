//! Whisper: an encoder that hears a window of sound, and a decoder that writes down what it says.

mod alignment;
mod config;
mod encoder;
mod whisper;

pub use config::WhisperConfig;
pub use whisper::Whisper;
