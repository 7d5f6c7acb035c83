//! One file for each kind of network that embeds or reranks, and the choice among them.

mod bert;
mod decoders;
mod embedding_gemma2;
mod modernbert;
mod mpnet;
mod nomic_bert;

use mlxcel_core::layers::Encoder;
use mlxcel_core::{Config, Result, Weights};

use super::dense::Function;
use super::embeddings::Embeddings;
use super::output::Output;

/// Loads the layers from a pooled vector to a score, given the function of the last.
type Classifier = fn(&Config, &Weights, Function) -> Result<Vec<Output>>;

pub(super) struct Family {
    /// Fills in the config's defaults.
    pub with_defaults: fn(&Config) -> Result<Config>,
    /// The longest input that the model has positions for.
    pub context_length: fn(&Config) -> Result<i32>,
    pub load: fn(&Config, &Weights) -> Result<(Embeddings, Encoder)>,
    /// For a `…ForSequenceClassification`. It is loaded before the encoder.
    pub classifier: Option<Classifier>,
    /// Loads a linear layer that the model applies to each token's output.
    pub projection: Option<fn(&Config, &Weights) -> Result<Output>>,
}

const BERT: Family = Family {
    with_defaults: bert::with_defaults,
    context_length: bert::context_length,
    load: bert::load,
    classifier: Some(bert::classifier),
    projection: None,
};

const DECODER: Family = Family {
    with_defaults: decoders::with_defaults,
    context_length: |config| config.length("max_position_embeddings"),
    load: decoders::load,
    classifier: None,
    projection: None,
};

impl Family {
    /// The family of a `model_type` that may retrieve.
    pub fn of(config: &Config) -> Result<Self> {
        Ok(match config.model_type()?.as_str() {
            "gemma3_text" | "qwen3" => DECODER,
            "embedding_gemma2" | "embedding_gemma2_text" => Self {
                with_defaults: embedding_gemma2::with_defaults,
                load: embedding_gemma2::load,
                projection: Some(embedding_gemma2::projection),
                ..DECODER
            },
            "modernbert" => Self {
                with_defaults: modernbert::with_defaults,
                load: modernbert::load,
                classifier: Some(modernbert::classifier),
                ..DECODER
            },
            "mpnet" => Self { with_defaults: mpnet::with_defaults, load: mpnet::load, ..BERT },
            "nomic_bert" => Self {
                with_defaults: nomic_bert::with_defaults,
                context_length: nomic_bert::context_length,
                load: nomic_bert::load,
                classifier: None,
                ..BERT
            },
            _ => BERT,
        })
    }
}
