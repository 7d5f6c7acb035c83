//! How a request's reply is constrained, ended and parsed.

use std::sync::Arc;

use mlxcel_core::Result;
use mlxcel_core::generate::{DraftHints, Request};
use mlxcel_text::grammar::Check;
use mlxcel_text::reply::{ReasoningBudget, ReplyFormat, expect_continuation, expect_reply};

use super::rules::TokenRules;
use crate::{EncodedPrompt, GenerateOptions, Prompt, Tokenizer};

/// More than a token spells on average, in any language.
const BYTES_PER_TOKEN: usize = 6;

/// What all samples of a request share.
pub(crate) struct ReplyPlan {
    /// How a chat's reply marks up reasoning and tool calls. `None` if a text is continued.
    pub(super) format: Option<ReplyFormat>,
    /// The request's stop tokens, and those that end the model's turn.
    pub(super) stop_tokens: Arc<[u32]>,
    /// Tokens that the answer is decoded after, and that are not shown.
    pub(super) lead_in: Vec<u32>,
    /// What a finished answer must pass, if its schema has keywords that no grammar can enforce.
    pub(super) check: Option<Arc<Check>>,
    /// About the memory that the grammar and the tools take.
    pub bytes: usize,
}

impl ReplyPlan {
    /// Also gives `request` its constraint, and the tokens that end the model's turn.
    pub fn new(
        prompt: &Prompt,
        encoded: &EncodedPrompt,
        options: &GenerateOptions,
        tokenizer: &Arc<Tokenizer>,
        vocab_size: usize,
        request: &mut Request,
    ) -> Result<Self> {
        let mut turn_ends = Vec::from_iter(encoded.turn_end);
        if let Prompt::Infill(_) = prompt {
            turn_ends.extend(tokenizer.infill_ends()?);
        }
        let vocabulary = tokenizer.vocabulary();
        let (format, grammar) = match prompt {
            Prompt::Chat(chat) => {
                let (format, grammar) =
                    expect_reply(chat, &encoded.text, options.for_reply(), tokenizer)?;
                turn_ends.extend(format.end_of_calls(vocabulary));
                (Some(format), grammar)
            }
            _ => (None, expect_continuation(options.for_reply(), tokenizer)?),
        };
        turn_ends.retain(|&id| !options.ignore_eos && vocabulary.has_row_for(id));
        request.options.stop_tokens.extend(&turn_ends);
        // With a grammar, end tokens stop the answer despite `ignore_eos`: the grammar allows one only
        // where the reply is complete, and nothing can follow.
        if !options.ignore_eos || grammar.is_some() {
            request.options.stop_tokens.extend(vocabulary.end_tokens());
        }

        let stop_tokens: Arc<[u32]> = request.options.stop_tokens[..].into();

        // A budget for reasoning needs no rule if `max_tokens` would end the answer first.
        let reasoning_tokens = options.max_reasoning_tokens.filter(|&most| {
            options.max_tokens.is_none_or(|max_tokens| most.saturating_add(1) < max_tokens)
        });
        let budget = |(tokens, format)| ReasoningBudget::new(tokens, format, tokenizer);
        let reasoning = reasoning_tokens.zip(format.as_ref()).map(budget).transpose()?;
        let min_tokens = options.min_tokens;
        let has_rules = grammar.is_some() || reasoning.is_some() || min_tokens > 0;
        let check = grammar.as_ref().and_then(|grammar| grammar.check.clone());
        let bytes = grammar.as_ref().map_or(0, |grammar| grammar.bytes)
            + format.as_ref().map_or(0, ReplyFormat::bytes);
        if has_rules {
            request.constraint = Some(Box::new(TokenRules {
                grammar,
                turn_ends,
                stop_tokens: stop_tokens.clone(),
                min_tokens,
                reasoning,
                vocab_size,
                tokenizer: tokenizer.clone(),
                generated: 0,
            }));
        }
        // SentencePiece drops the space that starts a text, which a continuation must keep.
        let lead_in =
            if encoded.is_chat { Vec::new() } else { tokenizer.plain_ids("a").unwrap_or_default() };
        Ok(Self { format, stop_tokens, lead_in, check, bytes })
    }

    /// The text that the reply is likely to contain, for a model with a context of `context` tokens.
    pub fn draft_hints(
        &self,
        options: &GenerateOptions,
        tokenizer: &Tokenizer,
        context: usize,
    ) -> Result<DraftHints> {
        let prediction = options.prediction.as_deref().unwrap_or_default();
        // No answer could reach the rest, so a long prediction costs no more than a full prompt.
        let reachable = prediction.floor_char_boundary(context.saturating_mul(BYTES_PER_TOKEN));
        let markup =
            self.format.as_ref().map(|format| format.call_markup(tokenizer)).transpose()?;
        Ok(DraftHints {
            prediction: tokenizer.plain_ids(&prediction[..reachable])?,
            markup: markup.unwrap_or_default(),
        })
    }
}
