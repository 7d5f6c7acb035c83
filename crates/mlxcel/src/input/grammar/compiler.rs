//! Compiles grammars for one vocabulary, and follows them.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use mlxcel_core::{Error, ErrorKind, Result};
use serde_json::Value;

use super::reply::reply_grammar;
use super::shape::{AnswerShape, ReplyShape, Schema};
use super::strings::whole_match;
use super::{keywords, limits};
use crate::markup::MarkerTokens;

const JSON_SCHEMA: &str = "the JSON schema";
const PATTERN: &str = "the regular expression";
const UNFOLLOWABLE: &str = "the JSON schema or regular expression cannot be followed";

pub(crate) struct Compiler(Arc<ParserFactory>);

/// How far one answer has come within its grammar. Clones share the lexer, which is most of the memory.
#[derive(Clone)]
pub(crate) struct Grammar(Matcher);

impl Compiler {
    /// `words` has each token's bytes, with llguidance's mark before a special one.
    pub fn new(words: &[Vec<u8>], end_tokens: &[u32], markers: &MarkerTokens) -> Result<Self> {
        let unusable = |reason: &dyn std::fmt::Display| {
            Error::new(
                ErrorKind::Unsupported,
                format!("this tokenizer cannot follow a JSON schema: {reason}"),
            )
        };
        // A marker's token must not pass for text.
        let with_mark = |(id, word): (u32, &Vec<u8>)| match markers.spelling(id) {
            Some(marker) => [&[TokTrie::SPECIAL_TOKEN_MARKER], marker.as_bytes()].concat(),
            None => word.clone(),
        };
        let words: Vec<_> = (0..).zip(words).map(with_mark).collect();
        let end_tokens: Vec<u32> =
            end_tokens.iter().copied().filter(|&id| (id as usize) < words.len()).collect();
        let end = *end_tokens.first().ok_or_else(|| unusable(&"it has no end token"))?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words)
            .with_eos_tokens(&end_tokens);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory =
            ParserFactory::new_simple(&environment).map_err(|error| unusable(&error))?;
        factory.quiet();
        Ok(Self(factory.into()))
    }

    /// The grammar of nothing but JSON.
    pub fn compile_json(&self, mut schema: Schema) -> Result<Grammar> {
        let size = check([&mut schema])?;
        self.compile(size, JSON_SCHEMA, move || {
            keywords::restate(&mut schema)?;
            Ok(TopLevelGrammar::from_json_schema(schema.for_llguidance(&schema.root)))
        })
    }

    pub fn compile_pattern(&self, pattern: String) -> Result<Grammar> {
        self.compile(0, PATTERN, move || {
            Ok(TopLevelGrammar::from_lark(format!("start: {}", whole_match(&pattern)?)))
        })
    }

    pub fn compile_reply(&self, mut shape: ReplyShape) -> Result<Grammar> {
        let size = check(shape.schemas_mut())?;
        let subject = if matches!(shape.answer, Some(AnswerShape::Pattern(_))) {
            PATTERN
        } else {
            JSON_SCHEMA
        };
        self.compile(size, subject, move || {
            shape.schemas_mut().try_for_each(keywords::restate)?;
            Ok(TopLevelGrammar::from_lark(reply_grammar(&shape)?))
        })
    }

    fn compile(
        &self,
        parts: usize,
        subject: &'static str,
        write: impl FnOnce() -> Result<TopLevelGrammar> + Send + 'static,
    ) -> Result<Grammar> {
        let factory = self.0.clone();
        limits::compile_within(parts, subject, move || {
            let mut matcher = Matcher::new(factory.create_parser(write()?));
            matcher
                .compute_mask()
                .map_err(|error| failed(&format!("{subject} cannot be used"), &error))?;
            Ok(Grammar(matcher))
        })
    }
}

/// Returns the number of their parts.
fn check<'a>(schemas: impl IntoIterator<Item = &'a mut Schema>) -> Result<usize> {
    let mut roots = Vec::new();
    for schema in schemas {
        if !matches!(schema.root, Value::Object(_) | Value::Bool(true)) {
            return Err(Error::input(format!("{} must be an object", schema.title)));
        }
        roots.push(&schema.root);
    }
    limits::count_parts(&roots)
}

impl Grammar {
    /// For each token, whether it may come next.
    pub fn allowed(&mut self, vocab_size: usize) -> Result<Vec<bool>> {
        let mask = self.0.compute_mask_or_eos().map_err(|error| failed(UNFOLLOWABLE, &error))?;
        Ok((0..vocab_size).map(|id| id < mask.len() && mask.is_allowed(id as u32)).collect())
    }

    pub fn may_end(&mut self) -> Result<bool> {
        self.0.is_accepting().map_err(|error| failed(UNFOLLOWABLE, &error))
    }

    /// Takes the next token, and says whether nothing can follow it.
    pub fn accept(&mut self, token: u32) -> Result<bool> {
        self.0.consume_token(token).map_err(|error| failed(UNFOLLOWABLE, &error))?;
        Ok(self.0.is_stopped())
    }
}

fn failed(what: &str, error: &dyn std::fmt::Display) -> Error {
    let error = error.to_string();
    let first_line = error.lines().next().unwrap_or_default();
    // What comes before this is a place in our own grammar.
    let reason =
        match first_line.rsplit("failed to compile JSON schema: ").next().unwrap_or(first_line) {
            "NoExtensionBias" => "nothing that this model can write fits it",
            "regex parse error:" => error
                .lines()
                .find(|line| line.starts_with("error:"))
                .unwrap_or("a pattern is wrong"),
            reason => reason,
        };
    Error::input(format!("{what}: {reason}"))
}
