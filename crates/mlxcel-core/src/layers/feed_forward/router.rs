//! The router of a mixture of experts. It runs on the device, and the host waits for it only if experts are streamed.

use mlx_rs::{Array, Dtype, ops};

use crate::backend::Kernels;
use crate::backend::ops::{
    bottom_indices, cast, narrow, plus, scale, soft_cap, softplus, top_indices,
};
use crate::layers::basic::{Linear, Norm, normed};
use crate::{Config, Result, Step, Weights};

/// Scores the experts for each token, and keeps the best.
pub struct Router {
    gate: Linear,
    pub(super) experts: i32,
    pub(super) active: i32,
    scoring: Scoring,
    input_norm: Option<Norm>,
    /// `[E]`: a factor on each expert's router weight.
    expert_scales: Option<Array>,
    /// `[V, active]`: the experts of each token, if its id chooses them and the scores only weigh them.
    by_token: Option<Array>,
    kernels: &'static dyn Kernels,
}

enum Scoring {
    SoftmaxOfAll,
    SoftmaxOfChosen,
    SigmoidOfChosen,
    Balanced(Balancing),
}

/// Routing as in DeepSeek V3: every expert is scored in `f32`, with a load-balancing bias.
pub struct Balancing {
    /// What turns the logits into scores.
    pub scores: Scores,
    /// `[E]`: added to the scores to choose the experts, but not to their router weights.
    pub bias: Option<Array>,
    /// The number of groups that the experts are divided into.
    pub groups: i32,
    /// The number of best groups that experts are chosen from.
    pub active_groups: i32,
    /// If given, the router weights are divided by their sum plus this.
    pub epsilon: Option<f32>,
    /// Multiplies the router weights.
    pub factor: f32,
}

/// The function from a balanced router's logits to its scores.
#[derive(Clone, Copy, PartialEq)]
pub enum Scores {
    /// The sigmoid of each logit, after a soft cap if there is one.
    Sigmoid(Option<f32>),
    /// A softmax over all experts. It takes no bias.
    Softmax,
    /// `√ln(1 + exp(x))` of each logit.
    SqrtSoftplus,
}

impl Balancing {
    /// DeepSeek's settings for its groups of experts and for their weights, with no bias.
    pub fn read(config: &Config) -> Result<Self> {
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
        Ok(Self {
            groups,
            active_groups,
            epsilon: config.flag("norm_topk_prob")?.then_some(1e-20),
            factor: config.positive("routed_scaling_factor")?,
            ..Self::default()
        })
    }
}

impl Default for Balancing {
    fn default() -> Self {
        Self {
            scores: Scores::Sigmoid(None),
            bias: None,
            groups: 1,
            active_groups: 1,
            epsilon: Some(1e-20),
            factor: 1.0,
        }
    }
}

impl Router {
    fn new(gate: Linear, experts: i32, active: i32, scoring: Scoring, weights: &Weights) -> Self {
        let kernels = weights.kernels();
        Self {
            gate,
            experts,
            active,
            scoring,
            input_norm: None,
            expert_scales: None,
            by_token: None,
            kernels,
        }
    }

    fn load(
        config: &Config,
        weights: &Weights,
        experts_key: &str,
        bias: bool,
        scoring: Scoring,
    ) -> Result<Self> {
        let experts = config.count(experts_key)?;
        let gate = Linear::load(weights, config.size("hidden_size")?, experts, bias)?;
        Ok(Self::new(gate, experts, active_experts(config, experts)?, scoring, weights))
    }

    /// A softmax over the `config[experts_key]` experts. With `renormalise`, the weights of the
    /// chosen experts sum to 1.
    pub fn softmax(
        config: &Config,
        weights: &Weights,
        experts_key: &str,
        renormalise: bool,
    ) -> Result<Self> {
        let scoring = if renormalise { Scoring::SoftmaxOfChosen } else { Scoring::SoftmaxOfAll };
        Self::load(config, weights, experts_key, false, scoring)
    }

    /// gpt-oss's router: a softmax over the chosen experts, whose logits have a bias.
    pub fn biased_softmax(config: &Config, weights: &Weights, experts_key: &str) -> Result<Self> {
        Self::load(config, weights, experts_key, true, Scoring::SoftmaxOfChosen)
    }

