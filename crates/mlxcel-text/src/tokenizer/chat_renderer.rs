//! From a conversation to the text of its prompt.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use mlxcel_base::{Error, Result};
use mlxcel_media::Processor;
use serde_json::{Map, Value};

use super::vocabulary::Vocabulary;
use crate::chat::{
    CachePoints, Chat, ChatTemplate, Continuation, ControlTokens, EscapeMark, Fitted, Message,
    NumberSpellings, Privilege, TemplateProfile, check_roles, fit_effort, normalize, render_fitted,
};
use crate::formats::{Markup, ReasoningFormat};

/// Far above a token's average length. A text with more bytes than this for each token of the
/// context is probably too long.
const LONG_TOKEN_BYTES: usize = 16;

pub(super) struct Rendered {
    pub text: String,
    /// The indices of the chat's expanded media, in the order of their markers in `text`.
    pub media: Vec<usize>,
    /// The character that breaks the spellings of control tokens in `text`, if any had to be
    /// broken.
    pub mark: Option<EscapeMark>,
    /// Byte offsets in `text` where later prompts are likely to diverge.
    pub cache_points: Vec<usize>,
    pub generation_prompt: String,
    /// The token with which the template closes an answer.
    pub turn_end: Option<u32>,
}

/// The size of the cache of templates. It is more than a model and its adapters have, and bounds
/// what requests with their own templates leave behind.
const REMEMBERED_TEMPLATES: usize = 32;

/// What has been learnt of one template, for one vocabulary.
struct ChatFormat {
    profile: TemplateProfile,
    control_tokens: ControlTokens,
    /// The token with which the template closes an answer.
    turn_end: Option<u32>,
}

/// A cache of [`ChatFormat`]s, since probing a template takes dozens of renderings.
#[derive(Default)]
pub(super) struct ChatFormats(Mutex<HashMap<Key, Arc<ChatFormat>>>);

/// The fields of a [`ChatTemplate`], owned.
type Key = (String, Map<String, Value>, bool);

fn key_of(ChatTemplate { source, named_tokens, is_for_tools }: ChatTemplate) -> Key {
    (source.into(), named_tokens.clone(), is_for_tools)
}

impl ChatFormats {
    fn get(&self, template: ChatTemplate) -> Option<Arc<ChatFormat>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&key_of(template)).cloned()
    }

    fn remember(&self, template: ChatTemplate, format: ChatFormat) -> Arc<ChatFormat> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() >= REMEMBERED_TEMPLATES {
            known.clear();
        }
        known.entry(key_of(template)).or_insert(format.into()).clone()
    }
}

/// Renders chats for one model, with what its vocabulary says of control tokens.
pub(super) struct ChatRenderer<'a> {
    pub vocabulary: &'a Vocabulary,
    pub processor: &'a Processor,
    pub formats: &'a ChatFormats,
}

