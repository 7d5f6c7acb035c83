//! GLM-5: latent attention with an indexer. GLM-5.3 adds Kimi Delta Attention and several residual streams.

use mlxcel_core::layers::{
    Decoder, Experts, GatedDelta, Indexer, LatentAttention, Layer, Layers, MixedStreams, Mlp, Norm,
    Residual, RopeSpec, Router, layer_types, layers_of_type, mean_of_streams, spread_into_streams,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::{Value, json};

use super::deepseek_v3::{feed_forward, ignore_prediction_layers, latent_rope, shared_experts};
use super::deepseek_v4::{clamped_mlp, connection_name};

const LINEAR: &str = "linear_attention";

/// Loads GLM-5 to GLM-5.2. A stored multi-token prediction layer is not loaded.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config).with_defaults(json!({
        "hidden_size": 6144, "num_hidden_layers": 78, "n_routed_experts": 256, "q_lora_rank": 2048,
        "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "max_position_embeddings": 202752,
        "rope_interleave": true,
    }));
    config.only("rope_interleave", true)?;
    config.only("indexer_rope_interleave", true)?;
    let mut rope_spec = RopeSpec::read(config)?;
    let (rope, gain) = latent_rope(config, weights, &mut rope_spec)?;
    let is_dense = dense_layers(config, config.index("first_k_dense_replace")?)?;
    let mut indexers = Indexers::read(config)?;

    ignore_prediction_layers(config, weights)?;
    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for (index, is_dense) in is_dense.into_iter().enumerate() {
        let layer = &layers.begin();
        let attention = LatentAttention::load(config, &layer.at("self_attn"), Some(&rope), gain)?;
        let load = |weights: &Weights| Indexer::load_glm(config, weights, &rope);
        let attention = indexers.attach(attention, index, layer, &layers, load)?;
        layers.push(Residual::new(norm(config, layer, "input_layernorm")?, attention));
        let mlp = feed_forward(config, &layer.at("mlp"), is_dense)?;
        layers.push(Residual::new(norm(config, layer, "post_attention_layernorm")?, mlp));
    }
    let norm = norm(config, weights, "model.norm")?;
    Decoder::new(config, embedding, layers, norm, head, rope_spec.context_length()?)
}

/// Loads the text model of GLM-5.3. A stored multi-token prediction layer is not loaded.
pub(crate) fn load_next(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_next_defaults(config)?;
    let kinds = [LINEAR, "indexed_attention", "full_attention", "deepseek_sparse_attention"];
    let kinds =
        layer_types(config, "layer_types", kinds, |index| kinds[usize::from(index % 4 == 3)])?;
    let (is_dense, streams) = (dense_layers(config, 3)?, config.count("hc_mult")?);
    let decay_bound: Option<f32> = config.optional("linear_lower_bound")?;
    if decay_bound.is_some_and(|bound| bound > 0.0) {
        return Err(
            config.invalid("linear_lower_bound", "is the log of a decay, and cannot be above 0")
        );
    }
    let mut indexers = Indexers::read(config)?;

    let weights =
        &weights.rename_tensors(|name| connection_name(name).replace(".forget_gate.", "."))?;
    ignore_prediction_layers(config, weights)?;
    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for (index, kind) in kinds.into_iter().enumerate() {
        let layer = &layers.begin();
        if index == 0 {
            layers.push(spread_into_streams(streams));
        }
        let mixer: Box<dyn Layer> = if kind == LINEAR {
            // As in transformers, a layer shares only the choice of the layer just before it.
            indexers.last = None;
            Box::new(GatedDelta::load_kda(config, &layer.at("self_attn"), decay_bound)?)
        } else {
            let attention = LatentAttention::load(config, &layer.at("self_attn"), None, 1.0)?;
            let load = |weights: &Weights| Indexer::load_glm_pooled(config, weights);
            Box::new(indexers.attach(attention, index, layer, &layers, load)?)
        };
        let mlp = clamped_feed_forward(config, &layer.at("mlp"), is_dense[index])?;
        let blocks =
            [("attn_hc", "input_layernorm", mixer), ("ffn_hc", "post_attention_layernorm", mlp)];
        for (connection, name, body) in blocks {
            let norm = norm(config, layer, name)?;
            layers.push(MixedStreams::around(config, &layer.at(connection), norm, body)?);
        }
    }
    layers.push(mean_of_streams(streams));
    let norm = norm(config, weights, "model.norm")?;
    Decoder::new(config, embedding, layers, norm, head, config.length("max_position_embeddings")?)
}

/// Which layers have an indexer of their own. The others take the choice of the last that has.
struct Indexers<'a> {
    config: &'a Config,
    has_own: Vec<bool>,
    /// The block of the last indexer.
    last: Option<usize>,
}

