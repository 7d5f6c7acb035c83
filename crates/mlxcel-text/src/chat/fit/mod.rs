//! Rewrites a conversation, as clients send it, into the shape that one template can show.

mod effort;
mod normalize;
mod offer;
mod roles;
mod rounds;
mod schemas;
mod tool_use;
mod turns;

use mlxcel_base::{ErrorKind, Result};

use self::offer::offer_tools;
use self::schemas::{SIMPLIFICATIONS, wrap};
use self::tool_use::fit_rounds;
use self::turns::fit_turns;
use crate::chat::Chat;
use crate::chat::message::{MediaPart, Message};
use crate::chat::probe::TemplateProfile;
use crate::chat::template::ChatTemplate;

pub(crate) use effort::fit_effort;
pub(crate) use normalize::normalize;
pub(crate) use roles::check_roles;

pub(crate) struct Fitted {
    pub text: String,
    /// The indices of the chat's expanded media, in the order of their markers in `text`.
    pub media: Vec<usize>,
}

/// Fits `chat` to the template and renders it. This must come after escaping, since the tags that
/// fitting writes are meant as tokens.
pub(crate) fn render_fitted(
    chat: Chat,
    template: ChatTemplate,
    profile: &TemplateProfile,
) -> Result<Fitted> {
    let mut chat = fit(chat, profile);
    let media =
        chat.messages.iter().flat_map(Message::media).filter_map(MediaPart::place).collect();
    let error = match template.render(&chat, &profile.form) {
        Ok(text) => return Ok(Fitted { text, media }),
        Err(error) => error,
    };
    // No probe can foresee every schema, so the tools' schemas are simplified only after rendering
    // has failed.
    if error.kind() == ErrorKind::Template && chat.tools.as_ref().is_some_and(|all| !all.is_empty())
    {
        for simplify in SIMPLIFICATIONS {
            chat.tools.iter_mut().flatten().for_each(simplify);
            if let Ok(text) = template.render(&chat, &profile.form) {
                return Ok(Fitted { text, media });
            }
        }
    }
    Err(error)
}

fn fit(mut chat: Chat, profile: &TemplateProfile) -> Chat {
    let offer = offer_tools(&mut chat, profile.shows_tools, profile.call_example.as_deref());
    if profile.tool_needs.wrapped_tools {
        chat.tools.iter_mut().flatten().for_each(wrap);
    }
    let messages = fit_rounds(chat.messages, &profile.tool_needs, offer);
    chat.messages = fit_turns(messages, &profile.turn_needs, &profile.tool_needs, offer);
    for message in &mut chat.messages {
        if profile.turn_needs.plain_text.contains(&message.role) {
            message.content.join_texts();
        }
        if let Some(reasoning) = &profile.reasoning {
            reasoning.apply(message);
        }
    }
    chat
}
