//! Answers the requests of a batch, and prints a record for each sample.

use std::collections::HashSet;
use std::sync::mpsc;

use anyhow::{Result, ensure};
use mlxcel::{Completion, GenerateOptions, Model};
use serde::Serialize;
use serde_json::Value;

use super::request::{self, Line};
use crate::args::PromptStyle;
use crate::files::Requests;
use crate::record::Record;
use crate::{progress, terminal};

/// What ties a record to its request.
#[derive(Serialize)]
struct Origin {
    line: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    custom_id: Option<Value>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Output<'a> {
    Answer {
        #[serde(flatten)]
        origin: &'a Origin,
        sample: usize,
        #[serde(flatten)]
        record: Record<'a>,
    },
    Failure {
        #[serde(flatten)]
        origin: &'a Origin,
        error: String,
    },
}

pub fn run(
    model: &Model,
    requests: Requests,
    style: &PromptStyle,
    defaults: &GenerateOptions,
) -> Result<()> {
    let bar = progress::of_requests(requests.total);
    let (sender, origins) = mpsc::channel();
    let mut warned = HashSet::new();
    let requests = requests.items.map(|(line, value)| {
        // A line that is no valid request may still have an id.
        let field = |name: &str| value.as_ref().ok()?.get(name).cloned();
        let custom_id = field("custom_id");
        _ = sender.send(Origin { line, id: field("id").or(custom_id.clone()), custom_id });
        let Line { request, mut extra_fields, warnings } =
            request::read(value?, model.tokenizer(), style, defaults)?;
        extra_fields.retain(|name| warned.insert(name.clone()));
        if !extra_fields.is_empty() {
            let names = extra_fields.join(", ");
            tracing::warn!("from line {line} on, these extra fields are ignored: {names}");
        }
        for warning in warnings.iter().filter(|&warning| warned.insert(warning.clone())) {
            tracing::warn!("line {line}: {warning}");
        }
        Ok(request)
    });
    let mut count = 0;
    let mut failures = 0;
    for (result, origin) in model.try_generate_batch(requests).zip(&origins) {
        count += 1;
        failures += usize::from(result.is_err());
        print_result(&origin, result)?;
        bar.advance();
    }
    ensure!(failures == 0, "{failures} of {count} requests failed; their records have an `error`");
    Ok(())
}

fn print_result(origin: &Origin, result: Result<Vec<Completion>>) -> Result<()> {
    match result {
        Ok(samples) => {
            for (sample, completion) in samples.iter().enumerate() {
                let record = Record::of(completion);
                terminal::print_json(&Output::Answer { origin, sample, record })?;
            }
            Ok(())
        }
        Err(error) => {
            terminal::print_json(&Output::Failure { origin, error: format!("{error:#}") })
        }
    }
}
