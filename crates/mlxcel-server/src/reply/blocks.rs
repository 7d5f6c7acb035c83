//! A chat's answer as a list of blocks, of which only the last can grow.
//!
//! A call becomes a block only once it is whole. No API can take back what it has streamed, and clients
//! complete the arguments of a call that breaks off, and then run it.

use mlxcel::ReplyPart;
use serde_json::Value;

use crate::request::{DeclaredTool, ToolKind, Tools};
use crate::stamps::random_id;

pub(crate) struct Block {
    pub kind: BlockKind,
    /// A random id of letters and digits.
    pub id: String,
    /// For a call, the JSON of its arguments, or a custom tool's input.
    pub text: String,
}

pub(crate) enum BlockKind {
    Reasoning,
    Text,
    Call(DeclaredTool),
}

pub(crate) enum BlockChange {
    Opened,
    Grew(String),
    Closed,
}

#[derive(Default)]
pub(crate) struct Blocks {
    pub all: Vec<Block>,
    is_open: bool,
    /// The pieces of the arguments of a call that is not whole yet.
    held: Vec<String>,
}

impl Blocks {
    /// Adds `part`, and returns what changed, each change with its block's index.
    pub fn take(&mut self, part: ReplyPart, tools: &Tools) -> Vec<(usize, BlockChange)> {
        let mut changes = Vec::new();
        let open = self.all.last().filter(|_| self.is_open).map(|block| &block.kind);
        match (part, open) {
            (ReplyPart::Reasoning(text), Some(BlockKind::Reasoning))
            | (ReplyPart::Text(text), Some(BlockKind::Text)) => self.grow(text, &mut changes),
            (ReplyPart::Reasoning(text), _) => {
                self.open(BlockKind::Reasoning, &mut changes);
                self.grow(text, &mut changes);
            }
            (ReplyPart::Text(text), _) => {
                self.open(BlockKind::Text, &mut changes);
                self.grow(text, &mut changes);
            }
            (ReplyPart::ToolCallStarted(_), _) => self.held.clear(),
            (ReplyPart::ToolCallArguments(json), _) => self.held.push(json),
            (ReplyPart::ToolCall { name, arguments, .. }, _) => {
                let tool = tools.called(&name);
                let mut pieces = std::mem::take(&mut self.held);
                if tool.kind == ToolKind::Custom {
                    pieces = vec![input_of(&arguments).unwrap_or_else(|| pieces.concat())];
                }
                self.open(BlockKind::Call(tool), &mut changes);
                pieces.into_iter().for_each(|piece| self.grow(piece, &mut changes));
                changes.extend(self.close());
            }
            _ => {}
        }
        changes
    }

    pub fn close(&mut self) -> Option<(usize, BlockChange)> {
        std::mem::take(&mut self.is_open).then(|| (self.all.len() - 1, BlockChange::Closed))
    }

    pub fn has_calls(&self) -> bool {
        self.all.iter().any(|block| matches!(block.kind, BlockKind::Call(_)))
    }

    fn open(&mut self, kind: BlockKind, changes: &mut Vec<(usize, BlockChange)>) {
        changes.extend(self.close());
        changes.push((self.all.len(), BlockChange::Opened));
        self.all.push(Block { kind, id: random_id(24), text: String::new() });
        self.is_open = true;
    }

    fn grow(&mut self, text: String, changes: &mut Vec<(usize, BlockChange)>) {
        if let Some(block) = self.all.last_mut()
            && !text.is_empty()
        {
            block.text += &text;
            changes.push((self.all.len() - 1, BlockChange::Grew(text)));
        }
    }
}

/// A custom tool's input. `None` if the model wrote no `input` argument: the tool then gets the
/// whole JSON.
fn input_of(arguments: &Value) -> Option<String> {
    arguments["input"].as_str().map(String::from)
}
