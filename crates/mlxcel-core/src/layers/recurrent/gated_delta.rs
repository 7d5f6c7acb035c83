//! Gated DeltaNet: a short convolution, then a memory that each token corrects by the delta rule.

use mlx_rs::{Array, Dtype, ops};

use super::short_conv::ShortConv;
use crate::backend::ops::{cast, join, scale, softplus, split};
use crate::backend::{
    Activation, Before, Delta, DeltaLayer, Kernels, gated_delta, named_activation,
};
use crate::layers::basic::{FusedLinear, Layer, Linear, Norm, UnloadedLinear, bytes_per_value};
use crate::lora::LoraRows;
use crate::step::Recurrence;
use crate::{Config, Result, StateSize, Step, Weights};

/// The epsilon of the L2 norm of queries and keys, whatever the config says.
const LENGTH_EPSILON: f32 = 1e-6;

/// Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5, or Kimi Delta Attention (KDA), which has
/// a decay for each feature of a key where the other has one for each head.
pub struct GatedDelta {
    shape: Shape,
    /// The projections of the convolution's input, which may be several, and then those of the output
    /// gate and of the logits of beta and of the decay.
    input: FusedLinear,
    /// If those of the output gate and of the decay are of low rank, the second factor of each.
    expansions: Option<[Linear; 2]>,
    conv: ShortConv,
    activation: Activation,
    unit_length: Norm,
    /// The decay rates, `-exp(A_log)`, one for each logit of the decay.
    rates: Array,
    dt_bias: Array,
    /// The least log of a decay, if a sigmoid bounds it.
    decay_bound: Option<f32>,
    norm: Norm,
    output_gate: Activation,
    output: Linear,
    kernels: &'static dyn Kernels,
}

#[derive(Clone, Copy)]
struct Shape {
    key_heads: i32,
    key_dim: i32,
    value_heads: i32,
    value_dim: i32,
}

impl Shape {
    fn read(config: &Config) -> Result<Self> {
        let shape = Self {
            key_heads: config.count("linear_num_key_heads")?,
            key_dim: config.count("linear_key_head_dim")?,
            value_heads: config.count("linear_num_value_heads")?,
            value_dim: config.count("linear_value_head_dim")?,
        };
        if shape.value_heads % shape.key_heads != 0 {
            let complaint = format!("does not divide {} value heads", shape.value_heads);
            return Err(config.invalid("linear_num_key_heads", complaint));
        }
        Ok(shape)
    }

    fn output_norm(self, config: &Config, weights: &Weights) -> Result<Norm> {
        // The reference divides queries by the root of their width. Only the output norm would
        // notice, so its epsilon is scaled instead.
        Norm::rms(weights, self.value_dim, config.positive("rms_norm_eps")? * self.key_dim as f32)
    }

    fn keys(self) -> i32 {
        self.key_heads * self.key_dim
    }

    fn values(self) -> i32 {
        self.value_heads * self.value_dim
    }

    fn channels(self) -> i32 {
        2 * self.keys() + self.values()
    }
}

