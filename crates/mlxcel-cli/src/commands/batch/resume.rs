//! What is left of a batch, given the records of earlier runs.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};
use mlxcel_server::request::Fields;
use serde_json::Value;
use serde_json::value::RawValue;

use super::fingerprint::{FlagDigests, is_same_json};
use super::output_file::{EarlierRecord, Records};
use super::request::fields_of;
use crate::files::Requests;

/// A request that is still to be answered.
pub struct Pending {
    pub line: usize,
    pub json: Result<Box<RawValue>>,
    /// Its samples that already have a record.
    pub written: HashSet<usize>,
    /// Whether one of those records is `incomplete`.
    pub has_failed: bool,
}

pub struct Remainder {
    pub requests: Box<dyn Iterator<Item = Pending>>,
    /// See [`Requests::total`].
    pub total: Option<usize>,
    /// How many requests earlier runs finished.
    pub done: usize,
    /// How many of the finished requests failed.
    pub failures: usize,
    /// The digest of each model that made a record, with the first such request's line.
    pub models: BTreeMap<String, usize>,
}

impl Remainder {
    /// Reads the batch as far as `records` go, so that all are checked before anything is added.
    pub fn of(batch: Requests, mut records: Records, flags: &FlagDigests) -> Result<Self> {
        let mut items = batch.items;
        let mut gaps = Vec::new();
        let mut done = 0;
        let mut failures = 0;
        let mut models = BTreeMap::new();
        while let Some(&next) = records.keys().next() {
            let item = items.next().filter(|(line, _)| *line <= next);
            let (line, json) = item.with_context(|| {
                format!("it has a record for line {next}, where the batch has no request")
            })?;
            let request = json.as_deref().ok();
            let earlier = records.remove(&line).unwrap_or_default();
            let written = check(&earlier, request, flags, &mut models)
                .with_context(|| format!("its record for line {line}"))?;
            let has_failed = earlier.iter().any(|record| record.incomplete.is_some());
            let was_refused = earlier.iter().any(|record| record.sample.is_none());
            if was_refused || !earlier.is_empty() && written.len() == samples_of(request) {
                done += 1;
                failures += usize::from(has_failed || was_refused);
            } else {
                gaps.push(Pending { line, json, written, has_failed });
            }
        }
        let new = |(line, json)| Pending { line, json, written: HashSet::new(), has_failed: false };
        Ok(Self {
            requests: Box::new(gaps.into_iter().chain(items.map(new))),
            total: batch.total.map(|total| total.saturating_sub(done)),
            done,
            failures,
            models,
        })
    }
}

/// Checks that `records` answer `request`, notes their `models`, and returns their samples.
fn check(
    records: &[EarlierRecord],
    request: Option<&RawValue>,
    flags: &FlagDigests,
    models: &mut BTreeMap<String, usize>,
) -> Result<HashSet<usize>> {
    let count = samples_of(request);
    let mut samples = HashSet::new();
    let mut checked = None;
    for record in records {
        match &record.fingerprint {
            Some(recorded) if checked == Some(recorded) => {}
            Some(recorded) => {
                if let Some(model) = flags.check(recorded, request)? {
                    models.entry(model.into()).or_insert(record.line);
                }
                checked = Some(recorded);
            }
            None => {
                ensure!(has_id_of(record, request), "it has another id than the batch has there")
            }
        }
        if let Some(sample) = record.sample {
            ensure!(sample < count, "it is of sample {sample}, but the request's `n` is {count}");
            ensure!(samples.insert(sample), "sample {sample} is there twice");
        }
    }
    Ok(samples)
}

/// The `id` and the `custom_id` of a request's records, as the request spells them.
pub fn ids_of(request: Option<&RawValue>) -> [Option<Box<RawValue>>; 2] {
    let fields = request.and_then(|json| Fields::lenient(json.get()).ok());
    // A record is one line. JSON has line breaks only between its tokens.
    let id =
        |name| RawValue::from_string(fields.as_ref()?.peek(name)?.replace(['\n', '\r'], "")).ok();
    [id("id").or_else(|| id("custom_id")), id("custom_id")]
}

fn has_id_of(record: &EarlierRecord, request: Option<&RawValue>) -> bool {
    let [id, _] = ids_of(request);
    let [recorded, id] = [&record.id, &id].map(|id| id.as_deref().map_or("null", RawValue::get));
    // The release that wrote no fingerprint rounded a long number.
    let rounded = serde_json::from_str::<Value>(id).map(|id| id.to_string());
    is_same_json(recorded, id) || rounded.is_ok_and(|rounded| rounded == recorded)
}

/// A request's `n`, without the cost of reading its prompt and images.
fn samples_of(request: Option<&RawValue>) -> usize {
    request.and_then(|line| fields_of(line).ok()?.take("n").ok()?).unwrap_or(1)
}
