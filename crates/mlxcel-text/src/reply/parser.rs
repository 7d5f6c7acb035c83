//! Tells a reply's reasoning and tool calls from its text, as it streams.

use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use super::call::CallReader;
use super::header::{Body, read_header};
use super::part::ReplyPart;
use super::scanner::{Halt, Scan, Scanner, matched};
use crate::formats::{
    CALL_FORMATS, CallFormat, CallPlace, HARMONY_RECIPIENT, MarkerTokens, REASONING_FORMATS,
    ReasoningFormat, Repeat, Tool, harmony,
};

const BREAK: &str = "\n\n";

/// Splits a reply into [`ReplyPart`]s, whatever pieces it arrives in, in any family's format. A call
/// that is broken stays in the text as the model wrote it.
///
/// A chat's answer comes split already, as `Event::Part`s. That also tells a
/// marker's token from its spelling, which no parser of text can.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    tools: Arc<[Tool]>,
    formats: Vec<&'static CallFormat>,
    /// The model's family, if known. Its calls need not name a known tool where a marker opens
    /// them.
    model_family: Option<&'static str>,
    /// The model's format of reasoning, which `REASONING_FORMATS` may lack.
    model_reasoning: Option<&'static ReasoningFormat>,
    /// Whether the reply is known to be made of messages with headers, as gpt-oss's are.
    has_headers: bool,
    scanner: Scanner,
    state: State,
    /// The kind of prose that stands outside every marker.
    plain: ProseKind,
    /// The text before this offset has been reported in parts, or was markup.
    settled: usize,
    /// The end of the last marker.
    prose_start: usize,
    /// The end of the prose that has been scanned, without trailing white space, which may belong
    /// to a marker.
    visible_end: usize,
    /// Where the reasoning and the text last left off, indexed by [`ProseKind`].
    prose_ends: [Option<usize>; 2],
    /// Whether only white space has come since a marker. That white space belongs to the marker.
    is_after_marker: bool,
    /// How many of `formats` do not fit at the scanner's place.
    ruled_out: usize,
    /// The start of a call within reasoning. It counts as a call only if the reasoning never
    /// closes.
    doubtful_call: Option<usize>,
    /// The parts that are ready, each with the bytes of the reply that it covers.
    parts: Vec<(ReplyPart, Range<usize>)>,
}

#[derive(Clone, Debug)]
enum State {
    /// Where reasoning, a call or the answer may begin.
    Opening,
    Prose(Prose),
    /// A gpt-oss message whose channel does not say what it is. Its end has been searched for up to
    /// this offset.
    Unlabelled(usize),
    /// A gpt-oss message to a tool that is not a valid call, and the end of its header.
    Unanswerable(usize),
    Call(Box<Call>),
    /// The remaining markers of a call's tail. The model may leave out any of them.
    Tail(&'static CallFormat, &'static [&'static str]),
    Close(&'static [&'static str]),
}

#[derive(Clone, Copy, Debug)]
struct Prose {
    kind: ProseKind,
    close: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ProseKind {
    Reasoning,
    Text,
}

#[derive(Clone, Debug)]
struct Call {
    reader: CallReader,
    start: usize,
    /// The state to return to if this turns out not to be a call.
    otherwise: State,
}

impl ReplyParser {
    /// A parser for the reply to `prompt`, which may have opened the reasoning. Calls are
    /// recognised only if there are `tools`, given as [`Chat::tools`](crate::Chat::tools) has them.
    /// Their schemas give bare arguments their types.
    pub fn with_tools(prompt: &str, tools: &[Value]) -> Self {
        let tools = tools.iter().filter_map(Tool::read);
        let formats = CALL_FORMATS.iter().collect();
        let opened = ReasoningFormat::opened_by(prompt);
        let parser = Self::of_tokens(opened, tools.collect(), formats, MarkerTokens::default());
        Self { model_family: None, ..parser }
    }

    /// A parser that is fed tokens, and so tells a marker's token from its spelling. The first of
    /// `formats` is the model's.
    pub(crate) fn of_tokens(
        open_reasoning: Option<&'static ReasoningFormat>,
        tools: Arc<[Tool]>,
        formats: Vec<&'static CallFormat>,
        tokens: MarkerTokens,
    ) -> Self {
        let reasoning = |format: &ReasoningFormat| {
            State::Prose(Prose { kind: ProseKind::Reasoning, close: Some(format.close) })
        };
        Self {
            model_family: formats.first().map(|format| format.family),
            formats: if tools.is_empty() { Vec::new() } else { formats },
            tools,
            model_reasoning: None,
            has_headers: [harmony::CHANNEL, harmony::MESSAGE]
                .iter()
                .all(|tag| tokens.has_any_in(tag)),
            prose_ends: [None; 2],
            scanner: Scanner::new(tokens),
            state: open_reasoning.map_or(State::Opening, reasoning),
            plain: ProseKind::Text,
            settled: 0,
            prose_start: 0,
            visible_end: 0,
            is_after_marker: open_reasoning.is_some(),
            ruled_out: 0,
            doubtful_call: None,
            parts: Vec::new(),
        }
    }

