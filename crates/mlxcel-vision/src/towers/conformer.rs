//! Gemma 4's audio tower: a Conformer whose attention sees a few neighbouring tokens.

use std::f32::consts::{E, LN_2};

use mlx_rs::{Array, Dtype, ops};
use mlxcel_core::backend::ops::{cast, scalar, scale, select_rows, soft_cap, softplus, split};
use mlxcel_core::layers::{Activation, Functions, Linear, NO_LORA, Norm, named_activation};
use mlxcel_core::{Config, Result, Weights};

use super::clamped::Clamped;
use super::sound::{Subsampling, sinusoids};

/// The epsilon of the norms that the config's does not reach.
const EPSILON: f32 = 1e-6;

pub(crate) struct Conformer {
    subsampling: [(Subsampling, Norm); 2],
    input: Linear,
    layers: Vec<Layer>,
    output: Linear,
    spec: Spec,
}

/// What all layers have in common.
#[derive(Clone, Copy)]
struct Spec {
    width: i32,
    is_clamped: bool,
    activation: Activation,
    /// No value that goes into a norm is larger than this.
    limit: f32,
    functions: Functions,
}

impl Conformer {
    /// The channels of the two convolutions. The first is the number of mel bands too.
    pub fn channels(config: &Config) -> Result<[i32; 2]> {
        const KEY: &str = "subsampling_conv_channels";
        match config.get::<[i32; 2]>(KEY)? {
            channels @ [4..=4096, 1..=4096] => Ok(channels),
            _ => Err(config.unsupported(KEY)),
        }
    }

    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let spec = Spec {
            width: config.size("hidden_size")?,
            is_clamped: config.flag("use_clipped_linears")?,
            activation: named_activation(config, "hidden_act")?,
            limit: config.positive("gradient_clipping")?,
            functions: Functions::of(weights),
        };
        let [first, second] = Self::channels(config)?;
        let stem = weights.at("subsample_conv_projection");
        let stage = |name: &str, inputs, outputs| -> Result<_> {
            let (weights, epsilon) = (stem.at(name), config.positive("rms_norm_eps")?);
            let norm = Norm::layer(&weights.at("norm"), outputs, epsilon, false)?;
            Ok((Subsampling::load(&weights.at("conv"), inputs, outputs, false)?, norm))
        };
        let layer = |index| Layer::load(config, spec, &weights.at("layers").at(index));
        let outputs = config.size("output_proj_dims")?;
        Ok(Self {
            subsampling: [stage("layer0", 1, first)?, stage("layer1", first, second)?],
            input: Linear::load(
                &stem.at("input_proj_linear"),
                first / 4 * second,
                spec.width,
                false,
            )?,
            layers: (0..config.count("num_hidden_layers")?).map(layer).collect::<Result<_>>()?,
            output: Linear::load(&weights.at("output_proj"), spec.width, outputs, true)?,
            spec,
        })
    }

    /// `[1, frames, bands]` to `[1, tokens, D]`, with a token for every four frames.
    pub fn forward(&self, frames: &Array) -> Result<Array> {
        let mut x = frames.expand_dims(3)?;
        for (convolution, norm) in &self.subsampling {
            let normed = norm.forward(&convolution.forward(&x)?)?;
            x = self.spec.functions.activate(Activation::Relu, &normed)?;
        }
        x = self.input.forward(&x.flatten(2, 3)?, NO_LORA)?;
        for layer in &self.layers {
            x = layer.forward(&x, self.spec)?;
        }
        self.output.forward(&x, NO_LORA)
    }
}

impl Spec {
    /// A linear layer whose widths are these multiples of the tower's.
    fn linear(self, weights: &Weights, inputs: i32, outputs: i32) -> Result<Clamped> {
        Clamped::load(weights, inputs * self.width, outputs * self.width, self.is_clamped)
    }

    fn norm(self, weights: &Weights) -> Result<Norm> {
        Norm::rms(weights, self.width, EPSILON)
    }

    fn clip(self, x: &Array) -> Result<Array> {
        Ok(ops::minimum(ops::maximum(x, scalar(-self.limit, x)?)?, scalar(self.limit, x)?)?)
    }
}

struct Layer {
    /// The first of the layer's blocks, and the last.
    feed_forward: [FeedForward; 2],
    attention: Attention,
    convolution: Convolution,
    /// The norms before and after attention, and of the layer's output.
    norms: [Norm; 3],
}

