//! Compares filters, tests, operators and methods with Python's Jinja, on generated input.

use std::process::Command;

use serde_json::{Map, Value};

use super::render;

#[test]
#[ignore = "needs MLXCEL_PYTHON with transformers"]
fn expressions_render_as_in_transformers() {
    let python = std::env::var_os("MLXCEL_PYTHON").expect("MLXCEL_PYTHON is not set");
    let script = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../tests/end_to_end/support/python/jinja_cases.py"
    );
    let output = Command::new(python).arg(script).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let cases: Vec<(String, Map<String, Value>, String)> =
        serde_json::from_slice(&output.stdout).unwrap();
    assert!(cases.len() > 10_000);

    // Only the shortest failure of each expression is reported.
    let mut failures = Vec::new();
    for cases in cases.chunk_by(|a, b| a.0 == b.0) {
        let check = |(source, variables, expected): &(String, Map<String, Value>, String)| {
            let got = render(source, variables.clone()).unwrap_or_else(|error| error.to_string());
            let variables = Value::from(variables.clone());
            (got != *expected).then(|| format!("{source} {variables}: {got:?}, not {expected:?}"))
        };
        failures.extend(cases.iter().filter_map(check).min_by_key(String::len));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
