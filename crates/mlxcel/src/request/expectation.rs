//! What a request expects of its reply: how to parse it, and what to hold it to.

use std::sync::Arc;

use mlxcel_core::{Result, generate};
use mlxcel_text::reply::{ReasoningBudget, ReplyFormat, expect_continuation, expect_reply};

use super::rules::Rules;
use crate::{EncodedPrompt, GenerateOptions, Prompt, Tokenizer};

pub(crate) struct Expectation {
    /// `None` where a text is continued.
    pub reading: Option<ReplyFormat>,
    pub rules: Option<Rules>,
}

impl Expectation {
    /// Also adds the tokens that end a turn to `resolved`.
    pub fn new(
        prompt: &Prompt,
        encoded: &EncodedPrompt,
        options: &GenerateOptions,
        tokenizer: &Arc<Tokenizer>,
        resolved: &mut generate::Options,
    ) -> Result<Self> {
        let mut turn_ends = Vec::from_iter(encoded.turn_end);
        let vocabulary = tokenizer.vocabulary();
        let (reading, grammar) = match prompt {
            Prompt::Chat(chat) => {
                let (format, grammar) =
                    expect_reply(chat, &encoded.text, options.for_reply(), tokenizer)?;
                turn_ends.extend(format.end_of_calls(vocabulary));
                (Some(format), grammar)
            }
            _ => (None, expect_continuation(options.for_reply(), tokenizer)?),
        };
        turn_ends.retain(|&id| !options.ignore_eos && vocabulary.has_row_for(id));
        resolved.stop_tokens.extend(&turn_ends);
        // A grammar allows an end token only where the reply is complete, and nothing can follow that.
        if !options.ignore_eos || grammar.is_some() {
            resolved.stop_tokens.extend(vocabulary.end_tokens());
        }

        let binding = options.max_reasoning_tokens.filter(|&most| {
            options.max_tokens.is_none_or(|max_tokens| most.saturating_add(1) < max_tokens)
        });
        let budget = |(tokens, format)| ReasoningBudget::new(tokens, format, tokenizer);
        let reasoning = binding.zip(reading.as_ref()).map(budget).transpose()?;
        let min_tokens = options.min_tokens;
        let rules = (grammar.is_some() || reasoning.is_some() || min_tokens > 0).then(|| Rules {
            grammar,
            turn_ends,
            stop_tokens: resolved.stop_tokens[..].into(),
            min_tokens,
            reasoning,
        });
        Ok(Self { reading, rules })
    }
}
