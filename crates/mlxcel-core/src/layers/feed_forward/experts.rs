//! A mixture of experts (MoE) that computes only the chosen experts.

use std::rc::Rc;

use mlx_rs::{Array, ops};

use super::{Mlp, MlpSpec, Router, expert_stack};
use crate::backend::ops::{plus, scale, select_rows};
use crate::backend::{Chosen, Kernels, Optimization, SORT_FROM};
use crate::layers::basic::{Layer, Linear, Norm, normed};
use crate::lora::ExpertRows;
use crate::streaming::{ExpertCache, Wave};
use crate::{Result, Step, Weights};

/// A mixture of routed experts, perhaps with a shared expert that every token uses.
pub struct Experts {
    router: Rc<Router>,
    stack: Mlp,
    /// Set if `stack` holds only some of the experts.
    cache: Option<Rc<ExpertCache>>,
    shared: Option<Mlp>,
    /// Gives the logit of the shared expert's weight, which is otherwise 1.
    shared_gate: Option<Linear>,
    /// A factor on the sum of the routed experts and the shared one.
    sum_factor: f32,
    /// Normalises the input of the routed experts, but not that of the router.
    input_norm: Option<Norm>,
    /// Projections into and out of a narrower space that the routed experts work in.
    latent: Option<[Linear; 2]>,
    /// Whether a router weight scales an expert's input rather than its output.
    router_weight_on_input: bool,
    kernels: &'static dyn Kernels,
}

impl Experts {
    /// Loads the experts under `weights`, stored one by one or already stacked.
    pub fn load(router: Router, expert: &MlpSpec, weights: &Weights) -> Result<Self> {
        let router = Rc::new(router);
        let own = router.clone();
        let route = move |tokens: &Array, step: &Step| Ok(own.route(tokens, step)?.0);
        // The outputs are held twice while they are put back in order.
        let row_values = 2 * expert.width + expert.hidden;
        let (weights, cache) =
            weights.for_experts(router.experts, router.active, row_values, route)?;
        let stack = expert_stack::load(router.experts, expert, &weights)?;
        Ok(Self {
            router,
            stack,
            cache,
            shared: None,
            shared_gate: None,
            sum_factor: 1.0,
            input_norm: None,
            latent: None,
            router_weight_on_input: false,
            kernels: weights.kernels(),
        })
    }

    /// Applies the router's weights to the experts' inputs, as Llama 4 does.
    pub fn with_router_weight_on_input(self) -> Self {
        Self { router_weight_on_input: true, ..self }
    }

    /// Adds a shared expert.
    pub fn with_shared(self, shared: Option<Mlp>) -> Self {
        Self { shared, ..self }
    }

    /// Takes the mean of the routed experts' output and the shared expert's, if there is one.
    pub fn averaged_with_shared(self) -> Self {
        Self { sum_factor: 0.5, ..self }
    }

    /// Scales the shared expert's output by `sigmoid(gate(x))`.
    pub fn with_shared_gate(self, gate: Linear) -> Self {
        Self { shared_gate: Some(gate), ..self }
    }

    /// Normalises the input of the routed experts, but not that of the router.
    pub fn with_input_norm(self, norm: Norm) -> Self {
        Self { input_norm: Some(norm), ..self }
    }

    /// Runs the routed experts in a narrower space, given the projections into it and out of it.
    pub fn with_latent(self, latent: Option<[Linear; 2]>) -> Self {
        Self { latent, ..self }
    }