impl Layer {
    fn load(config: &Config, spec: Spec, weights: &Weights) -> Result<Self> {
        let feed_forward = |name: &str| FeedForward::load(config, spec, &weights.at(name));
        let norm = |name: &str| spec.norm(&weights.at(name));
        Ok(Self {
            feed_forward: [feed_forward("feed_forward1")?, feed_forward("feed_forward2")?],
            attention: Attention::load(config, spec, &weights.at("self_attn"))?,
            convolution: Convolution::load(config, spec, &weights.at("lconv1d"))?,
            norms: [norm("norm_pre_attn")?, norm("norm_post_attn")?, norm("norm_out")?],
        })
    }

    fn forward(&self, x: &Array, spec: Spec) -> Result<Array> {
        let [before_attention, after_attention, last] = &self.norms;
        let x = self.feed_forward[0].forward(x, spec)?;
        let attended = self.attention.forward(&before_attention.forward(&spec.clip(&x)?)?)?;
        let x = x.add(after_attention.forward(&spec.clip(&attended)?)?)?;
        let x = self.feed_forward[1].forward(&self.convolution.forward(&x, spec)?, spec)?;
        last.forward(&spec.clip(&x)?)
    }
}

struct FeedForward {
    before: Norm,
    up: Clamped,
    down: Clamped,
    after: Norm,
    residual_weight: f32,
}

impl FeedForward {
    fn load(config: &Config, spec: Spec, weights: &Weights) -> Result<Self> {
        Ok(Self {
            before: spec.norm(&weights.at("pre_layer_norm"))?,
            up: spec.linear(&weights.at("ffw_layer_1"), 1, 4)?,
            down: spec.linear(&weights.at("ffw_layer_2"), 4, 1)?,
            after: spec.norm(&weights.at("post_layer_norm"))?,
            residual_weight: config.get("residual_weight")?,
        })
    }

    fn forward(&self, x: &Array, spec: Spec) -> Result<Array> {
        let hidden = self.up.forward(&self.before.forward(&spec.clip(x)?)?)?;
        let output = self.down.forward(&spec.functions.activate(spec.activation, &hidden)?)?;
        Ok(x.add(scale(&self.after.forward(&spec.clip(&output)?)?, self.residual_weight)?)?)
    }
}

/// A gated, causal convolution of each channel over time.
struct Convolution {
    before: Norm,
    input: Clamped,
    /// `[taps, width]`, the earliest first.
    taps: Array,
    norm: Norm,
    output: Clamped,
}

impl Convolution {
    fn load(config: &Config, spec: Spec, weights: &Weights) -> Result<Self> {
        const TAPS: &str = "depthwise_conv1d.weight";
        let (width, count) = (spec.width, config.count("conv_kernel_size")?);
        let channels_last = [width, count, 1];
        let is_last = weights.shape_of(TAPS).is_some_and(|shape| shape == channels_last);
        let taps =
            weights.tensor(TAPS, &if is_last { channels_last } else { [width, 1, count] })?;
        let norm =
            |name: &str| Norm::rms(&weights.at(name), width, config.positive("rms_norm_eps")?);
        Ok(Self {
            before: norm("pre_layer_norm")?,
            input: spec.linear(&weights.at("linear_start"), 1, 2)?,
            taps: taps.reshape(&[width, count])?.swap_axes(0, 1)?,
            norm: norm("conv_norm")?,
            output: spec.linear(&weights.at("linear_end"), 1, 1)?,
        })
    }

    fn forward(&self, x: &Array, spec: Spec) -> Result<Array> {
        let [value, gate] =
            split(&self.input.forward(&self.before.forward(x)?)?, 2, [spec.width; 2])?;
        let gated = spec.functions.gate(Activation::Sigmoid, &gate, &value)?;
        let earlier = windows(&cast(&gated, Dtype::Float32)?, self.taps.dim(0) - 1, 0)?;
        let convolved = cast(&earlier.multiply(&self.taps)?.sum_axis(2, false)?, x.dtype())?;
        let normed = self.norm.forward(&spec.clip(&convolved)?)?;
        Ok(x.add(self.output.forward(&spec.functions.activate(spec.activation, &normed)?)?)?)
    }
}