    /// Gemma 4's router, which normalises its input and weighs each expert.
    pub fn scaled_softmax(config: &Config, weights: &Weights, experts_key: &str) -> Result<Self> {
        let router = Self::softmax(config, &weights.at("proj"), experts_key, true)?;
        let width = config.size("hidden_size")?;
        let scales = weights.tensor_as("scale", &[width], Dtype::Float32)?;
        let scales = cast(&scale(&scales, (width as f32).powf(-0.5))?, weights.dtype())?;
        Ok(Self {
            input_norm: Some(Norm::new(scales, config.positive("rms_norm_eps")?, weights)),
            expert_scales: Some(weights.tensor("per_expert_scale", &[router.experts])?),
            ..router
        })
    }

    /// Llama 4's router: each chosen expert's weight is the sigmoid of its score.
    pub fn sigmoid(config: &Config, weights: &Weights, experts_key: &str) -> Result<Self> {
        Self::load(config, weights, experts_key, false, Scoring::SigmoidOfChosen)
    }

    /// The router that `balancing` describes.
    pub fn balanced(
        config: &Config,
        weights: &Weights,
        experts: i32,
        balancing: Balancing,
    ) -> Result<Self> {
        let shape = [experts, config.size("hidden_size")?];
        let gate = if weights.has("scales") {
            weights.matrix(&shape)?.to_floats(Dtype::Float32)?
        } else {
            weights.tensor_as("weight", &shape, Dtype::Float32)?
        };
        let gate = Linear::from_floats(gate, None, weights)?;
        let active = active_experts(config, experts / balancing.groups * balancing.active_groups)?;
        Ok(Self::new(gate, experts, active, Scoring::Balanced(balancing), weights))
    }

    /// DeepSeek V3's router, which is balanced and chooses from the best groups of experts.
    pub fn grouped_sigmoid(config: &Config, weights: &Weights) -> Result<Self> {
        let experts = config.count("n_routed_experts")?;
        let bias =
            Some(weights.tensor_as("e_score_correction_bias", &[experts], Dtype::Float32)?);
        let balancing = Balancing { bias, ..Balancing::read(config)? };
        Self::balanced(config, weights, experts, balancing)
    }

    /// A balanced router without groups, whose scores come from the function that `scoring_func` names.
    pub fn balanced_by_name(config: &Config, weights: &Weights, has_bias: bool) -> Result<Self> {
        let scores = match config.get::<String>("scoring_func")?.as_str() {
            "sigmoid" => Scores::Sigmoid(None),
            "sqrtsoftplus" => Scores::SqrtSoftplus,
            _ => return Err(config.unsupported("scoring_func")),
        };
        let experts = config.count("n_routed_experts")?;
        let bias = || weights.tensor_as("e_score_correction_bias", &[experts], Dtype::Float32);
        let (bias, factor) =
            (has_bias.then(bias).transpose()?, config.positive("routed_scaling_factor")?);
        Self::balanced(
            config,
            weights,
            experts,
            Balancing { scores, bias, factor, ..Balancing::default() },
        )
    }

    /// Has a balanced router take each token's experts from the table `tid2eid`.
    pub fn by_token_id(self, config: &Config, weights: &Weights) -> Result<Self> {
        let shape = [config.size("vocab_size")?, self.active];
        let table = match weights.integers("tid2eid", &shape)? {
            Some(table)
                if table.iter().any(|expert| !(0..self.experts.into()).contains(expert)) =>
            {
                return Err(weights
                    .invalid("tid2eid", format!("names an expert beyond the {}", self.experts)));
            }
            Some(table) => Array::from_iter(table.into_iter().map(|expert| expert as u32), &shape),
            None => ops::zeros::<u32>(&shape)?,
        };
        Ok(Self { by_token: Some(table), ..self })
    }

