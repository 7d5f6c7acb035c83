//! What is left of a batch, given the records of earlier runs.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use mlxcel::GenerateOptions;
use serde_json::Value;

use super::fingerprint::Fingerprint;
use super::output_file::{Records, Written};
use crate::files::{Fields, Requests};

/// A request that is still to be answered.
pub struct Pending {
    pub line: usize,
    pub value: Result<Value>,
    /// Its samples that already have a record.
    pub written: HashSet<usize>,
}

pub struct Remainder {
    pub requests: Box<dyn Iterator<Item = Pending>>,
    /// See [`Requests::total`].
    pub total: Option<usize>,
    /// The requests that earlier runs dealt with, and those of them that failed.
    pub done: usize,
    pub failures: usize,
}

impl Remainder {
    /// Reads the batch as far as `records` go, so that all are checked before anything is added.
    pub fn of(batch: Requests, mut records: Records, defaults: &GenerateOptions) -> Result<Self> {
        let mut items = batch.items;
        let mut gaps = Vec::new();
        let mut done = 0;
        let mut failures = 0;
        while let Some(&next) = records.keys().next() {
            let item = items.next().filter(|(line, _)| *line <= next);
            let (line, value) = item.with_context(|| {
                format!("it has a record for line {next}, where the batch has no request")
            })?;
            let request = value.as_ref().ok();
            let own = records.remove(&line).unwrap_or_default();
            let written = check(&own, request, defaults)
                .with_context(|| format!("its record for line {line}"))?;
            let has_failed = own.iter().any(|record| record.sample.is_none());
            if has_failed || !own.is_empty() && written.len() == samples_of(request) {
                done += 1;
                failures += usize::from(has_failed);
            } else {
                gaps.push(Pending { line, value, written });
            }
        }
        let rest = items.map(|(line, value)| Pending { line, value, written: HashSet::new() });
        Ok(Self {
            requests: Box::new(gaps.into_iter().chain(rest)),
            total: batch.total.map(|total| total.saturating_sub(done)),
            done,
            failures,
        })
    }
}

/// Checks that `records` answer `request`, and returns their samples.
fn check(
    records: &[Written],
    request: Option<&Value>,
    defaults: &GenerateOptions,
) -> Result<HashSet<usize>> {
    let fingerprint = Fingerprint::new(request, defaults);
    let id = request.and_then(id_of).filter(|id| !id.is_null());
    let count = samples_of(request);
    let mut samples = HashSet::new();
    for record in records {
        match &record.fingerprint {
            Some(recorded) => fingerprint.check(recorded)?,
            None => ensure!(record.id.as_ref() == id, "it has another id than the batch has there"),
        }
        if let Some(sample) = record.sample {
            ensure!(sample < count, "it is of sample {sample}, but the request's `n` is {count}");
            ensure!(samples.insert(sample), "sample {sample} is there twice");
        }
    }
    Ok(samples)
}

/// What a request's records have as their `id`.
pub fn id_of(request: &Value) -> Option<&Value> {
    request.get("id").or(request.get("custom_id"))
}

/// A request's `n`, without the cost of reading its prompt and images.
fn samples_of(request: Option<&Value>) -> usize {
    let given = request.and_then(|request| request["body"].get("n").or(request.get("n")));
    let mut fields = Fields::new(given.map(|n| ("n".into(), n.clone())).into_iter().collect());
    fields.take(&["n"]).ok().flatten().unwrap_or(1)
}
