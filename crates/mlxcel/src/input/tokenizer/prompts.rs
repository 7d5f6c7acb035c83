//! From a prompt of any kind to its tokens.

use mlxcel_core::{Error, Result};

use super::text::{EncodedPrompt, Tokenizer, check_length};
use crate::{Image, Message, Prompt};

/// Stands in where a tokenizer has no placeholder. Its embedding is never read.
const ANY_TOKEN: u32 = 0;

impl Tokenizer {
    /// The text and the tokens that the model would see for `prompt`.
    pub fn encode(&self, prompt: &Prompt) -> Result<EncodedPrompt> {
        self.encode_within(prompt, usize::MAX)
    }

    /// Gives up early on a prompt that is sure to exceed `context`, before it costs much memory.
    pub(crate) fn encode_within(&self, prompt: &Prompt, context: usize) -> Result<EncodedPrompt> {
        match prompt {
            Prompt::Tokens(ids) => self.spell_out(ids),
            Prompt::Text(text) => self.encode_text(text.clone(), true, context),
            Prompt::Illustrated(text, images) => {
                let marker = self.processor.as_ref().map_or("", |processor| &processor.marker);
                let opening =
                    if text.contains(marker) { String::new() } else { marker.repeat(images.len()) };
                self.encode_with_images(
                    opening + text,
                    true,
                    (images.len(), images.iter().cloned().map(Ok)),
                    context,
                )
            }
            Prompt::Chat(chat) => {
                let marker = self.processor.as_ref().map(|processor| processor.marker.as_str());
                let text = self.templates.render(chat, &self.special_tokens, marker)?;
                let count = chat.messages.iter().map(Message::image_count).sum();
                let images = (count, chat.messages.iter().flat_map(Message::images));
                // A template writes the start token itself, if the model wants one.
                let encoded = self.encode_with_images(text, false, images, context)?;
                // It only says where to keep state, so a template that refuses the probe loses little.
                let opening = self.templates.generation_prompt(chat, &self.special_tokens, marker);
                let generation_prompt_len = self.plain_ids(&opening.unwrap_or_default())?.len();
                Ok(EncodedPrompt { generation_prompt_len, ..encoded })
            }
        }
    }

    /// Each image's marker becomes the runs of placeholders that its tiles will fill.
    fn encode_with_images(
        &self,
        text: String,
        add_start: bool,
        (count, images): (usize, impl Iterator<Item = Result<Image>>),
        context: usize,
    ) -> Result<EncodedPrompt> {
        if count == 0 {
            return self.encode_text(text, add_start, context);
        }
        let processor = self.processor.as_ref().ok_or_else(|| {
            Error::input("the prompt has an image, but this model reads only text")
        })?;
        let marker = &processor.marker;
        let placeholder = &processor.placeholder;
        let markers = text.matches(marker).count();
        if markers != count {
            return Err(Error::input(format!(
                "the prompt has {count} images, but its text has {markers} of the marker {marker}"
            )));
        }
        let mut between = text.split(marker);
        let mut expanded = between.next().unwrap_or_default().to_owned();
        let mut pieces = Vec::new();
        let mut needed = 0;
        for (image, after) in images.zip(between) {
            let expansion = processor.expand(&image?.with_max_tiles(self.max_image_tiles))?;
            needed += expansion.pieces.iter().map(|piece| piece.tokens).sum::<usize>();
            check_length(needed, context)?;
            expanded.extend([&expansion.text, after]);
            pieces.extend(expansion.pieces);
        }

        let (token_ids, places) =
            self.find_placeholders(&expanded, placeholder, add_start, context)?;
        if places.len() != needed {
            return Err(Error::input(format!(
                "the images need {needed} of the token {placeholder}, but the prompt has {}",
                places.len()
            )));
        }
        let mut taken = 0;
        let placed = pieces.into_iter().map(|piece| {
            taken += piece.tokens;
            (places[taken - piece.tokens], piece)
        });
        Ok(EncodedPrompt {
            text: expanded,
            token_ids,
            pieces: placed.collect(),
            generation_prompt_len: 0,
        })
    }

    /// The tokens of `text`, and the positions of the placeholders among them.
    fn find_placeholders(
        &self,
        text: &str,
        placeholder: &str,
        add_start: bool,
        context: usize,
    ) -> Result<(Vec<u32>, Vec<usize>)> {
        if let Some(id) = self.inner.token_to_id(placeholder) {
            let ids = self.encode_text(text.into(), add_start, context)?.token_ids;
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
            ids.extend(self.encode_text(run.into(), add_start && index == 0, context)?.token_ids);
        }
        Ok((ids, places))
    }
}
