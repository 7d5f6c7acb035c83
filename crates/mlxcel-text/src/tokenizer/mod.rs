//! From a prompt of any kind to its tokens, and from tokens back to text.

mod chat_renderer;
mod detokenizer;
mod files;
mod infill;
mod judge;
mod markers;
mod media;
mod passages;
mod prompt;
mod vocabulary;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use mlxcel_base::{Config, Error, Result};
use mlxcel_media::{Expansion, Media, MediaKind, Processor, Span, Tags};
use serde_json::{Map, Value};

use self::chat_renderer::{ChatFormats, ChatRenderer, Rendered};
use self::infill::{InfillFormat, InfillText};
use self::markers::{expand, find_markers};
use self::media::Expander;
use self::vocabulary::{CountedTokens, check_length};
use crate::chat::{Chat, ChatTemplate, EscapeMark, MediaPart};
use crate::formats::Markup;
use crate::template::Templates;

pub use detokenizer::Detokenizer;
pub use infill::Infill;
pub use passages::{Passage, PassageTokenizer, Query};
pub use prompt::{Bounds, EncodedPrompt, Prompt};
pub use vocabulary::Vocabulary;

/// The id for an image's positions if the tokenizer has no placeholder token. The image's features
/// replace its embedding.
const ANY_TOKEN: u32 = 0;

/// A rendered text, with what the tokenizer must know of it.
#[derive(Clone, Copy)]
struct Source<'a> {
    text: &'a str,
    mark: Option<EscapeMark>,
    /// Byte offsets in `text` where later prompts are likely to diverge.
    cache_points: &'a [usize],
}

impl<'a> Source<'a> {
    fn plain(text: &'a str) -> Self {
        Self { text, mark: None, cache_points: &[] }
    }

    fn encoded(self, CountedTokens { ids, counts }: CountedTokens) -> EncodedPrompt {
        let mut encoded = EncodedPrompt::new(self.text.into(), ids);
        if let Some(EscapeMark(mark)) = self.mark {
            encoded.text.retain(|character| character != mark);
        }
        // The last token before a point is left out, since it may merge with whatever follows in
        // another prompt.
        encoded.snapshot_points =
            counts.into_iter().filter(|&count| count > 1).map(|count| count - 1).collect();
        encoded.snapshot_points.dedup();
        encoded
    }
}

/// Turns prompts into token ids, and ids into text.
pub struct Tokenizer {
    vocabulary: Vocabulary,
    /// The templates for requests that name no adapter.
    templates: Arc<Templates>,
    /// The checkpoint's templates. They differ from `templates` if the default adapter brings others.
    base_templates: Arc<Templates>,
    chat_formats: ChatFormats,
    infill_format: OnceLock<Result<InfillFormat>>,
    processor: Processor,
    max_image_tiles: NonZeroUsize,
}

impl Tokenizer {
    /// Reads the tokenizer of the checkpoint in `folder`. `read_processor` gives the checkpoint's
    /// processor of media from its config.
    pub fn read(
        folder: &Path,
        max_image_tiles: Option<NonZeroUsize>,
        read_processor: impl FnOnce(&Config, &Vocabulary) -> Result<Processor>,
    ) -> Result<Self> {
        let tokenizer_config = Config::read_if_present(&folder.join("tokenizer_config.json"))?;
        let config = Config::read_if_present(&folder.join("config.json"))?;
        let (vocabulary, named_tokens) = Vocabulary::read(folder, &tokenizer_config, &config)?;
        let processor = read_processor(&config, &vocabulary)?;
        if !processor.takes(MediaKind::Image) && max_image_tiles.is_some() {
            let only = processor.reads_only();
            return Err(Error::input(format!("the number of image tiles is limited, but {only}")));
        }
        let templates = Arc::new(Templates::read(folder, &tokenizer_config, named_tokens)?);
        Ok(Self {
            vocabulary,
            base_templates: templates.clone(),
            templates,
            chat_formats: ChatFormats::default(),
            infill_format: OnceLock::new(),
            processor,
            max_image_tiles: max_image_tiles.unwrap_or(NonZeroUsize::MAX),
        })
    }

    /// Uses the templates of the adapter in `folder`, if there is one, for requests that name no
    /// adapter.
    pub fn with_default_adapter(mut self, folder: Option<&Path>) -> Result<Self> {
        if let Some(folder) = folder {
            self.templates = self.templates_for_adapter(folder)?;
        }
        Ok(self)
    }

    /// The chat templates for requests with the adapter in `folder`: the adapter's, or else the
    /// checkpoint's.
    pub fn templates_for_adapter(&self, folder: &Path) -> Result<Arc<Templates>> {
        let of_adapter = self.base_templates.of_adapter(folder)?;
        Ok(of_adapter.map_or_else(|| self.base_templates.clone(), Arc::new))
    }

