//! From a prompt of any kind to its tokens.

use mlxcel_core::{Error, Result};
use mlxcel_image::{Expansion, ImageProcessor};

use super::chats::Rendered;
use super::ids::{Bounds, Counted, check_length};
use super::media::Tiler;
use super::text::{EncodedPrompt, Tokenizer};
use crate::input::conversation::{EscapeMark, Renderer};
use crate::input::part::ImagePart;
use crate::{Chat, Image, Prompt};

/// Stands in where a tokenizer has no placeholder. Its embedding is never read.
const ANY_TOKEN: u32 = 0;

/// A text on its way to tokens.
#[derive(Clone, Copy)]
struct Source<'a> {
    text: &'a str,
    mark: Option<EscapeMark>,
    /// Offsets in `text`, up to which later prompts are likely to be the same.
    cache_points: &'a [usize],
}

impl<'a> Source<'a> {
    fn plain(text: &'a str) -> Self {
        Self { text, mark: None, cache_points: &[] }
    }

    fn encoded(self, Counted { ids, counts }: Counted) -> EncodedPrompt {
        let mut encoded = EncodedPrompt::new(self.text.into(), ids);
        if let Some(EscapeMark(mark)) = self.mark {
            encoded.text.retain(|character| character != mark);
        }
        // The last token before a point may merge with whatever another prompt has behind it.
        encoded.snapshot_points =
            counts.into_iter().filter(|&count| count > 1).map(|count| count - 1).collect();
        encoded.snapshot_points.dedup();
        encoded
    }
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
            Prompt::Text(text) => self.encode_text(Source::plain(text), &[], bounds.context)?,
            Prompt::Illustrated(text, images) => self.encode_illustrated(text, images, bounds)?,
        };
        self.framed(unframed)
    }

    fn encode_illustrated(
        &self,
        text: &str,
        images: &[Image],
        bounds: Bounds,
    ) -> Result<EncodedPrompt> {
        let mut tiler = Tiler::new(self, bounds);
        for image in images {
            tiler.add(self.image_processor()?, &ImagePart::Attached(image.clone()))?;
        }
        let marker = self.processor.as_ref().map_or("", |processor| &processor.marker);
        let text = marker.repeat(if text.contains(marker) { 0 } else { images.len() }) + text;
        self.encode_text(Source::plain(&text), &Vec::from_iter(&tiler.expansions), bounds.context)
    }

    fn encode_chat(&self, chat: &Chat, bounds: Bounds) -> Result<EncodedPrompt> {
        let renderer = Renderer::choose(chat, &self.templates)?;
        let mut tiler = Tiler::new(self, bounds);
        let mut readable = chat.clone();
        tiler.read(&mut readable)?;
        let Rendered { text, images, mark, cache_points, generation_prompt, turn_end } =
            self.render(readable, renderer, bounds.context)?;
        let images = Vec::from_iter(images.into_iter().map(|place| &tiler.expansions[place]));
        let source = Source { text: &text, mark, cache_points: &cache_points };
        let encoded = EncodedPrompt {
            is_chat: !chat.continue_final_message,
            generation_prompt_len: self.plain_ids(&generation_prompt)?.len(),
            turn_end,
            ..self.encode_text(source, &images, bounds.context)?
        };
        // A text model's template writes the start token if it wants one. transformers' processors
        // of images add it themselves.
        let start = renderer.named_tokens.get("bos_token").and_then(|token| token.as_str());
        if self.processor.is_none() || start.is_some_and(|start| text.starts_with(start)) {
            return Ok(encoded);
        }
        self.framed(encoded)
    }

    fn framed(&self, mut prompt: EncodedPrompt) -> Result<EncodedPrompt> {
        let opening = self.frame(&mut prompt.token_ids)?;
        prompt.tile_groups.iter_mut().for_each(|(start, _)| *start += opening);
        prompt.snapshot_points.iter_mut().for_each(|point| *point += opening);
        Ok(prompt)
    }

    fn image_processor(&self) -> Result<&ImageProcessor> {
        (self.processor.as_ref())
            .ok_or_else(|| Error::input("the prompt has an image, but this model reads only text"))
    }

    /// Each image's marker becomes the runs of placeholders that its tiles will fill.
    fn encode_text(
        &self,
        source: Source,
        images: &[&Expansion],
        context: usize,
    ) -> Result<EncodedPrompt> {
        let Source { text, mark, cache_points } = source;
        if images.is_empty() {
            return Ok(source.encoded(self.ids_of(text, mark, cache_points, context)?));
        }
        let ImageProcessor { marker, placeholder, .. } = self.image_processor()?;
        let markers = text.matches(marker).count();
        if markers != images.len() {
            return Err(Error::input(format!(
                "the prompt has {} images, but its text has {markers} of the marker {marker}",
                images.len()
            )));
        }
        let expand = |text: &str| {
            let expansions = images.iter().map(|image| image.text.as_str());
            let pairs = std::iter::once("").chain(expansions).zip(text.split(marker));
            pairs.flat_map(<[&str; 2]>::from).collect::<String>()
        };
        let cache_points =
            Vec::from_iter(cache_points.iter().map(|&end| expand(&text[..end]).len()));
        let source = Source { text: &expand(text), mark, cache_points: &cache_points };

        let (counted, places) = self.find_placeholders(source, placeholder, context)?;
        let tile_groups = || images.iter().flat_map(|image| &image.tile_groups);
        let needed: usize = tile_groups().map(|group| group.tokens).sum();
        if places.len() != needed {
            return Err(Error::input(format!(
                "the images need {needed} of the token {placeholder}, but the prompt has {}",
                places.len()
            )));
        }
        let mut encoded = source.encoded(counted);
        let mut taken = 0;
        for group in tile_groups() {
            encoded.tile_groups.push((places[taken], group.clone()));
            taken += group.tokens;
        }
        Ok(encoded)
    }

    /// The tokens of a text, and the positions of the placeholders among them.
    fn find_placeholders(
        &self,
        Source { text, mark, cache_points }: Source,
        placeholder: &str,
        context: usize,
    ) -> Result<(Counted, Vec<usize>)> {
        if let Some(id) = self.inner.token_to_id(placeholder) {
            let counted = self.ids_of(text, mark, cache_points, context)?;
            let places = (0..counted.ids.len()).filter(|&place| counted.ids[place] == id).collect();
            return Ok((counted, places));
        }
        let mut all = Counted::new(cache_points);
        let mut places = Vec::new();
        let mut start = 0;
        for (index, run) in text.split(placeholder).enumerate() {
            if index > 0 {
                places.push(all.ids.len());
                all.push((start, ANY_TOKEN), cache_points);
                start += placeholder.len();
            }
            let offsets = Vec::from_iter(cache_points.iter().map(|end| end.saturating_sub(start)));
            let Counted { ids, counts } = self.ids_of(run, mark, &offsets, context)?;
            all.ids.extend(ids);
            all.counts.iter_mut().zip(counts).for_each(|(all, count)| *all += count);
            start += run.len();
        }
        Ok((all, places))
    }
}
