//! A prompt before and after tokenizing.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use mlxcel_image::{Image, TileGroup};

use crate::chat::{Chat, Message};
use crate::footprint;
use crate::template::Templates;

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
    /// This prompt for a request with `adapter`, an `Adapter` of the model: a chat gets the
    /// adapter's template. `Model::generate` does this itself, so only a caller of
    /// [`Tokenizer::encode`](crate::Tokenizer::encode) needs it.
    pub fn for_adapter(
        &self,
        adapter: Option<&impl AsRef<Option<Arc<Templates>>>>,
    ) -> Cow<'_, Self> {
        match (self, adapter) {
            (Self::Chat(chat), Some(adapter)) => {
                Cow::Owned(Chat { templates: adapter.as_ref().clone(), ..chat.clone() }.into())
            }
            _ => Cow::Borrowed(self),
        }
    }

    /// About the memory that the prompt holds, without decoded images.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Text(text) | Self::Illustrated(text, _) => text.len(),
            Self::Tokens(ids) => size_of_val(&ids[..]),
            Self::Chat(chat) => {
                let tools = chat.tools.iter().flatten().map(footprint::of_value);
                footprint::of_map(&chat.variables)
                    + tools.chain(chat.messages.iter().map(Message::bytes)).sum::<usize>()
            }
        }
    }

    /// Whether the prompt has any image.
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

/// A prompt as the model sees it.
#[derive(Clone)]
#[non_exhaustive]
pub struct EncodedPrompt {
    /// The text, after any chat template.
    pub text: String,
    /// The token ids, including the images' placeholders.
    pub token_ids: Vec<u32>,
    /// The images' groups of tiles, each with the position of its first placeholder.
    pub tile_groups: Vec<(usize, TileGroup)>,
    /// How many tokens at the end open the assistant's turn. The next prompt may render that turn
    /// differently.
    pub generation_prompt_len: usize,
    /// Ascending token counts at which later prompts are likely to diverge.
    pub snapshot_points: Vec<usize>,
    /// Whether the answer starts a new message, and does not continue a text.
    pub is_chat: bool,
    /// The token with which the template closes an answer. Configs often leave it out of their end
    /// tokens.
    pub turn_end: Option<u32>,
}

impl EncodedPrompt {
    pub(super) fn new(text: String, token_ids: Vec<u32>) -> Self {
        Self {
            text,
            token_ids,
            tile_groups: Vec::new(),
            generation_prompt_len: 0,
            snapshot_points: Vec::new(),
            is_chat: false,
            turn_end: None,
        }
    }

    /// About the memory that the prompt holds, which is mostly its images' tiles.
    pub fn bytes(&self) -> usize {
        let tiles: usize = self.tile_groups.iter().map(|(_, group)| group.bytes()).sum();
        tiles + self.text.len() + size_of_val(&self.token_ids[..])
    }
}

impl fmt::Debug for EncodedPrompt {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        (formatter
            .debug_struct("EncodedPrompt")
            .field("text", &self.text)
            .field("token_ids", &self.token_ids))
        .finish_non_exhaustive()
    }
}

/// When to give up on a prompt, before it costs much time or memory.
#[derive(Clone, Copy)]
pub struct Bounds<'a> {
    /// The most tokens that the prompt may have.
    pub context: usize,
    /// Asked before each image is decoded. True ends the work with an error.
    pub is_abandoned: &'a dyn Fn() -> bool,
}
