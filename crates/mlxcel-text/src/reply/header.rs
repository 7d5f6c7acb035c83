//! Parses the header of one of gpt-oss's messages, where the model has garbled it.

use super::scanner::{Halt, Scan, Scanner, matched};
use crate::formats::Syntax;
use crate::formats::harmony::{
    ANSWER_CHANNEL, CHANNEL, COMMENTARY_CHANNEL, CONSTRAIN, END, MESSAGE, REASONING_CHANNEL,
    RECIPIENT, ROLES, START,
};

/// The longest header. Anything longer is a message's body whose marker the model left out.
const MAX_BYTES: usize = 256;
/// The most words after the channel's name. If there are more, they are the message's body.
const MAX_WORDS: usize = 3;

/// What follows a header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Body {
    Absent,
    Reasoning,
    Answer,
    /// The header names no channel that says whether the body is reasoning or an answer.
    Unlabelled,
    /// The message is addressed to a tool, whose `to=` is at this offset.
    Addressed(usize),
}

/// Where the header at the scanner's place ends, and what follows it.
pub(super) fn read_header(scanner: &Scanner) -> Scan<(usize, Body)> {
    let start = scanner.at;
    let first = scanner.which_at(start, [START, CHANNEL, RECIPIENT])?.ok_or(Halt::Mismatch)?;
    let mut words_start = start + if first == RECIPIENT { 0 } else { first.len() };
    let mut has_channel = first == CHANNEL;
    let mut recipient = None;
    let mut place = words_start;
    let ending = loop {
        let marker = scanner.which_at(place, [MESSAGE, END, START, CHANNEL, RECIPIENT])?;
        match marker {
            Some(RECIPIENT) if is_tool_at(scanner, place + RECIPIENT.len())? => {
                recipient = recipient.or(Some(place));
            }
            Some(CHANNEL) if recipient.is_some() || !has_channel => {
                (words_start, has_channel) = (place + CHANNEL.len(), true);
            }
            Some(RECIPIENT) | None => {}
            Some(_) => break marker,
        }
        match matched(scanner.char_at(place))? {
            Some(character) if place - start < MAX_BYTES => place += character.len_utf8(),
            _ => break None,
        }
    };
    if first == RECIPIENT && !has_channel && ending != Some(MESSAGE) {
        return Err(Halt::Mismatch);
    }

    let words = scanner.text[words_start..place].trim_start();
    let channel = [REASONING_CHANNEL, ANSWER_CHANNEL, COMMENTARY_CHANNEL]
        .into_iter()
        .find(|name| words.get(..name.len()).is_some_and(|word| word.eq_ignore_ascii_case(name)));
    let body = match channel {
        Some(REASONING_CHANNEL) => Body::Reasoning,
        Some(ANSWER_CHANNEL) => Body::Answer,
        _ => Body::Unlabelled,
    };
    let rest = without_constraint(&words[channel.map_or(0, str::len)..]);
    let is_short = rest.split_whitespace().count() <= MAX_WORDS;
    Ok(match (ending, recipient) {
        (Some(MESSAGE), Some(recipient)) => (place + MESSAGE.len(), Body::Addressed(recipient)),
        (Some(MESSAGE), None) if is_short => (place + MESSAGE.len(), body),
        (Some(_), _) if is_short && body == Body::Unlabelled => (place, Body::Absent),
        _ => (place - rest.len(), body),
    })
}

fn is_tool_at(scanner: &Scanner, place: usize) -> Scan<bool> {
    let end = matched(scanner.word_at(place, Syntax::is_in_name))?;
    Ok(end.is_some_and(|end| !ROLES.contains(&&scanner.text[place..end])))
}

fn without_constraint(words: &str) -> &str {
    match words.trim_start().strip_prefix(CONSTRAIN) {
        Some(rest) => rest.trim_start_matches(|c: char| c.is_ascii_alphabetic()),
        None => words,
    }
}
