//! JSON that several APIs write alike.

use indexmap::IndexMap;
use mlxcel::{Token, Tokenizer};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// JSON as text, which takes a tenth of the memory that a tree does.
pub(crate) type RawJson = Box<RawValue>;

pub(crate) fn to_raw_json(value: &impl Serialize) -> RawJson {
    serde_json::value::to_raw_value(value).expect("every key of a reply is a string")
}

/// An object whose members are each held as text.
#[derive(Clone, Serialize)]
pub(crate) struct JsonObject(IndexMap<String, RawJson>);

impl JsonObject {
    /// An object with the members of `object`.
    pub fn of(object: Value) -> Self {
        let members = object.as_object().into_iter().flatten();
        Self(members.map(|(name, value)| (name.clone(), to_raw_json(value))).collect())
    }

    /// Adds a member, or replaces it.
    pub fn with(mut self, name: &str, value: impl Serialize) -> Self {
        self.0.insert(name.into(), to_raw_json(&value));
        self
    }

    /// Adds the members of `other`.
    pub fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }
}

/// JSON has no infinity, and OpenAI writes -9999 for a token that is all but impossible.
pub(crate) fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// vLLM's name for a token, where a client asks for ids in place of text.
pub(crate) fn name_by_id(id: u32) -> String {
    format!("token_id:{id}")
}

/// A token with its log-probability and its alternatives.
pub(crate) fn describe_token(tokenizer: &Tokenizer, token: &Token, by_id: bool) -> RawJson {
    let entry = |&(id, logprob): &(u32, f32)| {
        let bytes = tokenizer.token_bytes(id);
        let mut entry = json!({"token": String::from_utf8_lossy(bytes), "logprob": finite(logprob), "bytes": bytes});
        if by_id {
            entry["token"] = name_by_id(id).into();
            entry["token_id"] = id.into();
        }
        entry
    };
    let mut chosen = entry(&(token.id, token.logprob.unwrap_or(f32::NEG_INFINITY)));
    chosen["top_logprobs"] = token.top_logprobs.iter().map(entry).collect();
    to_raw_json(&chosen)
}
