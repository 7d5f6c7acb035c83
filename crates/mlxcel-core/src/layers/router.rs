//! How a mixture chooses its experts, on the device.

use mlx_rs::{Array, Dtype, ops};

use super::Linear;
use crate::matrix::Matrix;
use crate::ops::{bottom_indices, cast, scale, top_indices};
use crate::{Config, Result, Weights};

/// Scores the experts for each token, and keeps the best.
pub struct Router {
    gate: Linear,
    pub(super) experts: i32,
    pub(super) active: i32,
    renormalise: bool,
    scoring: Scoring,
}

enum Scoring {
    Softmax,
    Sigmoid,
    GroupedSigmoid { bias: Array, groups: i32, active_groups: i32, factor: f32 },
}

impl Router {
    /// A softmax over all experts, of which there are `config[experts_key]`.
    pub fn softmax(
        config: &Config,
        weights: &Weights,
        experts_key: &str,
        renormalise: bool,
    ) -> Result<Self> {
        let experts = config.count(experts_key)?;
        let gate = Linear::load(weights, config.size("hidden_size")?, experts, false)?;
        Ok(Self {
            gate,
            experts,
            active: active_experts(config, experts)?,
            renormalise,
            scoring: Scoring::Softmax,
        })
    }

    /// Llama 4's router: each chosen expert's share is the sigmoid of its own score.
    pub fn sigmoid(config: &Config, weights: &Weights, experts_key: &str) -> Result<Self> {
        Ok(Self {
            scoring: Scoring::Sigmoid,
            ..Self::softmax(config, weights, experts_key, false)?
        })
    }

    /// DeepSeek V3's router: sigmoid scores in `f32`, chosen from the best groups of experts.
    pub fn grouped_sigmoid(config: &Config, weights: &Weights) -> Result<Self> {
        let experts = config.count("n_routed_experts")?;
        let groups = config.maybe("n_group", Config::count)?.unwrap_or(1);
        let active_groups = config.maybe("topk_group", Config::count)?.unwrap_or(groups);
        if experts % groups != 0 || (active_groups < groups && experts / groups < 2) {
            return Err(config.invalid(
                "n_group",
                format!(
                    "is {groups}, which does not split {experts} experts into groups of two or more"
                ),
            ));
        }
        if active_groups > groups {
            return Err(config.invalid(
                "topk_group",
                format!("is {active_groups}, but there are only {groups} groups"),
            ));
        }
        let shape = [experts, config.size("hidden_size")?];
        let gate = if weights.has("scales") {
            weights.matrix(&shape)?.to_floats(Dtype::Float32)?
        } else {
            weights.tensor_as("weight", &shape, Dtype::Float32)?
        };
        Ok(Self {
            gate: Linear::new(Matrix::dense(gate), weights).read(weights)?,
            experts,
            active: active_experts(config, experts / groups * active_groups)?,
            renormalise: config.flag("norm_topk_prob")?,
            scoring: Scoring::GroupedSigmoid {
                bias: weights.tensor_as("e_score_correction_bias", &[experts], Dtype::Float32)?,
                groups,
                active_groups,
                factor: config.positive("routed_scaling_factor")?,
            },
        })
    }

    /// For `[T, D]`, the chosen experts and their `f32` shares, both `[T, active]`.
    pub(super) fn route(&self, x: &Array) -> Result<(Array, Array)> {
        let (scores, chosen, factor) = match &self.scoring {
            Scoring::Softmax => {
                let scores =
                    ops::softmax_axis(cast(&self.gate.forward(x)?, Dtype::Float32)?, -1, true)?;
                let chosen = top_indices(&scores, self.active)?;
                (scores, chosen, 1.0)
            }
            Scoring::Sigmoid => {
                let logits = cast(&self.gate.forward(x)?, Dtype::Float32)?;
                (ops::sigmoid(&logits)?, top_indices(&logits, self.active)?, 1.0)
            }
            Scoring::GroupedSigmoid { bias, groups, active_groups, factor } => {
                let scores = ops::sigmoid(self.gate.forward(&cast(x, Dtype::Float32)?)?)?;
                // The bias steers the choice, and has no part in the shares.
                let eligible = keep_best_groups(scores.add(bias)?, *groups, *active_groups)?;
                (scores, top_indices(&eligible, self.active)?, *factor)
            }
        };
        let mut shares = scores.take_along_axis(&chosen, -1)?;
        if self.renormalise {
            shares = shares.divide(shares.sum_axis(-1, true)?.add(Array::from_f32(1e-20))?)?;
        }
        Ok((chosen, scale(&shares, factor)?))
    }
}

fn active_experts(config: &Config, eligible: i32) -> Result<i32> {
    match config.count("num_experts_per_tok")? {
        active if active <= eligible => Ok(active),
        active => Err(config.invalid(
            "num_experts_per_tok",
            format!("is {active}, but only {eligible} experts can be chosen"),
        )),
    }
}

/// Rules out all but `kept` groups of `scores`, `[T, E]`. A group counts as its two best experts.
fn keep_best_groups(scores: Array, groups: i32, kept: i32) -> Result<Array> {
    if kept == groups {
        return Ok(scores);
    }
    let grouped = scores.reshape(&[scores.dim(0), groups, -1])?;
    let merit = ops::indexing::topk_axis(&grouped, 2, -1)?.sum_axis(-1, false)?;
    let dropped = bottom_indices(&merit, groups - kept)?.expand_dims(2)?;
    Ok(grouped
        .put_along_axis(dropped, Array::from_f32(f32::NEG_INFINITY), 1)?
        .reshape(scores.shape())?)
}
