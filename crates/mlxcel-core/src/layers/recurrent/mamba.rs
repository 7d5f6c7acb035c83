//! Mamba-1 and Mamba-2: a short convolution, then a selective state-space scan.

use mlx_rs::{Array, Dtype, ops};

use super::short_conv::ShortConv;
use crate::backend::ops::{cast, plus, softplus, split};
use crate::backend::{Activation, Kernels, Scan};
use crate::layers::basic::{FusedLinear, Layer, Linear, Norm, bytes_per_value};
use crate::lora::LoraRows;
use crate::step::Recurrence;
use crate::{Config, Result, StateSize, Step, Weights};

/// The convolution and the scan, which both versions share. Each of the two has a state.
///
/// `H` is the number of heads, `P` the width of a head, and `N` the state size.
struct StateSpace {
    conv: ShortConv,
    activation: Activation,
    /// The decay rates, `-exp(A_log)`: `[H, N]` in Mamba-1 and `[H, 1]` in Mamba-2.
    rates: Array,
    /// `[H, 1]`: how much of the input bypasses the state.
    skip: Array,
    /// `[H, P, N]`.
    state_shape: [i32; 3],
    kernels: &'static dyn Kernels,
}

impl StateSpace {
    fn load(
        weights: &Weights,
        conv: ShortConv,
        activation: Activation,
        rates: &[i32],
        state_shape: [i32; 3],
    ) -> Result<Self> {
        let heads = state_shape[0];
        let rates = weights.tensor_as("A_log", rates, Dtype::Float32)?.exp()?.negative()?;
        Ok(Self {
            conv,
            activation,
            rates: rates.reshape(&[heads, -1])?,
            skip: weights.tensor_as("D", &[heads], Dtype::Float32)?.reshape(&[heads, 1])?,
            state_shape,
            kernels: weights.kernels(),
        })
    }

    fn initial(&self, batch: i32) -> Result<Vec<Array>> {
        let [heads, width, size] = self.state_shape;
        // The scan's state is `f32`: it sums over the whole sequence, and half precision would
        // drift.
        Ok(vec![self.conv.initial(batch)?, ops::zeros::<f32>(&[batch, heads, width, size])?])
    }

    /// Convolves `x`, has `prepare` derive the scan's `[x, dt, b, c]` from the result, and scans.
    /// Returns `[B, L, H · P]` and the next state.
    fn advance(
        &self,
        x: &Array,
        state: &[Array],
        prepare: impl FnOnce(&Array) -> Result<[Array; 4]>,
    ) -> Result<(Array, Vec<Array>)> {
        let (batch, length) = (x.dim(0), x.dim(1));
        let [heads, width, size] = self.state_shape;
        let [convolved, recent] = self.conv.forward(x, &state[0], Some(self.activation))?;
        let [input, dt, b, c] = prepare(&convolved)?;
        let by_group = |x: Array| x.reshape(&[batch, length, -1, size]);
        let scan = Scan {
            x: input.reshape(&[batch, length, heads, width])?,
            dt,
            a: self.rates.clone(),
            b: by_group(b)?,
            c: by_group(c)?,
        };
        let [y, scanned] = self.kernels.selective_scan(&scan, &state[1])?;
        let [y] = self.kernels.elementwise(
            (),
            [&y, &scan.x, &self.skip],
            [],
            |(), [y, x, skip], []| Ok([cast(&y.add(x.multiply(skip)?)?, x.dtype())?]),
        )?;
        Ok((y.reshape(&[batch, length, -1])?, vec![recent, scanned]))
    }

    fn state(&self) -> StateSize {
        let scan: u64 = self.state_shape.iter().map(|&size| size as u64).product();
        StateSize {
            fixed_bytes: self.conv.state_bytes() + scan * bytes_per_value(Dtype::Float32),
            unrolls: self.kernels.is_mlx() && self.rates.dim(1) > 1,
            ..StateSize::default()
        }
    }
}

/// The limits of a time step that has none.
const UNLIMITED: [f32; 2] = [0.0, f32::INFINITY];