    /// Whether the model comes with a chat template. Base models often do not.
    pub fn has_chat_template(&self) -> bool {
        !self.templates.is_empty()
    }

    /// The named tokens, such as `bos_token`, and the `chat_template` that `chat` would get.
    pub fn describe(&self, chat: &Chat) -> Map<String, Value> {
        let mut fields = self.templates.named_tokens.clone();
        let template = ChatTemplate::choose(chat, &self.templates).map(|template| template.source);
        fields.insert("chat_template".into(), template.ok().into());
        fields
    }

    /// Whether the template for `chat` shows reasoning, or has a switch for it.
    pub fn reasons(&self, chat: &Chat) -> bool {
        let template = ChatTemplate::choose(chat, &self.templates);
        template.and_then(|template| self.chat_renderer().reasons(chat, template)).unwrap_or(false)
    }

    /// The tokens that end the answer to a [`Prompt::Infill`], besides the model's end tokens. Fails
    /// if the model cannot fill a gap.
    pub fn infill_ends(&self) -> Result<&[u32]> {
        Ok(&self.infill_format()?.ends)
    }

    /// Whether the model takes images.
    pub fn takes_images(&self) -> bool {
        self.processor.takes(MediaKind::Image)
    }

    /// Fails, and says why, unless the model takes this kind of media.
    pub fn check_takes(&self, kind: MediaKind) -> Result<()> {
        self.processor.check_takes(kind)
    }

    /// The model's tokens, for questions about single ones.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// The tokens of `text` alone, with no start token.
    pub fn plain_ids(&self, text: &str) -> Result<Vec<u32>> {
        self.vocabulary.plain_ids(text)
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.vocabulary.decode(ids)
    }

