//! The answers to `/infill`, in llama.cpp's shape.

use mlxcel::{Answer, Canceller, Completion, Event, FinishReason};
use serde_json::{Value, json};

use super::limits::LineLimits;
use crate::error::ApiError;
use crate::reply::{Frame, Protocol, RawJson, Usage, to_raw_json};

pub(super) struct Fills {
    pub model: String,
    pub context_length: usize,
    pub is_streamed: bool,
    /// The paths of the only members that a result should have, such as `timings/prompt_n`.
    pub response_fields: Vec<String>,
    pub all: Vec<Fill>,
}

pub(super) struct Fill {
    limits: LineLimits,
    canceller: Canceller,
    is_truncated: bool,
    /// The text that is not sent yet.
    content: String,
    has_new_line: bool,
    is_cut: bool,
    result: Value,
}

impl Fill {
    pub fn new(answer: &Answer, limits: LineLimits) -> Self {
        Self {
            limits,
            canceller: answer.canceller(),
            is_truncated: answer.prompt().is_truncated,
            content: String::new(),
            has_new_line: false,
            is_cut: false,
            result: Value::Null,
        }
    }

    fn add(&mut self, mut text: String) {
        if let Some(end) = self.limits.end_in(&text) {
            text.truncate(end);
            self.is_cut = true;
            self.canceller.cancel();
        }
        self.has_new_line |= text.contains('\n');
        self.content += &text;
    }

    fn describe(
        &self,
        index: usize,
        model: &str,
        context: usize,
        completion: &Completion,
    ) -> Value {
        let Completion { cached_tokens, prefill_tps, decode_tps, .. } = *completion;
        let (prompt, predicted) = (completion.prompt_token_ids.len(), completion.token_ids.len());
        let prefilled = prompt - cached_tokens;
        let each_ms = |rate: f64| if rate > 0.0 { 1e3 / rate } else { 0.0 };
        let stop_string = completion.stop_string.as_deref().filter(|_| !self.is_cut);
        let stop_type = match completion.finish_reason {
            _ if stop_string.is_some() => "word",
            FinishReason::Stop if !self.is_cut => "eos",
            _ => "limit",
        };
        json!({
            "index": index, "content": self.content, "stop": true, "model": model,
            "tokens_predicted": predicted, "tokens_evaluated": prompt,
            "tokens_cached": prompt + predicted.saturating_sub(1),
            "has_new_line": self.has_new_line, "truncated": self.is_truncated,
            "stop_type": stop_type, "stopping_word": stop_string.unwrap_or_default(),
            "generation_settings": {"n_ctx": context},
            "timings": {
                "cache_n": cached_tokens, "prompt_n": prefilled,
                "prompt_ms": prefilled as f64 * each_ms(prefill_tps),
                "prompt_per_token_ms": each_ms(prefill_tps), "prompt_per_second": prefill_tps,
                "predicted_n": predicted, "predicted_ms": predicted as f64 * each_ms(decode_tps),
                "predicted_per_token_ms": each_ms(decode_tps), "predicted_per_second": decode_tps,
            },
        })
    }
}

impl Protocol for Fills {
    fn take(&mut self, index: usize, event: Event, _: &Usage) -> Vec<Frame> {
        let fill = &mut self.all[index];
        let frame = |data: &Value| Frame::default().data(data.to_string());
        match event {
            Event::Text(text) if !fill.is_cut => {
                fill.add(text);
                let piece = || {
                    let content = std::mem::take(&mut fill.content);
                    frame(&json!({"index": index, "content": content, "stop": false}))
                };
                Vec::from_iter(self.is_streamed.then(piece))
            }
            Event::Done(completion) => {
                let whole = fill.describe(index, &self.model, self.context_length, &completion);
                let member = |path: &String| {
                    Some((path.clone(), whole.pointer(&format!("/{path}"))?.clone()))
                };
                fill.result = match &self.response_fields[..] {
                    [] => whole,
                    paths => paths.iter().filter_map(member).collect(),
                };
                Vec::from_iter(self.is_streamed.then(|| frame(&fill.result)))
            }
            _ => Vec::new(),
        }
    }

    fn keep_alive(&mut self) -> Frame {
        Frame::default().comment("")
    }

    fn close(self, outcome: Result<&Usage, &ApiError>) -> Vec<Frame> {
        Vec::from_iter(outcome.err().map(|error| Frame::default().data(error.body().to_string())))
    }

    fn whole(self, _: &Usage) -> RawJson {
        match &self.all[..] {
            [only] => to_raw_json(&only.result),
            all => to_raw_json(&Vec::from_iter(all.iter().map(|fill| &fill.result))),
        }
    }
}
