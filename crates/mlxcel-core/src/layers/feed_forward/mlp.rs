//! The feed-forward network, alone or as a stack of experts.

use mlx_rs::Array;

use crate::backend::ops::split;
use crate::backend::{Activation, Before, Fusion, Kernels, named_activation};
use crate::layers::basic::{FusedLinear, Layer, Linear, Norm, UnloadedLinear, normed};
use crate::lora::LoraRows;
use crate::{Config, Result, Step, Weights};

/// The shape of a feed-forward network.
#[derive(Clone, Copy)]
pub struct MlpSpec {
    /// The model's hidden size.
    pub width: i32,
    /// The intermediate size.
    pub hidden: i32,
    /// The activation function.
    pub activation: Activation,
    /// `down(activation(gate(x)) · up(x))` rather than `down(activation(up(x)))`.
    pub gated: bool,
    /// Whether the linear layers have biases.
    pub bias: bool,
}

impl MlpSpec {
    /// A gated network without biases, whose activation is named by `activation_key`.
    pub fn read(config: &Config, activation_key: &str) -> Result<Self> {
        Self::read_sized(config, activation_key, "intermediate_size")
    }

    /// Like [`Self::read`], with the intermediate size in `config[size_key]`.
    pub fn read_sized(config: &Config, activation_key: &str, size_key: &str) -> Result<Self> {
        Ok(Self {
            width: config.size("hidden_size")?,
            hidden: config.size(size_key)?,
            activation: named_activation(config, activation_key)?,
            gated: true,
            bias: false,
        })
    }
}

enum Input {
    Plain(Linear),
    Gated(Box<FusedLinear>),
}

/// A feed-forward network (MLP), gated or plain.
pub struct Mlp {
    input: Input,
    down: Linear,
    activation: Activation,
    kernels: &'static dyn Kernels,
}

impl Mlp {
    /// Loads `gate_proj` and `up_proj`, or a fused `gate_up_proj`, and `down_proj`.
    pub fn load(spec: &MlpSpec, weights: &Weights) -> Result<Self> {
        let MlpSpec { width, hidden, bias, .. } = *spec;
        if !(spec.gated && weights.has("gate_up_proj.weight")) {
            return Self::assemble(spec, weights, |name, inputs, outputs| {
                UnloadedLinear::find(&weights.at(name), inputs, outputs, bias)
            });
        }
        let gate_up = Linear::load(&weights.at("gate_up_proj"), width, 2 * hidden, bias)?;
        let down = Linear::load(&weights.at("down_proj"), hidden, width, bias)?;
        Ok(Self::gated(spec, FusedLinear::split(gate_up, [hidden; 2])?, down, weights))
    }

    pub(super) fn gated(
        spec: &MlpSpec,
        gate_up: FusedLinear,
        down: Linear,
        weights: &Weights,
    ) -> Self {
        let input = Input::Gated(Box::new(gate_up));
        Self { input, down, activation: spec.activation, kernels: weights.kernels() }
    }

    /// Builds the network from its linear layers. `part` finds one by its usual name, its inputs
    /// and its outputs.
    pub(super) fn assemble(
        spec: &MlpSpec,
        weights: &Weights,
        part: impl Fn(&str, i32, i32) -> Result<UnloadedLinear>,
    ) -> Result<Self> {
        let widening = |name| part(name, spec.width, spec.hidden);
        let input = if spec.gated {
            Input::Gated(Box::new(FusedLinear::join(
                [widening("gate_proj")?, widening("up_proj")?],
                weights,
            )?))
        } else {
            Input::Plain(widening("up_proj")?.load(weights)?)
        };
        let down = part("down_proj", spec.hidden, spec.width)?.load(weights)?;
        Ok(Self { input, down, activation: spec.activation, kernels: weights.kernels() })
    }

    /// `[.., D]` to `[.., D]`, with each row's adapter applied.
    pub fn run(&self, x: &Array, lora: &LoraRows) -> Result<Array> {
        self.run_fused(None, x, None, lora)
    }

    /// `residual + network(norm(x))`.
    fn run_fused(
        &self,
        norm: Option<&Norm>,
        x: &Array,
        residual: Option<&Array>,
        lora: &LoraRows,
    ) -> Result<Array> {
        let whole = match &self.input {
            Input::Gated(gate_up) => gate_up.whole(),
            Input::Plain(_) => None,
        };
        let Some(gate_up) = whole else {
            let hidden = self.hidden(&normed(x, norm)?, &|linear, x| linear.forward(x, lora))?;
            return self.down.forward_onto(&hidden, residual, lora);
        };
        let both = gate_up.forward_normed(x, norm, lora)?;
        let fusion = Fusion { before: Before::Gate(self.activation), residual };
        self.down.fused(&both, fusion, lora).unwrap_or_else(|| {
            let [gate, up] = split(&both, -1, [both.dim(-1) / 2; 2])?;
            self.down.forward_onto(
                &self.kernels.activate(self.activation, &gate, Some(&up))?,
                residual,
                lora,
            )
        })
    }

    /// Runs the network with `project` in place of `Linear::forward`, as a stack of experts needs.
    pub(super) fn apply(
        &self,
        x: &Array,
        project: impl Fn(&Linear, &Array) -> Result<Array>,
    ) -> Result<Array> {
        project(&self.down, &self.hidden(x, &project)?)
    }

    fn hidden(
        &self,
        x: &Array,
        project: &impl Fn(&Linear, &Array) -> Result<Array>,
    ) -> Result<Array> {
        match &self.input {
            Input::Plain(up) => self.kernels.activate(self.activation, &project(up, x)?, None),
            Input::Gated(gate_up) => {
                let [gate, up] = gate_up.apply(|linear| project(linear, x))?;
                self.kernels.activate(self.activation, &gate, Some(&up))
            }
        }
    }
}

impl Layer for Mlp {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        self.run(x, &step.lora())
    }

    fn forward_residual(
        &self,
        x: &Array,
        norm: &Norm,
        residual: &Array,
        step: &mut Step,
    ) -> Result<Array> {
        self.run_fused(Some(norm), x, Some(residual), &step.lora())
    }
}
