//! The groups of flags that several commands share.

mod decoding;
mod generation;
mod media;
mod model;
mod prompt;
mod sampling;
mod texts;

pub use decoding::{DecodingArgs, is_host_failure};
pub use generation::{GenerationArgs, TokenLimit};
pub use media::{MediaArgs, MediaFile, open_media};
pub use model::{
    BatchingArgs, Dtype, EngineArgs, ImageArgs, MemoryArgs, ModelArgs, load, loader_for, parse_size,
};
pub use prompt::{PromptArgs, PromptSource, PromptStyle, TemplateArgs};
pub use sampling::{GenerationConfigArgs, LogprobsMode, SamplingArgs};
pub use texts::TextArgs;
