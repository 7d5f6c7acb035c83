//! What a grammar lets a reply be.

use mlxcel_base::Error;
use serde_json::{Value, json};

use crate::formats::{JSON, Markup, ReasoningFormat, Syntax};

/// The shape of a whole reply: reasoning, and then an answer or tool calls.
pub(crate) struct ReplyShape {
    pub markup: Markup,
    /// What opens the reply's first message, if the prompt leaves that to the model.
    pub header: Option<&'static str>,
    pub reasoning: ReasoningShape,
    /// The shape of the answer, or `None` if a call is forced.
    pub answer: Option<AnswerShape>,
    /// The marker that the reply must open its answer with, in a family that has one.
    pub answer_opener: Option<&'static str>,
    /// The tools that may be called, by name. With none, a call cannot even be opened.
    pub tools: Vec<(String, Schema)>,
    pub allows_several_calls: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum ReasoningShape {
    Absent,
    Optional(&'static ReasoningFormat),
    /// The prompt has opened the reasoning.
    Open(&'static ReasoningFormat),
    /// The prompt has opened the reasoning, and the reply must close it at once.
    Empty(&'static ReasoningFormat),
}

pub(crate) enum AnswerShape {
    Text,
    Json(Schema),
    /// A text that a regular expression matches as a whole.
    Pattern(String),
}

pub(crate) struct Schema {
    pub root: Value,
    /// Whether a keyword that cannot be enforced is an error, or is passed over.
    pub is_strict: bool,
    /// What error messages call this schema.
    pub title: String,
}

impl ReplyShape {
    pub(super) fn schemas_mut(&mut self) -> impl Iterator<Item = &mut Schema> {
        let of_answer = match &mut self.answer {
            Some(AnswerShape::Json(schema)) => Some(schema),
            _ => None,
        };
        of_answer.into_iter().chain(self.tools.iter_mut().map(|(_, schema)| schema))
    }
}

impl Schema {
    /// The error for `keyword` in the subschema at the JSON pointer `place`.
    pub(super) fn cannot_enforce(&self, keyword: &str, place: &str) -> Error {
        Error::input(format!(
            "{} has `{keyword}` at #{place}, which cannot be enforced",
            self.title
        ))
    }

    /// A `part` of this schema, with llguidance's options added.
    pub(super) fn for_llguidance(&self, part: &Value) -> Value {
        self.for_llguidance_in(part, &JSON)
    }

    /// The same, for JSON with the spacing and the order of keys that `syntax` has.
    pub(super) fn for_llguidance_in(&self, part: &Value, syntax: &Syntax) -> Value {
        let mut part = part.as_object().cloned().unwrap_or_default();
        // Free white space lets a weak model write nothing else until its budget ends.
        let options = json!({"whitespace_flexible": false, "item_separator": syntax.separator,
            "key_separator": syntax.after_key, "lenient": !self.is_strict});
        part.insert("x-guidance".into(), options);
        let mut part = Value::from(part);
        if syntax.sorts_keys {
            part.sort_all_objects();
        }
        part
    }
}
