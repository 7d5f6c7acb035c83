//! What the parser must know of the reply to one chat.

use std::sync::Arc;

use super::parser::ReplyParser;
use crate::footprint;
use crate::formats::{CallFormat, Markup, ReasoningFormat, Tool};
use crate::tokenizer::Vocabulary;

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
