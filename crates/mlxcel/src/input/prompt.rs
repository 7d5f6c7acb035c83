//! What a model can be asked.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::template::Templates;
use crate::{Adapter, Image, Message};

/// The input of a generation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// A conversation, which the model's chat template turns into text.
    Chat(Chat),
    /// Text to continue. The tokenizer adds its start token, unless the text begins with one.
    Text(String),
    /// Text to continue, and images: one for each of the model's image markers in it, or else all
    /// before it.
    Illustrated(String, Vec<Image>),
    /// Token ids, taken as they are.
    Tokens(Vec<u32>),
}

impl Prompt {
    /// This prompt as a request with `adapter` reads it: a chat gets the adapter's template.
    /// [`Model::generate`](crate::Model::generate) does this itself, so it is only needed for
    /// [`Tokenizer::encode`](crate::Tokenizer::encode).
    pub fn for_adapter(&self, adapter: Option<&Adapter>) -> Cow<'_, Self> {
        match (self, adapter) {
            (Self::Chat(chat), Some(adapter)) => {
                Cow::Owned(Chat { templates: adapter.templates.clone(), ..chat.clone() }.into())
            }
            _ => Cow::Borrowed(self),
        }
    }

    #[doc(hidden)]
    pub fn has_images(&self) -> bool {
        match self {
            Self::Chat(chat) => chat.messages.iter().any(Message::has_images),
            Self::Illustrated(_, images) => !images.is_empty(),
            Self::Text(_) | Self::Tokens(_) => false,
        }
    }
}

impl From<Chat> for Prompt {
    fn from(chat: Chat) -> Self {
        Self::Chat(chat)
    }
}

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
    /// Reads control tokens that are typed in messages, such as `<|im_end|>`, as those tokens. By
    /// default what users and tools write stays text.
    pub parse_special_tokens: bool,
    /// Leaves the last message, which must be the assistant's, open for the model to go on with.
    pub continue_final_message: bool,
    /// Those of the request's adapter.
    pub(crate) templates: Option<Arc<Templates>>,
}

impl Chat {
    /// A conversation of `messages`, without tools.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { messages: messages.into_iter().collect(), ..Self::default() }
    }
}
