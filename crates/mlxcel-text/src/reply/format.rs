//! What the parser must know of the reply to one chat.

use std::sync::Arc;

use mlxcel_base::Result;

use super::parser::ReplyParser;
use crate::footprint;
use crate::formats::{CallFormat, Markup, ReasoningFormat, Tool, call_markup};
use crate::tokenizer::{Tokenizer, Vocabulary};

/// The most markup that is tokenized for one request. Hundreds of tools have less.
const MAX_MARKUP_BYTES: usize = 64 << 10;

/// How the reply to one chat marks its reasoning and its tool calls.
#[derive(Clone)]
pub struct ReplyFormat {
    pub(super) markup: Markup,
    /// The tools that may be called.
    pub(super) tools: Arc<[Tool]>,
    /// The formats of calls to look for, the model's first.
    pub(super) formats: Vec<&'static CallFormat>,
    /// The format of the reasoning that the prompt has opened, if it has.
    pub(super) open_reasoning: Option<&'static ReasoningFormat>,
}

impl ReplyFormat {
    /// The token with which the model waits for its calls' results, if it has one and may call.
    pub fn end_of_calls(&self, vocabulary: &Vocabulary) -> Option<u32> {
        vocabulary.token_id(self.markup.calls.ends_turn.filter(|_| !self.tools.is_empty())?)
    }

    /// The tokens of each tool's call in the model's format, in pieces around the arguments' values.
    pub fn call_markup(&self, tokenizer: &Tokenizer) -> Result<Vec<Vec<u32>>> {
        let pieces = self.tools.iter().flat_map(|tool| call_markup(self.markup.calls, tool));
        let mut bytes = 0;
        let pieces = pieces.take_while(|piece| {
            bytes += piece.len();
            bytes <= MAX_MARKUP_BYTES
        });
        // SentencePiece would put a space before a piece that stood alone.
        let lead_in = tokenizer.plain_ids("0")?;
        let tokenize = |piece: String| {
            let ids = tokenizer.plain_ids(&format!("0{piece}"))?;
            Ok(ids.strip_prefix(&lead_in[..]).unwrap_or(&ids).to_vec())
        };
        pieces.map(tokenize).collect()
    }

    /// About the memory that the tools' schemas hold.
    pub fn bytes(&self) -> usize {
        self.tools.iter().map(|tool| tool.name.len() + footprint::of_value(&tool.parameters)).sum()
    }

    pub(super) fn parser(&self) -> ReplyParser {
        let Self { markup, tools, formats, open_reasoning } = self.clone();
        ReplyParser::of_tokens(open_reasoning, tools, formats, markup.tokens)
            .with_model_reasoning(markup.reasoning)
    }
}
