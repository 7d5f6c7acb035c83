//! Expands a chat's media, and replaces what the model cannot be shown with a note.
//!
//! An agent sends its whole history on every turn, so an error for an old part would end the
//! conversation for good.

use std::num::NonZeroUsize;

use mlxcel_base::{Error, ErrorKind, Result};
use mlxcel_media::{Expansion, Limits, MediaKind, Processor};

use super::prompt::Bounds;
use super::vocabulary::check_length;
use crate::chat::{Chat, Content, MediaPart, MediaSource, Part, Role};

const UNREADABLE: &str = "it is damaged, or of a kind or size that cannot be read";

/// Expands the images, videos and recordings of one prompt.
pub(super) struct Expander<'a> {
    processor: &'a Processor,
    max_tiles: NonZeroUsize,
    bounds: Bounds<'a>,
    pub expansions: Vec<(MediaKind, Expansion)>,
    tokens: usize,
}

impl<'a> Expander<'a> {
    pub fn new(processor: &'a Processor, max_tiles: NonZeroUsize, bounds: Bounds<'a>) -> Self {
        Self { processor, max_tiles, bounds, expansions: Vec::new(), tokens: 0 }
    }

    /// Expands one part, and returns its index among the expansions.
    pub fn add(&mut self, part: &MediaPart) -> Result<usize> {
        let limits = Limits {
            max_tiles: if part.is_low_detail() { NonZeroUsize::MIN } else { self.max_tiles },
            check_tokens: &|tokens| check_length(self.tokens + tokens, self.bounds.context),
            is_abandoned: self.bounds.is_abandoned,
        };
        let expansion = part.with_content(limits, |media| self.processor.expand(media, limits))?;
        self.tokens += expansion.tokens();
        self.expansions.push((part.kind, expansion));
        Ok(self.expansions.len() - 1)
    }

    /// Expands each part of `chat` that is no text, or replaces it with a note. No note is made in a
    /// message that the caller can still mend: the user's last, and the system prompt before the first
    /// answer. There, a bad part is an error.
    pub fn expand_chat(&mut self, chat: &mut Chat) -> Result<()> {
        let last_question = chat.messages.iter().rposition(|message| message.role == Role::User);
        let has_answer = chat.messages.iter().any(|message| message.role == Role::Assistant);
        for (index, message) in chat.messages.iter_mut().enumerate() {
            let is_current = Some(index) == last_question || message.is_system() && !has_answer;
            let Content::Parts(parts) = &mut message.content else { continue };
            for part in parts {
                match self.expand(part) {
                    Err(error) if is_current || self.ends_request(&error) => return Err(error),
                    _ => {}
                }
            }
            message.content.replace_parts(|part| self.note_for(part));
        }
        Ok(())
    }

    fn expand(&mut self, part: &mut Part) -> Result<()> {
        match part {
            Part::Media(part) if self.processor.takes(part.kind) => {
                part.source = MediaSource::Expanded(self.add(part)?);
                Ok(())
            }
            Part::Media(MediaPart { type_name: kind, .. }) | Part::Unreadable { kind, .. } => {
                let only = self.processor.reads_only();
                Err(Error::input(format!("a message has a part of type `{kind}`, but {only}")))
            }
            _ => Ok(()),
        }
    }

    /// Whether `error` is no fault of one part, as when ffmpeg is missing, so that a note would hide it.
    fn ends_request(&self, error: &Error) -> bool {
        error.kind() != ErrorKind::InvalidInput || (self.bounds.is_abandoned)()
    }

    fn note_for(&self, part: &Part) -> Option<String> {
        let (what, why) = match part {
            Part::Unreadable { description, .. } => {
                (description.as_str(), self.processor.reads_only())
            }
            Part::Media(MediaPart { kind, source, .. }) => {
                let why = match source {
                    MediaSource::Expanded(_) => return None,
                    _ if !self.processor.takes(*kind) => &self.processor.reads_only(),
                    MediaSource::Attached(_) if *kind == MediaKind::Image => {
                        "this model cannot take one of its size"
                    }
                    MediaSource::Attached(_) => UNREADABLE,
                    MediaSource::Url { url, .. } if url.starts_with("data:") => UNREADABLE,
                    _ => "only its address was sent",
                };
                let what = match kind {
                    MediaKind::Image => "An image",
                    MediaKind::Video => "A video",
                    MediaKind::Audio => "A recording",
                };
                (what, why.into())
            }
            _ => return None,
        };
        Some(format!("[{what} was left out here: {why}.]"))
    }
}
