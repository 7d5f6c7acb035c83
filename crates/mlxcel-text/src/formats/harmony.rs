//! The pieces of a message's header in gpt-oss's format, for reading one that is not as the tables have it.

pub(crate) const START: &str = "<|start|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const CONSTRAIN: &str = "<|constrain|>";
pub(crate) const MESSAGE: &str = "<|message|>";
pub(crate) const END: &str = "<|end|>";
pub(crate) const RECIPIENT: &str = "to=";

pub(crate) const REASONING_CHANNEL: &str = "analysis";
pub(crate) const ANSWER_CHANNEL: &str = "final";
/// It has calls, and what the model tells the user before them.
pub(crate) const COMMENTARY_CHANNEL: &str = "commentary";

/// Recipients that are no tools.
pub(crate) const ROLES: [&str; 5] = ["all", "assistant", "developer", "system", "user"];

/// What ends a message. A model that forgets the first goes on with one of the others.
pub(crate) const BOUNDARIES: [&str; 5] =
    [END, "<|start|>assistant", "<|channel|>analysis", "<|channel|>commentary", "<|channel|>final"];
