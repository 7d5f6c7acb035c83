//! Tiles a chat's images, and replaces what the model cannot be shown with a note.
//!
//! An agent sends its whole history on every turn, so an error for an old part would end the
//! conversation for good.

use std::num::NonZeroUsize;

use mlxcel_base::{ErrorKind, Result};
use mlxcel_image::{Expansion, Image, ImageProcessor};

use super::prompt::Bounds;
use super::vocabulary::check_length;
use crate::chat::{Chat, Content, ImagePart, Part, Role};

/// Cuts the images of one prompt into tiles.
pub(super) struct Tiler<'a> {
    processor: Option<&'a ImageProcessor>,
    max_tiles: NonZeroUsize,
    bounds: Bounds<'a>,
    pub expansions: Vec<Expansion<'a>>,
    tokens: usize,
}

impl<'a> Tiler<'a> {
    pub fn new(
        processor: Option<&'a ImageProcessor>,
        max_tiles: NonZeroUsize,
        bounds: Bounds<'a>,
    ) -> Self {
        Self { processor, max_tiles, bounds, expansions: Vec::new(), tokens: 0 }
    }

    /// Tiles one image, and returns its index among the expansions.
    pub fn add(&mut self, processor: &'a ImageProcessor, image: &ImagePart) -> Result<usize> {
        let max_tiles = if image.is_low_detail() { NonZeroUsize::MIN } else { self.max_tiles };
        let expand = |image: Image| processor.expand(&image, max_tiles);
        let expansion = image.with_pixels(self.bounds.is_abandoned, expand)?;
        self.tokens += expansion.tile_groups.iter().map(|group| group.tokens).sum::<usize>();
        check_length(self.tokens, self.bounds.context)?;
        self.expansions.push(expansion);
        Ok(self.expansions.len() - 1)
    }

    /// Tiles each image of `chat`, or replaces it with a note. No note is made in a message that
    /// the caller can still mend: the user's last, and the system prompt before the first answer.
    /// There, a bad part is an error, here or in rendering.
    pub fn tile_chat(&mut self, chat: &mut Chat) -> Result<()> {
        let last_question = chat.messages.iter().rposition(|message| message.role == Role::User);
        let has_answer = chat.messages.iter().any(|message| message.role == Role::Assistant);
        for (index, message) in chat.messages.iter_mut().enumerate() {
            let is_current = Some(index) == last_question || message.is_system() && !has_answer;
            self.tile(&mut message.content, is_current)?;
            if !is_current {
                message.content.replace_parts(|part| self.note_for(part));
            }
        }
        Ok(())
    }

    fn tile(&mut self, content: &mut Content, is_current: bool) -> Result<()> {
        let (Some(processor), Content::Parts(parts)) = (self.processor, content) else {
            return Ok(());
        };
        for part in parts {
            if let Part::Image(image) = part {
                match self.add(processor, image) {
                    Ok(place) => *image = ImagePart::Tiled(place),
                    Err(error) if is_current || error.kind() == ErrorKind::ContextExceeded => {
                        return Err(error);
                    }
                    Err(error) if (self.bounds.is_abandoned)() => return Err(error),
                    Err(_) => {}
                }
            }
        }
        Ok(())
    }

    fn note_for(&self, part: &Part) -> Option<String> {
        let takes_images = self.processor.is_some();
        let only = if takes_images {
            "this model reads only text and images"
        } else {
            "this model reads only text"
        };
        let (what, why) = match part {
            Part::Unreadable { description, .. } => (description.as_str(), only),
            Part::Image(ImagePart::Tiled(_)) => return None,
            Part::Image(_) if !takes_images => ("An image", only),
            Part::Image(ImagePart::Url { url, .. }) if url.starts_with("data:") => {
                ("An image", "it is damaged, or of a kind or size that cannot be read")
            }
            Part::Image(ImagePart::Attached(_)) => {
                ("An image", "this model cannot take one of its size")
            }
            Part::Image(_) => ("An image", "only its address was sent"),
            _ => return None,
        };
        Some(format!("[{what} was left out here: {why}.]"))
    }
}
