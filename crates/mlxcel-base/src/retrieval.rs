//! The layout of embedding and reranking models, as sentence-transformers saves them.
//!
//! Their `modules.json` lists the steps from a text to its embedding, each with a folder.

use std::path::{Component, Path};
use std::sync::Arc;

use serde_json::Value;

use crate::{Error, Result, read_text};

/// The file that lists a model's modules.
pub const MODULES_FILE: &str = "modules.json";

/// The families that `mlxcel-models` loads for retrieval: those that cannot generate, and two that can.
const ENCODER_TYPES: [&str; 9] = [
    "bert",
    "camembert",
    "embedding_gemma2",
    "embedding_gemma2_text",
    "modernbert",
    "mpnet",
    "nomic_bert",
    "roberta",
    "xlm-roberta",
];
const DECODER_TYPES: [&str; 2] = ["gemma3_text", "qwen3"];

/// One entry of `modules.json`.
pub struct Module {
    /// The module's class. A class of sentence-transformers loses its package, which changes
    /// between versions. Any other keeps its whole name.
    pub class: String,
    /// The module's folder, within the model's.
    pub path: String,
}

/// The tokens of one text, or of a query and a document together. It is never empty.
#[derive(Clone, Debug, Default)]
pub struct Text {
    /// The tokens before `ids` that the request's other texts have too. A causal model reads them once.
    pub prefix: Option<Arc<[u32]>>,
    /// The token ids.
    pub ids: Vec<u32>,
    /// The segment of each token. If this is empty, all are in the first.
    pub type_ids: Vec<u32>,
    /// How many of the first tokens belong to the prompt.
    pub prompt_tokens: usize,
}

impl Text {
    /// The number of tokens, with those of the prefix.
    pub fn token_count(&self) -> usize {
        self.prefix.as_ref().map_or(0, |prefix| prefix.len()) + self.ids.len()
    }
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
        let short_name =
            class.strip_prefix("sentence_transformers.").and_then(|name| name.rsplit('.').next());
        Ok(Module {
            class: short_name.unwrap_or(class).into(),
            path: path.trim_end_matches('/').into(),
        })
    };
    entries.iter().map(module).collect::<Result<_>>().map(Some)
}

/// Whether this family is encoder-only, and so cannot generate.
pub fn is_encoder(model_type: &str) -> bool {
    ENCODER_TYPES.contains(&model_type)
}

/// Whether a model of this family can be an embedding or reranking model.
pub fn may_retrieve(model_type: &str) -> bool {
    model_types().any(|known| known == model_type)
}

/// Every `model_type` that an embedding or reranking model can have.
pub fn model_types() -> impl Iterator<Item = &'static str> {
    ENCODER_TYPES.into_iter().chain(DECODER_TYPES)
}

/// Whether this family's models all have the same modules, so that nothing is lost with their folders.
pub fn has_usual_modules(model_type: &str) -> bool {
    DECODER_TYPES.contains(&model_type) || model_type == "embedding_gemma2"
}
