//! DeepSeek V4: attention to a short window and to pooled keys, between several residual streams.

use mlxcel_core::layers::{
    Activation, CompressedAttention, Compression, Decoder, Experts, Layers, MixedStreams, Mlp,
    MlpSpec, Norm, Rope, RopeSpec, Router, layer_types, layers_of_type, spread_into_streams,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::{Value, json};

use super::deepseek_v3::ignore_prediction_layers;

const SLIDING: &str = "sliding_attention";
const INDEXED: &str = "compressed_sparse_attention";
const DENSE: &str = "heavily_compressed_attention";

/// Parts of transformers' names and of DeepSeek's, each with what MLX conversions have in its place.
const SPELLINGS: [(&str, &str); 25] = [
    ("model.embed.", "model.embed_tokens."),
    ("model.head.", "lm_head."),
    ("model.lm_head.", "lm_head."),
    (".hc_head_", ".hc_head."),
    (".hc_head.hc_", ".hc_head."),
    (".self_attn.", ".attn."),
    (".mlp.", ".ffn."),
    (".input_layernorm.", ".attn_norm."),
    (".post_attention_layernorm.", ".ffn_norm."),
    (".compressor.indexer.", ".indexer.compressor."),
    (".indexer.compressor.scorer.", ".indexer."),
    (".indexer.compressor.weights_proj.", ".indexer.weights_proj."),
    (".indexer.compressor.q_b_proj.", ".indexer.wq_b."),
    (".compressor.kv_norm.", ".compressor.norm."),
    (".compressor.gate_proj.", ".compressor.wgate."),
    (".position_bias", ".ape"),
    (".attn.norm.", ".attn.kv_norm."),
    (".sinks", ".attn_sink"),
    (".q_a_proj.", ".wq_a."),
    (".q_a_norm.", ".q_norm."),
    (".q_b_proj.", ".wq_b."),
    (".kv_proj.", ".wkv."),
    (".o_a_proj.", ".wo_a."),
    (".o_b_proj.", ".wo_b."),
    (".gate.bias", ".gate.e_score_correction_bias"),
];

/// Loads DeepSeek V4. A stored multi-token prediction layer is not loaded.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config)?;
    let (width, epsilon) = (config.size("hidden_size")?, config.positive("rms_norm_eps")?);
    let [main_spec, pooled_spec] = rope_specs(config)?;
    let rope = |spec: &RopeSpec| Rope::new(spec, config.count("head_dim")?, weights);
    let (main_rope, pooled_rope) = (rope(&main_spec)?, rope(&pooled_spec)?);
    let hashed_layers = config.index("num_hash_layers")?;
    let is_hashed = layers_of_type(config, "mlp_layer_types", ["hash_moe", "moe"], |index| {
        index < hashed_layers
    })?;

    let weights = &weights.rename_tensors(mlx_name)?;
    weights.ignore("model.mtp");
    ignore_prediction_layers(config, weights)?;
    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for (index, compression) in compressions(config)?.into_iter().enumerate() {
        let layer = &layers.begin();
        if index == 0 {
            layers.push(spread_into_streams(config.count("hc_mult")?));
        }
        let norm = |name| Norm::rms(&layer.at(name), width, epsilon);
        let rope = if matches!(compression, Compression::None) { &main_rope } else { &pooled_rope };
        let attention = CompressedAttention::load(config, &layer.at("attn"), rope, compression)?;
        layers.push(MixedStreams::around(
            config,
            &layer.at("attn_hc"),
            norm("attn_norm")?,
            attention,
        )?);
        let experts = experts(config, &layer.at("ffn"), is_hashed[index])?;
        layers.push(MixedStreams::around(config, &layer.at("ffn_hc"), norm("ffn_norm")?, experts)?);
    }
    layers.push(MixedStreams::end(config, &layers.of_last_layer(&weights.at("model.hc_head")))?);
    let norm = Norm::rms(&weights.at("model.norm"), width, epsilon)?;
    Decoder::new(config, embedding, layers, norm, head, pooled_spec.context_length()?)
}

/// The name that MLX conversions give a tensor.
fn mlx_name(name: &str) -> String {
    let name = name.strip_prefix("language_model.").unwrap_or(name);
    let name = format!("model.{}", name.strip_prefix("model.").unwrap_or(name));
    let projections = [(".w1.", ".gate_proj."), (".w2.", ".down_proj."), (".w3.", ".up_proj.")];
    let spellings = SPELLINGS.iter().chain(&projections);
    spellings.fold(connection_name(&name), |name, (other, ours)| name.replace(other, ours))
}

/// `name`, with the tensors of a block's connection to the streams in a module of their own.
pub(super) fn connection_name(name: &str) -> String {
    name.replace(".hc_attn_", ".attn_hc.").replace(".hc_ffn_", ".ffn_hc.")
}

