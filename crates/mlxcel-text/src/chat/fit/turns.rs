//! Fits the order of roles to a template.
//!
//! Each change depends only on a message and those before it, so that a conversation that grows
//! keeps its start, and with it its place in the prefix cache.

use super::offer::ToolOffer;
use crate::chat::message::{Content, Message, Role};
use crate::chat::probe::{SystemPlace, TextPlace, ToolNeeds, TurnNeeds};

/// The tags that Claude Code puts around its own notes, in a user's message or in a tool's result.
const REMINDER_OPEN: &str = "<system-reminder>";
const REMINDER_CLOSE: &str = "</system-reminder>";

pub(crate) fn fit_turns(
    messages: Vec<Message>,
    needs: &TurnNeeds,
    tools: &ToolNeeds,
    offer: ToolOffer,
) -> Vec<Message> {
    let messages = fit_system(messages, needs, offer);
    let messages = merge_neighbours(messages, needs);
    let messages = separate_text_from_calls(messages, tools.text_beside_calls);
    let mut messages = fill_gaps(messages, needs, tools);
    if needs.system == SystemPlace::InLastMessage {
        keep_system_in_view(&mut messages);
    }
    messages
}

/// Fits system messages. One that the template cannot take where it stands becomes the user's, or
/// joins the tool's result before it.
fn fit_system(messages: Vec<Message>, needs: &TurnNeeds, offer: ToolOffer) -> Vec<Message> {
    let is_alone = needs.any_user && messages.iter().all(Message::is_system);
    let mut fitted: Vec<Message> = Vec::new();
    // An agent sends many late system messages, and each that the template moved to the start would
    // invalidate the whole cached prefix.
    let refuses_late = needs.system_first || needs.hoists_system && offer != ToolOffer::NoTools;
    let mut is_opening = true;
    for mut message in messages {
        is_opening &= message.is_system();
        if is_opening
            && needs.one_system
            && let Some(first) = fitted.first_mut()
        {
            first.append(message);
            continue;
        }
        let is_refused = needs.system == SystemPlace::Hidden || !is_opening && refuses_late;
        let is_demoted = message.is_system() && (is_refused || is_alone);
        let role = if is_demoted { Role::User } else { message.role.clone() };
        if let Some(result) = fitted.last_mut().filter(|last| last.role == Role::Tool)
            && needs.ends_round.contains(&role)
            && let Some(aside) = as_aside(&message)
        {
            result.content.append(Content::Text(aside));
            continue;
        }
        message.role = role;
        fitted.push(message);
    }
    fitted
}

fn is_answer(message: &Message) -> bool {
    message.role == Role::Assistant && !message.has_calls()
}

fn merge_neighbours(messages: Vec<Message>, needs: &TurnNeeds) -> Vec<Message> {
    let mut fitted: Vec<Message> = Vec::new();
    for message in messages {
        let is_silent = is_answer(&message) && message.content.is_empty();
        if needs.text_in_answers && is_silent && message.reasoning().is_none() {
            continue;
        }
        let merges = |last: &&mut Message| match message.role {
            Role::User => needs.single_users && last.role == Role::User,
            Role::Assistant => needs.single_assistants && is_answer(last),
            _ => false,
        };
        match fitted.last_mut().filter(merges) {
            Some(last) => last.append(message),
            None => fitted.push(message),
        }
    }
    fitted
}

fn separate_text_from_calls(messages: Vec<Message>, place: TextPlace) -> Vec<Message> {
    let last_question = messages.iter().rposition(|message| message.role == Role::User);
    let mut fitted = Vec::new();
    for (index, mut message) in messages.into_iter().enumerate() {
        if message.has_calls() && !message.content.is_empty() {
            let mut other = Message::assistant("");
            if place == TextPlace::Hidden {
                std::mem::swap(&mut other.content, &mut message.content);
                fitted.push(other);
            // After the results, the text would close the turn that the model is to go on with.
            } else if place == TextPlace::AfterResults && Some(index) > last_question {
                other.fields.extend(message.fields.shift_remove_entry("tool_calls"));
                fitted.push(std::mem::replace(&mut message, other));
            }
        }
        fitted.push(message);
    }
    fitted
}

/// The kind of a turn. System messages do not count as turns.
#[derive(Clone, Copy, PartialEq)]
enum Speaker {
    Nobody,
    User,
    Answer,
    Call,
    Result,
    Other,
}

/// Inserts a short filler turn wherever the template insists on a turn that is missing.
fn fill_gaps(messages: Vec<Message>, needs: &TurnNeeds, tools: &ToolNeeds) -> Vec<Message> {
    let lacks_user = needs.any_user && messages.iter().all(|message| message.role != Role::User);
    let mut fitted = Vec::new();
    let mut last = Speaker::Nobody;
    for message in messages {
        let speaker = match message.role {
            Role::System | Role::Developer => {
                fitted.push(message);
                continue;
            }
            Role::User => Speaker::User,
            Role::Assistant if message.has_calls() => Speaker::Call,
            Role::Assistant => Speaker::Answer,
            Role::Tool => Speaker::Result,
            Role::Other(_) => Speaker::Other,
        };
        let has_gap = match (last, speaker) {
            (Speaker::Nobody, Speaker::Answer) => lacks_user || needs.user_first,
            (Speaker::Nobody, Speaker::Call) => lacks_user || tools.user_before_calls,
            (Speaker::Nobody, Speaker::Result) => lacks_user,
            (Speaker::Answer, Speaker::Answer) => needs.single_assistants,
            (Speaker::Answer, Speaker::Call) => tools.user_between_answer_and_call,
            (Speaker::User, Speaker::User) => needs.single_users,
            (Speaker::Call | Speaker::Result, Speaker::User) => tools.answer_after_results,
            _ => false,
        };
        if has_gap {
            let mut filler = match speaker {
                Speaker::User => Message::assistant("Noted."),
                _ => Message::user("Continue."),
            };
            // Mistral's templates list the tools before every message that equals the user's last
            // one, so each filler is made unique.
            filler.fields.insert("position".into(), fitted.len().into());
            fitted.push(filler);
        }
        fitted.push(message);
        last = speaker;
    }
    fitted
}

/// Moves the system prompt into the user's last message, for a template that shows it there only
/// while no other message follows.
fn keep_system_in_view(messages: &mut Vec<Message>) {
    if let Some(user) = messages.iter().rposition(|message| message.role == Role::User)
        && user + 1 < messages.len()
        && messages[0].is_system()
    {
        let system = messages.remove(0);
        let user = &mut messages[user - 1].content;
        let question = std::mem::replace(user, system.content);
        user.append(question);
    }
}

/// The text of an aside, in reminder tags. An aside is what an agent's program tells the model in
/// the middle of a tool loop: a system message, or a message of nothing but reminders.
///
/// Many templates take any message after a result for a new question, and drop the loop's
/// reasoning. The model would lose its thread, and the loop would be prefilled again. So an aside
/// joins the result.
fn as_aside(message: &Message) -> Option<String> {
    let mut content = message.content.clone();
    content.join_texts();
    match content {
        Content::Text(text) if has_only_reminders(&text) => Some(text),
        Content::Text(text) if message.is_system() => {
            Some(format!("{REMINDER_OPEN}\n{text}\n{REMINDER_CLOSE}"))
        }
        _ => None,
    }
}

fn has_only_reminders(text: &str) -> bool {
    text.trim_end().ends_with(REMINDER_CLOSE)
        && text
            .trim_end()
            .split_terminator(REMINDER_CLOSE)
            .all(|piece| piece.trim_start().starts_with(REMINDER_OPEN))
}
