//! A reply that is cut or damaged anywhere, in any format, yields no call with other arguments.

use std::ops::Range;

use fastrand::Rng;

use super::*;
use crate::formats::{Arguments, CallFormat, Head, Repeat, Syntax};

const SEEDS: u64 = 2;
const KEYS: [&str; 4] = ["path", "keep", "options", "note"];
const INSERTIONS: [&str; 16] =
    ["}", "{", "]", "[", ")", "(", "\"", "'", ",", ":", "<", ">", "\\", "Q", "7", "\n"];

/// A reply with two calls, in pieces that are each a marker, a sign, a key or a value.
#[derive(Default)]
struct Reply {
    text: String,
    pieces: Vec<Range<usize>>,
    calls: Vec<Call>,
}

struct Call {
    name: &'static str,
    /// Each argument, with the spans of its key and of its value.
    arguments: Vec<(&'static str, Value, [Range<usize>; 2])>,
}

impl Reply {
    fn of(format: &'static CallFormat, rng: &mut Rng) -> Self {
        let mut reply = Self::default();
        for (index, name) in ["remove", "list"].into_iter().enumerate() {
            match format.repeat {
                Repeat::Listed(separator) if index > 0 => reply.markers(&[separator]),
                Repeat::Never if index > 0 => break,
                _ => reply.markers(format.open),
            }
            for part in format.head {
                match part {
                    Head::Marker(marker) => reply.markers(&[marker]),
                    Head::Name => reply.markers(&[name]),
                    Head::Filler { usual, until } => reply.markers(&[usual, until]),
                }
            }
            reply.calls.push(Call { name, arguments: Vec::new() });
            reply.arguments(&format.arguments, rng);
            reply.markers(format.tail);
            if index > 0 || !matches!(format.repeat, Repeat::Listed(_)) {
                reply.markers(format.close);
            }
        }
        reply
    }

    fn arguments(&mut self, notation: &Arguments, rng: &mut Rng) {
        let syntax = match notation {
            Arguments::Literal(syntax) | Arguments::Member(syntax) => syntax,
            Arguments::Tagged(_) => &crate::formats::JSON,
        };
        let mut keys = KEYS;
        rng.shuffle(&mut keys);
        for (index, key) in keys.into_iter().take(rng.usize(2..=4)).enumerate() {
            let text =
                *rng.choice(&["/data", "a, b: {c}", "two\nlines é", "12", "<b>x</b>"]).unwrap();
            let value = match key {
                "keep" => rng.choice([json!(250), json!(true), json!(-1.5)]).unwrap(),
                "options" => rng.choice([json!({"deep": [1, 20]}), json!([text, "z"])]).unwrap(),
                _ => json!(text),
            };
            let places = if let Arguments::Tagged(tags) = notation {
                let (key_end, value_start) = tags.key_end_and_value_start();
                let key_end = tags.before_json.filter(|_| !value.is_string()).unwrap_or(key_end);
                self.markers(&[tags.before_key]);
                let key = self.push(key);
                self.markers(&[key_end, value_start]);
                let value = self.push(&value.as_str().map_or(value.to_string(), String::from));
                self.markers(&[tags.after_value]);
                [key, value]
            } else {
                self.markers(&[if index == 0 {
                    syntax.argument_brackets[0]
                } else {
                    syntax.separator
                }]);
                let key = if syntax.has_bare_arguments {
                    self.push(key)
                } else {
                    self.push(&format!("{key:?}"))
                };
                self.markers(&[syntax.after_argument]);
                [key, self.push(&literal(&value, syntax))]
            };
            self.calls.last_mut().unwrap().arguments.push((key, value, places));
        }
        match notation {
            Arguments::Tagged(tags) => self.markers(&[tags.end]),
            Arguments::Member(_) => self.markers(&["}", "}"]),
            Arguments::Literal(syntax) => self.markers(&[syntax.argument_brackets[1]]),
        }
    }

    /// A line break is not in a marker's token.
    fn markers(&mut self, markers: &[&str]) {
        for marker in markers {
            let (start, end) = (marker.len() - marker.trim_start().len(), marker.trim_end().len());
            self.text += &marker[..start];
            self.push(marker.trim());
            self.text += &marker[end.max(start)..];
        }
    }

    fn push(&mut self, piece: &str) -> Range<usize> {
        self.text += piece;
        self.pieces.push(self.text.len() - piece.len()..self.text.len());
        self.text.len() - piece.len()..self.text.len()
    }

