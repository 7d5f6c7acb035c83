//! The tensors that a checkpoint of a config holds.

use mlxcel_core::{Config, Result};

type Named = Vec<(String, Vec<i32>)>;

#[derive(Default)]
pub struct Shapes {
    /// Tensors that are never quantised.
    pub floats: Named,
    /// Modules whose weights are quantised.
    pub matrices: Named,
}

impl Shapes {
    /// Knows the tensors of Gemma 4 and Qwen3.5. Any other family gets Llama's, or Mixtral's.
    pub fn of(config: &Config) -> Result<Self> {
        let mut shapes = Self::default();
        let table = [config.size("vocab_size")?, config.size("hidden_size")?];
        shapes.matrix("model", "embed_tokens", &table);
        shapes.norm("model", "norm", table[1]);
        for index in 0..config.count("num_hidden_layers")? {
            let layer = &format!("model.layers.{index}");
            shapes.norm(layer, "input_layernorm", table[1]);
            shapes.norm(layer, "post_attention_layernorm", table[1]);
            match config.model_type()?.as_str() {
                "gemma4_text" => shapes.gemma4_layer(config, layer, index)?,
                "qwen3_5_text" => shapes.qwen3_5_layer(config, layer, index)?,
                _ => shapes.llama_layer(config, layer)?,
            }
        }
        if let Some(width) = config.maybe("hidden_size_per_layer_input", Config::count)? {
            let all = width * config.count("num_hidden_layers")?;
            shapes.matrix("model", "embed_tokens_per_layer", &[table[0], all]);
            shapes.matrix("model", "per_layer_model_projection", &[all, table[1]]);
            shapes.norm("model", "per_layer_projection_norm", width);
        }
        Ok(shapes)
    }

    fn llama_layer(&mut self, config: &Config, layer: &str) -> Result<()> {
        let width = config.size("hidden_size")?;
        let hidden = config.size("intermediate_size")?;
        self.attention(config, layer, width / config.count("num_attention_heads")?, 1)?;
        match config.maybe("num_local_experts", Config::count)? {
            Some(experts) => {
                self.matrix(layer, "block_sparse_moe.gate", &[experts, width]);
                self.mlp(
                    &format!("{layer}.block_sparse_moe.switch_mlp"),
                    &[experts],
                    width,
                    hidden,
                );
            }
            None => self.mlp(&format!("{layer}.mlp"), &[], width, hidden),
        }
        Ok(())
    }

    fn gemma4_layer(&mut self, config: &Config, layer: &str, index: i32) -> Result<()> {
        let width = config.size("hidden_size")?;
        let slides =
            config.get::<Vec<String>>("layer_types")?[index as usize] == "sliding_attention";
        let head_dim = config.count(if slides { "head_dim" } else { "global_head_dim" })?;
        self.attention(config, layer, head_dim, 1)?;
        self.head_norms(layer, head_dim);
        let writers = config.count("num_hidden_layers")? - config.index("num_kv_shared_layers")?;
        let is_double = index >= writers && config.flag("use_double_wide_mlp")?;
        let hidden = config.size("intermediate_size")? * if is_double { 2 } else { 1 };
        self.mlp(&format!("{layer}.mlp"), &[], width, hidden);

        let per_layer = config.count("hidden_size_per_layer_input")?;
        self.matrix(layer, "per_layer_input_gate", &[per_layer, width]);
        self.matrix(layer, "per_layer_projection", &[width, per_layer]);
        for name in
            ["pre_feedforward_layernorm", "post_feedforward_layernorm", "post_per_layer_input_norm"]
        {
            self.norm(layer, name, width);
        }
        self.floats.push((format!("{layer}.layer_scalar"), vec![1]));
        Ok(())
    }

    fn qwen3_5_layer(&mut self, config: &Config, layer: &str, index: i32) -> Result<()> {
        let width = config.size("hidden_size")?;
        self.mlp(&format!("{layer}.mlp"), &[], width, config.size("intermediate_size")?);
        if (index + 1) % config.count("full_attention_interval")? == 0 {
            let head_dim = config.count("head_dim")?;
            self.head_norms(layer, head_dim);
            return self.attention(config, layer, head_dim, 2);
        }
        let mixer = &format!("{layer}.linear_attn");
        let heads = config.count("linear_num_value_heads")?;
        let value_dim = config.count("linear_value_head_dim")?;
        let keys = config.count("linear_num_key_heads")? * config.count("linear_key_head_dim")?;
        let values = heads * value_dim;
        let channels = 2 * keys + values;
        for (name, outputs) in [("qkv", channels), ("z", values), ("a", heads), ("b", heads)] {
            self.matrix(mixer, &format!("in_proj_{name}"), &[outputs, width]);
        }
        self.matrix(mixer, "out_proj", &[width, values]);
        self.norm(mixer, "norm", value_dim);
        let taps = config.count("linear_conv_kernel_dim")?;
        self.floats.push((format!("{mixer}.conv1d.weight"), vec![channels, taps, 1]));
        self.floats
            .extend(["A_log", "dt_bias"].map(|name| (format!("{mixer}.{name}"), vec![heads])));
        Ok(())
    }

    /// `query_parts` is 2 where the queries' projection also holds a gate.
    fn attention(
        &mut self,
        config: &Config,
        layer: &str,
        head_dim: i32,
        query_parts: i32,
    ) -> Result<()> {
        let width = config.size("hidden_size")?;
        let queries = head_dim * config.count("num_attention_heads")?;
        let keys = head_dim * config.count("num_key_value_heads")?;
        for (name, shape) in [
            ("q", [query_parts * queries, width]),
            ("k", [keys, width]),
            ("v", [keys, width]),
            ("o", [width, queries]),
        ] {
            self.matrix(layer, &format!("self_attn.{name}_proj"), &shape);
        }
        Ok(())
    }

    fn head_norms(&mut self, layer: &str, head_dim: i32) {
        self.norm(layer, "self_attn.q_norm", head_dim);
        self.norm(layer, "self_attn.k_norm", head_dim);
    }

    fn mlp(&mut self, module: &str, stack: &[i32], width: i32, hidden: i32) {
        for (name, shape) in
            [("gate", [hidden, width]), ("up", [hidden, width]), ("down", [width, hidden])]
        {
            self.matrix(module, &format!("{name}_proj"), &[stack, &shape].concat());
        }
    }

    fn matrix(&mut self, parent: &str, name: &str, shape: &[i32]) {
        self.matrices.push((format!("{parent}.{name}"), shape.into()));
    }

    fn norm(&mut self, parent: &str, name: &str, width: i32) {
        self.floats.push((format!("{parent}.{name}.weight"), vec![width]));
    }
}
