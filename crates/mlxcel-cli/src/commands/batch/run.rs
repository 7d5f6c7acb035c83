//! Answers the requests of a batch, and writes a record for each sample.

use std::collections::HashSet;
use std::path::Path;
use std::sync::mpsc;

use anyhow::{Context, Result, bail, ensure};
use mlxcel::tools::ModelDigest;
use mlxcel::{Completion, GenerateOptions, Model};
use serde::Serialize;
use serde_json::value::RawValue;

use super::fingerprint::{FlagDigests, shorten};
use super::output_file::{OutputFile, Records};
use super::request::{self, Line};
use super::resume::{Pending, Remainder, ids_of};
use crate::args::{PromptStyle, is_host_failure};
use crate::cut_off::{CutOff, ExpectedEnd};
use crate::files::Requests;
use crate::record::Record;
use crate::terminal::{self, progress};

/// What ties a record to its request.
#[derive(Serialize)]
struct Origin {
    line: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    custom_id: Option<Box<RawValue>>,
    fingerprint: String,
    /// The samples that an earlier run has written.
    #[serde(skip)]
    written: HashSet<usize>,
    #[serde(skip)]
    has_failed: bool,
    #[serde(skip)]
    expected: ExpectedEnd,
}

/// An answer or an error.
#[derive(Serialize)]
struct Output<'a> {
    #[serde(flatten)]
    origin: &'a Origin,
    #[serde(skip_serializing_if = "Option::is_none")]
    sample: Option<usize>,
    #[serde(flatten)]
    record: Option<Record<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    /// Why an answer lacks the form that it was to have.
    #[serde(skip_serializing_if = "Option::is_none")]
    incomplete: Option<String>,
}

/// The requests that are to be answered, and where their records go.
pub struct Batch {
    remainder: Remainder,
    flags: FlagDigests,
    /// `None` for stdout.
    file: Option<OutputFile>,
}

impl Batch {
    /// Needs no model, so that a mistake shows before one is loaded.
    pub fn open(
        input: &Path,
        output: Option<&Path>,
        resumes: bool,
        flags: FlagDigests,
    ) -> Result<Self> {
        let requests = Requests::open(input)?;
        let Some(path) = output else {
            let remainder = Remainder::of(requests, Records::new(), &flags)?;
            return Ok(Self { remainder, flags, file: None });
        };
        let (file, records) = OutputFile::open(path, resumes)?;
        let remainder = Remainder::of(requests, records, &flags)
            .with_context(|| format!("cannot resume {}", path.display()))?;
        Ok(Self { remainder, flags, file: Some(file) })
    }

    pub fn run(
        self,
        model: &Model,
        digest: &ModelDigest,
        style: &PromptStyle,
        defaults: &GenerateOptions,
    ) -> Result<()> {
        let Self { remainder, flags, mut file } = self;
        for (recorded, line) in &remainder.models {
            if *recorded != shorten(progress::during("comparing the model", || digest.wait())?) {
                bail!(
                    "cannot resume: the record for line {line} was made with another model or \
                     adapter, or with another --dtype, --kv-bits, --context-length, \
                     --max-image-tiles or MLXCEL_KERNELS, or by a release that computes this model \
                     otherwise"
                );
            }
        }
        file.as_mut().map(OutputFile::drop_unfinished_record).transpose()?;

        let bar = progress::of_requests(remainder.total);
        let (sender, origins) = mpsc::channel();
        let mut warned = HashSet::new();
        let requests = remainder.requests.map(|Pending { line, json, written, has_failed }| {
            // A line that is no valid request may still have an id.
            let [id, custom_id] = ids_of(json.as_deref().ok());
            let fingerprint = flags.begin_fingerprint(json.as_deref().ok());
            let read =
                json.and_then(|json| request::read(&json, model.tokenizer(), style, defaults));
            let expected = read.as_ref().map(|read| ExpectedEnd::of(&read.request.options));
            let expected = expected.unwrap_or_default();
            _ = sender.send(Origin {
                line,
                id,
                custom_id,
                fingerprint,
                written,
                has_failed,
                expected,
            });
            read.map(|read| warn_once(read, line, &mut warned))
        });
        let mut count = remainder.done;
        let mut failures = remainder.failures;
        let mut cuts = 0;
        for (result, mut origin) in model.try_generate_batch(requests).zip(&origins) {
            // A host's failure is not the request's fault. It gets no record, so `--resume` tries again.
            if result.as_ref().is_err_and(is_host_failure) {
                return result.map(drop);
            }
            origin.fingerprint.extend([".", &shorten(digest.wait()?)]);
            let mut has_failed = origin.has_failed;
            for (output, is_cut) in outputs_of(&origin, &result, model) {
                has_failed |= output.error.is_some() || output.incomplete.is_some();
                cuts += usize::from(is_cut);
                match &mut file {
                    Some(file) => file.append(serde_json::to_string(&output)?)?,
                    None => terminal::print_json(&output)?,
                }
            }
            count += 1;
            failures += usize::from(has_failed);
            bar.advance();
        }
        file.map(OutputFile::close).transpose()?;
        if cuts > 0 {
            terminal::note(format_args!(
                "results that were cut short, most often at the token limit: {cuts}"
            ));
        }
        ensure!(
            failures == 0,
            "{failures} of {count} requests failed; their records have `error` or `incomplete`"
        );
        Ok(())
    }
}

/// Logs a line's warnings, except those that are in `warned` already, and returns its request.
fn warn_once(read: Line, line: usize, warned: &mut HashSet<String>) -> mlxcel::BatchRequest {
    let Line { request, mut extra_fields, warnings } = read;
    extra_fields.retain(|name| warned.insert(name.clone()));
    if !extra_fields.is_empty() {
        let names = extra_fields.join(", ");
        tracing::warn!("from line {line} on, these extra fields are ignored: {names}");
    }
    for warning in warnings.iter().filter(|&warning| warned.insert(warning.clone())) {
        tracing::warn!("line {line}: {warning}");
    }
    request
}

/// The records that a request still lacks, each with whether its answer was cut.
fn outputs_of<'a>(
    origin: &'a Origin,
    result: &'a Result<Vec<Completion>>,
    model: &Model,
) -> Vec<(Output<'a>, bool)> {
    let answer = |(sample, completion)| {
        let cut = CutOff::of(completion, origin.expected, model);
        let incomplete = cut.filter(CutOff::is_failure).map(|cut| cut.to_string());
        let record = Some(Record::of(completion));
        (Output { origin, sample: Some(sample), record, error: None, incomplete }, cut.is_some())
    };
    match result {
        Ok(samples) => {
            let samples = samples.iter().enumerate();
            samples.filter(|(sample, _)| !origin.written.contains(sample)).map(answer).collect()
        }
        Err(error) => {
            let error = Some(format!("{error:#}"));
            vec![(Output { origin, sample: None, record: None, error, incomplete: None }, false)]
        }
    }
}
