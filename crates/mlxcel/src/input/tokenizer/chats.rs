//! From a conversation to the text that a model reads.

use std::sync::Arc;

use mlxcel_core::{Error, Result};

use super::text::Tokenizer;
use crate::Chat;
use crate::input::conversation::{
    CachePoints, ChatFormat, Continuation, ControlTokens, EscapeMark, Fitted, Numbers, Privilege,
    Profile, Renderer, check_roles, fit_effort, normalize, render_fitted,
};
use crate::markup::Markup;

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

impl Tokenizer {
    pub(super) fn render(
        &self,
        mut chat: Chat,
        renderer: Renderer,
        context: usize,
    ) -> Result<Rendered> {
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
            self.plain_ids_within(&text, context)?;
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
    pub(crate) fn markup_of(&self, chat: &Chat) -> Result<Markup> {
        let renderer = Renderer::choose(chat, &self.templates)?;
        let markup = self.chat_format(renderer, chat)?.profile.markup(self.marker_tokens().clone());
        let is_thinking = chat.variables.get("thinking").is_some_and(|switch| *switch == true);
        Ok(if is_thinking { markup.when_thinking(renderer.template) } else { markup })
    }

    fn chat_format(&self, renderer: Renderer, chat: &Chat) -> Result<Arc<ChatFormat>> {
        if let Some(format) = self.chat_formats.get(renderer) {
            return Ok(format);
        }
        let marker = self.processor.as_ref().map(|processor| processor.marker.as_str());
        let profile = Profile::learn(renderer, &Default::default(), marker);
        // What one request's variables show must not hold for the next.
        if profile.sample.is_empty() {
            let profile = Profile::learn(renderer, &chat.variables, marker);
            return self.format_of(profile).map(Arc::new);
        }
        Ok(self.chat_formats.remember(renderer, self.format_of(profile)?))
    }

    fn format_of(&self, profile: Profile) -> Result<ChatFormat> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        // Some models do not call their turn tokens special, and some add `<b>` or blanks as words.
        let is_control = |token: &tokenizers::AddedToken| {
            let text = &token.content;
            let is_tag = text.contains(char::is_alphabetic) && text.contains(['<', '[']);
            token.special || is_tag && profile.builds_with(text)
        };
        let control: Vec<(u32, &str)> = (added.iter())
            .filter(|(_, token)| is_control(token))
            .map(|(&id, token)| (id, token.content.as_str()))
            .collect();
        let closing =
            control.iter().filter(|(_, text)| profile.ending.trim_start().starts_with(text));
        let turn_end = closing.max_by_key(|(_, text)| text.len()).map(|&(id, _)| id);
        let turn_end = turn_end.filter(|&id| self.has_row_for(id));

        let with_privilege = |&(id, text): &(u32, &str)| {
            let is_end = turn_end == Some(id) || self.end_tokens().contains(&id);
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
