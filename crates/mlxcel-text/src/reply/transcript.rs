//! An answer's text as it arrives: split into parts if it is a chat's, and cut at a stop string.

use std::ops::Range;

use super::format::ReplyFormat;
use super::parser::ReplyParser;
use super::part::ReplyPart;
use super::stop::StopStrings;
use crate::formats::MarkerTokens;

/// What may end a reply before the model does.
pub struct StopOptions<'a> {
    /// Stop strings, none of which is empty. They apply to the answer, not to reasoning or calls.
    pub strings: &'a [String],
    /// No stop string counts within so many first tokens.
    pub min_tokens: usize,
    /// Whether the stop string stays in the text.
    pub includes_stop: bool,
    /// Whether the first tool call ends the reply.
    pub ends_after_call: bool,
}

/// What one token adds to a reply.
pub struct Delta {
    /// The text that is now safe to show. It may be empty.
    pub text: String,
    /// The reply's next parts, if it answers a chat.
    pub parts: Vec<ReplyPart>,
}

/// A reply's text as it arrives, split into parts and cut at a stop string.
pub struct Transcript {
    /// `None` for the continuation of a plain text, all of which counts as the answer.
    parser: Option<ReplyParser>,
    markers: MarkerTokens,
    stops: StopStrings,
    min_tokens: usize,
    includes_stop: bool,
    ends_after_call: bool,
    /// All that the model wrote.
    text: String,
    /// No stop string can cut `text` before the offset `safe`.
    safe: usize,
    /// How much of `text` has been returned.
    sent: usize,
    /// The end of the text that `stops` has seen.
    answer_end: usize,
    /// A paragraph break from the parser. It waits for more text that no stop string cuts.
    pending_break: String,
    has_ended: bool,
    tokens: usize,
    /// The tokens since the last one that brought a part. They may be the marker that opens
    /// reasoning, and then count as reasoning.
    silent_tokens: usize,
    unsent_parts: Vec<ReplyPart>,
    /// The reply's parts so far, with neighbouring pieces joined.
    pub parts: Vec<ReplyPart>,
    /// How many tokens were reasoning, with its markers.
    pub reasoning_tokens: usize,
}

impl Transcript {
    /// `format` is `None` for the continuation of a plain text, which has no parts.
    pub fn new(format: Option<&ReplyFormat>, options: StopOptions) -> Self {
        Self {
            parser: format.map(ReplyFormat::parser),
            markers: format.map(|format| format.markup.tokens.clone()).unwrap_or_default(),
            stops: StopStrings::new(options.strings),
            min_tokens: options.min_tokens,
            includes_stop: options.includes_stop,
            ends_after_call: options.ends_after_call,
            text: String::new(),
            safe: 0,
            sent: 0,
            answer_end: 0,
            pending_break: String::new(),
            has_ended: false,
            tokens: 0,
            silent_tokens: 0,
            unsent_parts: Vec::new(),
            parts: Vec::new(),
            reasoning_tokens: 0,
        }
    }

    /// Whether a stop string or the only call that is allowed has ended the answer.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// The stop string that ended the reply, if one did.
    pub fn stop_string(&self) -> Option<&str> {
        self.stops.found()
    }

    /// All the text that has been returned so far.
    pub fn text(&self) -> &str {
        &self.text[..self.sent]
    }

    /// Whether the parser needs to see the token `id`.
    pub fn is_marker(&self, id: u32) -> bool {
        self.markers.spelling(id).is_some()
    }

    /// Takes the token `id`, and the `piece` of text that it completes.
    pub fn push(&mut self, id: u32, piece: &str) -> Delta {
        self.tokens += 1;
        self.silent_tokens += 1;
        let parts = match &mut self.parser {
            Some(parser) => {
                let was_reasoning = parser.is_reasoning();
                let parts = parser.push_token(id, piece);
                if was_reasoning || parser.is_reasoning() {
                    self.reasoning_tokens += std::mem::take(&mut self.silent_tokens);
                } else if !parts.is_empty() {
                    self.silent_tokens = 0;
                }
                parts
            }
            None => self.as_answer(piece),
        };
        self.take(piece, parts);
        if self.stops.is_empty() && !self.has_ended {
            self.safe = self.text.len();
        }
        self.drain()
    }

    /// Ends the reply. `rest` is the text that no token completed. A reply `is_cut_off` unless the
    /// model ended it.
    pub fn finish(&mut self, rest: &str, is_cut_off: bool) -> Delta {
        if !self.has_ended {
            let parts = match &mut self.parser {
                Some(parser) => parser.end(rest, is_cut_off),
                None => self.as_answer(rest),
            };
            self.take(rest, parts);
        }
        if !self.has_ended {
            self.release_held_text();
            self.safe = self.text.len();
        }
        self.drain()
    }

    fn as_answer(&self, piece: &str) -> Vec<(ReplyPart, Range<usize>)> {
        vec![(ReplyPart::Text(piece.into()), self.text.len()..self.text.len() + piece.len())]
    }

    fn take(&mut self, piece: &str, parts: Vec<(ReplyPart, Range<usize>)>) {
        self.text += piece;
        for (part, bytes) in parts {
            if self.has_ended {
                break;
            }
            // The paragraph break that the parser adds covers no bytes. It is sent only if more
            // text follows.
            if let ReplyPart::Text(text) = &part
                && bytes.is_empty()
                && self.parser.is_some()
            {
                self.release_held_text();
                self.pending_break.clone_from(text);
                continue;
            }
            let is_answer = matches!(part, ReplyPart::Text(_)) && self.tokens > self.min_tokens;
            if !is_answer || bytes.start != self.answer_end {
                self.release_held_text();
                self.safe = bytes.start;
            }
            match part {
                ReplyPart::Text(text) if is_answer => {
                    self.answer_end = bytes.end;
                    let mut passed = self.stops.push(&text);
                    passed.extend(self.stops.found().filter(|_| self.includes_stop));
                    self.pass_text(passed);
                    self.has_ended = self.stops.found().is_some();
                }
                part => {
                    self.has_ended =
                        self.ends_after_call && matches!(part, ReplyPart::ToolCall { .. });
                    self.safe = bytes.end;
                    self.pass(part);
                }
            }
        }
    }

    fn release_held_text(&mut self) {
        let held = self.stops.flush();
        self.pass_text(held);
    }

    fn pass_text(&mut self, text: String) {
        self.safe += text.len();
        if !text.is_empty() {
            self.pass(ReplyPart::Text(text));
        }
    }

    fn pass(&mut self, mut part: ReplyPart) {
        if self.parser.is_none() {
            return;
        }
        if let ReplyPart::Text(text) = &mut part {
            text.insert_str(0, &std::mem::take(&mut self.pending_break));
        }
        match (self.parts.last_mut(), &part) {
            (Some(ReplyPart::Text(all)), ReplyPart::Text(piece))
            | (Some(ReplyPart::Reasoning(all)), ReplyPart::Reasoning(piece)) => *all += piece,
            (_, ReplyPart::Text(_) | ReplyPart::Reasoning(_) | ReplyPart::ToolCall { .. }) => {
                self.parts.push(part.clone());
            }
            _ => {}
        }
        self.unsent_parts.push(part);
    }

    fn drain(&mut self) -> Delta {
        let end = self.sent.max(self.safe);
        let text = self.text[self.sent..end].into();
        self.sent = end;
        Delta { text, parts: std::mem::take(&mut self.unsent_parts) }
    }
}
