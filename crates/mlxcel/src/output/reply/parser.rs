//! Tells a reply's reasoning and tool calls from its text, as it streams.

use super::ReplyPart;
use super::calls::{self, TAGGED_CALL};

const THINK: [&str; 2] = ["<think>", "</think>"];
/// What opens a call in the Qwen/Hermes, the Llama 3 and the Mistral format.
const CALL_OPENERS: [&str; 3] = [TAGGED_CALL[0], calls::LLAMA, calls::MISTRAL];

/// Splits a reply into [`ReplyPart`]s, whatever pieces it arrives in. A call is held back until it
/// is whole; one whose JSON is broken stays in the text as the model wrote it.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    tools: Vec<String>,
    state: State,
    held: String,
    /// White space after a tag belongs to the tag.
    skips_space: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Start,
    Reasoning,
    /// Where a call may be bare JSON.
    Opening,
    Text,
    TaggedCall,
    /// Calls that run to the end of the reply.
    ClosingCalls,
}

impl ReplyParser {
    /// `prompt` is the text that the reply continues, which may have opened the reasoning. Calls are
    /// recognised only if there are `tools`, which are names.
    pub fn new(prompt: &str, tools: impl IntoIterator<Item = String>) -> Self {
        let is_thinking = prompt.trim_end().ends_with(THINK[0]);
        let state = if is_thinking { State::Reasoning } else { State::Start };
        Self {
            tools: tools.into_iter().collect(),
            state,
            held: String::new(),
            skips_space: is_thinking,
        }
    }

    /// The parts that `piece` settles.
    pub fn push(&mut self, piece: &str) -> Vec<ReplyPart> {
        self.held += piece;
        self.drain(false)
    }

    /// The parts that were held back, for when the reply has ended.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        self.drain(true)
    }

    fn drain(&mut self, has_ended: bool) -> Vec<ReplyPart> {
        let mut parts = Vec::new();
        loop {
            if self.skips_space {
                self.take(self.held.len() - self.held.trim_start().len());
                self.skips_space = self.held.is_empty();
            }
            match self.advance(has_ended, &mut parts) {
                Some(next) => self.state = next,
                None => break,
            }
        }
        parts.retain(|part| match part {
            ReplyPart::Text(text) | ReplyPart::Reasoning(text) => !text.is_empty(),
            _ => true,
        });
        parts
    }

    /// The next state, or `None` if that depends on text to come.
    fn advance(&mut self, has_ended: bool, parts: &mut Vec<ReplyPart>) -> Option<State> {
        let content = self.held.trim_start();
        match self.state {
            State::Start if content.starts_with(THINK[0]) => {
                self.skip_past(THINK[0]);
                Some(State::Reasoning)
            }
            State::Start => (has_ended || !THINK[0].starts_with(content)).then_some(State::Opening),
            State::Reasoning => {
                let (text, tag) = self.take_before(&THINK[1..], has_ended);
                parts.push(ReplyPart::Reasoning(text));
                self.skip_past(tag?);
                Some(State::Opening)
            }
            State::Opening if self.tools.is_empty() => Some(State::Text),
            State::Opening if content.starts_with('{') => Some(State::ClosingCalls),
            State::Opening => (has_ended || !content.is_empty()).then_some(State::Text),
            State::Text if self.tools.is_empty() => {
                parts.push(ReplyPart::Text(self.take(self.held.len())));
                None
            }
            State::Text => {
                let (text, opener) = self.take_before(&CALL_OPENERS, has_ended);
                parts.push(ReplyPart::Text(text));
                Some(if opener? == TAGGED_CALL[0] {
                    State::TaggedCall
                } else {
                    State::ClosingCalls
                })
            }
            State::TaggedCall => {
                let (end, call) = calls::tagged(&self.held, has_ended)?;
                let raw = self.take(end);
                self.skips_space = call.is_some();
                parts.push(call.unwrap_or(ReplyPart::Text(raw)));
                Some(State::Text)
            }
            State::ClosingCalls if has_ended => {
                let raw = self.take(self.held.len());
                parts.extend(
                    calls::closing(raw.trim(), &self.tools).unwrap_or(vec![ReplyPart::Text(raw)]),
                );
                None
            }
            State::ClosingCalls => None,
        }
    }

    /// Takes the text that is sure to precede all of `tags`, less the white space before one, and
    /// names the tag that follows if it is there.
    fn take_before(
        &mut self,
        tags: &[&'static str],
        has_ended: bool,
    ) -> (String, Option<&'static str>) {
        let found = tags.iter().filter_map(|tag| Some((self.held.find(tag)?, *tag))).min();
        let may_open = |&at: &usize| tags.iter().any(|tag| tag.starts_with(&self.held[at..]));
        let end = match found {
            Some((start, _)) => start,
            None if has_ended => return (self.take(self.held.len()), None),
            None => {
                self.held.char_indices().map(|(at, _)| at).find(may_open).unwrap_or(self.held.len())
            }
        };
        (self.take(self.held[..end].trim_end().len()), found.map(|(_, tag)| tag))
    }

    fn skip_past(&mut self, tag: &str) {
        self.take(self.held.find(tag).map_or(0, |start| start + tag.len()));
        self.skips_space = true;
    }

    fn take(&mut self, bytes: usize) -> String {
        self.held.drain(..bytes).collect()
    }
}
