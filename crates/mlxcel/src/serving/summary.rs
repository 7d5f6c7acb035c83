//! What a server says of a model that need not be loaded.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::load::{Checkpoint, WeightSummary, dtype_name};

/// A model's family and size, from its config.
#[derive(Clone, Debug)]
pub struct Summary {
    /// The family.
    pub model_type: String,
    /// The number of weights.
    pub parameters: u64,
    /// The memory that all the weights would take.
    pub weight_bytes: u64,
    /// How the weights are quantised, or else their type.
    pub precision: String,
    /// The length of an embedding model's vectors.
    pub dimensions: Option<usize>,
    /// When `config.json` was written.
    pub modified: SystemTime,
    /// 64 hexadecimal digits that change with the model's folder and with that time.
    pub digest: String,
}

impl Summary {
    pub(super) fn new(checkpoint: &Checkpoint, weights: &WeightSummary) -> Self {
        let config = checkpoint.folder.join("config.json");
        let modified = config.metadata().and_then(|file| file.modified()).unwrap_or(UNIX_EPOCH);
        let stored_type = || {
            let stated = |name| checkpoint.config.raw(name)?.as_str();
            let name = stated("dtype").or_else(|| stated("torch_dtype"));
            name.unwrap_or(dtype_name(weights.dtype)).to_owned()
        };
        Self {
            model_type: checkpoint.config.model_type().unwrap_or_default(),
            parameters: weights.parameters,
            weight_bytes: weights.bytes,
            precision: weights.quantization.clone().unwrap_or_else(stored_type),
            dimensions: None,
            modified,
            digest: blake3::hash(format!("{config:?} {modified:?}").as_bytes()).to_string(),
        }
    }
}

/// What a language model's tokenizer and template provide for.
#[derive(Clone, Debug)]
pub struct Abilities {
    /// The source of its chat template, if it has one.
    pub template: Option<String>,
    /// Whether the template shows reasoning, or has a switch for it.
    pub reasons: bool,
    /// Whether it has the tokens for filling in the middle.
    pub fills_gaps: bool,
}
