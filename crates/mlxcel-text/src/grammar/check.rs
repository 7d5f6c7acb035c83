//! Checks a finished answer against the keywords that its grammar could not hold it to.

use std::collections::BTreeSet;
use std::sync::Arc;

use jsonschema::error::ValidationErrorKind;
use jsonschema::{Draft, ValidationError, Validator};
use mlxcel_base::{Error, Result};
use serde_json::{Deserializer, Value};

use super::keywords::{loose_in, remove_annotations};
use super::limits::{Lane, parts_of, run_within};
use super::shape::Schema;

/// The drafts to try, since schemas rarely name theirs. Older drafts allow a list as `items`, and
/// booleans as exclusive bounds.
const DRAFTS: [Draft; 3] = [Draft::Draft202012, Draft::Draft201909, Draft::Draft4];

/// The check of a finished answer against the keywords that its grammar could not enforce.
pub struct Check {
    /// The schema as text, which is far smaller than a validator.
    schema: String,
    parts: usize,
    /// The keywords that the grammar could not enforce.
    keywords: BTreeSet<&'static str>,
}

impl Check {
    /// `None` if a grammar enforces all of `schema`.
    pub(super) fn of(schema: &Schema) -> Option<Self> {
        let parts = parts_of(&schema.root);
        let objects = parts.iter().filter_map(|part| part.as_object());
        let keywords = BTreeSet::from_iter(objects.flat_map(loose_in));
        (!keywords.is_empty()).then(|| {
            let mut root = schema.root.clone();
            remove_annotations(&mut root);
            root.as_object_mut().map(|fields| fields.shift_remove("$schema"));
            Self { schema: root.to_string(), parts: parts.len(), keywords }
        })
    }

    pub(super) fn bytes(&self) -> usize {
        self.schema.len()
    }

    /// Validates the JSON that `answer` begins with. This may take seconds.
    pub fn run(self: Arc<Self>, answer: String) -> Result<()> {
        run_within(
            Lane::Checks,
            self.parts,
            "the check of the answer against its schema",
            move || {
                let answer = match Deserializer::from_str(&answer).into_iter::<Value>().next() {
                    Some(Ok(answer)) => answer,
                    Some(Err(error)) if !error.is_eof() => {
                        return Err(Error::input(format!("the answer cannot be checked: {error}")));
                    }
                    // `max_tokens` or a stop string cut the answer short, which the finish reason
                    // tells the caller.
                    _ => return Ok(()),
                };
                self.validator()?.validate(&answer).map_err(|error| {
                    let error = self.cause_of(&error).unwrap_or(&error);
                    Error::input(format!(
                        "the model's answer breaks `{}` at #{} of the JSON schema, which cannot be \
                     enforced while it is written",
                        keyword_of(error),
                        error.schema_path(),
                    ))
                })
            },
        )
    }

    /// Builds a validator, which opens no file and no connection for a `$ref`.
    pub(super) fn validator(&self) -> Result<Validator> {
        let unusable = |reason: &dyn std::fmt::Display| {
            Error::input(format!("an answer cannot be checked against the JSON schema: {reason}"))
        };
        let schema: Value = self.schema.parse().map_err(|error| unusable(&error))?;
        let build = |draft| {
            let options = jsonschema::options().offline().with_draft(draft);
            options.should_validate_formats(true).build(&schema)
        };
        build(DRAFTS[0]).or_else(|error| {
            let older = DRAFTS[1..].iter().find_map(|&draft| build(draft).ok());
            older.ok_or_else(|| {
                unusable(&format!("{} at #{}", error.masked(), error.instance_path()))
            })
        })
    }

    /// The error that names an unenforced keyword. If no alternative fits, the grammar followed one
    /// of them, and only such keywords broke it.
    fn cause_of<'a>(&self, error: &'a ValidationError<'a>) -> Option<&'a ValidationError<'a>> {
        match error.kind() {
            ValidationErrorKind::AnyOf { context }
            | ValidationErrorKind::OneOfNotValid { context } => context.iter().find_map(|errors| {
                let causes = errors.iter().map(|error| self.cause_of(error));
                causes.collect::<Option<Vec<_>>>()?.first().copied()
            }),
            _ => self.keywords.contains(keyword_of(error)).then_some(error),
        }
    }
}

/// The keyword that `error` is about. The validator reports a missing dependency as `required`,
/// which is corrected here.
fn keyword_of<'a>(error: &'a ValidationError) -> &'a str {
    let mut steps = error.schema_path().as_str().split('/');
    let dependent = steps.find(|step| ["dependencies", "dependentRequired"].contains(step));
    dependent.filter(|_| error.kind().keyword() == "required").unwrap_or(error.kind().keyword())
}
