//! Keeps a schema from taking the compiler's stack, or all of the machine's time.

use std::collections::HashSet;
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use mlxcel_core::{Error, ErrorKind, Result};
use serde_json::Value;

/// A part is an object, or the `true` or `false` that may stand for one.
const MAX_PARTS: usize = 20_000;
const MAX_BYTES: usize = 4 << 20;
const MAX_TIME: Duration = Duration::from_secs(5);
/// Compilers that may run at once in the process, those that have run out of time included.
const MAX_COMPILERS: usize = 4;
/// llguidance recurses through `$ref`s, so any part may lie within all the others. A stack takes
/// memory only as far as it is used.
const STACK_BYTES_PER_PART: usize = 32 << 10;
const LEAST_STACK_BYTES: usize = 8 << 20;

/// Refuses the schemas of a request if they are too large together.
pub(super) fn count_parts(schemas: &[&Value]) -> Result<usize> {
    let bytes: usize = schemas.iter().map(|schema| schema.to_string().len()).sum();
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
    Ok(count)
}

/// Runs `compile` on a thread whose stack suits schemas of so many `parts`. Errors name the `subject`.
pub(super) fn compile_within<T: Send + 'static>(
    parts: usize,
    subject: &str,
    compile: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    /// Holds a message for each compiler that runs.
    static RUNNING: LazyLock<(flume::Sender<()>, flume::Receiver<()>)> =
        LazyLock::new(|| flume::bounded(MAX_COMPILERS));
    struct Turn;
    impl Drop for Turn {
        fn drop(&mut self) {
            _ = RUNNING.1.try_recv();
        }
    }

    let stack_bytes = LEAST_STACK_BYTES + parts * STACK_BYTES_PER_PART;

    let cannot_start = |reason: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Backend, format!("cannot compile {subject} now: {reason}"))
    };
    (RUNNING.0.send_timeout((), 2 * MAX_TIME))
        .map_err(|_| cannot_start(&"others take too long"))?;
    let turn = Turn;
    let (sender, outcome) = flume::bounded(1);
    let work = move || {
        let _turn = turn;
        _ = sender.send(compile());
    };
    let builder = thread::Builder::new().name("mlxcel-schema".into()).stack_size(stack_bytes);
    builder.spawn(work).map_err(|error| cannot_start(&error))?;
    outcome.recv_timeout(MAX_TIME).map_err(|_| {
        let seconds = MAX_TIME.as_secs();
        Error::input(format!("{subject} does not compile within {seconds} s; simplify it"))
    })?
}

fn parts_of(schema: &Value) -> Vec<&Value> {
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
            next = reference.strip_prefix('#').and_then(|pointer| schema.pointer(pointer));
        }
        sound.extend(chain);
    }
    Ok(())
}
