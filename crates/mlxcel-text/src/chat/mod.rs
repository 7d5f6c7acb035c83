//! Conversations, and how one becomes the text that a chat template renders.
//!
//! Templates differ in what they accept, and a client cannot know. So `probe` learns what a template
//! can show by rendering small conversations, and `fit` rewrites a chat into that shape. A template
//! returns only a string, so `marks` plants words in the chat and finds them again in the text.

mod conversation;
mod exact;
mod fit;
mod marks;
mod message;
mod probe;
mod template;

pub use conversation::Chat;
pub use exact::ExactJson;
pub(crate) use fit::{Fitted, check_roles, fit_effort, normalize, render_fitted};
pub(crate) use marks::{
    CachePoints, Continuation, ControlTokens, EscapeMark, NumberSpellings, Privilege,
};
pub use message::Message;
pub(crate) use message::{Content, MediaPart, MediaSource, Part, Role};
pub(crate) use probe::TemplateProfile;
pub(crate) use template::ChatTemplate;
