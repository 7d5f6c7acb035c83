//! A conversation, with its tools and its template's variables.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::message::Message;
use crate::template::Templates;

/// The two names that templates have for the variable that switches reasoning on or off.
pub(super) const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

/// A conversation in which the assistant speaks next.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Chat {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// JSON schemas of the tools that the model may call.
    pub tools: Option<Vec<Value>>,
    /// A Jinja template to use in place of the model's or the adapter's.
    pub template: Option<String>,
    /// More variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Tokenizes control tokens that are typed in messages, such as `<|im_end|>`, as those tokens.
    /// By default, what users and tools write stays text.
    pub parse_special_tokens: bool,
    /// Leaves the last message, which must be the assistant's, open for the model to go on with.
    pub continue_final_message: bool,
    /// The templates of the request's adapter, which replace the model's.
    pub(crate) templates: Option<Arc<Templates>>,
}

impl Chat {
    /// A conversation of `messages`, without tools.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { messages: messages.into_iter().collect(), ..Self::default() }
    }

    pub(crate) fn thinking_switch(&self) -> Option<&Value> {
        THINKING_SWITCHES.iter().find_map(|name| self.variables.get(*name))
    }
}
