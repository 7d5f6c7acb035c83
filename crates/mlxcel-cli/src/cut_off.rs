//! Tells an answer that was cut short from a whole one.

use std::fmt::{self, Display};

use mlxcel::{Completion, FinishReason, GenerateOptions, Model, ReplyPart, ToolChoice};
use serde::de::IgnoredAny;

/// What a request expects of its answer's end.
#[derive(Clone, Copy, Default)]
pub struct ExpectedEnd {
    max_tokens: Option<usize>,
    ignores_eos: bool,
    is_json: bool,
    /// Whether the answer is held to a schema, a pattern or a call, which makes a part of it useless.
    is_structured: bool,
}

/// Why an answer was cut short.
#[derive(Clone, Copy)]
pub struct CutOff {
    cause: &'static str,
    is_structured: bool,
    /// Whether the request's own `max_tokens` cut the answer.
    pub is_as_asked: bool,
}

impl ExpectedEnd {
    pub fn of(options: &GenerateOptions) -> Self {
        let is_json = options.json_schema.is_some();
        let is_call = matches!(options.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        Self {
            max_tokens: options.max_tokens,
            ignores_eos: options.ignore_eos,
            is_json,
            is_structured: is_json || is_call || options.regex.is_some(),
        }
    }
}

impl CutOff {
    /// `None` if the answer is whole, or is as long as was asked for and could end no other way.
    pub fn of(completion: &Completion, expected: ExpectedEnd, model: &Model) -> Option<Self> {
        let ExpectedEnd { max_tokens, ignores_eos, is_json, is_structured } = expected;
        let generated = completion.token_ids.len();
        let cause = if completion.finish_reason != FinishReason::Length {
            let is_stopped =
                is_json && completion.stop_string.is_some() && !is_whole_json(completion);
            is_stopped.then_some("by a stop string")?
        } else if max_tokens == Some(generated) {
            let has_no_other_end = generated == 0 || ignores_eos && !is_structured;
            (!has_no_other_end).then_some("at the token limit, which --max-tokens sets")?
        } else if completion.prompt_token_ids.len() + generated >= model.context_length() {
            "because the context is full"
        } else {
            "at the memory limit, or at a diffusion model's default of 256 tokens"
        };
        Some(Self { cause, is_structured, is_as_asked: max_tokens == Some(generated) })
    }

    pub fn is_failure(&self) -> bool {
        self.is_structured
    }
}

impl Display for CutOff {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the answer was cut {}", self.cause)?;
        if self.is_structured {
            out.write_str(", so it lacks the form that was asked for")
        } else {
            Ok(())
        }
    }
}

fn is_whole_json(completion: &Completion) -> bool {
    let answer = completion.parts.iter().rev().find_map(|part| match part {
        ReplyPart::Text(text) => Some(text),
        _ => None,
    });
    serde_json::from_str::<IgnoredAny>(answer.unwrap_or(&completion.text)).is_ok()
}
