//! One layer of a vision transformer.

use mlx_rs::Array;
use mlxcel_core::layers::{Activation, Functions, Linear, Mlp, MlpSpec, Norm};
use mlxcel_core::ops::split_heads;
use mlxcel_core::{Config, Result, Weights};

use super::Shape;

/// A pre-norm transformer layer in which every patch sees every other.
pub(crate) struct Block {
    attention_norm: Norm,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    mlp_norm: Norm,
    mlp: Mlp,
    heads: i32,
    functions: Functions,
}

impl Block {
    /// Towers differ in what they call the two norms and the attention's output.
    pub fn load(
        config: &Config,
        weights: &Weights,
        [attention_norm, mlp_norm, o_proj]: [&str; 3],
        activation: Activation,
        epsilon: f32,
    ) -> Result<Self> {
        let Shape { width, heads, .. } = Shape::read(config)?;
        let norm = |name: &str| Norm::layer(&weights.at(name), width, epsilon, true);
        let linear =
            |name: &str| Linear::load(&weights.at("self_attn").at(name), width, width, true);
        let mlp = MlpSpec {
            width,
            hidden: config.size("intermediate_size")?,
            activation,
            gated: false,
            bias: true,
        };
        Ok(Self {
            attention_norm: norm(attention_norm)?,
            q_proj: linear("q_proj")?,
            k_proj: linear("k_proj")?,
            v_proj: linear("v_proj")?,
            o_proj: linear(o_proj)?,
            mlp_norm: norm(mlp_norm)?,
            mlp: Mlp::load(
                &mlp,
                &weights.at("mlp").renamed(&[("up_proj", "fc1"), ("down_proj", "fc2")]),
            )?,
            heads,
            functions: Functions::of(weights),
        })
    }

    /// `rotate` gives queries and keys their positions, if the tower does that here.
    pub fn forward(&self, x: &Array, rotate: impl Fn(Array) -> Result<Array>) -> Result<Array> {
        let normed = self.attention_norm.forward(x)?;
        let heads = |linear: &Linear| split_heads(&linear.forward(&normed)?, self.heads);
        let queries = rotate(heads(&self.q_proj)?)?;
        let keys = rotate(heads(&self.k_proj)?)?;
        let values = heads(&self.v_proj)?;
        let attended = self.functions.full_attention([&queries, &keys, &values])?;
        let x = x.add(self.o_proj.forward(&attended)?)?;
        Ok(x.add(self.mlp.run(&self.mlp_norm.forward(&x)?)?)?)
    }
}