    /// The bytes of one token, which need not be whole characters. An unused id has none.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.vocabulary.token_bytes(id)
    }

    /// The text and the tokens that the model would see for `prompt`.
    pub fn encode(&self, prompt: &Prompt) -> Result<EncodedPrompt> {
        self.encode_within(prompt, Bounds { context: usize::MAX, is_abandoned: &|| false })
    }

    /// Like [`Self::encode`], but gives up early on a prompt that is far beyond `bounds`.
    pub fn encode_within(&self, prompt: &Prompt, bounds: Bounds) -> Result<EncodedPrompt> {
        let bare = match prompt {
            Prompt::Tokens(ids) => {
                check_length(ids.len(), bounds.context)?;
                self.vocabulary.check_ids(ids)?;
                return Ok(EncodedPrompt::new(self.decode(ids)?, ids.clone()));
            }
            Prompt::Chat(chat) => return self.encode_chat(chat, bounds),
            Prompt::Text(text) => self.encode_text(Source::plain(text), &[], bounds.context)?,
            Prompt::Infill(infill) => {
                let InfillText { text, mark, files_end } = self.infill_format()?.render(infill)?;
                let source = Source { text: &text, mark: Some(mark), cache_points: &[files_end] };
                self.encode_text(source, &[], bounds.context)?
            }
            Prompt::Illustrated(text, images) => {
                self.encode_with_media(text, images.iter().cloned().map(Media::Image), bounds)?
            }
            Prompt::WithMedia(text, media) => {
                self.encode_with_media(text, media.iter().cloned(), bounds)?
            }
        };
        self.with_special_tokens(bare)
    }

    /// How the model marks its reply to `chat`.
    pub(crate) fn markup_of(&self, chat: &Chat) -> Result<Markup> {
        self.chat_renderer().markup_of(chat, ChatTemplate::choose(chat, &self.templates)?)
    }

    fn infill_format(&self) -> Result<&InfillFormat> {
        let format = self.infill_format.get_or_init(|| InfillFormat::of(&self.vocabulary));
        format.as_ref().map_err(Error::clone)
    }

    fn chat_renderer(&self) -> ChatRenderer<'_> {
        ChatRenderer {
            vocabulary: &self.vocabulary,
            processor: &self.processor,
            formats: &self.chat_formats,
        }
    }

    fn encode_with_media(
        &self,
        text: &str,
        media: impl Iterator<Item = Media>,
        bounds: Bounds,
    ) -> Result<EncodedPrompt> {
        let mut expander = Expander::new(&self.processor, self.max_image_tiles, bounds);
        let mut opening = String::new();
        for media in media {
            let Tags { marker, .. } = self.processor.tags(media.kind())?;
            opening += if text.contains(marker) { "" } else { marker };
            expander.add(&MediaPart::attached(media))?;
        }
        let expansions = Vec::from_iter(&expander.expansions);
        self.encode_text(Source::plain(&(opening + text)), &expansions, bounds.context)
    }

    fn encode_chat(&self, chat: &Chat, bounds: Bounds) -> Result<EncodedPrompt> {
        let template = ChatTemplate::choose(chat, &self.templates)?;
        let mut expander = Expander::new(&self.processor, self.max_image_tiles, bounds);
        let mut expanded = chat.clone();
        expander.expand_chat(&mut expanded)?;
        let Rendered { text, media, mark, cache_points, generation_prompt, turn_end } =
            self.chat_renderer().render(expanded, template, bounds.context)?;
        let media = Vec::from_iter(media.into_iter().map(|place| &expander.expansions[place]));
        let source = Source { text: &text, mark, cache_points: &cache_points };
        let encoded = EncodedPrompt {
            is_chat: !chat.continue_final_message,
            generation_prompt_len: self.plain_ids(&generation_prompt)?.len(),
            turn_end,
            ..self.encode_text(source, &media, bounds.context)?
        };
        // A text model's template writes the start token if the model wants one. For a model
        // that takes media, transformers' processor adds it.
        let start = template.named_tokens.get("bos_token").and_then(|token| token.as_str());
        let reads_only_text = self.processor.all_tags().next().is_none();
        if reads_only_text || start.is_some_and(|start| text.starts_with(start)) {
            return Ok(encoded);
        }
        self.with_special_tokens(encoded)
    }

    fn with_special_tokens(&self, mut prompt: EncodedPrompt) -> Result<EncodedPrompt> {
        let opening = self.vocabulary.add_special_tokens(&mut prompt.token_ids)?;
        prompt.tile_groups.iter_mut().for_each(|(start, _)| *start += opening);
        prompt.audio_spans.iter_mut().for_each(|(start, _)| *start += opening);
        prompt.snapshot_points.iter_mut().for_each(|point| *point += opening);
        Ok(prompt)
    }

    /// Tokenizes a text, in which the marker of each of `media` becomes the runs of placeholders that
    /// its spans will fill.
    fn encode_text(
        &self,
        source: Source,
        media: &[&(MediaKind, Expansion)],
        context: usize,
    ) -> Result<EncodedPrompt> {
        let Source { text, mark, cache_points } = source;
        if media.is_empty() {
            return Ok(source.encoded(self.vocabulary.tokenize(
                text,
                mark,
                cache_points,
                context,
            )?));
        }
        let markers = find_markers(text, media, &self.processor)?;
        let cache_points =
            Vec::from_iter(cache_points.iter().map(|&end| expand(&text[..end], &markers).len()));
        let source = Source { text: &expand(text, &markers), mark, cache_points: &cache_points };

        let placeholders = BTreeSet::from_iter(markers.iter().map(|marker| marker.placeholder));
        let placeholders = Vec::from_iter(placeholders);
        let (counted, places) = self.find_placeholders(source, &placeholders, context)?;
        let spans = || markers.iter().flat_map(|marker| &marker.expansion.spans);
        let needed: usize = spans().map(Span::tokens).sum();
        if places.len() != needed {
            return Err(Error::input(format!(
                "the media need {needed} of the token {}, but the prompt has {}",
                placeholders.join(" or "),
                places.len()
            )));
        }
        let mut encoded = source.encoded(counted);
        let mut taken = 0;
        for span in spans() {
            match span.clone() {
                Span::Tiles(group) => encoded.tile_groups.push((places[taken], group)),
                Span::Audio(sound) => encoded.audio_spans.push((places[taken], sound)),
            }
            taken += span.tokens();
        }
        Ok(encoded)
    }

    /// The tokens of a text, and the positions of the placeholders among them.
    fn find_placeholders(
        &self,
        Source { text, mark, cache_points }: Source,
        placeholders: &[&str],
        context: usize,
    ) -> Result<(CountedTokens, Vec<usize>)> {
        let ids =
            Vec::from_iter(placeholders.iter().filter_map(|text| self.vocabulary.token_id(text)));
        // Only FastVLM's placeholder is no token, and FastVLM has no other.
        let ([placeholder], []) = (placeholders, &ids[..]) else {
            let counted = self.vocabulary.tokenize(text, mark, cache_points, context)?;
            let places =
                (0..counted.ids.len()).filter(|&at| ids.contains(&counted.ids[at])).collect();
            return Ok((counted, places));
        };
        let mut all = CountedTokens::new(cache_points);
        let mut places = Vec::new();
        let mut start = 0;
        for (index, run) in text.split(placeholder).enumerate() {
            if index > 0 {
                places.push(all.ids.len());
                all.push((start, ANY_TOKEN), cache_points);
                start += placeholder.len();
            }
            let offsets = Vec::from_iter(cache_points.iter().map(|end| end.saturating_sub(start)));
            let CountedTokens { ids, counts } =
                self.vocabulary.tokenize(run, mark, &offsets, context)?;
            all.ids.extend(ids);
            all.counts.iter_mut().zip(counts).for_each(|(all, count)| *all += count);
            start += run.len();
        }
        Ok((all, places))
    }
}