impl ChatRenderer<'_> {
    /// Fits, escapes and renders `chat`. A text that is far longer than `context` tokens is refused
    /// early.
    pub fn render(
        &self,
        mut chat: Chat,
        template: ChatTemplate,
        context: usize,
    ) -> Result<Rendered> {
        if chat.messages.is_empty() {
            return Err(Error::input("the conversation has no messages"));
        }
        let mut numbers = NumberSpellings::new();
        normalize(&mut chat, &mut numbers);
        let continuation = Continuation::prepare(&mut chat)?;
        let format = self.chat_format(template, &chat)?;
        let ChatFormat { profile, control_tokens, turn_end } = format.as_ref();
        fit_effort(&mut chat, template, &profile.form);
        check_roles(&chat, template, profile)?;
        if profile.only_hears && chat.messages.iter().any(Message::has_users_text) {
            return Err(Error::input(
                "this model's chat template has no place for the user's text; send the recording \
                 alone, and give names and terms in the system prompt",
            ));
        }
        let render = |chat: Chat, mark: Option<EscapeMark>| -> Result<Fitted> {
            let Fitted { mut text, media } = render_fitted(chat, template, profile)
                .map_err(|error| Error::new(error.kind(), numbers.restore(error.to_string())))?;
            if let Some(continuation) = &continuation {
                continuation.cut(&mut text)?;
            }
            text = numbers.restore(text);
            Ok(Fitted {
                text: if let Some(mark) = mark { mark.restore(&text) } else { text },
                media,
            })
        };
        let mut of_answers = Privilege::Assistant;
        let Fitted { mut text, media } = render(chat.clone(), None).or_else(|error| {
            // gpt-oss's template refuses its markers in an earlier answer, so a failure is retried
            // with those markers escaped.
            of_answers = Privilege::Outsider;
            let escaped = control_tokens.escape(&chat, EscapeMark::absent_from("")?, of_answers);
            let escaped = escaped.filter(|_| !chat.parse_special_tokens);
            escaped.and_then(|chat| render(chat, None).ok()).ok_or(error)
        })?;
        // Escaping only adds tokens, so a text that is far too long is refused before that work.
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
        let generation_prompt = profile.generation_prompt(template, &chat.variables);
        let cache_points = CachePoints::mark(&mut chat)
            .and_then(|points| Some(points.find(&render(chat, mark).ok()?.text, &text)))
            .unwrap_or_default();
        Ok(Rendered { text, media, mark, cache_points, generation_prompt, turn_end: *turn_end })
    }

    /// How the model marks its reply to `chat`.
    pub fn markup_of(&self, chat: &Chat, template: ChatTemplate) -> Result<Markup> {
        let markup = self
            .chat_format(template, chat)?
            .profile
            .markup(self.vocabulary.marker_tokens().clone());
        let is_thinking = chat.variables.get("thinking").is_some_and(|switch| *switch == true);
        Ok(if is_thinking { markup.when_thinking(template.source) } else { markup })
    }

    pub fn reasons(&self, chat: &Chat, template: ChatTemplate) -> Result<bool> {
        let format = self.chat_format(template, chat)?;
        Ok(ReasoningFormat::shown_in(&format.profile.sample).is_some()
            || template.source.contains("thinking"))
    }

    fn chat_format(&self, template: ChatTemplate, chat: &Chat) -> Result<Arc<ChatFormat>> {
        if let Some(format) = self.formats.get(template) {
            return Ok(format);
        }
        let markers =
            self.processor.all_tags().map(|(kind, tags)| (kind, tags.marker.into())).collect();
        let profile = TemplateProfile::learn(template, &Default::default(), &markers);
        // This template renders only with the request's variables. What they reveal may not hold
        // for the next request, so it is not cached.
        if profile.sample.is_empty() {
            let profile = TemplateProfile::learn(template, &chat.variables, &markers);
            return self.format_of(profile).map(Arc::new);
        }
        Ok(self.formats.remember(template, self.format_of(profile)?))
    }

    fn format_of(&self, profile: TemplateProfile) -> Result<ChatFormat> {
        // A tag that the template builds turns with counts too, since some models do not flag their
        // turn tokens as special. Other added tokens, such as `<b>` or runs of spaces, are ordinary
        // words.
        let is_control = |token: &tokenizers::AddedToken| {
            let text = &token.content;
            let is_tag = text.contains(char::is_alphabetic) && text.contains(['<', '[', '｜']);
            token.special || is_tag && profile.builds_with(text)
        };
        let control: Vec<(u32, &str)> = (self.vocabulary.added_tokens())
            .filter(|(_, token)| is_control(token))
            .map(|(id, token)| (id, token.content.as_str()))
            .collect();
        let ending = profile.turn_ending();
        let closing = control.iter().filter(|(_, text)| ending.starts_with(text));
        let turn_end = closing.max_by_key(|(_, text)| text.len()).map(|&(id, _)| id);
        let turn_end = turn_end.filter(|&id| self.vocabulary.has_row_for(id));

        let with_privilege = |&(id, text): &(u32, &str)| {
            let is_end = turn_end == Some(id) || self.vocabulary.end_tokens().contains(&id);
            (text.to_owned(), if is_end { Privilege::System } else { Privilege::Assistant })
        };
        let of_media = (self.processor.all_tags())
            .flat_map(|(_, tags)| [tags.marker, tags.placeholder])
            .map(|text| (text.into(), Privilege::Template));
        let control_tokens =
            ControlTokens::new(control.iter().map(with_privilege).chain(of_media))?;
        Ok(ChatFormat { profile, control_tokens, turn_end })
    }
}