    pub(crate) fn with_model_reasoning(self, format: &'static ReasoningFormat) -> Self {
        Self { model_reasoning: Some(format), ..self }
    }

    /// Takes the next piece of the reply, and returns the parts that are now certain.
    pub fn push(&mut self, piece: &str) -> Vec<ReplyPart> {
        self.scanner.text += piece;
        self.drain().into_iter().map(|(part, _)| part).collect()
    }

    /// Ends the reply, and returns the parts that were held back.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        self.end("", false).into_iter().map(|(part, _)| part).collect()
    }

    /// Like [`Self::push`], for the `piece` of text that the token `id` completes. Each part comes
    /// with the bytes that it covers.
    pub(crate) fn push_token(&mut self, id: u32, piece: &str) -> Vec<(ReplyPart, Range<usize>)> {
        self.scanner.push_token(id, piece);
        self.drain()
    }

    /// Ends the reply with the text `rest`. If the reply `is_cut_off`, open reasoning might yet
    /// have closed, so a call within that reasoning does not count.
    pub(crate) fn end(&mut self, rest: &str, is_cut_off: bool) -> Vec<(ReplyPart, Range<usize>)> {
        self.scanner.text += rest;
        self.scanner.has_ended = true;
        self.scanner.is_cut_off = is_cut_off;
        self.advance();
        if let Some(start) = self.doubtful_call.take() {
            if is_cut_off {
                self.formats.clear();
            }
            self.go_back_to(start);
            self.plain = ProseKind::Reasoning;
            self.state = State::Prose(Prose { kind: ProseKind::Reasoning, close: None });
        }
        self.drain()
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        match &self.state {
            State::Call(call) => call.is_within_reasoning(),
            state => matches!(state, State::Prose(Prose { kind: ProseKind::Reasoning, .. })),
        }
    }

    fn drain(&mut self) -> Vec<(ReplyPart, Range<usize>)> {
        self.advance();
        std::mem::take(&mut self.parts)
    }

    fn advance(&mut self) {
        loop {
            let mut state = std::mem::replace(&mut self.state, State::Opening);
            let next = match &mut state {
                State::Opening => self.read_opening(),
                State::Prose(prose) => self.read_prose(*prose),
                State::Unlabelled(searched) => self.read_unlabelled(searched),
                State::Unanswerable(header_end) => Ok(self.keep_as_text(*header_end)),
                State::Call(call) => self.read_call(call),
                State::Tail(format, markers) => self.read_tail(format, markers),
                State::Close([]) => Ok(State::Opening),
                State::Close([marker, rest @ ..]) => self.skip(marker).map(|()| State::Close(rest)),
            };
            match next {
                Ok(next) => self.state = next,
                Err(_) => {
                    self.state = state;
                    return;
                }
            }
        }
    }

    fn read_opening(&mut self) -> Scan<State> {
        self.scanner.skip_space();
        if self.is_after_marker {
            self.settle_markup();
        }
        for format in self.model_reasoning.into_iter().chain(&REASONING_FORMATS) {
            if let Some(state) = self.accept_opener(format)? {
                self.has_headers |= format.open.contains(harmony::MESSAGE);
                self.settle_markup();
                return Ok(state);
            }
        }
        if let Some(call) = self.find_call(&State::Opening)? {
            return Ok(call);
        }
        for end in harmony::ENDS {
            if self.has_headers && self.scanner.accept(end)? {
                self.settle_markup();
                return Ok(State::Opening);
            }
        }
        Ok(match matched(read_header(&self.scanner))? {
            Some((end, body)) => self.begin_message(end, body),
            None => self.plain_prose(),
        })
    }

    /// Prose that no marker has opened. If it is a continued message, one still closes it.
    fn plain_prose(&self) -> State {
        let format = self.model_reasoning.filter(|_| self.plain == ProseKind::Text);
        let close = format.and_then(ReasoningFormat::message_end);
        State::Prose(Prose { kind: self.plain, close })
    }