    /// For `[T, D]`, the chosen experts and their router weights in the type of `x`, both
    /// `[T, active]`.
    pub(super) fn route(&self, x: &Array, step: &Step) -> Result<(Array, Array)> {
        let lora = &step.lora();
        let x = normed(x, self.input_norm.as_ref())?;
        if let Scoring::Balanced(balancing) = &self.scoring {
            let logits = self.gate.forward(&cast(&x, Dtype::Float32)?, lora)?;
            return self.route_balanced(balancing, &logits, x.dtype(), step);
        }
        let logits = self.gate.forward(&x, lora)?;
        let chosen = self.best(&logits)?;
        let of_chosen = |x: &Array| x.take_along_axis(&chosen, -1);
        let [mut router_weights] = match self.scoring {
            Scoring::SoftmaxOfAll => [of_chosen(&ops::softmax_axis(&logits, -1, true)?)?],
            Scoring::SoftmaxOfChosen => [ops::softmax_axis(of_chosen(&logits)?, -1, true)?],
            _ => self.kernels.elementwise((), [&of_chosen(&logits)?], [], |(), [logits], []| {
                Ok([cast(&ops::sigmoid(cast(logits, Dtype::Float32)?)?, logits.dtype())?])
            })?,
        };
        if let Some(scales) = &self.expert_scales {
            router_weights = router_weights.multiply(scales.take_axis(&chosen, 0)?)?;
        }
        Ok((chosen, cast(&router_weights, x.dtype())?))
    }

    fn route_balanced(
        &self,
        balancing: &Balancing,
        logits: &Array,
        dtype: Dtype,
        step: &Step,
    ) -> Result<(Array, Array)> {
        let Balancing { scores, ref bias, groups, active_groups, epsilon, factor } = *balancing;
        let [scores, biased] = match scores {
            Scores::Softmax => {
                let scores = ops::softmax_axis(logits, -1, true)?;
                [scores.clone(), scores]
            }
            _ => self.kernels.elementwise(scores, [logits], [bias.as_ref()], scores_of_each)?,
        };
        let chosen = match &self.by_token {
            Some(table) => {
                table.take_axis(step.yielded_rows(step.token_ids()?)?.reshape(&[-1])?, 0)?
            }
            None => self.best(&keep_best_groups(biased, groups, active_groups)?)?,
        };
        let scores = scores.take_along_axis(&chosen, -1)?;
        let sum = epsilon.map(|_| scores.sum_axis(-1, true)).transpose()?;
        let [router_weights] = self.kernels.elementwise(
            (epsilon, factor, dtype),
            [&scores],
            [sum.as_ref()],
            |(epsilon, factor, dtype), [scores], [sum]| {
                let shares = match sum.zip(epsilon) {
                    Some((sum, epsilon)) => scores.divide(sum.add(Array::from_f32(epsilon))?)?,
                    None => scores.clone(),
                };
                Ok([cast(&scale(&shares, factor)?, dtype)?])
            },
        )?;
        Ok((chosen, router_weights))
    }

    /// The active experts with the highest `scores`, `[T, E]`.
    fn best(&self, scores: &Array) -> Result<Array> {
        if !self.kernels.is_mlx() {
            return top_indices(scores, self.active);
        }
        // Taking the top of a partition saves the launch that negates. Ties go to later experts.
        let first = self.experts - self.active;
        narrow(&ops::argpartition_axis(scores, first, -1)?, -1, first..self.experts)
    }
}

/// The scores without the bias, and with it.
fn scores_of_each(
    function: Scores,
    [logits]: [&Array; 1],
    [bias]: [Option<&Array>; 1],
) -> Result<[Array; 2]> {
    let scores = match function {
        Scores::Sigmoid(Some(cap)) => ops::sigmoid(soft_cap(logits, cap)?)?,
        Scores::SqrtSoftplus => softplus(logits)?.sqrt()?,
        _ => ops::sigmoid(logits)?,
    };
    Ok([scores.clone(), plus(scores, bias)?])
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

/// Rules out all but the best `kept` groups of `scores`, `[T, E]`. A group's score is the sum of
/// its two best experts' scores.
fn keep_best_groups(scores: Array, groups: i32, kept: i32) -> Result<Array> {
    if kept == groups {
        return Ok(scores);
    }
    let grouped = scores.reshape(&[scores.dim(0), groups, -1])?;
    let group_scores = ops::indexing::topk_axis(&grouped, 2, -1)?.sum_axis(-1, false)?;
    let dropped = bottom_indices(&group_scores, groups - kept)?.expand_dims(2)?;
    Ok(grouped
        .put_along_axis(dropped, Array::from_f32(f32::NEG_INFINITY), 1)?
        .reshape(scores.shape())?)
}
