//! The groups of flags that several commands share.

mod decoding;
mod generation;
mod model;
mod prompt;

pub use decoding::DecodingArgs;
pub use generation::GenerationArgs;
pub use model::{
    BatchingArgs, Dtype, EngineArgs, ImageArgs, MemoryArgs, ModelArgs, loader_for, parse_size,
};
pub use prompt::{Conversation, PromptArgs, PromptStyle, Source, TemplateArgs, read_input};
