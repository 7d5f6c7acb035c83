//! What an agent's program tells the model in the middle of a tool loop.
//!
//! Many templates take any message behind a result for a new question, and drop the loop's reasoning.
//! The model would lose its thread, and read the loop again. So such a message joins the result.

use super::abilities::ToolNeeds;
use super::reasoning::ReasoningForm;
use super::samples::{Prober, RESULT, SECOND, THOUGHT};
use crate::Message;
use crate::input::content::Content;
use crate::input::message::Role;

/// Claude Code's, around what it says itself in a user's message or in a result.
const OPEN: &str = "<system-reminder>";
const CLOSE: &str = "</system-reminder>";

/// The roles whose message behind a result the template refuses, or rewrites the turns before it for.
pub(super) fn roles_that_end_a_round(
    prober: Prober,
    needs: &ToolNeeds,
    reasoning: Option<&ReasoningForm>,
) -> Vec<Role> {
    let mut round = needs.round("");
    if let Some(reasoning) = reasoning {
        round[1].fields.insert("reasoning_content".into(), THOUGHT.into());
        reasoning.apply(&mut round[1]);
    }
    let mut unanswered = prober.chat(round.clone());
    unanswered.variables.insert("add_generation_prompt".into(), false.into());
    let history = prober.renderer.render(&unanswered, prober.form).unwrap_or_default();
    if !history.contains(RESULT) {
        return Vec::new();
    }
    let ends_it = |role: &Role| {
        let aside = Message::new(role.clone(), SECOND.into());
        let longer = prober.render(round.iter().cloned().chain([aside]));
        !longer.strip_prefix(history.trim_end()).is_some_and(|rest| rest.contains(SECOND))
    };
    [Role::System, Role::User].into_iter().filter(ends_it).collect()
}

/// The text of a message of the system, or of one that holds nothing but reminders, as a reminder.
pub(super) fn as_aside(message: &Message) -> Option<String> {
    let mut content = message.content.clone();
    content.join_texts();
    match content {
        Content::Text(text) if has_only_reminders(&text) => Some(text),
        Content::Text(text) if message.is_system() => Some(format!("{OPEN}\n{text}\n{CLOSE}")),
        _ => None,
    }
}

fn has_only_reminders(text: &str) -> bool {
    text.trim_end().ends_with(CLOSE)
        && text.trim_end().split_terminator(CLOSE).all(|piece| piece.trim_start().starts_with(OPEN))
}
