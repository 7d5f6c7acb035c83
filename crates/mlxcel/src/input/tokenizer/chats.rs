//! From a conversation to the text that a model reads.

use std::sync::Arc;

use mlxcel_core::{Error, Result};

use super::text::Tokenizer;
use crate::Chat;
use crate::input::conversation::{
    ChatFormat, Continuation, ControlTokens, EscapeMark, Fitted, Numbers, Privilege, Profile,
    Renderer, check_roles, fit_effort, normalize, render_fitted,
};
use crate::input::part::ImagePart;
use crate::markup::Markup;

const LONG_TOKEN_BYTES: usize = 16;

pub(super) struct Rendered {
    pub text: String,
    /// In the order of their markers in `text`.
    pub images: Vec<ImagePart>,
    /// Where `text` has it, it breaks the spelling of a control token.
    pub mark: Option<EscapeMark>,
    pub generation_prompt: String,
    /// The token with which the template closes an answer.
    pub turn_end: Option<u32>,
}

impl Tokenizer {
    pub(super) fn render(&self, original: &Chat, context: usize) -> Result<Rendered> {
        if original.messages.is_empty() {
            return Err(Error::input("the conversation has no messages"));
        }
        let mut numbers = Numbers::new();
        let mut chat = normalize(original.clone(), &mut numbers);
        let continuation = Continuation::prepare(&mut chat)?;
        let renderer = Renderer::choose(original, &self.templates)?;
        let format = self.chat_format(renderer, &chat)?;
        let ChatFormat { profile, control_tokens, turn_end } = format.as_ref();
        fit_effort(&mut chat, renderer, &profile.form);
        let chat = &chat;
        check_roles(chat, renderer, profile)?;
        let render = |chat: Chat| -> Result<Fitted> {
            let Fitted { mut text, images } = render_fitted(chat, renderer, profile)?;
            if let Some(continuation) = &continuation {
                continuation.cut(&mut text)?;
            }
            Ok(Fitted { text: numbers.restore(text), images })
        };
        let Fitted { text, images } = render(chat.clone())?;
        let mut rendered = Rendered {
            text,
            images,
            mark: None,
            generation_prompt: profile.generation_prompt(renderer, &chat.variables),
            turn_end: *turn_end,
        };
        // Marks only add tokens, so a text that is far too long is refused before it gets any.
        if rendered.text.len() / LONG_TOKEN_BYTES > context {
            self.ids_of(&rendered.text, None, context)?;
        }
        if !chat.parse_special_tokens {
            let mark = EscapeMark::absent_from(&rendered.text)?;
            if let Some(escaped) = control_tokens.escape(chat, mark) {
                rendered.text = mark.restore(&render(escaped)?.text);
                rendered.mark = Some(mark);
            }
        }
        Ok(rendered)
    }

    /// How the model marks its reply to `chat`.
    pub(crate) fn markup_of(&self, chat: &Chat) -> Result<Markup> {
        let renderer = Renderer::choose(chat, &self.templates)?;
        Ok(self.chat_format(renderer, chat)?.profile.markup(self.marker_tokens().clone()))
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
