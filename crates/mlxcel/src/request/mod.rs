//! One request to a model: its options, the rules on its tokens, and the events of its answer.

mod adapter;
mod conclusion;
mod event;
mod expectation;
mod generation_config;
mod options;
mod rules;
mod sampling;
pub(crate) mod truncation;

pub use adapter::Adapter;
pub(crate) use adapter::WeakAdapter;
pub(crate) use conclusion::conclude;
pub use event::{Completion, Event};
pub(crate) use expectation::Expectation;
pub(crate) use generation_config::GenerationConfig;
pub use options::GenerateOptions;
pub(crate) use rules::Rules;
pub use sampling::SamplingOverrides;
