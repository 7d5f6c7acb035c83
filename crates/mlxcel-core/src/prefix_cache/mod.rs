//! Prefix caching: the state of finished sequences, kept for later prompts that start alike.

pub(crate) mod disk;
