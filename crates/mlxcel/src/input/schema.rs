//! Holding an answer to a JSON schema, through llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use mlxcel_core::generate::Constraint;
use mlxcel_core::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use super::schema_limits;

/// Compiles schemas for one vocabulary.
pub(crate) struct Compiler(Arc<ParserFactory>);

pub(crate) struct Schema(Matcher);

/// How far one answer has come within its schema.
#[derive(Clone)]
pub(crate) struct Progress {
    matcher: Matcher,
    vocab_size: usize,
}

impl Compiler {
    /// `words` has each token's bytes, with llguidance's mark before a special one.
    pub fn new(words: &[Vec<u8>], end_tokens: &[u32]) -> Result<Self> {
        let unusable = |reason: &dyn std::fmt::Display| {
            Error::new(
                ErrorKind::Unsupported,
                format!("this tokenizer cannot follow a JSON schema: {reason}"),
            )
        };
        let end_tokens: Vec<u32> =
            end_tokens.iter().copied().filter(|&id| (id as usize) < words.len()).collect();
        let end = *end_tokens.first().ok_or_else(|| unusable(&"it has no end token"))?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), words)
            .with_eos_tokens(&end_tokens);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory =
            ParserFactory::new_simple(&environment).map_err(|error| unusable(&error))?;
        factory.quiet();
        Ok(Self(factory.into()))
    }

    pub fn compile(&self, schema: &Value) -> Result<Schema> {
        let mut schema = match schema {
            Value::Object(fields) => fields.clone(),
            Value::Bool(true) => Default::default(),
            _ => return Err(Error::input("the JSON schema must be an object")),
        };
        // Free white space lets a weak model write nothing else until its budget ends.
        schema.insert(
            "x-guidance".into(),
            json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "}),
        );
        let schema = Value::from(schema);
        let factory = self.0.clone();
        schema_limits::compile_within(schema, move |schema| {
            let mut matcher =
                Matcher::new(factory.create_parser(TopLevelGrammar::from_json_schema(schema)));
            matcher.compute_mask().map_err(|error| failed("cannot be used", &error))?;
            Ok(Schema(matcher))
        })
    }
}

impl Schema {
    /// The samples of a request share the lexer, which is most of a schema's memory.
    pub fn start(&self, vocab_size: usize) -> Progress {
        Progress { matcher: self.0.clone(), vocab_size }
    }
}

impl Constraint for Progress {
    fn allowed(&mut self) -> Result<Vec<bool>> {
        let mask = self
            .matcher
            .compute_mask_or_eos()
            .map_err(|error| failed("cannot be followed", &error))?;
        Ok((0..self.vocab_size).map(|id| id < mask.len() && mask.is_allowed(id as u32)).collect())
    }

    fn accept(&mut self, token: u32) -> Result<bool> {
        self.matcher.consume_token(token).map_err(|error| failed("cannot be followed", &error))?;
        Ok(self.matcher.is_stopped())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

fn failed(how: &str, error: &dyn std::fmt::Display) -> Error {
    let error = error.to_string();
    let reason = match error.lines().next().unwrap_or_default() {
        "NoExtensionBias" => "nothing that this model can write fits it",
        "regex parse error:" => {
            error.lines().find(|line| line.starts_with("error:")).unwrap_or("a pattern is wrong")
        }
        reason => reason,
    };
    Error::input(format!("the JSON schema {how}: {reason}"))
}
