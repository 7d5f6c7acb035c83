//! What every template wants of a conversation.

use serde_json::{Value, json};

use crate::chat::Chat;
use crate::chat::marks::NumberSpellings;
use crate::chat::message::{Content, Part, Position, Role, take_cache_mark};

/// Rewrites `chat` in the form that templates expect. This must come before escaping, since it
/// parses JSON whose `\u` escapes can hide a token.
pub(crate) fn normalize(chat: &mut Chat, numbers: &mut NumberSpellings) {
    for message in &mut chat.messages {
        if message.is_system() {
            message.role = Role::System;
            if let Content::Parts(parts) = &mut message.content {
                separate_blocks(parts);
            }
        }
        for call in message.tool_calls_mut() {
            parse_arguments(&mut call["function"]["arguments"], numbers);
        }
    }
    let mut are_tools_marked = false;
    chat.tools.iter_mut().flatten().for_each(|tool| are_tools_marked |= take_cache_mark(tool));
    if let Some(first) = chat.messages.first_mut().filter(|_| are_tools_marked) {
        first.cache_points.insert(0, Position::START);
    }
}

/// OpenAI's API has a call's arguments as a string of JSON, but templates expect an object.
fn parse_arguments(arguments: &mut Value, numbers: &mut NumberSpellings) {
    if let Some(parsed) = arguments.as_str().and_then(|text| numbers.parse(text)) {
        *arguments = parsed;
    }
    if arguments.is_null() || arguments.as_str().is_some_and(|text| text.trim().is_empty()) {
        *arguments = json!({});
    }
}

/// Ends a part with a line break if a new block of instructions follows. Agents send such blocks as
/// parts, and templates join parts with nothing between them.
fn separate_blocks(parts: &mut [Part]) {
    let mut next_is_tag = None;
    for part in parts.iter_mut().rev() {
        let Part::Text { text, .. } = part else {
            next_is_tag = None;
            continue;
        };
        if let Some(is_tag) = next_is_tag
            && (text.ends_with(['.', '!', '?']) || is_tag && text.ends_with('>'))
        {
            text.push('\n');
        }
        let is_tag = text.strip_prefix('<').is_some_and(|tag| tag.starts_with(char::is_alphabetic));
        let is_block =
            is_tag || text.starts_with(|first: char| first.is_uppercase() || first == '#');
        next_is_tag = is_block.then_some(is_tag);
    }
}
