//! Qwen4: Qwen3.5's layers between several residual streams, with an indexer and hashed n-grams.

use mlxcel_core::layers::{
    Activation, Decoder, GatedDelta, GatedStreams, Indexer, Layer, Layers, NGrams, NormWeights,
    Residual, layer_types, named_activation, spread_into_streams,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::qwen3_5::{Parts, is_converted, mlp};

const LINEAR: &str = "linear_attention";

/// Loads the text models of Qwen4 and Qwen3.8-Flash-Next. A stored prediction layer is not loaded.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config)?;
    let period = config.count("full_attention_interval")?;
    let kinds = [LINEAR, "full_attention", "indexed_attention"];
    let kinds = layer_types(config, "layer_types", kinds, |index| {
        kinds[usize::from((index + 1) % period == 0)]
    })?;
    let attends = Vec::from_iter(kinds.iter().map(|&kind| kind != LINEAR));
    let stored = norm_weights(weights, &attends)?;
    let parts = Parts::new(config, weights, stored == NormWeights::Plain)?;
    let output_gate = output_gate(config)?;
    let with_ngrams = layers_with_ngrams(config, attends.len())?;

    weights.ignore("mtp");
    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for (index, attends) in attends.into_iter().enumerate() {
        let layer = &layers.begin();
        if index == 0 {
            layers.push(spread_into_streams(config.count("hc_count")?));
        }
        if let Some(nth) = with_ngrams.iter().position(|&layer| layer == index) {
            layers.push(Residual::bare(NGrams::load(config, &layer.at("ple"), nth, stored)?));
        }
        let mixer: Box<dyn Layer> = if attends {
            let norm = |weights, width| parts.norm(weights, width);
            let indexer = layer.at("self_attn.indexer");
            let indexer = Indexer::load_qwen(config, &indexer, &parts.spec, norm)?;
            Box::new(parts.attention(&parts.spec, layer)?.with_indexer(indexer))
        } else {
            let delta = GatedDelta::load(config, &layer.at("linear_attn"))?;
            Box::new(delta.with_output_gate(output_gate))
        };
        let bodies = [("attn", mixer), ("mlp", mlp(config, index, layer)?)];
        for (name, body) in bodies {
            let connection = layer.at(format!("{name}_hyper_connection"));
            layers.push(GatedStreams::around(config, &connection, stored, body)?);
        }
    }
    let end = layers.of_last_layer(&weights.at("model.hyper_connection_mixer"));
    layers.push(GatedStreams::end(config, &end, stored)?);
    Decoder::new(config, embedding, layers, None, head, parts.rope.context_length()?)
}

/// Some conversions add the 1 to the norms' weights and some do not, so only their values tell.
fn norm_weights(weights: &Weights, attends: &[bool]) -> Result<NormWeights> {
    const FIRST: &str = "model.layers.0.attn_hyper_connection.hc_norm.weight";
    let is_plain =
        is_converted(weights, attends) && weights.mean_of(FIRST)?.is_some_and(|mean| mean > 0.5);
    Ok(if is_plain { NormWeights::Plain } else { NormWeights::LessOne })
}

/// The function of the gate on a delta layer's output.
fn output_gate(config: &Config) -> Result<Activation> {
    match config.optional::<String>("output_gate_type")?.as_deref() {
        None => named_activation(config, "hidden_act"),
        Some("silu") => Ok(Activation::Silu),
        Some("sigmoid") => Ok(Activation::Sigmoid),
        Some(_) => Err(config.unsupported("output_gate_type")),
    }
}

/// The indices of the layers that begin with n-grams, in order. The config counts them from 1.
fn layers_with_ngrams(config: &Config, layers: usize) -> Result<Vec<usize>> {
    if config.raw("ple_storage").is_some() {
        return Err(config.unsupported("ple_storage"));
    }
    let numbers: Vec<usize> = config.optional("ple_layer_ids")?.unwrap_or_default();
    if numbers.iter().any(|number| !(1..=layers).contains(number)) {
        return Err(config.invalid("ple_layer_ids", format!("must be from 1 to {layers}")));
    }
    Ok((0..layers).filter(|index| numbers.contains(&(index + 1))).collect())
}

fn with_defaults(config: &Config) -> Result<Config> {
    let config = match config.model_type()?.as_str() {
        "qwen4_text" => config
            .with_fields(json!({"num_experts": 0, "ple_layer_ids": []}))
            .with_defaults(json!({"intermediate_size": 12288, "indexer_n_heads": 16})),
        _ => config.with_defaults(json!({"num_experts": 512, "indexer_n_heads": 4})),
    };
    let config = config.with_fields(json!({"decoder_sparse_step": 1, "mlp_only_layers": []}));
    let config = config.with_defaults(json!({
        "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "hidden_act": "silu",
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts_per_tok": 10,
        "norm_topk_prob": true, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "hc_count": 4, "hc_lowrank": 320, "indexer_head_dim": 256, "indexer_budget": 2048,
        "indexer_compress_ratio": 4, "ple_conv_kernel_size": 4, "ngram_size": 3,
        "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128, "seed": 1234,
    }));
    let width = config.size("hidden_size")?;
    let embedded = config.maybe("ple_embed_dim", Config::size)?.unwrap_or(width);
    Ok(config.with_fields(json!({"ple_embed_dim": embedded})))
}
