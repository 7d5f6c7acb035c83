//! One layer of a vision transformer.

use mlx_rs::Array;
use mlxcel_core::backend::ops::{split, split_heads};
use mlxcel_core::layers::{Activation, Functions, Linear, Mlp, MlpSpec, NO_LORA, Norm};
use mlxcel_core::{Config, Result, Weights};

/// What all layers of a tower have in common.
#[derive(Clone, Copy)]
pub(crate) struct BlockSpec {
    pub heads: i32,
    /// A tower with biases has them everywhere, and layer norms. One without has RMS norms.
    pub mlp: MlpSpec,
    pub epsilon: f32,
}

impl BlockSpec {
    /// Reads the spec of a tower with biases, and with a feed-forward network that has no gate.
    pub fn read(config: &Config, activation: Activation, epsilon: f32) -> Result<Self> {
        let width = config.size("hidden_size")?;
        let heads = config.count("num_attention_heads")?;
        if width % heads != 0 {
            return Err(config.invalid("num_attention_heads", "does not divide the hidden size"));
        }
        let hidden = config.size("intermediate_size")?;
        let mlp = MlpSpec { width, hidden, activation, gated: false, bias: true };
        Ok(Self { heads, mlp, epsilon })
    }

    pub fn head_dim(&self) -> i32 {
        self.mlp.width / self.heads
    }

    pub fn norm(&self, weights: &Weights) -> Result<Norm> {
        if self.mlp.bias {
            Norm::layer(weights, self.mlp.width, self.epsilon, true)
        } else {
            Norm::rms(weights, self.mlp.width, self.epsilon)
        }
    }
}

/// A pre-norm transformer layer in which every patch sees every other.
pub(crate) struct Block {
    attention_norm: Norm,
    qkv: Qkv,
    o_proj: Linear,
    mlp_norm: Norm,
    mlp: Mlp,
    heads: i32,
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
        let MlpSpec { width, bias, .. } = spec.mlp;
        let attention = weights.at("self_attn");
        let linear = |name: &str, outputs| Linear::load(&attention.at(name), width, outputs, bias);
        let qkv = if attention.has("qkv.weight") {
            Qkv::Joined(linear("qkv", 3 * width)?)
        } else {
            Qkv::Apart(Box::new([
                linear("q_proj", width)?,
                linear("k_proj", width)?,
                linear("v_proj", width)?,
            ]))
        };
        Ok(Self {
            attention_norm: spec.norm(&weights.at("input_layernorm"))?,
            qkv,
            o_proj: linear("o_proj", width)?,
            mlp_norm: spec.norm(&weights.at("post_attention_layernorm"))?,
            mlp: Mlp::load(&spec.mlp, &weights.at("mlp"))?,
            heads: spec.heads,
            functions: Functions::of(weights),
        })
    }

    /// `rotate` applies RoPE to queries and keys. A tower without RoPE passes `Ok`.
    pub fn forward(&self, x: &Array, rotate: impl Fn(Array) -> Result<Array>) -> Result<Array> {
        let normed = self.attention_norm.forward(x)?;
        let heads = |linear: &Linear, count| split_heads(&linear.forward(&normed, NO_LORA)?, count);
        let [queries, keys, values] = match &self.qkv {
            Qkv::Joined(linear) => split(&heads(linear, 3 * self.heads)?, 1, [self.heads; 3])?,
            Qkv::Apart(linears) => {
                let [queries, keys, values] = linears.each_ref().map(|one| heads(one, self.heads));
                [queries?, keys?, values?]
            }
        };
        let attended =
            self.functions.full_attention([&rotate(queries)?, &rotate(keys)?, &values])?;
        let x = x.add(self.o_proj.forward(&attended, NO_LORA)?)?;
        Ok(x.add(self.mlp.run(&self.mlp_norm.forward(&x)?, NO_LORA)?)?)
    }
}
