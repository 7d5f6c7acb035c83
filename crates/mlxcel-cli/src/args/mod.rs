//! The groups of flags that several commands share.

mod decoding;
mod disk_cache;
mod generation;
mod logprobs;
mod model;
mod prompt;
mod sampling;
mod texts;

pub use decoding::{DecodingArgs, is_host_failure};
pub use generation::{GenerationArgs, TokenLimit};
pub use logprobs::LogprobsMode;
pub use model::{
    BatchingArgs, Dtype, EngineArgs, ImageArgs, MemoryArgs, ModelArgs, load, loader_for, parse_size,
};
pub use prompt::{PromptArgs, PromptStyle, Source, TemplateArgs};
pub use sampling::{GenerationConfigArgs, SamplingArgs};
pub use texts::TextArgs;