    /// What is wrong with the calls that are read, once `damage` has been replaced by `inserted`.
    fn check(&self, damage: Range<usize>, inserted: &str, rng: &mut Rng) -> Result<usize, String> {
        let is_cut = damage.end > self.text.len();
        let text =
            [&self.text[..damage.start], inserted, self.text.get(damage.end..).unwrap_or("")]
                .concat();
        let parts = read(&text, is_cut, || usize::MAX);
        assert_eq!(parts, read(&text, is_cut, || rng.usize(1..6)), "{text}");
        // Beyond a line break, or a twin of what was inserted, damage is still in a bare value.
        let is_touched = |place: &Range<usize>| {
            let between = |start: usize, end: usize| self.text.get(start..end.max(start));
            let gaps = [between(place.end, damage.start), between(damage.end, place.start)];
            !is_cut
                && gaps.iter().all(|gap| gap.is_none_or(|gap| ["", inserted].contains(&gap.trim())))
        };
        let mut count = 0;
        for (index, part) in parts.iter().enumerate() {
            match (part, parts.get(index + 1)) {
                (ToolCallArguments(json), Some(ReplyPart::ToolCall { arguments_json, .. })) => {
                    assert_eq!(json, arguments_json);
                }
                (ToolCallArguments(json), next) => {
                    assert_eq!(next, Some(&ToolCallAbandoned));
                    assert!(json.parse::<Value>().is_err(), "{text}");
                }
                (ReplyPart::ToolCall { name, arguments, .. }, _) => {
                    count += 1;
                    // Nobody can run a call of a tool that does not exist.
                    let Some(call) = self.calls.iter().find(|call| call.name == name) else {
                        continue;
                    };
                    let is_kept = |(key, value, places): &(&str, Value, [Range<usize>; 2])| {
                        arguments.get(key) == Some(value) || places.iter().any(is_touched)
                    };
                    if !call.arguments.iter().all(is_kept) {
                        return Err(format!("{text:?} gives {name}{arguments}"));
                    }
                }
                _ => {}
            }
        }
        Ok(count)
    }
}

fn literal(value: &Value, syntax: &Syntax) -> String {
    let mark = syntax.quotes[0].mark;
    match value {
        Value::String(text) if mark != "\"" => format!("{mark}{text}{mark}"),
        Value::Array(items) => {
            let items = Vec::from_iter(items.iter().map(|item| literal(item, syntax)));
            format!("[{}]", items.join(syntax.separator))
        }
        _ => value.to_string(),
    }
}

fn read(mut text: &str, is_cut: bool, mut size: impl FnMut() -> usize) -> Vec<ReplyPart> {
    let string = json!({"type": "string"});
    let parameters =
        json!({"properties": {"path": string, "keep": {}, "options": {}, "note": string}});
    let tools = ["remove", "list"].map(|name| json!({"name": name, "parameters": parameters}));
    let mut parser = ReplyParser::with_tools("", &tools);
    let mut parts = Vec::new();
    while !text.is_empty() {
        let piece;
        (piece, text) = text.split_at(text.ceil_char_boundary(size()));
        parts.extend(parser.push(piece));
    }
    parts.extend(parser.end("", is_cut).into_iter().map(|(part, _)| part));
    joined(parts)
}

#[test]
fn no_cut_and_no_slip_changes_the_arguments_that_were_written_whole() {
    let mut faults = Vec::new();
    for (format, seed) in
        CALL_FORMATS.iter().flat_map(|format| (0..SEEDS).map(move |seed| (format, seed)))
    {
        let mut rng = Rng::with_seed(seed);
        let reply = Reply::of(format, &mut rng);
        assert_eq!(reply.check(0..0, "", &mut rng), Ok(reply.calls.len()), "{}", reply.text);
        let mut edits = Vec::from_iter(reply.pieces.iter().map(|piece| (piece.clone(), "")));
        for (place, character) in reply.text.char_indices() {
            edits.push((place..usize::MAX, ""));
            edits.push((place..place + character.len_utf8(), ""));
            edits.extend(
                rng.choose_multiple(INSERTIONS, 2).into_iter().map(|text| (place..place, text)),
            );
        }
        for (damage, inserted) in edits {
            faults.extend(reply.check(damage, inserted, &mut rng).err());
        }
    }
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
}
