//! An answer as the JSON that `generate` prints.

use mlxcel::{Completion, FinishReason, ReplyPart};
use serde::Serialize;
use serde_json::value::RawValue;

/// The likeliest ids at a position, with their log-probabilities.
type Alternatives = Vec<(u32, f32)>;

#[derive(Serialize)]
pub struct Record<'a> {
    text: &'a str,
    /// The text split into its parts, if it has reasoning or tool calls.
    #[serde(flatten)]
    parts: Option<Box<Parts>>,
    prompt_token_ids: &'a [u32],
    token_ids: &'a [u32],
    finish_reason: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<&'a [f32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<&'a [Option<f32>]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<&'a [Alternatives]>,
    /// Like `prompt_logprobs`, this has nothing for the first token.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_top_logprobs: Option<Vec<Option<&'a Alternatives>>>,
    cached_tokens: usize,
    draft_tokens: usize,
    accepted_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    expert_hits: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expert_misses: Option<u64>,
    prefill_tps: f64,
    decode_tps: f64,
    peak_memory_bytes: u64,
}

#[derive(Default, Serialize)]
struct Parts {
    reasoning_content: String,
    content: String,
    tool_calls: Vec<Call>,
}

#[derive(Serialize)]
struct Call {
    name: String,
    /// The arguments as the model wrote them, so that a long number keeps its digits.
    arguments: Option<Box<RawValue>>,
}

impl Parts {
    fn of(completion: &Completion) -> Option<Self> {
        let mut parts = Self::default();
        for part in &completion.parts {
            match part {
                ReplyPart::Reasoning(text) => parts.reasoning_content += text,
                ReplyPart::Text(text) => parts.content += text,
                ReplyPart::ToolCall { name, arguments_json, .. } => {
                    let arguments = RawValue::from_string(arguments_json.clone()).ok();
                    parts.tool_calls.push(Call { name: name.clone(), arguments });
                }
                _ => {}
            }
        }
        (!completion.parts.is_empty() && parts.content != completion.text).then_some(parts)
    }
}

impl<'a> Record<'a> {
    pub fn of(completion: &'a Completion) -> Self {
        Self {
            text: &completion.text,
            parts: Parts::of(completion).map(Box::new),
            prompt_token_ids: &completion.prompt_token_ids,
            token_ids: &completion.token_ids,
            finish_reason: if completion.finish_reason == FinishReason::Length {
                "length"
            } else {
                "stop"
            },
            logprobs: completion.logprobs.as_deref(),
            prompt_logprobs: completion.prompt_logprobs.as_deref(),
            top_logprobs: completion.top_logprobs.as_deref(),
            prompt_top_logprobs: completion.prompt_scores.as_ref().map(|tokens| {
                let scored = tokens.iter().map(|token| Some(&token.top_logprobs));
                [None].into_iter().chain(scored).collect()
            }),
            cached_tokens: completion.cached_tokens,
            draft_tokens: completion.draft_tokens,
            accepted_tokens: completion.accepted_draft_tokens,
            expert_hits: completion.expert_hits,
            expert_misses: completion.expert_misses,
            prefill_tps: completion.prefill_tps,
            decode_tps: completion.decode_tps,
            peak_memory_bytes: completion.peak_memory_bytes,
        }
    }
}
