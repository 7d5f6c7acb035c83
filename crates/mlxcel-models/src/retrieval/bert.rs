//! BERT and RoBERTa. XLM-RoBERTa and CamemBERT are RoBERTa with other vocabularies.

use mlx_rs::Array;
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::layers::{
    AttentionSpec, Embedding, Encoder, EncoderAttention, EncoderBlock, EncoderPattern, Mlp,
    MlpSpec, NO_LORA, Norm, NormPlacement,
};
use mlxcel_core::{Config, Error, Result, Weights};
use serde_json::json;

use super::Text;
use super::dense::{Dense, Function};

const LAYER_NAMES: [(&str, &str); 6] = [
    ("q_proj", "attention.self.query"),
    ("k_proj", "attention.self.key"),
    ("v_proj", "attention.self.value"),
    ("o_proj", "attention.output.dense"),
    ("up_proj", "intermediate.dense"),
    ("down_proj", "output.dense"),
];

/// The layer norm of the sum of the word, position and token type embeddings.
pub(super) struct BertEmbeddings {
    words: Embedding,
    positions: Array,
    segments: Array,
    norm: Norm,
    /// RoBERTa's padding id. Positions start just after it, and a padding token takes none.
    padding: Option<u32>,
}

impl BertEmbeddings {
    pub fn forward(&self, ids: &Array, texts: &[Text]) -> Result<Array> {
        let mut positions = Vec::new();
        let mut segments = Vec::new();
        for text in texts {
            let mut next = self.padding.map_or(0, |padding| padding + 1);
            for &id in &text.ids {
                let is_padding = Some(id) == self.padding;
                positions.push(if is_padding { id } else { next });
                next += u32::from(!is_padding);
            }
            segments.extend(&text.type_ids);
            segments.resize(positions.len(), 0);
        }
        if segments.iter().any(|&segment| segment >= self.segments.dim(0) as u32) {
            return Err(Error::model("the tokenizer marks a segment beyond `type_vocab_size`"));
        }
        let sum = (self.words.forward(ids, NO_LORA)?)
            .add(self.segments.take_axis(token_row(&segments), 0)?)?
            .add(self.positions.take_axis(token_row(&positions), 0)?)?;
        self.norm.forward(&sum)
    }
}

pub(super) fn with_defaults(config: &Config) -> Result<Config> {
    let is_bert = config.model_type()? == "bert";
    // Old configs name no dtype and have `f32` weights, which the memory estimate needs to know.
    Ok(config.clone().with_alias("dtype", "torch_dtype").with_defaults(json!({
        "dtype": "float32",
        "vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072, "hidden_act": "gelu",
        "num_hidden_layers": 12, "num_attention_heads": 12, "max_position_embeddings": 512,
        "type_vocab_size": 2, "layer_norm_eps": 1e-12, "pad_token_id": i32::from(!is_bert),
    })))
}

/// The longest input that the position embeddings cover.
pub(super) fn context_length(config: &Config) -> Result<i32> {
    let positions = config.size("max_position_embeddings")?;
    let unused = padding(config)?.map_or(0, |padding| padding as i32 + 1);
    if positions <= unused {
        return Err(config.invalid("pad_token_id", "leaves no position for a token"));
    }
    Ok(positions - unused)
}

pub(super) fn load(config: &Config, weights: &Weights) -> Result<(BertEmbeddings, Encoder)> {
    config.only("position_embedding_type", "absolute")?;
    config.only("is_decoder", false)?;
    // The pretraining heads are not used.
    for head in ["cls", "lm_head"] {
        weights.ignore(head);
    }
    let weights = body(weights);
    weights.ignore("pooler");
    let spec = AttentionSpec::read(config)?.with_bias(true);
    let mlp = MlpSpec { gated: false, bias: true, ..MlpSpec::read(config, "hidden_act")? };
    let epsilon = config.positive("layer_norm_eps")?;
    let norm = |module: Weights| {
        let mut weights = module.at("LayerNorm");
        if weights.has("gamma") {
            weights = weights.renamed(&[("weight", "gamma"), ("bias", "beta")]);
        }
        Norm::layer(&weights, spec.width, epsilon, true)
    };

    let mut blocks = Vec::new();
    for index in 0..config.count("num_hidden_layers")? {
        let layer = weights.at("encoder.layer").at(index).renamed(&LAYER_NAMES);
        let norms = [norm(layer.at("attention.output"))?, norm(layer.at("output"))?];
        blocks.push(EncoderBlock {
            attention: EncoderAttention::load(&spec, EncoderPattern::Bidirectional, &layer)?,
            mlp: Mlp::load(&mlp, &layer)?,
            norms: NormPlacement::AfterSum(norms),
        });
    }
    let tables = weights.at("embeddings");
    let table = |name: &str, rows: &str| tables.at(name).table(&[config.size(rows)?, spec.width]);
    let embeddings = BertEmbeddings {
        words: Embedding::load(config, &tables.at("word_embeddings"))?,
        positions: table("position_embeddings", "max_position_embeddings")?,
        segments: table("token_type_embeddings", "type_vocab_size")?,
        norm: norm(tables.clone())?,
        padding: padding(config)?,
    };
    Ok((embeddings, Encoder::new(blocks, None, &mlp, &weights)))
}

/// The two linear layers from the first token's hidden state to a score. Load them before the
/// encoder, since [`body`] looks for the word embeddings among the tensors not yet loaded.
pub(super) fn classifier(config: &Config, weights: &Weights, last: Function) -> Result<[Dense; 2]> {
    let (hidden, output) = match padding(config)? {
        None => (body(weights).at("pooler.dense"), weights.at("classifier")),
        Some(_) => (weights.at("classifier.dense"), weights.at("classifier.out_proj")),
    };
    let width = config.size("hidden_size")?;
    Ok([
        Dense::load(&hidden, [width, width], true, Function::Tanh)?,
        Dense::load(&output, [width, 1], true, last)?,
    ])
}

/// The encoder's weights. A checkpoint with a head keeps them under `bert.` or `roberta.`.
fn body(weights: &Weights) -> Weights {
    let mut named = ["bert", "roberta"].map(|name| weights.at(name)).into_iter();
    named.find(|body| body.has("embeddings.word_embeddings.weight")).unwrap_or(weights.clone())
}

fn padding(config: &Config) -> Result<Option<u32>> {
    Ok(match config.model_type()?.as_str() {
        "bert" => None,
        _ => Some(config.index("pad_token_id")? as u32),
    })
}
