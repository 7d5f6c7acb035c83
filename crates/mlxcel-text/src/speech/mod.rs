//! The text side of transcription with Whisper.
//!
//! Whisper hears a window of 30 seconds, and writes segments of text, each between two timestamp tokens.
//!
//! - The [`SpeechVocabulary`] knows the tokens that have a role, and writes a window's prompt.
//! - [`TimestampRules`] say which token may come next, and stop an output that loops.
//! - A [`WindowOutput`] is cut into [`Segment`]s, and says where the next window starts.
//! - A [`Transcript`] is the segments of a whole recording, and can be written as subtitles.

mod languages;
mod rules;
mod subtitles;
mod transcript;
mod vocabulary;
mod window;
mod words;

pub use languages::language_name;
pub use rules::TimestampRules;
pub use subtitles::{SubtitleFormat, Subtitles};
pub use transcript::{Segment, Transcript, Word};
pub use vocabulary::{Language, SpeechVocabulary, Task};
pub use window::{STEPS_PER_SECOND, WindowOutput};
