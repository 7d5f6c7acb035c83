//! The groups of flags that several commands share.

mod generation;
mod model;
mod prompt;

pub use generation::GenerationArgs;
pub use model::{EngineArgs, MemoryArgs, ModelArgs};
pub use prompt::{PromptArgs, TemplateArgs};