impl<'a> Indexers<'a> {
    fn read(config: &'a Config) -> Result<Self> {
        let listed = match (config.raw("indexer_types"), config.raw("index_topk_pattern")) {
            (None, Some(Value::String(letters))) => {
                let name = |letter| match letter {
                    'F' => Ok("full"),
                    'S' => Ok("shared"),
                    _ => Err(config.unsupported("index_topk_pattern")),
                };
                json!(letters.chars().map(name).collect::<Result<Vec<_>>>()?)
            }
            (types, pattern) => json!(types.or(pattern)),
        };
        let (period, offset) =
            (config.index("index_topk_freq")?.max(1), config.index("index_skip_topk_offset")?);
        let listed = config.with_fields(json!({"indexer_types": listed}));
        let has_own = layers_of_type(&listed, "indexer_types", ["full", "shared"], |index| {
            (index - offset + 1).max(0) % period == 0
        })?;
        Ok(Self { config, has_own, last: None })
    }

    /// Gives an indexer to the attention of layer `index`, which is to be the next block of `layers`.
    fn attach(
        &mut self,
        attention: LatentAttention,
        index: usize,
        layer: &Weights,
        layers: &Layers,
        load: impl Fn(&Weights) -> Result<Indexer>,
    ) -> Result<LatentAttention> {
        if self.has_own[index] {
            self.last = Some(layers.next_index());
            return Ok(attention.with_indexer(load(&layer.at("self_attn.indexer"))?));
        }
        layer.ignore("self_attn.indexer");
        let complaint = format!("has layer {index} share an indexer, but none comes before it");
        let source = self.last.ok_or_else(|| self.config.invalid("indexer_types", complaint))?;
        Ok(attention.sharing_indexer_of(source))
    }
}

fn norm(config: &Config, weights: &Weights, name: &str) -> Result<Norm> {
    Norm::rms(&weights.at(name), config.size("hidden_size")?, config.positive("rms_norm_eps")?)
}

fn dense_layers(config: &Config, by_default: i32) -> Result<Vec<bool>> {
    layers_of_type(config, "mlp_layer_types", ["dense", "sparse"], |index| index < by_default)
}

fn clamped_feed_forward(
    config: &Config,
    weights: &Weights,
    is_dense: bool,
) -> Result<Box<dyn Layer>> {
    if is_dense {
        return Ok(Box::new(Mlp::load(&clamped_mlp(config, "intermediate_size")?, weights)?));
    }
    let expert = clamped_mlp(config, "moe_intermediate_size")?;
    let shared = shared_experts(config, "n_shared_experts", &expert, weights)?;
    let router = Router::grouped_sigmoid(config, &weights.at("gate"))?;
    Ok(Box::new(Experts::load(router, &expert, weights)?.with_shared(shared)))
}

fn with_defaults(config: &Config) -> Config {
    let config = config.clone().with_alias("n_routed_experts", "num_local_experts");
    config.with_alias("n_routed_experts", "num_experts").with_defaults(json!({
        "vocab_size": 154880, "intermediate_size": 12288, "moe_intermediate_size": 2048,
        "num_attention_heads": 64, "n_shared_experts": 1, "routed_scaling_factor": 2.5,
        "kv_lora_rank": 512, "v_head_dim": 256, "n_group": 1, "topk_group": 1,
        "num_experts_per_tok": 8, "norm_topk_prob": true, "hidden_act": "silu", "rms_norm_eps": 1e-5,
        "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32, "index_topk_freq": 1,
        "index_skip_topk_offset": 2, "first_k_dense_replace": 3,
    }))
}

fn with_next_defaults(config: &Config) -> Result<Config> {
    config.only("qk_rope_head_dim", 0)?;
    config.only("scoring_func", "sigmoid")?;
    ["mhc", "mla_use_nope"].into_iter().try_for_each(|key| config.only(key, true))?;
    let mut config = with_defaults(config).with_defaults(json!({
        "hidden_size": 4096, "num_hidden_layers": 45, "n_routed_experts": 288, "q_lora_rank": 1536,
        "qk_nope_head_dim": 256, "max_position_embeddings": 1_048_576, "swiglu_limit": 10.0,
        "linear_head_dim": 128, "linear_num_heads": 64, "linear_conv_kernel_dim": 4,
        "linear_lower_bound": -5.0, "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20,
        "index_kpool": 16,
    }));
    if let Some(linear) = config.maybe("linear_attn_config", Config::section)? {
        let stated = |key, outer| linear.fields().get(key).or(config.raw(outer));
        let is_bounded = linear.optional("safe_gate")?.unwrap_or(true);
        let bound = stated("gate_lower_bound", "linear_lower_bound").and_then(Value::as_f64);
        config = config.with_fields(json!({
            "linear_head_dim": stated("head_dim", "linear_head_dim"),
            "linear_num_heads": stated("num_heads", "linear_num_heads"),
            "linear_conv_kernel_dim": stated("short_conv_kernel_size", "linear_conv_kernel_dim"),
            "linear_lower_bound": bound.or(is_bounded.then_some(-5.0)),
        }));
    }
    Ok(config.with_fields(json!({"latent_norm_eps": config.positive("rms_norm_eps")?})))
}
