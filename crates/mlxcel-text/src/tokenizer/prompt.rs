//! A prompt before and after tokenizing.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use mlxcel_image::{Image, TileGroup};
use mlxcel_media::{AudioSpan, Media, Span};

use super::infill::Infill;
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
    /// Like [`Self::Illustrated`], with videos and recordings too. Each kind has its own marker.
    WithMedia(String, Vec<Media>),
    /// A gap in a text, for a model that was trained to fill in the middle.
    Infill(Infill),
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

    /// About the memory that the prompt holds, without attached media.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Text(text) | Self::Illustrated(text, _) | Self::WithMedia(text, _) => text.len(),
            Self::Tokens(ids) => size_of_val(&ids[..]),
            Self::Infill(infill) => infill.bytes(),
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
            Self::WithMedia(_, media) => media.iter().any(|one| matches!(one, Media::Image(_))),
            Self::Text(_) | Self::Infill(_) | Self::Tokens(_) => false,
        }
    }

    /// Whether the prompt has any image, video or recording.
    pub fn has_media(&self) -> bool {
        match self {
            Self::Chat(chat) => chat.messages.iter().any(Message::has_media),
            Self::WithMedia(_, media) => !media.is_empty(),
            _ => self.has_images(),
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
    /// The token ids, including the placeholders of any media.
    pub token_ids: Vec<u32>,
    /// The groups of images' tiles and of videos' frames, each with the position of its first placeholder.
    pub tile_groups: Vec<(usize, TileGroup)>,
    /// The stretches of sound, each with the position of its first placeholder.
    pub audio_spans: Vec<(usize, AudioSpan)>,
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
    /// Whether a part of the prompt was dropped to make it fit.
    pub is_truncated: bool,
}

impl EncodedPrompt {
    pub(super) fn new(text: String, token_ids: Vec<u32>) -> Self {
        Self {
            text,
            token_ids,
            tile_groups: Vec::new(),
            audio_spans: Vec::new(),
            generation_prompt_len: 0,
            snapshot_points: Vec::new(),
            is_chat: false,
            turn_end: None,
            is_truncated: false,
        }
    }

    /// The tile groups and the stretches of sound together, in the order of their positions.
    pub fn spans(&self) -> Vec<(usize, Span)> {
        let tiles = self.tile_groups.iter().map(|(at, group)| (*at, Span::Tiles(group.clone())));
        let audio = self.audio_spans.iter().map(|(at, sound)| (*at, Span::Audio(sound.clone())));
        let mut spans = Vec::from_iter(tiles.chain(audio));
        spans.sort_by_key(|(start, _)| *start);
        spans
    }

    /// About the memory that the prompt holds, which is mostly that of its media.
    pub fn bytes(&self) -> usize {
        self.media_bytes() + self.text.len() + size_of_val(&self.token_ids[..])
    }

    /// The memory of its [spans](Self::spans).
    pub fn media_bytes(&self) -> usize {
        self.spans().iter().map(|(_, span)| span.bytes()).sum()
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
    /// Asked while media are decoded. True ends the work with an error.
    pub is_abandoned: &'a dyn Fn() -> bool,
}
