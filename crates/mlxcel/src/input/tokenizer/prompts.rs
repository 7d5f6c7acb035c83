//! From a prompt of any kind to its tokens.

use mlxcel_core::{Error, Result};
use mlxcel_vision::Processor;

use super::chats::Rendered;
use super::ids::check_length;
use super::text::{EncodedPrompt, Tokenizer};
use crate::input::conversation::EscapeMark;
use crate::input::part::ImagePart;
use crate::{Chat, Prompt};

/// Stands in where a tokenizer has no placeholder. Its embedding is never read.
const ANY_TOKEN: u32 = 0;

/// When to give up on a prompt, before it costs much time or memory.
#[derive(Clone, Copy)]
pub(crate) struct Bounds<'a> {
    pub context: usize,
    /// Asked before each image.
    pub is_abandoned: &'a dyn Fn() -> bool,
}

impl Tokenizer {
    /// The text and the tokens that the model would see for `prompt`.
    pub fn encode(&self, prompt: &Prompt) -> Result<EncodedPrompt> {
        self.encode_within(prompt, Bounds { context: usize::MAX, is_abandoned: &|| false })
    }

    pub(crate) fn encode_within(&self, prompt: &Prompt, bounds: Bounds) -> Result<EncodedPrompt> {
        let unframed = match prompt {
            Prompt::Tokens(ids) => {
                check_length(ids.len(), bounds.context)?;
                return self.spell_out(ids);
            }
            Prompt::Chat(chat) => return self.encode_chat(chat, bounds),
            Prompt::Text(text) => self.encode_text(text, None, &[], bounds)?,
            Prompt::Illustrated(text, images) => {
                let marker = self.processor.as_ref().map_or("", |processor| &processor.marker);
                let markers = if text.contains(marker) { 0 } else { images.len() };
                let images: Vec<_> = images.iter().cloned().map(ImagePart::Attached).collect();
                self.encode_text(&(marker.repeat(markers) + text), None, &images, bounds)?
            }
        };
        self.framed(unframed)
    }

    fn encode_chat(&self, chat: &Chat, bounds: Bounds) -> Result<EncodedPrompt> {
        let Rendered { text, images, mark, generation_prompt, turn_end } =
            self.render(chat, bounds.context)?;
        let encoded = EncodedPrompt {
            is_chat: !chat.continue_final_message,
            generation_prompt_len: self.plain_ids(&generation_prompt)?.len(),
            turn_end,
            ..self.encode_text(&text, mark, &images, bounds)?
        };
        // A text model's template writes the start token if it wants one. transformers' processors
        // of images add it themselves.
        let start = self.templates.named_tokens.get("bos_token").and_then(|token| token.as_str());
        if self.processor.is_none() || start.is_some_and(|start| text.starts_with(start)) {
            return Ok(encoded);
        }
        self.framed(encoded)
    }

    fn framed(&self, mut prompt: EncodedPrompt) -> Result<EncodedPrompt> {
        let opening = self.frame(&mut prompt.token_ids)?;
        prompt.pieces.iter_mut().for_each(|(start, _)| *start += opening);
        Ok(prompt)
    }

    fn encode_text(
        &self,
        text: &str,
        mark: Option<EscapeMark>,
        images: &[ImagePart],
        bounds: Bounds,
    ) -> Result<EncodedPrompt> {
        let mut encoded = match &self.processor {
            _ if images.is_empty() => {
                let token_ids = self.ids_of(text, mark, bounds.context)?;
                EncodedPrompt::new(text.into(), token_ids)
            }
            Some(processor) => self.encode_with_images(processor, text, mark, images, bounds)?,
            None => {
                return Err(Error::input(
                    "the prompt has an image, but this model reads only text",
                ));
            }
        };
        if let Some(EscapeMark(mark)) = mark {
            encoded.text.retain(|character| character != mark);
        }
        Ok(encoded)
    }

    /// Each image's marker becomes the runs of placeholders that its tiles will fill.
    fn encode_with_images(
        &self,
        processor: &Processor,
        text: &str,
        mark: Option<EscapeMark>,
        images: &[ImagePart],
        bounds: Bounds,
    ) -> Result<EncodedPrompt> {
        let marker = &processor.marker;
        let placeholder = &processor.placeholder;
        let markers = text.matches(marker).count();
        if markers != images.len() {
            return Err(Error::input(format!(
                "the prompt has {} images, but its text has {markers} of the marker {marker}",
                images.len()
            )));
        }
        let mut between = text.split(marker);
        let mut expanded = between.next().unwrap_or_default().to_owned();
        let mut pieces = Vec::new();
        let mut needed = 0;
        for (image, after) in images.iter().zip(between) {
            let expansion = image.with_pixels(bounds.is_abandoned, |image| {
                processor.expand(&image.with_max_tiles(self.max_image_tiles))
            })?;
            needed += expansion.pieces.iter().map(|piece| piece.tokens).sum::<usize>();
            check_length(needed, bounds.context)?;
            expanded.extend([&expansion.text, after]);
            pieces.extend(expansion.pieces);
        }

        let (token_ids, places) =
            self.find_placeholders(&expanded, mark, placeholder, bounds.context)?;
        if places.len() != needed {
            return Err(Error::input(format!(
                "the images need {needed} of the token {placeholder}, but the prompt has {}",
                places.len()
            )));
        }
        let mut encoded = EncodedPrompt::new(expanded, token_ids);
        let mut taken = 0;
        for piece in pieces {
            let start = places[taken];
            taken += piece.tokens;
            encoded.pieces.push((start, piece));
        }
        Ok(encoded)
    }

    /// The tokens of `text`, and the positions of the placeholders among them.
    fn find_placeholders(
        &self,
        text: &str,
        mark: Option<EscapeMark>,
        placeholder: &str,
        context: usize,
    ) -> Result<(Vec<u32>, Vec<usize>)> {
        if let Some(id) = self.inner.token_to_id(placeholder) {
            let ids = self.ids_of(text, mark, context)?;
            let places = (0..ids.len()).filter(|&place| ids[place] == id).collect();
            return Ok((ids, places));
        }
        let mut ids = Vec::new();
        let mut places = Vec::new();
        for (index, run) in text.split(placeholder).enumerate() {
            if index > 0 {
                places.push(ids.len());
                ids.push(ANY_TOKEN);
            }
            ids.extend(self.ids_of(run, mark, context)?);
        }
        Ok((ids, places))
    }
}