    fn begin_message(&mut self, header_end: usize, body: Body) -> State {
        self.has_headers = true;
        let state = match body {
            Body::Absent => State::Opening,
            Body::Reasoning => ProseKind::Reasoning.in_message(),
            Body::Answer => ProseKind::Text.in_message(),
            Body::Unlabelled => State::Unlabelled(header_end),
            Body::Addressed(_) if self.formats.is_empty() => {
                return State::Unanswerable(header_end);
            }
            Body::Addressed(recipient) => {
                self.scanner.at = recipient;
                let format = &HARMONY_RECIPIENT;
                return self.begin_call(format, format.open, State::Unanswerable(header_end));
            }
        };
        self.scanner.at = header_end;
        self.settle_markup();
        state
    }

    /// Decides what an unlabelled message is. The answer is the last message, so a message that
    /// another follows is reasoning.
    fn read_unlabelled(&self, searched: &mut usize) -> Scan<State> {
        while self.scanner.which_at(*searched, harmony::BOUNDARIES)?.is_none() {
            match matched(self.scanner.char_at(*searched))? {
                Some(character) => *searched += character.len_utf8(),
                None => return Ok(ProseKind::Text.in_message()),
            }
        }
        let is_last = self.scanner.text[*searched..].strip_prefix(harmony::END) == Some("");
        match (is_last, self.scanner.has_ended) {
            (true, false) => Err(Halt::Incomplete),
            (true, true) => Ok(ProseKind::Text.in_message()),
            (false, _) => Ok(ProseKind::Reasoning.in_message()),
        }
    }

    /// Treats the unsettled text before `end` as prose, without searching it for markers.
    fn keep_as_text(&mut self, end: usize) -> State {
        self.scanner.at = end;
        self.ruled_out = 0;
        self.is_after_marker = false;
        self.visible_end = self.scanner.text[..end].trim_end().len();
        self.plain_prose()
    }

    fn accept_opener(&mut self, format: &ReasoningFormat) -> Scan<Option<State>> {
        if self.scanner.accept(format.open)? {
            return Ok(Some(State::Prose(Prose {
                kind: ProseKind::Reasoning,
                close: Some(format.close),
            })));
        }
        for opener in format.answer_openers {
            if self.scanner.accept(opener)? {
                return Ok(Some(State::Prose(Prose {
                    kind: ProseKind::Text,
                    close: format.answer_close,
                })));
            }
        }
        match format.next_message {
            Some(marker) if self.scanner.accept(marker)? => Ok(Some(State::Opening)),
            _ => Ok(None),
        }
    }

    fn read_prose(&mut self, prose: Prose) -> Scan<State> {
        let outcome = self.scan_prose(prose);
        let no_marker_follows = match outcome {
            Err(Halt::Incomplete) => {
                prose.close.is_none() && self.formats.is_empty() && !self.has_headers
            }
            Err(Halt::Mismatch) => true,
            Ok(_) => false,
        };
        if self.doubtful_call.is_none() {
            self.settle_prose(
                prose.kind,
                if no_marker_follows { self.scanner.at } else { self.visible_end },
            );
        }
        if matches!(outcome, Ok(State::Opening)) {
            self.settle_markup();
        }
        outcome
    }

    /// Moves on to the closing marker, a call or the end of the text.
    fn scan_prose(&mut self, prose: Prose) -> Scan<State> {
        loop {
            let character = self.scanner.peek()?;
            if !character.is_whitespace() {
                if self.ends_prose(prose)? {
                    self.doubtful_call = None;
                    return Ok(State::Opening);
                }
                if self.doubtful_call.is_none()
                    && let Some(call) = self.find_call(&State::Prose(prose))?
                {
                    return Ok(call);
                }
                self.visible_end = self.scanner.at + character.len_utf8();
                self.is_after_marker = false;
            } else if self.is_after_marker {
                self.settled += character.len_utf8();
            }
            self.scanner.at += character.len_utf8();
            self.ruled_out = 0;
        }
    }

    /// Whether `prose` ends here. A closing marker is consumed, but the header of a next message is
    /// not.
    fn ends_prose(&mut self, prose: Prose) -> Scan<bool> {
        if let Some(close) = prose.close
            && self.scanner.accept(close)?
        {
            return Ok(true);
        }
        Ok(self.has_headers
            && self.scanner.which_at(self.scanner.at, harmony::BOUNDARIES)?.is_some())
    }

    /// Begins a call in the next format that may fit at the scanner's position.
    fn find_call(&mut self, state: &State) -> Scan<Option<State>> {
        let start = self.scanner.at;
        while let Some(&format) = self.formats.get(self.ruled_out) {
            let may_be_here =
                format.place == CallPlace::Anywhere || matches!(state, State::Opening);
            let fits =
                may_be_here && matched(self.scanner.marker_at(start, format.opener()))?.is_some();
            self.ruled_out += 1;
            if fits && !(format.is_stray && self.is_quoted(format)) {
                return Ok(Some(self.begin_call(format, format.open, state.clone())));
            }
        }
        Ok(None)
    }

