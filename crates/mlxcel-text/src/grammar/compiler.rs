//! Compiles grammars for one vocabulary, and follows them.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use mlxcel_base::{Error, ErrorKind, Result};
use serde_json::Value;

use super::check::Check;
use super::keywords;
use super::limits::{self, Lane, MAX_PARTS};
use super::patterns::whole_match;
use super::reply::reply_grammar;
use super::shape::{AnswerShape, ReplyShape, Schema};
use crate::formats::MarkerTokens;

const JSON_SCHEMA: &str = "the JSON schema";
const PATTERN: &str = "the regular expression";
const UNFOLLOWABLE: &str = "the JSON schema or regular expression cannot be followed";

/// About the memory that llguidance keeps for each byte of a grammar's source, apart from the
/// lexer.
const BYTES_PER_SOURCE_BYTE: usize = 80;
/// Phrases in llguidance's errors that mean one of its limits was reached.
const SIGNS_OF_LIMITS: [&str; 6] =
    ["Current row has", "Too many items", "too many expr", "too many states", "fuel", "too big"];

/// Compiles grammars for one vocabulary.
pub(crate) struct GrammarCompiler(Arc<ParserFactory>);

/// A compiled grammar, and how far one answer has come within it. Clones share the lexer, which is
/// most of the memory.
#[derive(Clone)]
pub struct Grammar {
    matcher: Matcher,
    /// About the grammar's memory before its first token.
    pub bytes: usize,
    /// The check that the finished answer must still pass, if the grammar cannot enforce its whole
    /// schema.
    pub check: Option<Arc<Check>>,
}

impl GrammarCompiler {
    /// `words` has each token's bytes. A special token's bytes begin with llguidance's marker byte.
    pub fn new(words: &[Vec<u8>], end_tokens: &[u32], markers: &MarkerTokens) -> Result<Self> {
        let unusable = |reason: &dyn std::fmt::Display| {
            Error::new(
                ErrorKind::Unsupported,
                format!("this tokenizer cannot follow a JSON schema: {reason}"),
            )
        };
        // A marker's token is made special, so that it cannot pass for text.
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
        // llguidance's limits are raised, since any part of a schema may be among the things that
        // can come next.
        factory.limits_mut().max_items_in_row = 2 * MAX_PARTS;
        factory.limits_mut().step_max_items = 25 * MAX_PARTS;
        // A pattern between tags is intersected with "contains no tag", which takes more lexer
        // fuel.
        factory.limits_mut().step_lexer_fuel *= 10;
        Ok(Self(factory.into()))
    }

    /// Compiles the grammar of a reply that is only JSON.
    pub fn compile_json(&self, mut schema: Schema) -> Result<Grammar> {
        self.compile(weigh([&mut schema])?, JSON_SCHEMA, move || {
            let check = Check::of(&schema);
            keywords::restate(&mut schema)?;
            Ok((format!("start: %json {}", schema.for_llguidance(&schema.root)), check))
        })
    }

    pub fn compile_pattern(&self, pattern: String) -> Result<Grammar> {
        self.compile((0, Lane::Heavy), PATTERN, move || {
            Ok((format!("start: {}", whole_match(&pattern)?), None))
        })
    }

    pub fn compile_reply(&self, mut shape: ReplyShape) -> Result<Grammar> {
        let (parts, lane) = weigh(shape.schemas_mut())?;
        let (subject, lane) = match shape.answer {
            Some(AnswerShape::Pattern(_)) => (PATTERN, Lane::Heavy),
            _ => (JSON_SCHEMA, lane),
        };
        self.compile((parts, lane), subject, move || {
            let check = match &shape.answer {
                Some(AnswerShape::Json(schema)) => Check::of(schema),
                _ => None,
            };
            shape.schemas_mut().try_for_each(keywords::restate)?;
            Ok((reply_grammar(&shape)?, check))
        })
    }

    /// Compiles the Lark source that `write` returns, within the limits on time and stack. Errors
    /// name the `subject`.
    fn compile(
        &self,
        (parts, lane): (usize, Lane),
        subject: &'static str,
        write: impl FnOnce() -> Result<(String, Option<Check>)> + Send + 'static,
    ) -> Result<Grammar> {
        let factory = self.0.clone();
        limits::run_within(lane, parts, &format!("compiling {subject}"), move || {
            let (source, check) = write()?;
            let mut bytes = BYTES_PER_SOURCE_BYTE * source.len();
            let parser = factory.create_parser(TopLevelGrammar::from_lark(source));
            bytes += parser.as_ref().map_or(0, |parser| parser.parser.lexer_stats().num_bytes);
            let mut matcher = Matcher::new(parser);
            matcher
                .compute_mask()
                .map_err(|error| failed(&format!("{subject} cannot be used"), &error))?;
            // A schema that no answer can be checked against is refused before one is written.
            if let Some(check) = &check {
                check.validator()?;
                bytes += check.bytes();
            }
            Ok(Grammar { matcher, bytes, check: check.map(Arc::new) })
        })
    }
}

fn weigh<'a>(schemas: impl IntoIterator<Item = &'a mut Schema>) -> Result<(usize, Lane)> {
    let mut roots = Vec::new();
    for schema in schemas {
        if !matches!(schema.root, Value::Object(_) | Value::Bool(true)) {
            return Err(Error::input(format!("{} must be an object", schema.title)));
        }
        roots.push(&schema.root);
    }
    limits::weigh(&roots)
}

impl Grammar {
    /// For each token, whether it may come next.
    pub fn allowed(&mut self, vocab_size: usize) -> Result<Vec<bool>> {
        let mask =
            self.matcher.compute_mask_or_eos().map_err(|error| failed(UNFOLLOWABLE, &error))?;
        Ok((0..vocab_size).map(|id| id < mask.len() && mask.is_allowed(id as u32)).collect())
    }

    /// Whether the output so far is a whole match.
    pub fn may_end(&mut self) -> Result<bool> {
        self.matcher.is_accepting().map_err(|error| failed(UNFOLLOWABLE, &error))
    }

    /// Takes the next token, and says whether nothing can follow it.
    pub fn accept(&mut self, token: u32) -> Result<bool> {
        self.matcher.consume_token(token).map_err(|error| failed(UNFOLLOWABLE, &error))?;
        Ok(self.matcher.is_stopped())
    }
}

fn failed(what: &str, error: &dyn std::fmt::Display) -> Error {
    let error = error.to_string();
    let first_line = error.lines().next().unwrap_or_default();
    // The start of llguidance's message is a position in the generated grammar, which would mean
    // nothing to the user.
    let reason =
        match first_line.rsplit("failed to compile JSON schema: ").next().unwrap_or(first_line) {
            "NoExtensionBias" => "nothing that this model can write fits it",
            "regex parse error:" => error
                .lines()
                .find(|line| line.starts_with("error:"))
                .unwrap_or("a pattern is wrong"),
            reason if SIGNS_OF_LIMITS.iter().any(|sign| reason.contains(sign)) => {
                "it leaves too many possibilities open at once; give it fewer alternatives, or \
                 simpler patterns"
            }
            reason => reason,
        };
    Error::input(format!("{what}: {reason}"))
}
