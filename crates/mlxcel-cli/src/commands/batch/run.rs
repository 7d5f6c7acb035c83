//! Answers the requests of a batch, and writes a record for each sample.

use std::collections::HashSet;
use std::path::Path;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use mlxcel::{Completion, GenerateOptions, Model};
use serde::Serialize;
use serde_json::Value;

use super::fingerprint::Fingerprint;
use super::output_file::{OutputFile, Records};
use super::request::{self, Line};
use super::resume::{Pending, Remainder, id_of};
use crate::args::{PromptStyle, is_host_failure};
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
    #[serde(skip_serializing_if = "Option::is_none")]
    fingerprint: Option<String>,
    /// The samples that an earlier run has written.
    #[serde(skip)]
    written: HashSet<usize>,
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

/// The requests that are to be answered, and where their records go.
pub struct Batch {
    remainder: Remainder,
    /// `None` for stdout.
    file: Option<OutputFile>,
}

impl Batch {
    /// Needs no model, so that a mistake shows before one is loaded.
    pub fn open(
        input: &Path,
        output: Option<&Path>,
        resumes: bool,
        defaults: &GenerateOptions,
    ) -> Result<Self> {
        let requests = Requests::open(input)?;
        let Some(path) = output else {
            let remainder = Remainder::of(requests, Records::new(), defaults)?;
            return Ok(Self { remainder, file: None });
        };
        let (mut file, records) = OutputFile::open(path, resumes)?;
        let remainder = Remainder::of(requests, records, defaults)
            .with_context(|| format!("cannot resume {}", path.display()))?;
        file.drop_unfinished_record()?;
        Ok(Self { remainder, file: Some(file) })
    }

    pub fn run(self, model: &Model, style: &PromptStyle, defaults: &GenerateOptions) -> Result<()> {
        let Self { remainder, mut file } = self;
        let bar = progress::of_requests(remainder.total);
        let (sender, origins) = mpsc::channel();
        let mut warned = HashSet::new();
        let has_file = file.is_some();
        let requests = remainder.requests.map(|Pending { line, value, written }| {
            // A line that is no valid request may still have an id.
            let json = value.as_ref().ok();
            _ = sender.send(Origin {
                line,
                id: json.and_then(id_of).cloned(),
                custom_id: json.and_then(|json| json.get("custom_id")).cloned(),
                fingerprint: has_file.then(|| Fingerprint::new(json, defaults).to_string()),
                written,
            });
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
        let mut count = remainder.done;
        let mut failures = remainder.failures;
        for (result, origin) in model.try_generate_batch(requests).zip(&origins) {
            // It is no fault of the request's, so it gets no record, and `--resume` tries it again.
            if result.as_ref().is_err_and(is_host_failure) {
                return result.map(drop);
            }
            count += 1;
            failures += usize::from(result.is_err());
            write_result(&mut file, &origin, result)?;
            bar.advance();
        }
        file.map(OutputFile::close).transpose()?;
        ensure!(
            failures == 0,
            "{failures} of {count} requests failed; their records have an `error`"
        );
        Ok(())
    }
}

fn write_result(
    file: &mut Option<OutputFile>,
    origin: &Origin,
    result: Result<Vec<Completion>>,
) -> Result<()> {
    let mut write = |output: Output<'_>| match file {
        Some(file) => file.append(serde_json::to_string(&output)?),
        None => terminal::print_json(&output),
    };
    match result {
        Ok(samples) => {
            for (sample, completion) in samples.iter().enumerate() {
                if !origin.written.contains(&sample) {
                    write(Output::Answer { origin, sample, record: Record::of(completion) })?;
                }
            }
            Ok(())
        }
        Err(error) => write(Output::Failure { origin, error: format!("{error:#}") }),
    }
}
