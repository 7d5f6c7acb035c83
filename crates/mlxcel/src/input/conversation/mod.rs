//! Fits a conversation to a chat template, for every front end.

mod escape;
mod fit;
mod format;
mod probe;
mod variables;

pub(super) use escape::{ControlTokens, Mark, Standing};
pub(super) use fit::{fit, normalize};
pub(super) use format::{ChatFormat, ChatFormats};
pub(super) use probe::Profile;
pub(super) use variables::Renderer;
