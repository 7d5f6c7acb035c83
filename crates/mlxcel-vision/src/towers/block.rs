//! One layer of a vision transformer.

use mlx_rs::Array;
use mlxcel_core::backend::ops::{split, split_heads};
use mlxcel_core::layers::{Activation, Functions, Linear, Mlp, MlpSpec, NO_LORA, Norm};
use mlxcel_core::{Config, Result, Weights};

/// What all layers of a tower have in common.
#[derive(Clone, Copy)]
pub(crate) struct BlockSpec {
    pub heads: i32,
    /// The heads of keys and of values. They must divide `heads`.
    pub kv_heads: i32,
    pub attention_bias: bool,
    /// Whether each head of the queries and keys has an RMS norm before RoPE.
    pub head_norms: bool,
    pub mlp: MlpSpec,
    /// RMS norms, rather than layer norms with biases.
    pub rms_norms: bool,
    pub epsilon: f32,
}

impl BlockSpec {
    /// Reads the spec of a classic tower: layer norms, biases everywhere, and a feed-forward
    /// network that has no gate. Other towers change the fields in which they differ.
    pub fn read(config: &Config, activation: Activation, epsilon: f32) -> Result<Self> {
        let width = config.size("hidden_size")?;
        let heads = config.count("num_attention_heads")?;
        if width % heads != 0 {
            return Err(config.invalid("num_attention_heads", "does not divide the hidden size"));
        }
        let hidden = config.size("intermediate_size")?;
        Ok(Self {
            heads,
            kv_heads: heads,
            attention_bias: true,
            head_norms: false,
            mlp: MlpSpec { width, hidden, activation, gated: false, bias: true },
            rms_norms: false,
            epsilon,
        })
    }

    /// This spec with a Llama layer's RMS norms and gate, and with biases everywhere or nowhere.
    pub fn like_llama(self, bias: bool) -> Self {
        let mlp = MlpSpec { gated: true, bias, ..self.mlp };
        Self { attention_bias: bias, mlp, rms_norms: true, ..self }
    }

    pub fn head_dim(&self) -> i32 {
        self.mlp.width / self.heads
    }

    pub fn norm(&self, weights: &Weights) -> Result<Norm> {
        self.norm_across(weights, self.mlp.width)
    }

    /// The tower's kind of norm, across another `width` than the layers'.
    pub fn norm_across(&self, weights: &Weights, width: i32) -> Result<Norm> {
        if self.rms_norms {
            Norm::rms(weights, width, self.epsilon)
        } else {
            Norm::layer(weights, width, self.epsilon, true)
        }
    }
}

/// A pre-norm transformer layer.
pub(crate) struct Block {
    attention_norm: Norm,
    qkv: Qkv,
    /// The norms of the queries' heads and of the keys'.
    head_norms: Option<[Norm; 2]>,
    o_proj: Linear,
    mlp_norm: Norm,
    mlp: Mlp,
    /// Factors on the outputs of attention and of the feed-forward network.
    scales: [Option<Array>; 2],
    /// The heads of queries, keys and values.
    heads: [i32; 3],
    functions: Functions,
}

enum Qkv {
    Apart(Box<[Linear; 3]>),
    Joined(Linear),
}

impl Block {
    /// Loads by the tensor names of a Llama layer. A tower with other names passes renamed
    /// `weights`.
    pub fn load(spec: &BlockSpec, weights: &Weights) -> Result<Self> {
        let attention = weights.at("self_attn");
        let linear = |name: &str, heads: i32| {
            let outputs = heads * spec.head_dim();
            Linear::load(&attention.at(name), spec.mlp.width, outputs, spec.attention_bias)
        };
        let qkv = if attention.has("qkv.weight") {
            Qkv::Joined(linear("qkv", spec.heads + 2 * spec.kv_heads)?)
        } else {
            Qkv::Apart(Box::new([
                linear("q_proj", spec.heads)?,
                linear("k_proj", spec.kv_heads)?,
                linear("v_proj", spec.kv_heads)?,
            ]))
        };
        let head_norm = |name: &str| Norm::rms(&attention.at(name), spec.head_dim(), spec.epsilon);
        let head_norms =
            if spec.head_norms { Some([head_norm("q_norm")?, head_norm("k_norm")?]) } else { None };
        Ok(Self {
            attention_norm: spec.norm(&weights.at("input_layernorm"))?,
            qkv,
            head_norms,
            o_proj: linear("o_proj", spec.heads)?,
            mlp_norm: spec.norm(&weights.at("post_attention_layernorm"))?,
            mlp: Mlp::load(&spec.mlp, &weights.at("mlp"))?,
            scales: [None, None],
            heads: [spec.heads, spec.kv_heads, spec.kv_heads],
            functions: Functions::of(weights),
        })
    }

    /// Multiplies the outputs of attention and of the feed-forward network by `scales`.
    pub fn with_layer_scales(self, scales: [Array; 2]) -> Self {
        Self { scales: scales.map(Some), ..self }
    }

    /// Every patch sees every other. `rotate` applies RoPE to queries and keys. A tower without
    /// RoPE passes `Ok`.
    pub fn forward(&self, x: &Array, rotate: impl Fn(Array) -> Result<Array>) -> Result<Array> {
        self.forward_attending(x, rotate, |heads| self.functions.full_attention(heads))
    }

    /// Like [`Self::forward`], with `attend` in place of [`Functions::full_attention`].
    pub fn forward_attending(
        &self,
        x: &Array,
        rotate: impl Fn(Array) -> Result<Array>,
        attend: impl Fn([&Array; 3]) -> Result<Array>,
    ) -> Result<Array> {
        let [mut queries, mut keys, values] = self.project(&self.attention_norm.forward(x)?)?;
        if let Some([of_queries, of_keys]) = &self.head_norms {
            queries = of_queries.forward(&queries)?;
            keys = of_keys.forward(&keys)?;
        }
        let attended = attend([&rotate(queries)?, &rotate(keys)?, &values])?;
        let scaled = |output: Array, part: usize| match &self.scales[part] {
            Some(scale) => output.multiply(scale),
            None => Ok(output),
        };
        let x = x.add(scaled(self.o_proj.forward(&attended, NO_LORA)?, 0)?)?;
        Ok(x.add(scaled(self.mlp.run(&self.mlp_norm.forward(&x)?, NO_LORA)?, 1)?)?)
    }

    /// Queries, keys and values, each `[B, heads, L, D]`.
    fn project(&self, x: &Array) -> Result<[Array; 3]> {
        let heads = |linear: &Linear, count| split_heads(&linear.forward(x, NO_LORA)?, count);
        match &self.qkv {
            Qkv::Joined(linear) => split(&heads(linear, self.heads.iter().sum())?, 1, self.heads),
            Qkv::Apart(linears) => {
                let part = |index: usize| heads(&linears[index], self.heads[index]);
                Ok([part(0)?, part(1)?, part(2)?])
            }
        }
    }
}
