//! Checking a checkpoint against its recorded `cases.json`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::{Run, copy_of, mlxcel, read_json};

/// Checks the model in `folder` against the cases that lie in `recorded`, with its images.
/// `kernels` is a value of `MLXCEL_KERNELS`, or `compiled` for `mlx` with `MLXCEL_COMPILE=1`.
pub fn check_cases(folder: &Path, recorded: &Path, kernels: &str) {
    for case in read_json(recorded.join("cases.json")).as_array().unwrap() {
        check_case(folder, recorded, case, |generate, _| {
            match kernels {
                "compiled" => generate.env("MLXCEL_KERNELS", "mlx").env("MLXCEL_COMPILE", "1"),
                _ => generate.env("MLXCEL_KERNELS", kernels),
            }
            .json()
        });
    }
}

/// `run` gets the command and the folder of its model, and returns what the command printed.
pub fn check_case(
    folder: &Path,
    recorded: &Path,
    case: &Value,
    run: impl FnOnce(&mut Command, &Path) -> Value,
) {
    let (model, expect) = (copy_of(folder), case["expect"].as_object().unwrap());
    if let Some(config) = case["config"].as_str() {
        fs::rename(model.path().join(config), model.path().join("config.json")).unwrap();
    }
    let count = expect.get("token_ids").map_or(1, |ids| ids.as_array().unwrap().len());
    let logprobs = if expect.contains_key("logprobs") { "--logprobs" } else { "" };
    let arguments =
        case["args"].as_array().unwrap().iter().map(|argument| {
            argument.as_str().unwrap().replace("{model}", recorded.to_str().unwrap())
        });
    let words = format!("generate --dtype f32 --ignore-eos -n {count} {logprobs}");
    let got = run(mlxcel(&words, model.path()).args(arguments), model.path());
    for (key, want) in expect {
        let (got, want) = (got[key].as_array().unwrap(), want.as_array().unwrap());
        let close = |(got, want): (&Value, &Value)| {
            got == want
                || (want.is_f64()
                    && (got.as_f64().unwrap() - want.as_f64().unwrap()).abs()
                        <= case["tolerance"].as_f64().unwrap())
        };
        assert!(
            got.len() == want.len() && got.iter().zip(want).all(close),
            "{recorded:?} {}: {key} is {got:?}, not {want:?}",
            case["args"]
        );
    }
}