impl GatedDelta {
    /// Loads the layer under `weights`, in Qwen3-Next's layout or in Qwen3.5's.
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let shape = Shape::read(config)?;
        let width = config.size("hidden_size")?;
        let conv_size = config.count("linear_conv_kernel_dim")?;
        let by_head = |name| weights.tensor_as(name, &[shape.value_heads], Dtype::Float32);
        Ok(Self {
            shape,
            input: load_input(shape, width, weights)?,
            expansions: None,
            conv: ShortConv::load(&weights.at("conv1d"), shape.channels(), conv_size, false)?,
            activation: named_activation(config, "hidden_act")?,
            unit_length: Norm::unit_length(
                weights,
                shape.key_dim,
                LENGTH_EPSILON,
                weights.dtype(),
            )?,
            rates: by_head("A_log")?.exp()?.negative()?,
            dt_bias: by_head("dt_bias")?,
            decay_bound: None,
            norm: shape.output_norm(config, &weights.at("norm"))?,
            output_gate: Activation::Silu,
            output: Linear::load(&weights.at("out_proj"), shape.values(), width, false)?,
            kernels: weights.kernels(),
        })
    }

    /// Gates the output with another function than SiLU.
    pub fn with_output_gate(self, output_gate: Activation) -> Self {
        Self { output_gate, ..self }
    }

    /// Loads Kimi Delta Attention. With a `decay_bound`, the log of a decay lies between that and 0. Unless
    /// the config says `no_kda_lora`, the output gate and the decay come from products of low rank.
    pub fn load_kda(config: &Config, weights: &Weights, decay_bound: Option<f32>) -> Result<Self> {
        let (heads, head_dim) =
            (config.count("linear_num_heads")?, config.count("linear_head_dim")?);
        let shape =
            Shape { key_heads: heads, key_dim: head_dim, value_heads: heads, value_dim: head_dim };
        let (width, features) = (config.size("hidden_size")?, shape.keys());
        let mixed = ["q_proj", "k_proj", "v_proj"].map(|name| (name, features));
        let apart = UnloadedLinear::find_parts(weights, "qkv_proj", mixed, width, false)?;
        let mut parts = UnloadedLinear::joined(&apart)?.map_or(apart.into(), |joined| vec![joined]);
        let is_low_rank = !config.flag("no_kda_lora")?;
        let gates = match is_low_rank {
            true => [("f_a_proj", head_dim), ("b_proj", heads), ("g_a_proj", head_dim)],
            false => [("f_proj", features), ("b_proj", heads), ("g_proj", features)],
        };
        parts.extend(
            UnloadedLinear::find_parts(weights, "fbg_a_proj", gates, width, false)?
                .into_iter()
                .rev(),
        );
        let expansion = |name| Linear::load(&weights.at(name), head_dim, features, false);
        let expansions =
            if is_low_rank { Some([expansion("g_b_proj")?, expansion("f_b_proj")?]) } else { None };
        // mlx-vlm wraps each convolution in a module, and may join the three.
        let conv =
            |name: &str| weights.at(weights.find(&[name, &format!("{name}.conv")], "weight"));
        let joined = weights.at(weights.find(&["qkv_conv.conv", "conv1d"], "weight"));
        let convs = if joined.has("weight") {
            vec![joined]
        } else {
            ["q_conv1d", "k_conv1d", "v_conv1d"].map(conv).into()
        };
        let rates = weights.tensor_as("A_log", &[heads], Dtype::Float32)?.exp()?.negative()?;
        Ok(Self {
            shape,
            input: FusedLinear::join(parts, weights)?,
            expansions,
            conv: ShortConv::joined(
                &convs,
                shape.channels(),
                config.count("linear_conv_kernel_dim")?,
            )?,
            activation: named_activation(config, "hidden_act")?,
            // Its keys go on in `f32`, so rounding them here would only lose bits.
            unit_length: Norm::unit_length(weights, head_dim, LENGTH_EPSILON, Dtype::Float32)?,
            rates: ops::repeat::<f32>(rates, head_dim)?,
            dt_bias: weights.tensor_as("dt_bias", &[features], Dtype::Float32)?,
            decay_bound,
            norm: shape.output_norm(config, &weights.at("o_norm"))?,
            output_gate: Activation::Sigmoid,
            output: Linear::load(&weights.at("o_proj"), features, width, false)?,
            kernels: weights.kernels(),
        })
    }
}

fn load_input(shape: Shape, width: i32, weights: &Weights) -> Result<FusedLinear> {
    let Shape { key_heads, key_dim, value_heads, .. } = shape;
    let linear =
        |name: &str, outputs| UnloadedLinear::find(&weights.at(name), width, outputs, false);
    if !weights.has("in_proj_qkvz.weight") {
        let parts = [
            linear("in_proj_qkv", shape.channels())?,
            linear("in_proj_z", shape.values())?,
            linear("in_proj_b", value_heads)?,
            linear("in_proj_a", value_heads)?,
        ];
        return FusedLinear::join(parts, weights);
    }
    // Qwen3-Next interleaves its projections, with one group of outputs for each key head.
    let values = shape.values() / key_heads;
    let [queries, keys, values, gate] = linear("in_proj_qkvz", shape.channels() + shape.values())?
        .deinterleave(key_heads, [key_dim, key_dim, values, values])?;
    let [beta, decay] = linear("in_proj_ba", 2 * value_heads)?
        .deinterleave(key_heads, [value_heads / key_heads; 2])?;
    let convolved = UnloadedLinear::joined(&[queries, keys, values])?;
    FusedLinear::join(
        [convolved.expect("parts of one matrix are stored alike"), gate, beta, decay],
        weights,
    )
}

impl Recurrence for GatedDelta {
    fn initial(&self, batch: i32) -> Result<Vec<Array>> {
        let Shape { key_dim, value_heads, value_dim, .. } = self.shape;
        let memory = ops::zeros::<f32>(&[batch, value_heads, value_dim, key_dim])?;
        Ok(vec![self.conv.initial(batch)?, memory])
    }

