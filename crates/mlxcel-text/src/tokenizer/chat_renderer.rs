//! From a conversation to the text that a model reads.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use mlxcel_base::{Error, Result};
use mlxcel_image::ImageProcessor;
use serde_json::{Map, Value};

use super::vocabulary::Vocabulary;
use crate::chat::{
    CachePoints, Chat, Continuation, ControlTokens, EscapeMark, Fitted, Numbers, Privilege,
    Profile, Renderer, check_roles, fit_effort, normalize, render_fitted,
};
use crate::formats::Markup;

const LONG_TOKEN_BYTES: usize = 16;

pub(super) struct Rendered {
    pub text: String,
    /// Their places among the chat's tiled images, in the order of their markers in `text`.
    pub images: Vec<usize>,
    /// Where `text` has it, it breaks the spelling of a control token.
    pub mark: Option<EscapeMark>,
    /// Offsets in `text`, up to which later prompts are likely to be the same.
    pub cache_points: Vec<usize>,
    pub generation_prompt: String,
    /// The token with which the template closes an answer.
    pub turn_end: Option<u32>,
}

/// More than a model and its adapters have, and a bound on what a caller's own leave behind.
const REMEMBERED_TEMPLATES: usize = 32;

struct ChatFormat {
    profile: Profile,
    control_tokens: ControlTokens,
    /// The token with which the template closes an answer.
    turn_end: Option<u32>,
}

#[derive(Default)]
pub(super) struct ChatFormats(Mutex<HashMap<Key, Arc<ChatFormat>>>);

/// All that a [`Renderer`] holds.
type Key = (String, Map<String, Value>, bool);

fn key_of(Renderer { template, named_tokens, is_for_tools }: Renderer) -> Key {
    (template.into(), named_tokens.clone(), is_for_tools)
}

impl ChatFormats {
    fn get(&self, renderer: Renderer) -> Option<Arc<ChatFormat>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&key_of(renderer)).cloned()
    }

    fn remember(&self, renderer: Renderer, format: ChatFormat) -> Arc<ChatFormat> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() >= REMEMBERED_TEMPLATES {
            known.clear();
        }
        known.entry(key_of(renderer)).or_insert(format.into()).clone()
    }
}

/// Renders chats for one model, with what its vocabulary says of control tokens.
pub(super) struct ChatRenderer<'a> {
    pub vocabulary: &'a Vocabulary,
    pub processor: Option<&'a ImageProcessor>,
    pub formats: &'a ChatFormats,
}

impl ChatRenderer<'_> {
    pub fn render(&self, mut chat: Chat, renderer: Renderer, context: usize) -> Result<Rendered> {
        if chat.messages.is_empty() {
            return Err(Error::input("the conversation has no messages"));
        }
        let mut numbers = Numbers::new();
        normalize(&mut chat, &mut numbers);
        let continuation = Continuation::prepare(&mut chat)?;
        let format = self.chat_format(renderer, &chat)?;
        let ChatFormat { profile, control_tokens, turn_end } = format.as_ref();
        fit_effort(&mut chat, renderer, &profile.form);
        check_roles(&chat, renderer, profile)?;
        let render = |chat: Chat, mark: Option<EscapeMark>| -> Result<Fitted> {
            let Fitted { mut text, images } = render_fitted(chat, renderer, profile)
                .map_err(|error| Error::new(error.kind(), numbers.restore(error.to_string())))?;
            if let Some(continuation) = &continuation {
                continuation.cut(&mut text)?;
            }
            text = numbers.restore(text);
            Ok(Fitted {
                text: if let Some(mark) = mark { mark.restore(&text) } else { text },
                images,
            })
        };
        let mut of_answers = Privilege::Assistant;
        let Fitted { mut text, images } = render(chat.clone(), None).or_else(|error| {
            // gpt-oss's template refuses its markers in an earlier answer, unless they are mere text.
            of_answers = Privilege::Outsider;
            let escaped = control_tokens.escape(&chat, EscapeMark::absent_from("")?, of_answers);
            let escaped = escaped.filter(|_| !chat.parse_special_tokens);
            escaped.and_then(|chat| render(chat, None).ok()).ok_or(error)
        })?;
        // Marks only add tokens, so a text that is far too long is refused before it gets any.
        if text.len() / LONG_TOKEN_BYTES > context {
            self.vocabulary.plain_ids_within(&text, context)?;
        }
        let mut mark = None;
        if !chat.parse_special_tokens {
            let absent = EscapeMark::absent_from(&text)?;
            if let Some(escaped) = control_tokens.escape(&chat, absent, of_answers) {
                (chat, mark) = (escaped, Some(absent));
                text = render(chat.clone(), mark)?.text;
            }
        }
        let generation_prompt = profile.generation_prompt(renderer, &chat.variables);
        let cache_points = CachePoints::mark(&mut chat)
            .and_then(|points| Some(points.find(&render(chat, mark).ok()?.text, &text)))
            .unwrap_or_default();
        Ok(Rendered { text, images, mark, cache_points, generation_prompt, turn_end: *turn_end })
    }

    /// How the model marks its reply to `chat`.
    pub fn markup_of(&self, chat: &Chat, renderer: Renderer) -> Result<Markup> {
        let markup = self
            .chat_format(renderer, chat)?
            .profile
            .markup(self.vocabulary.marker_tokens().clone());
        let is_thinking = chat.variables.get("thinking").is_some_and(|switch| *switch == true);
        Ok(if is_thinking { markup.when_thinking(renderer.template) } else { markup })
    }

    fn chat_format(&self, renderer: Renderer, chat: &Chat) -> Result<Arc<ChatFormat>> {
        if let Some(format) = self.formats.get(renderer) {
            return Ok(format);
        }
        let marker = self.processor.map(|processor| processor.marker.as_str());
        let profile = Profile::learn(renderer, &Default::default(), marker);
        // What one request's variables show must not hold for the next.
        if profile.sample.is_empty() {
            let profile = Profile::learn(renderer, &chat.variables, marker);
            return self.format_of(profile).map(Arc::new);
        }
        Ok(self.formats.remember(renderer, self.format_of(profile)?))
    }

    fn format_of(&self, profile: Profile) -> Result<ChatFormat> {
        // Some models do not call their turn tokens special, and some add `<b>` or blanks as words.
        let is_control = |token: &tokenizers::AddedToken| {
            let text = &token.content;
            let is_tag = text.contains(char::is_alphabetic) && text.contains(['<', '[']);
            token.special || is_tag && profile.builds_with(text)
        };
        let control: Vec<(u32, &str)> = (self.vocabulary.added_tokens())
            .filter(|(_, token)| is_control(token))
            .map(|(id, token)| (id, token.content.as_str()))
            .collect();
        let closing =
            control.iter().filter(|(_, text)| profile.ending.trim_start().starts_with(text));
        let turn_end = closing.max_by_key(|(_, text)| text.len()).map(|&(id, _)| id);
        let turn_end = turn_end.filter(|&id| self.vocabulary.has_row_for(id));

        let with_privilege = |&(id, text): &(u32, &str)| {
            let is_end = turn_end == Some(id) || self.vocabulary.end_tokens().contains(&id);
            (text.to_owned(), if is_end { Privilege::System } else { Privilege::Assistant })
        };
        let of_images = (self.processor.iter())
            .flat_map(|processor| [&processor.marker, &processor.placeholder])
            .map(|text| (text.clone(), Privilege::Template));
        let control_tokens =
            ControlTokens::new(control.iter().map(with_privilege).chain(of_images))?;
        Ok(ChatFormat { profile, control_tokens, turn_end })
    }
}
