//! Gemma 2, 3 and 4.

pub(crate) mod gemma3;
pub(crate) mod gemma4;
pub(crate) mod gemma4_assistant;
pub(crate) mod gemma4_config;
