//! Inkling 2 Mini: the middle layers run several times, and each layer attends over earlier blocks of layers.

use std::rc::Rc;

use mlxcel_core::layers::{
    Activation, AttentionSpec, Decoder, DepthLayer, DepthQueries, Embedding, Experts, Head, Layers,
    MlpSpec, Norm, RelativeAttention, Router, layers_of_type,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

/// Parts of the published names, of transformers' and of mlx-vlm's, each with what the layers ask for.
const SPELLINGS: [(&str, &str); 42] = [
    ("model.llm.unembed.", "language_model.lm_head."),
    ("model.llm.embed.", "model.llm.embed_tokens."),
    ("model.llm.", "language_model.model."),
    (".embed_tokens.embed_norm.", ".embed_norm."),
    (".attn_res.output_query", ".final_input.query"),
    (".message_input.query", ".message_queries"),
    (".controllers.attn.", ".q_message_gate."),
    (".controllers.k.", ".k_message_gate."),
    (".controllers.v.", ".v_message_gate."),
    (".controllers.mlp.", ".mlp_message_gate."),
    (".down_weight", ".down_proj.weight"),
    (".forget_weight", ".forget_gate_proj.weight"),
    (".gain_weight", ".message_gate_proj.weight"),
    (".attn.", ".self_attn."),
    (".wq_du.", ".q_proj."),
    (".wk_dv.", ".k_proj."),
    (".wv_dv.", ".v_proj."),
    (".wr_du.", ".r_proj."),
    (".wo_ud.", ".o_proj."),
    (".gate_attn.", ".gate_proj."),
    (".attn_sink_proj.", ".sink_proj."),
    (".q_l2_clip.scale", ".q_scale"),
    (".rel_l2_clip.scale", ".rel_scale"),
    (".rel_logits_proj.proj", ".rel_proj"),
    (".relative_position_bias.linear.", ".r_proj."),
    (".relative_position_bias.norm.scale", ".rel_scale"),
    (".relative_position_bias.proj", ".rel_proj"),
    (".q_proj.norm.scale", ".q_scale"),
    (".o_proj.gate_proj.", ".gate_proj."),
    ("_proj.linear.", "_proj."),
    ("_proj.sconv.", "_sconv."),
    (".post_attention_convolution.", ".attn_sconv."),
    (".post_mlp_convolution.", ".mlp_sconv."),
    ("_sconv.conv1d.", "_sconv."),
    ("_sconv.conv.", "_sconv."),
    (".attn_norm.", ".input_layernorm."),
    (".mlp_norm.", ".post_attention_layernorm."),
    ("_input_norm.", "_input_layernorm."),
    (".gate.bias", ".gate.e_score_correction_bias"),
    (".mlp.e_score_", ".mlp.gate.e_score_"),
    (".mlp.gate_weight", ".mlp.gate.weight"),
    ("model.mtp.", "mtp."),
];

/// Loads the text model. A stored multi-token prediction layer is not loaded.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let (config, padded) = &with_defaults(config)?;
    let (width, epsilon) = (config.size("hidden_size")?, config.positive("rms_norm_eps")?);
    let slides = layers_of_type(config, "layer_types", ["hybrid_sliding", "hybrid"], |index| {
        (index + 1) % 6 != 0
    })?;
    let (start, end) =
        (config.count("loop_layer_index_start")?, config.count("loop_layer_index_end")?);
    let block = config.count("n_layers_per_attn_res_block")?;
    if start >= end || end as usize > slides.len() || start % block != 0 || end % block != 0 {
        let complaint =
            "and `loop_layer_index_end` must enclose whole blocks of the model's layers";
        return Err(config.invalid("loop_layer_index_start", complaint));
    }

    let weights = &weights.rename_tensors(layers_name)?;
    weights.ignore("mtp");
    let model = weights.at("model");
    let norm = |name| Norm::rms(&model.at(name), width, epsilon);
    let table = config.with_fields(json!({"vocab_size": padded}));
    let embedding = Embedding::load_normed(&table, &model.at("embed_tokens"), norm("embed_norm")?)?;
    let head = Head::load_unpadded(config, &weights.at("lm_head"), *padded)?
        .capped_at(Some(config.positive("final_logit_softcapping")?));

    let mut layers = Layers::new(model.at("layers"));
    let (mut looped, mut source) = (Vec::new(), 0);
    for (index, slides) in (0..).zip(slides) {
        let layer = &layers.begin();
        let spec = attention_spec(config, slides)?;
        let attention = RelativeAttention::load(config, &spec, &layer.at("self_attn"))?;
        let layer =
            DepthLayer::load(config, layer, index, attention, experts(config, &layer.at("mlp"))?)?;
        if index == start {
            source = layers.next_index();
        }
        layers.push(layer.first_pass());
        looped.extend((start..end).contains(&index).then_some(layer));
        if index + 1 == end {
            let queries =
                DepthQueries::of_messages(&layers.of_last_layer(&model), end - start, width)?;
            let looped: Rc<[_]> = looped.drain(..).zip(queries).collect();
            for _ in 1..config.count("loop_num_passes")? {
                layers.push(DepthLayer::later_pass(looped.clone(), source, start / block));
            }
        }
    }
    let end = layers.of_last_layer(&model.at("final_input"));
    layers.push(DepthQueries::load(&end, &[width])?.into_end());
    Decoder::new(
        config,
        embedding,
        layers,
        norm("norm")?,
        head,
        config.length("max_position_embeddings")?,
    )
}

