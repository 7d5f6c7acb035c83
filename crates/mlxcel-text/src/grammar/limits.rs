//! Keeps a schema from taking the compiler's stack, or all of the machine's time.

use std::collections::HashSet;
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use mlxcel_base::{Error, ErrorKind, Result};
use serde_json::{Map, Value};

use crate::json_schema::resolve;

/// The most parts in a request's schemas. A part is an object, or a `true` or `false` that may
/// stand for one.
pub(super) const MAX_PARTS: usize = 20_000;
const MAX_BYTES: usize = 4 << 20;
const MAX_TIME: Duration = Duration::from_secs(5);
/// A limit for one object, since llguidance's time grows with the square of its optional
/// properties.
const MAX_OPTIONAL_PROPERTIES: usize = 2000;
/// How many jobs may run at once in a lane, including those that have timed out but still run.
const MAX_JOBS: usize = 4;
const MAX_LIGHT_BYTES: usize = 16 << 10;
/// llguidance recurses through `$ref`s, so any part may lie within all the others. A stack takes
/// memory only as far as it is used.
const STACK_BYTES_PER_PART: usize = 32 << 10;
const LEAST_STACK_BYTES: usize = 8 << 20;

/// A queue for jobs of one kind. llguidance cannot be interrupted, so jobs that may time out are
/// kept from holding up the others.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Light,
    Heavy,
    Checks,
}

/// Refuses the schemas of a request if they are too large together. Returns the number of their
/// parts, and their lane.
pub(super) fn weigh(schemas: &[&Value]) -> Result<(usize, Lane)> {
    let texts = Vec::from_iter(schemas.iter().map(|schema| schema.to_string()));
    let bytes: usize = texts.iter().map(String::len).sum();
    if bytes > MAX_BYTES {
        return Err(Error::input(format!("the JSON schema has {bytes} bytes; the limit is 4 MiB")));
    }
    let parts: Vec<_> = schemas.iter().map(|schema| parts_of(schema)).collect();
    let count = parts.iter().map(Vec::len).sum();
    if count > MAX_PARTS {
        return Err(Error::input(format!(
            "the JSON schema has {count} parts; the limit is {MAX_PARTS}"
        )));
    }
    for (schema, parts) in schemas.iter().zip(&parts) {
        check_references(schema, parts)?;
    }
    let objects = parts.iter().flatten().filter_map(|part| part.as_object());
    if let Some(most) =
        objects.map(optional_properties).find(|&count| count > MAX_OPTIONAL_PROPERTIES)
    {
        return Err(Error::input(format!(
            "the JSON schema has an object with {most} optional properties; the limit is \
             {MAX_OPTIONAL_PROPERTIES}"
        )));
    }
    let may_multiply = |text: &String| text.contains("\"pattern") || text.contains("\"allOf\"");
    let is_light = bytes <= MAX_LIGHT_BYTES && !texts.iter().any(may_multiply);
    Ok((count, if is_light { Lane::Light } else { Lane::Heavy }))
}

pub(super) fn optional_properties(object: &Map<String, Value>) -> usize {
    let required = object.get("required").and_then(Value::as_array).into_iter().flatten();
    let required: HashSet<&str> = required.filter_map(Value::as_str).collect();
    let names = object.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    names.filter(|name| !required.contains(name.as_str())).count()
}

/// Runs `job` on a thread whose stack suits schemas of so many `parts`. Errors name the `subject`.
pub(super) fn run_within<T: Send + 'static>(
    lane: Lane,
    parts: usize,
    subject: &str,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    /// A semaphore for each lane: a bounded channel that holds a message for each running job.
    static RUNNING: LazyLock<[(flume::Sender<()>, flume::Receiver<()>); 3]> =
        LazyLock::new(|| std::array::from_fn(|_| flume::bounded(MAX_JOBS)));
    struct Turn(Lane);
    impl Drop for Turn {
        fn drop(&mut self) {
            _ = RUNNING[self.0 as usize].1.try_recv();
        }
    }

    let stack_bytes = LEAST_STACK_BYTES + parts * STACK_BYTES_PER_PART;

    let cannot_start = |reason: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Backend, format!("cannot start on {subject} now: {reason}"))
    };
    (RUNNING[lane as usize].0.send_timeout((), 2 * MAX_TIME))
        .map_err(|_| cannot_start(&"others take too long"))?;
    let turn = Turn(lane);
    let (sender, outcome) = flume::bounded(1);
    let work = move || {
        let _turn = turn;
        _ = sender.send(job());
    };
    let builder = thread::Builder::new().name("mlxcel-schema".into()).stack_size(stack_bytes);
    builder.spawn(work).map_err(|error| cannot_start(&error))?;
    outcome.recv_timeout(MAX_TIME).map_err(|_| {
        let seconds = MAX_TIME.as_secs();
        Error::input(format!("{subject} takes more than {seconds} s; simplify it"))
    })?
}

pub(super) fn parts_of(schema: &Value) -> Vec<&Value> {
    let mut parts = Vec::new();
    let mut unvisited = vec![schema];
    while let Some(value) = unvisited.pop() {
        match value {
            Value::Object(fields) => {
                parts.push(value);
                unvisited.extend(fields.values());
            }
            Value::Bool(_) => parts.push(value),
            Value::Array(items) => unvisited.extend(items),
            _ => {}
        }
    }
    parts
}

/// Refuses `$ref`s that lead only to each other.
fn check_references(schema: &Value, parts: &[&Value]) -> Result<()> {
    let mut sound = HashSet::new();
    for &object in parts {
        let mut chain = HashSet::new();
        let mut next = Some(object);
        while let Some(reference) = next.and_then(|object| object["$ref"].as_str())
            && !sound.contains(reference)
        {
            if !chain.insert(reference) {
                return Err(Error::input(format!(
                    "the JSON schema's `$ref` to {reference} leads back to itself, and so describes \
                     no value"
                )));
            }
            next = resolve(reference, schema);
        }
        sound.extend(chain);
    }
    Ok(())
}
