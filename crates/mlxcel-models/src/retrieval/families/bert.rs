//! BERT and RoBERTa. XLM-RoBERTa and CamemBERT are RoBERTa with other vocabularies.

use mlxcel_core::layers::{
    AttentionSpec, Embedding, Encoder, EncoderAttention, EncoderBlock, EncoderPattern, Mlp,
    MlpSpec, Norm, NormPlacement,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use crate::retrieval::dense::{Dense, Function};
use crate::retrieval::embeddings::Embeddings;
use crate::retrieval::output::Output;

const LAYER_NAMES: [(&str, &str); 7] = [
    ("attention_norm", "attention.output.LayerNorm"),
    ("q_proj", "attention.self.query"),
    ("k_proj", "attention.self.key"),
    ("v_proj", "attention.self.value"),
    ("o_proj", "attention.output.dense"),
    ("up_proj", "intermediate.dense"),
    ("down_proj", "output.dense"),
];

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

pub(super) fn load(config: &Config, weights: &Weights) -> Result<(Embeddings, Encoder)> {
    let weights = &body(weights);
    let types = [config.size("type_vocab_size")?, config.size("hidden_size")?];
    let segments = Some(weights.at("embeddings.token_type_embeddings").table(&types)?);
    let (embeddings, encoder) = bert_like(config, weights, &LAYER_NAMES, |attention| attention)?;
    Ok((Embeddings { segments, ..embeddings }, encoder))
}

/// BERT without its token types. `names` are those of a layer's modules, and each layer's attention
/// passes through `finish`.
pub(super) fn bert_like(
    config: &Config,
    weights: &Weights,
    names: &[(&'static str, &str)],
    finish: impl Fn(EncoderAttention) -> EncoderAttention,
) -> Result<(Embeddings, Encoder)> {
    config.only("position_embedding_type", "absolute")?;
    config.only("is_decoder", false)?;
    weights.ignore("pooler");
    let spec = AttentionSpec::read(config)?.with_bias(true);
    let mlp = MlpSpec { gated: false, bias: true, ..MlpSpec::read(config, "hidden_act")? };
    let epsilon = config.positive("layer_norm_eps")?;
    let norm = |mut weights: Weights| {
        if weights.has("gamma") {
            weights = weights.renamed(&[("weight", "gamma"), ("bias", "beta")]);
        }
        Norm::layer(&weights, spec.width, epsilon, true)
    };

    let mut blocks = Vec::new();
    for index in 0..config.count("num_hidden_layers")? {
        let layer = weights.at("encoder.layer").at(index).renamed(names);
        let norms = [norm(layer.at("attention_norm"))?, norm(layer.at("output.LayerNorm"))?];
        blocks.push(EncoderBlock {
            attention: finish(EncoderAttention::load(
                &spec,
                EncoderPattern::Bidirectional,
                &layer,
            )?),
            mlp: Mlp::load(&mlp, &layer)?,
            norms: NormPlacement::AfterSum(norms),
        });
    }
    let tables = weights.at("embeddings");
    let positions = [config.size("max_position_embeddings")?, spec.width];
    let embeddings = Embeddings {
        words: Embedding::load(config, &tables.at("word_embeddings"))?,
        positions: Some(tables.at("position_embeddings").table(&positions)?),
        segments: None,
        norm: Some(norm(tables.at("LayerNorm"))?),
        padding: padding(config)?,
    };
    Ok((embeddings, Encoder::new(blocks, None, &mlp, weights)))
}

/// The two linear layers from the first token's hidden state to a score. Load them before the
/// encoder, since [`body`] looks for the word embeddings among the tensors not yet loaded.
pub(super) fn classifier(
    config: &Config,
    weights: &Weights,
    last: Function,
) -> Result<Vec<Output>> {
    let (hidden, output) = match padding(config)? {
        None => (body(weights).at("pooler.dense"), weights.at("classifier")),
        Some(_) => (weights.at("classifier.dense"), weights.at("classifier.out_proj")),
    };
    let width = config.size("hidden_size")?;
    Ok(vec![
        Output::Dense(Dense::load(&hidden, [width, width], true, Function::Tanh)?),
        Output::Dense(Dense::load(&output, [width, 1], true, last)?),
    ])
}

/// The encoder's weights. A checkpoint with a head keeps them under the family's name.
pub(super) fn body(weights: &Weights) -> Weights {
    // The pretraining heads are not used.
    for head in ["cls", "lm_head"] {
        weights.ignore(head);
    }
    let mut named =
        ["bert", "mpnet", "nomic_bert", "roberta"].map(|name| weights.at(name)).into_iter();
    named.find(|body| body.has("embeddings.word_embeddings.weight")).unwrap_or(weights.clone())
}

fn padding(config: &Config) -> Result<Option<u32>> {
    Ok(match config.model_type()?.as_str() {
        "bert" => None,
        _ => Some(config.index("pad_token_id")? as u32),
    })
}
