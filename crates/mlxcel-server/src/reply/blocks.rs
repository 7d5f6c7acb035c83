//! A chat's answer as a list of blocks, of which only the last can grow.

use mlxcel::ReplyPart;
use serde_json::{Deserializer, Value};

use crate::request::{Declared, ToolKind, Tools};
use crate::stamps::random_id;

/// How the arguments of a custom tool's call begin.
const BEFORE_INPUT: &str = r#"{"input":""#;

pub(crate) struct Block {
    pub kind: Kind,
    /// Letters and digits.
    pub id: String,
    /// For a call, the JSON of its arguments, or a custom tool's input.
    pub text: String,
    /// A call that broke off. It is left out of a reply that is not streamed.
    pub is_abandoned: bool,
}

pub(crate) enum Kind {
    Reasoning,
    Text,
    Call(Declared),
}

pub(crate) enum Change {
    Opened,
    Grew(String),
    Closed,
}

#[derive(Default)]
pub(crate) struct Blocks {
    pub all: Vec<Block>,
    is_open: bool,
    /// The arguments of a custom tool's call that have not become its input yet.
    unread: String,
}

impl Blocks {
    /// What `part` changes, each with its block's index.
    pub fn take(&mut self, part: ReplyPart, tools: &Tools) -> Vec<(usize, Change)> {
        let mut changes = Vec::new();
        let open = self.all.last().filter(|_| self.is_open).map(|block| &block.kind);
        let is_custom = matches!(open, Some(Kind::Call(tool)) if tool.kind == ToolKind::Custom);
        match (part, open) {
            (ReplyPart::Reasoning(text), Some(Kind::Reasoning))
            | (ReplyPart::Text(text), Some(Kind::Text)) => self.grow(text, &mut changes),
            (ReplyPart::Reasoning(text), _) => {
                self.open(Kind::Reasoning, &mut changes);
                self.grow(text, &mut changes);
            }
            (ReplyPart::Text(text), _) => {
                self.open(Kind::Text, &mut changes);
                self.grow(text, &mut changes);
            }
            (ReplyPart::ToolCallStarted(name), _) => {
                self.open(Kind::Call(tools.called(&name)), &mut changes)
            }
            (ReplyPart::ToolCallArguments(json), _) => {
                let text = if is_custom { self.input_in(&json) } else { json };
                self.grow(text, &mut changes);
            }
            (ReplyPart::ToolCall { arguments, .. }, _) => {
                if is_custom && self.all.last().is_some_and(|block| block.text.is_empty()) {
                    self.grow(input_of(&arguments), &mut changes);
                }
                changes.extend(self.close());
            }
            (ReplyPart::ToolCallAbandoned, _) => {
                self.all.last_mut().into_iter().for_each(|block| block.is_abandoned = true);
                changes.extend(self.close());
            }
            _ => {}
        }
        changes
    }

    pub fn close(&mut self) -> Option<(usize, Change)> {
        std::mem::take(&mut self.is_open).then(|| (self.all.len() - 1, Change::Closed))
    }

    pub fn kept(&self) -> impl Iterator<Item = &Block> {
        self.all.iter().filter(|block| !block.is_abandoned)
    }

    pub fn has_calls(&self) -> bool {
        self.kept().any(|block| matches!(block.kind, Kind::Call(_)))
    }

    fn open(&mut self, kind: Kind, changes: &mut Vec<(usize, Change)>) {
        changes.extend(self.close());
        changes.push((self.all.len(), Change::Opened));
        self.all.push(Block { kind, id: random_id(24), text: String::new(), is_abandoned: false });
        self.is_open = true;
        self.unread.clear();
    }

    fn grow(&mut self, text: String, changes: &mut Vec<(usize, Change)>) {
        if let Some(block) = self.all.last_mut()
            && !text.is_empty()
        {
            block.text += &text;
            changes.push((self.all.len() - 1, Change::Grew(text)));
        }
    }

    /// What the next piece of a custom tool's arguments adds to its input. No piece splits an escape.
    fn input_in(&mut self, json: &str) -> String {
        self.unread += json;
        let Some(characters) = self.unread.strip_prefix(BEFORE_INPUT) else {
            return String::new();
        };
        let quoted = format!("\"{characters}\"");
        let mut strings = Deserializer::from_str(&quoted).into_iter::<String>();
        let input = strings.next().and_then(Result::ok).unwrap_or_default();
        let goes_on = strings.byte_offset() == quoted.len();
        self.unread.truncate(if goes_on { BEFORE_INPUT.len() } else { 0 });
        input
    }
}

/// A model that has not kept to the one argument still gets what it wrote to the tool.
fn input_of(arguments: &Value) -> String {
    arguments["input"].as_str().map_or_else(|| arguments.to_string(), String::from)
}