/// `softplus(logits + bias)` in `f32`, kept within limits.
fn time_step(
    [least, most]: [f32; 2],
    [logits]: [&Array; 1],
    [bias]: [Option<&Array>; 1],
) -> Result<[Array; 1]> {
    let mut dt = softplus(&plus(logits.clone(), bias)?)?;
    if least > 0.0 {
        dt = ops::maximum(dt, Array::from_f32(least))?;
    }
    if most.is_finite() {
        dt = ops::minimum(dt, Array::from_f32(most))?;
    }
    Ok([dt])
}

/// The shape of a Mamba-1 layer.
#[derive(Clone, Copy)]
pub struct Mamba1Spec {
    /// The model's hidden size.
    pub width: i32,
    /// The number of channels.
    pub inner: i32,
    /// The size of each channel's state.
    pub state_size: i32,
    /// The rank of the projection to the time step.
    pub dt_rank: i32,
    /// The number of tokens that the convolution spans.
    pub conv_size: i32,
    /// Whether the convolution has a bias.
    pub conv_bias: bool,
    /// Whether the input and output projections have biases.
    pub bias: bool,
    /// The activation after the convolution, and of the gate.
    pub activation: Activation,
    /// The epsilon of the norms.
    pub epsilon: f32,
}

/// Mamba-1, with a decay for each channel and state, and norms on dt, B and C as in Jamba.
pub struct Mamba1 {
    spec: Mamba1Spec,
    input: Linear,
    /// `x_proj`, which makes the time step, B and C from the convolved input.
    selection: FusedLinear,
    selection_norms: [Norm; 3],
    dt: Linear,
    state_space: StateSpace,
    output: Linear,
}

impl Mamba1 {
    /// Loads the layer under `weights`.
    pub fn load(spec: &Mamba1Spec, weights: &Weights) -> Result<Self> {
        let Mamba1Spec { width, inner, state_size, dt_rank, bias, .. } = *spec;
        let linear = |name: &str, inputs, outputs, bias| {
            Linear::load(&weights.at(name), inputs, outputs, bias)
        };
        let norm = |name: &str, width| Norm::rms(&weights.at(name), width, spec.epsilon);
        Ok(Self {
            spec: *spec,
            input: linear("in_proj", width, 2 * inner, bias)?,
            selection: FusedLinear::split(
                linear("x_proj", inner, dt_rank + 2 * state_size, false)?,
                [dt_rank, state_size, state_size],
            )?,
            selection_norms: [
                norm("dt_layernorm", dt_rank)?,
                norm("b_layernorm", state_size)?,
                norm("c_layernorm", state_size)?,
            ],
            dt: linear("dt_proj", dt_rank, inner, true)?,
            state_space: StateSpace::load(
                weights,
                ShortConv::load(&weights.at("conv1d"), inner, spec.conv_size, spec.conv_bias)?,
                spec.activation,
                &[inner, state_size],
                [inner, 1, state_size],
            )?,
            output: linear("out_proj", inner, width, bias)?,
        })
    }
}

impl Recurrence for Mamba1 {
    fn initial(&self, batch: i32) -> Result<Vec<Array>> {
        self.state_space.initial(batch)
    }

    fn advance(
        &self,
        inputs: &[Array],
        state: &[Array],
        lora: &LoraRows,
    ) -> Result<(Array, Vec<Array>)> {
        let kernels = self.state_space.kernels;
        let [dt_norm, b_norm, c_norm] = &self.selection_norms;
        self.state_space.advance(&inputs[0], state, |x| {
            let [dt, b, c] = self.selection.apply_unsliced(x, lora, kernels)?;
            let dt = self.dt.forward(&dt_norm.forward(&dt)?, lora)?;
            let [dt] = kernels.elementwise(UNLIMITED, [&dt], [None], time_step)?;
            Ok([x.clone(), dt, b_norm.forward(&b)?, c_norm.forward(&c)?])
        })
    }
}

impl Layer for Mamba1 {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let Mamba1Spec { inner, activation, .. } = self.spec;
        let [x, gate] = split(&self.input.forward(x, &step.lora())?, -1, [inner, inner])?;
        let y = step.recur(self, &[x])?;
        self.output.forward(
            &self.state_space.kernels.activate(activation, &step.output_rows(&gate)?, Some(&y))?,
            &step.lora(),
        )
    }

    fn states(&self) -> Vec<StateSize> {
        vec![self.state_space.state()]
    }
}