    fn advance(
        &self,
        inputs: &[Array],
        state: &[Array],
        _lora: &LoraRows,
    ) -> Result<(Array, Vec<Array>)> {
        if let Some(fused) =
            self.as_fused().and_then(|layer| self.kernels.fused_delta(layer, inputs, state))
        {
            let [y, recent, memory] = fused?;
            return Ok((y, vec![recent, memory]));
        }
        let [queries, keys, values, recent] = self.convolve(&inputs[0], &state[0])?;
        let operands = [&inputs[1], &inputs[2], &self.dt_bias, &self.rates];
        let [beta, mut log_decay, mut decay] =
            self.kernels.elementwise(self.decay_bound, operands, [], gates)?;
        if decay.shape() != beta.shape() {
            (log_decay, decay) = (log_decay.reshape(keys.shape())?, decay.reshape(keys.shape())?);
        }
        let delta = Delta { queries, keys, values, log_decay, decay, beta };
        let [y, memory] = gated_delta(&delta, &state[1])?;
        Ok((self.norm.forward(&y)?, vec![recent, memory]))
    }
}

/// Beta, the log of the decay, and the decay, all in `f32` as MLX's kernel takes them.
fn gates(
    bound: Option<f32>,
    [beta, decay, dt_bias, rates]: [&Array; 4],
    []: [Option<&Array>; 0],
) -> Result<[Array; 3]> {
    let log_decay = match bound {
        Some(bound) => {
            scale(&ops::sigmoid(decay.add(dt_bias)?.multiply(rates)?.negative()?)?, bound)?
        }
        None => softplus(&decay.add(dt_bias)?)?.multiply(rates)?,
    };
    Ok([cast(&ops::sigmoid(beta)?, Dtype::Float32)?, log_decay.clone(), log_decay.exp()?])
}

impl GatedDelta {
    /// The queries, keys and values, each `[B, L, heads, _]`, and the convolution's next state.
    fn convolve(&self, x: &Array, state: &Array) -> Result<[Array; 4]> {
        let Shape { key_heads, key_dim, value_dim, .. } = self.shape;
        let (batch, length) = (x.dim(0), x.dim(1));
        let (keys, values) = (self.shape.keys(), self.shape.values());
        let by_head = |x: Array, width: i32| x.reshape(&[batch, length, -1, width]);
        let unit = |x: Array| self.unit_length.forward(&by_head(x, key_dim)?);
        // An activation reads a slice in place, so one for each part leaves no slice to copy.
        if self.kernels.avoids_slices() && batch * length > 1 {
            let [convolved, recent] = self.conv.forward(x, state, None)?;
            let [queries, keys, values] = split(&convolved, -1, [keys, keys, values])?
                .map(|part| self.kernels.activate(self.activation, &part, None));
            return Ok([unit(queries?)?, unit(keys?)?, by_head(values?, value_dim)?, recent]);
        }
        let [activated, recent] = self.conv.forward(x, state, Some(self.activation))?;
        let [both, values] = split(&activated, -1, [2 * keys, values])?;
        let [queries, keys] = split(&unit(both)?, 2, [key_heads; 2])?;
        Ok([queries, keys, by_head(values, value_dim)?, recent])
    }

    fn as_fused(&self) -> Option<DeltaLayer<'_>> {
        let Before::RmsNorm(weight, epsilon) = self.norm.as_fused()? else { return None };
        Some(DeltaLayer {
            taps: &self.conv.taps,
            activation: self.activation,
            length_epsilon: LENGTH_EPSILON,
            rates: &self.rates,
            dt_bias: &self.dt_bias,
            decay_bound: self.decay_bound,
            norm: (weight, epsilon),
        })
    }

    /// The layer's output for `norm(x)`, before the output projection.
    fn mix(&self, x: &Array, norm: Option<&Norm>, step: &mut Step) -> Result<Array> {
        let parts = self.input.apply_normed(x, norm, &step.lora())?;
        let (mixed, [gate, beta, decay]) =
            parts.split_last_chunk().expect("these parts were joined");
        let (mut gate, mut decay) = (step.output_rows(gate)?, decay.clone());
        if let Some([of_gate, of_decay]) = &self.expansions {
            (gate, decay) =
                (of_gate.forward(&gate, &step.lora())?, of_decay.forward(&decay, &step.lora())?);
        }
        let y = step.recur(self, &[join(mixed, -1)?, beta.clone(), decay])?;
        self.kernels.activate(self.output_gate, &gate, Some(&y))
    }
}

impl Layer for GatedDelta {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        self.output.forward(&self.mix(x, None, step)?, &step.lora())
    }

    fn forward_residual(
        &self,
        x: &Array,
        norm: &Norm,
        residual: &Array,
        step: &mut Step,
    ) -> Result<Array> {
        self.output.forward_onto(&self.mix(x, Some(norm), step)?, Some(residual), &step.lora())
    }

    fn states(&self) -> Vec<StateSize> {
        let memory = self.shape.values() as u64 * self.shape.key_dim as u64;
        let fixed_bytes = self.conv.state_bytes() + memory * bytes_per_value(Dtype::Float32);
        vec![StateSize { fixed_bytes, ..StateSize::default() }]
    }
}