/// An MLP of `config[size_key]` whose gate and up are cut off at `swiglu_limit`.
pub(super) fn clamped_mlp(config: &Config, size_key: &str) -> Result<MlpSpec> {
    config.only("hidden_act", "silu")?;
    config.only("mlp_bias", false)?;
    let activation = Activation::ClampedSilu(config.positive("swiglu_limit")?);
    Ok(MlpSpec { activation, ..MlpSpec::read_sized(config, "hidden_act", size_key)? })
}

fn experts(config: &Config, weights: &Weights, is_hashed: bool) -> Result<Experts> {
    let gate = &weights.at("gate");
    let mut router = Router::balanced_by_name(config, gate, !is_hashed)?;
    if is_hashed {
        router = router.by_token_id(config, gate)?;
    }
    let expert = clamped_mlp(config, "moe_intermediate_size")?;
    let shared = Mlp::load(&expert, &weights.at("shared_experts"))?;
    Ok(Experts::load(router, &expert, weights)?.with_shared(Some(shared)))
}

fn compressions(config: &Config) -> Result<Vec<Compression>> {
    let rate = |kind, older_key, usual| match config.maybe(older_key, Config::count)? {
        Some(rate) => Ok(rate),
        None => config
            .maybe("compress_rates", Config::section)?
            .map_or(Ok(usual), |rates| rates.count(kind)),
    };
    let by_default = |index| if index > 2 && index % 2 == 1 { INDEXED } else { DENSE };
    let kinds = layer_types(config, "layer_types", [SLIDING, INDEXED, DENSE], by_default)?;
    let compression = |kind| match kind {
        SLIDING => Ok(Compression::None),
        INDEXED => rate(kind, "compress_rate_csa", 4).map(Compression::Indexed),
        _ => rate(kind, "compress_rate_hca", 128).map(Compression::Dense),
    };
    kinds.into_iter().map(compression).collect()
}

/// The RoPE of layers that have only a window, and that of layers with pools. Only the second is scaled.
fn rope_specs(config: &Config) -> Result<[RopeSpec; 2]> {
    let key = if config.raw("rope_scaling").is_some() { "rope_scaling" } else { "rope_parameters" };
    let none = || Config::from_value(Value::Null);
    let stated = config.maybe(key, Config::section)?.unwrap_or_else(none);
    let sections = if stated.raw("main").is_some() {
        [stated.section("main")?, stated.section("compress")?]
    } else {
        let fields = json!({
            "rope_theta": config.positive("compress_rope_theta")?,
            "partial_rotary_factor": config.raw("partial_rotary_factor"),
        });
        [none(), stated.with_fields(fields).with_defaults(json!({"attention_factor": 1.0}))]
    };
    let [main, pooled] = sections.map(|section| -> Result<_> {
        let mut spec = RopeSpec::new(&section, config, "rope_theta")?;
        spec.interleaved = true;
        Ok(spec)
    });
    Ok([main?, pooled?])
}

fn with_defaults(config: &Config) -> Result<Config> {
    config.only("num_key_value_heads", 1)?;
    config.only("n_shared_experts", 1)?;
    config.only("norm_topk_prob", true)?;
    config.only("attention_bias", false)?;
    let config = config.clone().with_alias("n_routed_experts", "num_local_experts");
    let config = config.with_alias("moe_intermediate_size", "intermediate_size").with_defaults(json!({
        "vocab_size": 129280, "hidden_size": 4096, "moe_intermediate_size": 2048,
        "num_hidden_layers": 43, "num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024,
        "num_experts_per_tok": 6, "n_routed_experts": 256, "scoring_func": "sqrtsoftplus",
        "routed_scaling_factor": 1.5, "max_position_embeddings": 1_048_576,
        "compress_rope_theta": 160_000.0, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
        "num_hash_layers": 3, "swiglu_limit": 10.0, "sliding_window": 128, "o_groups": 8,
        "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "num_nextn_predict_layers": 1,
    }));
    let rotated = config.maybe("qk_rope_head_dim", Config::count)?;
    let head_dim = f64::from(config.count("head_dim")?);
    let fraction = config.optional("partial_rotary_factor")?;
    let fraction =
        fraction.or(rotated.map(|rotated| f64::from(rotated) / head_dim)).unwrap_or(0.125);
    let mut kinds: Option<Vec<String>> = config.optional("layer_types")?;
    if let (None, Some(ratios)) = (&kinds, config.optional::<Vec<u32>>("compress_ratios")?) {
        let kind = |ratio| match ratio {
            0 => Ok(SLIDING.into()),
            4 => Ok(INDEXED.into()),
            128 => Ok(DENSE.into()),
            _ => Err(config.invalid("compress_ratios", "may hold only 0, 4 and 128")),
        };
        kinds = Some(ratios.into_iter().map(kind).collect::<Result<_>>()?);
    }
    // The lists go on into the prediction layers.
    let layers = config.count("num_hidden_layers")? as usize;
    let cut =
        |list: Option<Vec<String>>| list.map(|list| Vec::from_iter(list.into_iter().take(layers)));
    Ok(config.with_fields(json!({
        "partial_rotary_factor": fraction, "layer_types": cut(kinds),
        "mlp_layer_types": cut(config.optional("mlp_layer_types")?),
    })))
}