/// The shape of a Mamba-2 layer.
#[derive(Clone, Copy)]
pub struct Mamba2Spec {
    /// The model's hidden size.
    pub width: i32,
    /// The number of heads.
    pub heads: i32,
    /// The number of channels in a head.
    pub head_dim: i32,
    /// The number of groups of heads that share their B and C.
    pub groups: i32,
    /// The size of each channel's state.
    pub state_size: i32,
    /// The number of tokens that the convolution spans.
    pub conv_size: i32,
    /// Whether the convolution has a bias.
    pub conv_bias: bool,
    /// Whether the input and output projections have biases.
    pub bias: bool,
    /// The activation after the convolution.
    pub activation: Activation,
    /// The smallest and the largest time step.
    pub dt_limit: [f32; 2],
    /// The epsilon of the output norm.
    pub epsilon: f32,
}

impl Mamba2Spec {
    /// `config[key]`, a number of groups that must divide the `heads`.
    pub fn read_groups(config: &Config, key: &str, heads: i32) -> Result<i32> {
        let groups = config.count(key)?;
        if heads % groups != 0 {
            let complaint = format!("is {groups}, which does not divide {heads} Mamba heads");
            return Err(config.invalid(key, complaint));
        }
        Ok(groups)
    }
}

/// Mamba-2, with one decay a head.
pub struct Mamba2 {
    spec: Mamba2Spec,
    input: Linear,
    dt_bias: Array,
    state_space: StateSpace,
    norm_weight: Array,
    output: Linear,
}

impl Mamba2 {
    /// Loads the layer under `weights`.
    pub fn load(spec: &Mamba2Spec, weights: &Weights) -> Result<Self> {
        let Mamba2Spec { width, heads, head_dim, state_size, bias, .. } = *spec;
        let inner = heads * head_dim;
        let channels = inner + 2 * spec.groups * state_size;
        Ok(Self {
            spec: *spec,
            input: Linear::load(&weights.at("in_proj"), width, inner + channels + heads, bias)?,
            dt_bias: weights.tensor_as("dt_bias", &[heads], Dtype::Float32)?,
            state_space: StateSpace::load(
                weights,
                ShortConv::load(&weights.at("conv1d"), channels, spec.conv_size, spec.conv_bias)?,
                spec.activation,
                &[heads],
                [heads, head_dim, state_size],
            )?,
            norm_weight: weights.tensor("norm.weight", &[inner])?,
            output: Linear::load(&weights.at("out_proj"), inner, width, bias)?,
        })
    }
}

impl Recurrence for Mamba2 {
    fn initial(&self, batch: i32) -> Result<Vec<Array>> {
        self.state_space.initial(batch)
    }

    fn advance(
        &self,
        inputs: &[Array],
        state: &[Array],
        _lora: &LoraRows,
    ) -> Result<(Array, Vec<Array>)> {
        let inner = self.spec.heads * self.spec.head_dim;
        let shared = self.spec.groups * self.spec.state_size;
        self.state_space.advance(&inputs[0], state, |xbc| {
            let [x, b, c] = split(xbc, -1, [inner, shared, shared])?;
            Ok([x, inputs[1].clone(), b, c])
        })
    }
}

impl Layer for Mamba2 {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let Mamba2Spec { heads, head_dim, groups, state_size, dt_limit, epsilon, .. } = self.spec;
        let inner = heads * head_dim;
        let shared = groups * state_size;
        let kernels = self.state_space.kernels;
        let [gate, xbc, dt] =
            split(&self.input.forward(x, &step.lora())?, -1, [inner, inner + 2 * shared, heads])?;
        let [dt] = kernels.elementwise(dt_limit, [&dt], [Some(&self.dt_bias)], time_step)?;
        let y = step.recur(self, &[xbc, dt])?;
        // The gate is applied before the norm, and each group is normalised separately.
        let gated = kernels.activate(Activation::Silu, &step.output_rows(&gate)?, Some(&y))?;
        let normalised = if groups == 1 && kernels.is_mlx() {
            kernels.rms_norm(&gated, Some(&self.norm_weight), epsilon)?
        } else {
            let by_group =
                kernels.rms_norm(&gated.reshape(&[-1, inner / groups])?, None, epsilon)?;
            by_group.reshape(gated.shape())?.multiply(&self.norm_weight)?
        };
        self.output.forward(&normalised, &step.lora())
    }

    fn states(&self) -> Vec<StateSize> {
        vec![self.state_space.state()]
    }
}