    /// Whether a call that lacks its usual opener is only an example: it stands in code, or after
    /// the mere spelling of that opener.
    fn is_quoted(&self, format: &CallFormat) -> bool {
        let before = &self.scanner.text[self.prose_start..self.scanner.at];
        let usual = self.formats.iter().find(|other| other.family == format.family);
        let usual = usual.map_or("", |usual| usual.opener()).trim();
        let is_unwrapped = usual != format.opener();
        let is_in_code = || {
            before.matches("```").count() % 2 == 1
                || before.ends_with('`') && !before.ends_with("```")
        };
        is_unwrapped && (before.trim_end().ends_with(usual) || is_in_code())
    }

    fn begin_call(
        &self,
        format: &'static CallFormat,
        markers: &[&'static str],
        otherwise: State,
    ) -> State {
        let is_model_family = self.model_family == Some(format.family) && !format.open.is_empty();
        let needs_known_name = format.is_stray || format.needs_known_name && !is_model_family;
        let reader = CallReader::new(format, markers, needs_known_name);
        State::Call(Box::new(Call { reader, start: self.scanner.at, otherwise }))
    }

    fn read_call(&mut self, call: &mut Call) -> Scan<State> {
        let outcome = call.reader.read(&mut self.scanner, &self.tools);
        if outcome.is_err() && !call.reader.is_certain() {
            matched(outcome)?;
            self.scanner.at = call.start;
            return Ok(call.otherwise.clone());
        }
        if call.is_within_reasoning() {
            self.doubtful_call = Some(call.start);
            self.scanner.at = call.start;
            return Ok(call.otherwise.clone());
        }
        for part in call.reader.report(outcome.is_ok()) {
            self.stream(part);
        }
        let whole = matched(outcome)?;
        self.ruled_out = 0;
        let Some(whole) = whole else {
            // The broken call's text so far is not searched for calls, since it may quote a file's
            // content.
            self.stream(ReplyPart::ToolCallAbandoned);
            return Ok(self.keep_as_text(self.scanner.at));
        };
        self.has_headers |= call.reader.format.head_of("").contains(harmony::MESSAGE);
        self.parts.push((whole, self.settled..self.scanner.at));
        self.settle_markup();
        Ok(State::Tail(call.reader.format, call.reader.format.tail))
    }

    fn read_tail(
        &mut self,
        format: &'static CallFormat,
        markers: &'static [&'static str],
    ) -> Scan<State> {
        let close = State::Close(format.close);
        match (markers, format.repeat) {
            ([marker, rest @ ..], _) => self.skip(marker).map(|()| State::Tail(format, rest)),
            ([], Repeat::Listed(separator)) => Ok(self.begin_call(format, &[separator], close)),
            ([], _) => Ok(close),
        }
    }

    fn skip(&mut self, marker: &str) -> Scan<()> {
        self.scanner.accept(marker)?;
        self.settle_markup();
        Ok(())
    }

    fn stream(&mut self, part: ReplyPart) {
        self.parts.push((part, self.settled..self.settled));
    }

    fn settle_prose(&mut self, kind: ProseKind, end: usize) {
        if end > self.settled {
            let part = match kind {
                ProseKind::Reasoning => ReplyPart::Reasoning,
                ProseKind::Text => ReplyPart::Text,
            };
            // Prose that resumes gets a paragraph break, since the white space around the
            // interruption went with its markers.
            if self.prose_ends[kind as usize].replace(end).is_some_and(|end| end < self.settled) {
                self.parts.push((part(BREAK.into()), self.settled..self.settled));
            }
            self.parts.push((part(self.scanner.text[self.settled..end].into()), self.settled..end));
            self.settled = end;
        }
    }

    fn settle_markup(&mut self) {
        self.is_after_marker = true;
        if self.settled < self.scanner.at {
            self.settled = self.scanner.at;
            self.prose_start = self.scanner.at;
            self.ruled_out = 0;
        }
    }

    fn go_back_to(&mut self, place: usize) {
        self.scanner.at = place;
        self.visible_end = self.visible_end.min(self.settled);
        self.ruled_out = 0;
    }
}

impl ProseKind {
    fn in_message(self) -> State {
        State::Prose(Prose { kind: self, close: Some(harmony::END) })
    }
}

impl Call {
    fn is_within_reasoning(&self) -> bool {
        matches!(self.otherwise, State::Prose(Prose { kind: ProseKind::Reasoning, close: Some(_) }))
    }
}
