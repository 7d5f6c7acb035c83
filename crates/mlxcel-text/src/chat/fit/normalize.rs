//! What every template wants of a conversation.

use serde_json::{Value, json};

use crate::chat::Chat;
use crate::chat::marks::Numbers;
use crate::chat::message::{Content, Part, Place, Role, take_cache_mark};

/// It comes before escaping, as JSON can hide a token in `\u` escapes.
pub(crate) fn normalize(chat: &mut Chat, numbers: &mut Numbers) {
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
        first.cache_points.insert(0, Place::START);
    }
}

/// OpenAI's API has a call's arguments as a text of JSON, and templates as an object.
fn parse_arguments(arguments: &mut Value, numbers: &mut Numbers) {
    if let Some(parsed) = arguments.as_str().and_then(|text| numbers.parse(text)) {
        *arguments = parsed;
    }
    if arguments.is_null() || arguments.as_str().is_some_and(|text| text.trim().is_empty()) {
        *arguments = json!({});
    }
}

/// Templates join parts with nothing between, but agents send whole blocks of instructions as parts.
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