/// `[1, T, D]` to `[1, T, before + 1 + after, D]`: each token with its neighbours, and zeros beyond the
/// ends.
fn windows(x: &Array, before: i32, after: i32) -> Result<Array> {
    let (length, size) = (x.dim(1), before + 1 + after);
    let padded = ops::pad(x, &[(0, 0), (before, after), (0, 0)], None, None)?;
    let rows = Vec::from_iter((0..length).flat_map(|token| token..token + size));
    Ok(select_rows(&padded, 1, &rows)?.reshape(&[1, length, size, -1])?)
}

/// Attention over a short window, with a learnt key for each distance. It is computed in `f32`.
struct Attention {
    q_proj: Clamped,
    k_proj: Clamped,
    v_proj: Clamped,
    post: Clamped,
    /// Makes the key of a distance from its row of `distances`.
    relative_k_proj: Linear,
    /// Position embeddings, `[1, window, width]`.
    distances: Array,
    per_dim_scale: Array,
    heads: i32,
    /// How many tokens a token sees before itself, and after.
    reach: [i32; 2],
    cap: f32,
}

impl Attention {
    fn load(config: &Config, spec: Spec, weights: &Weights) -> Result<Self> {
        let (width, heads) = (spec.width, config.count("num_attention_heads")?);
        if width % heads != 0 || width % 2 != 0 {
            return Err(config.invalid("hidden_size", "must be even, and a multiple of the heads"));
        }
        let past = config.count("attention_context_left")? - 1;
        let future = config.index("attention_context_right")?;
        if past == 0 {
            return Err(config.unsupported("attention_context_left"));
        }
        let reach = [past - 1, (future - 1).max(0)];
        // transformers attends in blocks. Its positions count down from half of a block's keys, starting
        // `past` tokens back, and a key beyond position zero gets none.
        let farthest = (config.count("attention_chunk_size")? + past + future) / 2;
        let embedding = |offset: i32| {
            let position = farthest - past - offset;
            sinusoids(position, width).map(move |value| if position < 0 { 0.0 } else { value })
        };
        let distances = (-reach[0]..=reach[1]).flat_map(embedding);
        let distances = Array::from_iter(distances, &[1, reach[0] + 1 + reach[1], width]);
        let linear = |name: &str| spec.linear(&weights.at(name), 1, 1);
        Ok(Self {
            q_proj: linear("q_proj")?,
            k_proj: linear("k_proj")?,
            v_proj: linear("v_proj")?,
            post: linear("post")?,
            relative_k_proj: Linear::load(&weights.at("relative_k_proj"), width, width, false)?,
            distances: cast(&distances, weights.dtype())?,
            per_dim_scale: weights.tensor_as("per_dim_scale", &[width / heads], Dtype::Float32)?,
            heads,
            reach,
            cap: config.positive("attention_logit_cap")?,
        })
    }

    fn forward(&self, x: &Array) -> Result<Array> {
        let [before, after] = self.reach;
        let (length, head_dim) = (x.dim(1), self.per_dim_scale.dim(0));
        let project = |linear: &Clamped| cast(&linear.forward(x)?, Dtype::Float32);
        // `[T, window, heads, head_dim]`, where a query's window is itself alone.
        let by_head = |x: Array| x.reshape(&[length, -1, self.heads, head_dim]);

        let gain = scale(&softplus(&self.per_dim_scale)?, (head_dim as f32).powf(-0.5) / LN_2)?;
        let queries = by_head(project(&self.q_proj)?)?.multiply(gain)?;
        let keys = windows(&scale(&project(&self.k_proj)?, E.ln_1p() / LN_2)?, before, after)?;
        let keys = by_head(keys.add(self.relative_k_proj.forward(&self.distances, NO_LORA)?)?)?;
        let scores = soft_cap(&queries.multiply(keys)?.sum_axis(3, true)?, self.cap)?;

        let places = (0..length).flat_map(|token| token - before..=token + after);
        let mask =
            places.map(|key| if (0..length).contains(&key) { 0.0 } else { f32::NEG_INFINITY });
        let mask = Array::from_iter(mask, &[length, before + 1 + after, 1, 1]);
        let shares = ops::softmax_axis(scores.add(mask)?, 1, true)?;
        let values = by_head(windows(&project(&self.v_proj)?, before, after)?)?;
        let attended = values.multiply(shares)?.sum_axis(1, false)?.reshape(x.shape())?;
        self.post.forward(&cast(&attended, x.dtype())?)
    }
}
