//! The cases that `make_media.py` recorded, and the edited checkpoints that they are for.

use std::fs;
use std::path::PathBuf;

use base64::Engine;
use serde_json::Value;
use tempfile::TempDir;

use super::{copy_of, fixtures, read_json};

pub fn media(name: &str) -> PathBuf {
    fixtures().join("media").join(name)
}

pub fn in_base64(name: &str) -> String {
    base64::engine::general_purpose::STANDARD.encode(fs::read(media(name)).unwrap())
}

pub fn cases() -> Vec<Value> {
    serde_json::from_value(read_json(media("cases.json"))).unwrap()
}

/// The first case of this checkpoint, and its model.
pub fn case_of(name: &str) -> (Value, TempDir) {
    let case = cases().into_iter().find(|case| case["checkpoint"] == name).unwrap();
    let model = model_for(&case);
    (case, model)
}

pub fn model_for(case: &Value) -> TempDir {
    let model = copy_of(case["checkpoint"].as_str().unwrap());
    for edit in case["edits"].as_array().unwrap() {
        let (path, section) =
            (model.path().join(edit[0].as_str().unwrap()), edit[1].as_str().unwrap());
        let mut content = read_json(&path);
        let edited = if section.is_empty() { &mut content } else { &mut content[section] };
        for (key, value) in edit[2].as_object().unwrap() {
            edited[key] = value.clone();
        }
        fs::write(path, content.to_string()).unwrap();
    }
    if let Some(template) = case["template"].as_str() {
        fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    }
    model
}

/// A folder for the `PATH`, with these shell scripts as its only programs.
pub fn programs(scripts: &[(&str, &str)]) -> TempDir {
    use std::os::unix::fs::PermissionsExt;
    let folder = TempDir::new().unwrap();
    for (name, script) in scripts {
        let path = folder.path().join(name);
        let outer = std::env::var("PATH").unwrap();
        fs::write(
            &path,
            format!("#!/bin/sh\ncd '{}'\nPATH='{outer}'\n{script}\n", folder.path().display()),
        )
        .unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    folder
}
