//! The pieces of a message's header in gpt-oss's Harmony format, for parsing a header that the
//! tables do not match.

pub(crate) const START: &str = "<|start|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const CONSTRAIN: &str = "<|constrain|>";
pub(crate) const MESSAGE: &str = "<|message|>";
pub(crate) const END: &str = "<|end|>";
/// What ends a message and not the turn. The second is Muse Glimmer's, whose headers are much like these.
pub(crate) const ENDS: [&str; 2] = [END, "<|eom|>"];
pub(crate) const RECIPIENT: &str = "to=";

pub(crate) const REASONING_CHANNEL: &str = "analysis";
pub(crate) const ANSWER_CHANNEL: &str = "final";
/// The channel for calls, and for what the model tells the user before them.
pub(crate) const COMMENTARY_CHANNEL: &str = "commentary";

/// Recipients that are not tools.
pub(crate) const ROLES: [&str; 5] = ["all", "assistant", "developer", "system", "user"];

/// What ends a message. A model that forgets `<|end|>` goes on with one of the others.
pub(crate) const BOUNDARIES: [&str; 5] =
    [END, "<|start|>assistant", "<|channel|>analysis", "<|channel|>commentary", "<|channel|>final"];
