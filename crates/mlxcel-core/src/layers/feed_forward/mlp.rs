//! The feed-forward network, alone or as a stack of experts.

use mlx_rs::Array;

use crate::backend::ops::split;
use crate::backend::{Activation, Before, Fusion, Kernels, named_activation};
use crate::layers::basic::{Fused, Layer, Linear, Norm, UnreadLinear, normed};
use crate::lora::LoraRows;
use crate::{Config, Result, Step, Weights};

/// The shape of a feed-forward network.
#[derive(Clone, Copy)]
pub struct MlpSpec {
    pub width: i32,
    pub hidden: i32,
    pub activation: Activation,
    /// `down(activation(gate(x)) · up(x))` rather than `down(activation(up(x)))`.
    pub gated: bool,
    pub bias: bool,
}

impl MlpSpec {
    /// A gated network without biases, whose activation is named by `activation_key`.
    pub fn read(config: &Config, activation_key: &str) -> Result<Self> {
        Self::read_sized(config, activation_key, "intermediate_size")
    }

    /// The same, with `config[size_key]` hidden features.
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
    Gated(Box<Fused>),
}

/// A feed-forward network.
pub struct Mlp {
    input: Input,
    down: Linear,
    activation: Activation,
    kernels: &'static dyn Kernels,
}

impl Mlp {
    pub fn load(spec: &MlpSpec, weights: &Weights) -> Result<Self> {
        let MlpSpec { width, hidden, bias, .. } = *spec;
        if !(spec.gated && weights.has("gate_up_proj.weight")) {
            return Self::assemble(spec, weights, |name, inputs, outputs| {
                UnreadLinear::take(&weights.at(name), inputs, outputs, bias)
            });
        }
        let gate_up = Linear::load(&weights.at("gate_up_proj"), width, 2 * hidden, bias)?;
        let down = Linear::load(&weights.at("down_proj"), hidden, width, bias)?;
        Ok(Self::gated(spec, Fused::divide(gate_up, [hidden; 2])?, down, weights))
    }

    pub(super) fn gated(spec: &MlpSpec, gate_up: Fused, down: Linear, weights: &Weights) -> Self {
        let input = Input::Gated(Box::new(gate_up));
        Self { input, down, activation: spec.activation, kernels: weights.kernels() }
    }

    /// Builds the network from `part`, which takes a projection's usual name, inputs and outputs.
    pub(super) fn assemble(
        spec: &MlpSpec,
        weights: &Weights,
        part: impl Fn(&str, i32, i32) -> Result<UnreadLinear>,
    ) -> Result<Self> {
        let widening = |name| part(name, spec.width, spec.hidden);
        let input = if spec.gated {
            Input::Gated(Box::new(Fused::join(
                [widening("gate_proj")?, widening("up_proj")?],
                weights,
            )?))
        } else {
            Input::Plain(widening("up_proj")?.read(weights)?)
        };
        let down = part("down_proj", spec.hidden, spec.width)?.read(weights)?;
        Ok(Self { input, down, activation: spec.activation, kernels: weights.kernels() })
    }

    /// `[.., D]` to `[.., D]`, with each row's adapter applied.
    pub fn run(&self, x: &Array, lora: &LoraRows) -> Result<Array> {
        self.run_between(None, x, None, lora)
    }

    /// `residual + network(norm(x))`.
    fn run_between(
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

    /// Runs the network, given the way to apply a projection.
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
        kept: &Array,
        step: &mut Step,
    ) -> Result<Array> {
        self.run_between(Some(norm), x, Some(kept), &step.lora())
    }
}
