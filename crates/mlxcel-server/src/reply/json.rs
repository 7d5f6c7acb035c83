//! JSON that several APIs write alike.

use mlxcel::{Model, Token};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// JSON as text, which takes a tenth of the memory that a tree does.
pub(crate) type Written = Box<RawValue>;

pub(crate) fn write(value: &impl Serialize) -> Written {
    serde_json::value::to_raw_value(value).expect("every key of a reply is a string")
}

/// JSON has no infinity, and OpenAI writes this for a token that is all but impossible.
pub(crate) fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// vLLM's name for a token, where a client asks for ids in place of text.
pub(crate) fn name_by_id(id: u32) -> String {
    format!("token_id:{id}")
}

/// A token with its log-probability and its alternatives.
pub(crate) fn describe_token(model: &Model, token: &Token, by_id: bool) -> Value {
    let entry = |&(id, logprob): &(u32, f32)| {
        let bytes = model.tokenizer().token_bytes(id);
        let mut entry = json!({"token": String::from_utf8_lossy(bytes), "logprob": finite(logprob), "bytes": bytes});
        if by_id {
            entry["token"] = name_by_id(id).into();
            entry["token_id"] = id.into();
        }
        entry
    };
    let mut own = entry(&(token.id, token.logprob.unwrap_or(f32::NEG_INFINITY)));
    own["top_logprobs"] = token.top_logprobs.iter().map(entry).collect();
    own
}