/// The name by which the layers ask for a tensor. A tower's names stay as they are.
fn layers_name(name: &str) -> String {
    if name.contains("vis") || name.contains("audio") {
        return name.into();
    }
    let name =
        SPELLINGS.iter().fold(name.to_owned(), |name, (other, ours)| name.replace(other, ours));
    // The published queries are in two lists, and the first layer has none for attention.
    for (list, first, module) in
        [(".attn_res.attn_queries.", 1, "attention"), (".attn_res.mlp_queries.", 0, "mlp")]
    {
        if let Some((model, Ok(index))) =
            name.split_once(list).map(|(model, index)| (model, index.parse::<u16>()))
        {
            return format!("{model}.layers.{}.{module}_input.query", u32::from(index) + first);
        }
    }
    match name.rsplit_once("_sconv.") {
        Some((conv, "static_w")) => format!("{conv}_sconv.static_weight"),
        Some((_, "weight_proj")) => name + ".weight",
        _ => name,
    }
}

fn attention_spec(config: &Config, slides: bool) -> Result<AttentionSpec> {
    if !slides {
        return AttentionSpec::read(config);
    }
    let sliding = config.with_fields(json!({
        "num_attention_heads": config.count("swa_num_attention_heads")?,
        "num_key_value_heads": config.count("swa_num_key_value_heads")?,
        "head_dim": config.count("swa_head_dim")?,
    }));
    Ok(AttentionSpec::read(&sliding)?.with_window(Some(config.size("sliding_window_size")?)))
}

fn experts(config: &Config, weights: &Weights) -> Result<Experts> {
    config.only("hidden_act", "silu")?;
    let (cap, factor_cap) =
        (config.positive("mlp_gate_softcap")?, config.positive("mlp_up_softcap")?);
    let expert = MlpSpec {
        activation: Activation::SoftCappedSilu { cap, factor_cap },
        ..MlpSpec::read_sized(config, "hidden_act", "moe_intermediate_size")?
    };
    Experts::load(Router::balanced_by_name(config, &weights.at("gate"), true)?, &expert, weights)
}

/// The config, whose `vocab_size` is then the unpadded one, and the rows of the embedding.
fn with_defaults(config: &Config) -> Result<(Config, i32)> {
    const ALIASES: [(&str, &str); 6] = [
        ("sliding_window_size", "sliding_window"),
        ("n_routed_experts", "num_local_experts"),
        ("conv_kernel_size", "sconv_kernel_size"),
        ("max_position_embeddings", "model_max_length"),
        ("moe_intermediate_size", "intermediate_size"),
        ("routed_scaling_factor", "route_scale"),
    ];
    let config =
        ALIASES.iter().fold(config.clone(), |config, (key, alias)| config.with_alias(key, alias));
    let mut config = config.with_defaults(json!({
        "vocab_size": 201024, "unpadded_vocab_size": 200058, "hidden_size": 2304,
        "num_hidden_layers": 24, "num_attention_heads": 24, "num_key_value_heads": 8, "head_dim": 128,
        "swa_num_attention_heads": 24, "swa_num_key_value_heads": 8, "swa_head_dim": 128,
        "sliding_window_size": 1024, "d_rel": 16, "rel_extent": 1024, "log_scaling_n_floor": 8192,
        "log_scaling_alpha": 0.1, "max_position_embeddings": 1_048_576, "rms_norm_eps": 1e-6,
        "conv_kernel_size": 4, "hidden_act": "silu", "moe_intermediate_size": 1152,
        "n_routed_experts": 128, "num_experts_per_tok": 8, "routed_scaling_factor": 8.0,
        "qk_l2_clip_threshold": 512_f64.sqrt(), "rel_l2_clip_threshold": 8.0,
        "n_layers_per_attn_res_block": 6, "mlp_gate_softcap": 4.0, "mlp_up_softcap": 25.0,
        "final_logit_softcapping": 30.0, "scoring_func": "sigmoid", "loop_layer_index_start": 6,
        "loop_layer_index_end": 18, "loop_num_passes": 3, "loop_gate_rank": 64,
    }));
    if let Some(nested) = config.maybe("loop_config", Config::section)? {
        let stated = |key, outer| nested.raw(key).or(config.raw(outer));
        config = config.with_fields(json!({
            "loop_layer_index_start": stated("core_start", "loop_layer_index_start"),
            "loop_layer_index_end": stated("core_end", "loop_layer_index_end"),
            "loop_num_passes": stated("num_passes", "loop_num_passes"),
            "loop_gate_rank": stated("gate_rank", "loop_gate_rank"),
        }));
    }
    let (padded, tokens) = (config.size("vocab_size")?, config.size("unpadded_vocab_size")?);
    if tokens > padded {
        return Err(config.invalid("unpadded_vocab_size", "is more than `vocab_size`"));
    }
    Ok((config.with_fields(json!({"vocab_size": tokens})), padded))
}