    /// Runs each of the `T` rows of `routed` through its `K` experts in `chosen`, `[T, K]`, and returns
    /// `[T, K, D]`. The experts get `x`, which is `[T, D]`, or `[T · K, D]` with a row for each choice.
    fn run_chosen(&self, routed: &Array, x: &Array, chosen: &Array, step: &Step) -> Result<Array> {
        let (tokens, active, lora) = (chosen.dim(0), chosen.dim(1), &step.lora());
        let rows_per_token = x.dim(0) / tokens;
        let source_of = |choice: i32| choice / (active / rows_per_token);
        let sources = |shape: &[i32]| Array::from_iter((0..tokens * active).map(source_of), shape);
        let run_stack = |rows: Array, sources: &Array, chosen: Chosen| {
            let choices = ExpertRows { chosen, sources, rows_per_token, tokens };
            self.stack.apply(&rows, |linear, x| linear.forward_chosen(x, &choices, lora))
        };
        let run = |rows: Array, sources: &Array, experts: &Array, are_sorted: bool| {
            run_stack(rows, sources, Chosen::new(experts, are_sorted))
        };
        let run_wave = |Wave { choices, experts, slots, are_sorted }: &Wave| {
            let sources = Vec::from_iter(choices.iter().copied().map(source_of));
            let count = sources.len() as i32;
            let rows = match x.dim(0) {
                1 => ops::broadcast_to(x, &[count, 1, x.dim(1)])?,
                _ => select_rows(x, 0, &sources)?.expand_dims(1)?,
            };
            let chosen = Chosen { experts, slots: Some(slots), are_sorted: *are_sorted };
            run_stack(rows, &Array::from_slice(&sources, &[count]), chosen)
        };
        let is_few = tokens * active < SORT_FROM;
        let outputs = if let Some(cache) = &self.cache {
            cache.run(routed, chosen, step, run_wave)?
        } else if is_few && self.kernels.is_mlx() {
            // MLX's product broadcasts a row over its choices, so neither is copied.
            let rows = x.reshape(&[tokens, rows_per_token, 1, -1])?;
            run(rows, &sources(chosen.shape()), chosen, false)?
        } else {
            let (x, chosen) = (x.expand_dims(1)?, chosen.reshape(&[-1])?);
            let sources = sources(chosen.shape());
            if x.dim(0) == 1 {
                run(ops::broadcast_to(&x, &[active, 1, x.dim(2)])?, &sources, &chosen, false)?
            } else if is_few {
                run(x.take_axis(&sources, 0)?, &sources, &chosen, false)?
            } else {
                let order = ops::argsort(&chosen)?;
                let sources = sources.take(&order)?;
                run(x.take_axis(&sources, 0)?, &sources, &chosen.take(&order)?, true)?
                    .take_axis(ops::argsort(&order)?, 0)?
            }
        };
        Ok(outputs.reshape(&[tokens, active, -1])?)
    }

    /// `residual + mixture(x)`.
    fn mix(&self, x: &Array, mut residual: Option<&Array>, step: &Step) -> Result<Array> {
        let lora = &step.lora();
        let tokens = x.reshape(&[-1, x.dim(-1)])?;
        let (chosen, router_weights) = self.router.route(&tokens, step)?;
        let mut inputs = normed(&tokens, self.input_norm.as_ref())?;
        if let Some([into_latent, _]) = &self.latent {
            inputs = into_latent.forward(&inputs, lora)?;
        }
        let mut routed = if self.router_weight_on_input {
            let weighted = inputs.expand_dims(1)?.multiply(router_weights.expand_dims(2)?)?;
            self.run_chosen(&tokens, &weighted.flatten(0, 1)?, &chosen, step)?.sum_axis(1, false)?
        } else if self.kernels.is_mlx() && Optimization::ExpertProduct.is_on() {
            // One product weighs the outputs and sums them. If nothing follows, it adds the residual.
            let outputs = self.run_chosen(&tokens, &inputs, &chosen, step)?;
            let shares = router_weights.expand_dims(1)?;
            match residual.take_if(|_| self.latent.is_none() && self.shared.is_none()) {
                Some(residual) => {
                    ops::addmm(residual.reshape(&[-1, 1, x.dim(-1)])?, shares, outputs, None, None)?
                }
                None => shares.matmul(outputs)?,
            }
        } else {
            let outputs = self.run_chosen(&tokens, &inputs, &chosen, step)?;
            outputs.multiply(router_weights.expand_dims(2)?)?.sum_axis(1, false)?
        };
        if let Some([_, out_of_latent]) = &self.latent {
            routed = out_of_latent.forward(&routed, lora)?;
        }
        let routed = routed.reshape(x.shape())?;
        let Some(shared) = &self.shared else {
            return plus(routed, residual);
        };
        let shared = shared.run(x, lora)?;
        let gate = self.shared_gate.as_ref().map(|gate| gate.forward(x, lora)).transpose()?;
        let (operands, optional) = ([&routed, &shared], [gate.as_ref(), residual]);
        let [sum] = self.kernels.elementwise(self.sum_factor, operands, optional, add_shared)?;
        Ok(sum)
    }
}

/// `residual + (routed + shared · sigmoid(gate)) · factor`.
fn add_shared(
    factor: f32,
    [routed, shared]: [&Array; 2],
    [gate, residual]: [Option<&Array>; 2],
) -> Result<[Array; 1]> {
    let mixture = match gate {
        Some(gate) => routed.add(shared.multiply(ops::sigmoid(gate)?)?)?,
        None => routed.add(shared)?,
    };
    Ok([plus(scale(&mixture, factor)?, residual)?])
}

impl Layer for Experts {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        self.mix(x, None, step)
    }

    fn forward_residual(
        &self,
        x: &Array,
        norm: &Norm,
        residual: &Array,
        step: &mut Step,
    ) -> Result<Array> {
        self.mix(&norm.forward(x)?, Some(residual), step)
    }
}
