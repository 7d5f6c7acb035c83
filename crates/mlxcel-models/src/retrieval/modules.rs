//! `modules.json`: the steps from a text to its embedding, each with a folder.

use std::path::{Component, Path};

use mlxcel_base::read_text;
use mlxcel_core::{Error, Result};
use serde_json::Value;

/// The file in which sentence-transformers lists a model's modules.
pub const MODULES_FILE: &str = "modules.json";

/// One entry of `modules.json`.
pub struct Module {
    /// The class of sentence-transformers without its package, which changes between versions.
    /// Any other class keeps its whole name.
    pub class: String,
    /// The module's folder, relative to the model's.
    pub path: String,
}

/// The modules of the model in `folder`, or `None` if it has no `modules.json`.
pub fn list_modules(folder: &Path) -> Result<Option<Vec<Module>>> {
    let file = folder.join(MODULES_FILE);
    if !file.exists() {
        return Ok(None);
    }
    let damaged = |cause: &str| Error::model(format!("{} is damaged: {cause}", file.display()));
    let entries: Vec<Value> =
        serde_json::from_str(&read_text(&file)?).map_err(|error| damaged(&error.to_string()))?;
    let module = |entry: &Value| {
        let (Some(class), Some(path)) = (entry["type"].as_str(), entry["path"].as_str()) else {
            return Err(damaged("each module needs a `type` and a `path`"));
        };
        if !Path::new(path).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(damaged(&format!("the path `{path}` is not within the model's folder")));
        }
        let short =
            class.strip_prefix("sentence_transformers.").and_then(|path| path.rsplit('.').next());
        Ok(Module { class: short.unwrap_or(class).into(), path: path.trim_end_matches('/').into() })
    };
    entries.iter().map(module).collect::<Result<_>>().map(Some)
}
