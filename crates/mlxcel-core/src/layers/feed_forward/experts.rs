//! A mixture of experts that computes only the chosen ones.

use mlx_rs::{Array, ops};

use super::{Mlp, MlpSpec, Router, expert_stack};
use crate::backend::ops::cast;
use crate::layers::basic::{Layer, Linear, Norm};
use crate::lora::{Choices, LoraRows};
use crate::{Result, Step, Weights};

/// From this many choices on, sorting them pays: each expert is then read once for all its rows.
const SORT_FROM: i32 = 64;

/// Routed experts, and perhaps one that every token uses.
pub struct Experts {
    router: Router,
    stack: Mlp,
    shared: Option<Mlp>,
    /// To the logit of the shared expert's share, which is otherwise 1.
    shared_gate: Option<Linear>,
    /// For the routed experts' input, and not the router's.
    input_norm: Option<Norm>,
    /// Projections into and out of a narrower space that the routed experts work in.
    latent: Option<[Linear; 2]>,
    /// Whether a share scales an expert's input rather than its output.
    shares_first: bool,
}

impl Experts {
    /// Loads the experts under `weights`, stored one by one or already stacked.
    pub fn load(router: Router, expert: &MlpSpec, weights: &Weights) -> Result<Self> {
        let stack = expert_stack::load(router.experts, expert, weights)?;
        Ok(Self {
            router,
            stack,
            shared: None,
            shared_gate: None,
            input_norm: None,
            latent: None,
            shares_first: false,
        })
    }

    pub fn with_shares_first(self) -> Self {
        Self { shares_first: true, ..self }
    }

    pub fn with_shared(self, shared: Option<Mlp>) -> Self {
        Self { shared, ..self }
    }

    pub fn with_shared_gate(self, gate: Linear) -> Self {
        Self { shared_gate: Some(gate), ..self }
    }

    pub fn with_input_norm(self, norm: Norm) -> Self {
        Self { input_norm: Some(norm), ..self }
    }

    pub fn with_latent(self, latent: Option<[Linear; 2]>) -> Self {
        Self { latent, ..self }
    }

    /// `[T, D]`, or `[T · K, D]` with a row for each choice, through the experts in `chosen`,
    /// `[T, K]`, to `[T, K, D]`.
    fn run_chosen(&self, x: &Array, chosen: &Array, lora: &LoraRows) -> Result<Array> {
        let (tokens, active) = (chosen.dim(0), chosen.dim(1));
        let x = x.expand_dims(1)?;
        let chosen = chosen.reshape(&[-1])?;
        let choices_per_row = tokens * active / x.dim(0);
        let owners = Array::from_iter(
            (0..tokens * active).map(|choice| choice / choices_per_row),
            &[tokens * active],
        );
        let run = |rows: Array, sources: &Array, experts: &Array, are_sorted: bool| {
            let rows_per_token = x.dim(0) / tokens;
            let choices = Choices { experts, are_sorted, sources, rows_per_token, tokens };
            self.stack.apply(&rows, |linear, x| linear.forward_chosen(x, &choices, lora))
        };
        let outputs = if x.dim(0) == 1 {
            run(ops::broadcast_to(&x, &[active, 1, x.dim(2)])?, &owners, &chosen, false)?
        } else if tokens * active < SORT_FROM {
            run(x.take_axis(&owners, 0)?, &owners, &chosen, false)?
        } else {
            let order = ops::argsort(&chosen)?;
            let owners = owners.take(&order)?;
            run(x.take_axis(&owners, 0)?, &owners, &chosen.take(&order)?, true)?
                .take_axis(ops::argsort(&order)?, 0)?
        };
        Ok(outputs.reshape(&[tokens, active, -1])?)
    }
}

impl Layer for Experts {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let lora = &step.lora();
        let tokens = x.reshape(&[-1, x.dim(-1)])?;
        let (chosen, shares) = self.router.route(&tokens, lora)?;
        let shares = cast(&shares, x.dtype())?.expand_dims(2)?;
        let mut inputs = tokens;
        if let Some(norm) = &self.input_norm {
            inputs = norm.forward(&inputs)?;
        }
        if let Some([into_latent, _]) = &self.latent {
            inputs = into_latent.forward(&inputs, lora)?;
        }
        let outputs = if self.shares_first {
            self.run_chosen(
                &inputs.expand_dims(1)?.multiply(shares)?.flatten(0, 1)?,
                &chosen,
                lora,
            )?
        } else {
            self.run_chosen(&inputs, &chosen, lora)?.multiply(shares)?
        };
        let mut routed = outputs.sum_axis(1, false)?;
        if let Some([_, out_of_latent]) = &self.latent {
            routed = out_of_latent.forward(&routed, lora)?;
        }
        let routed = routed.reshape(x.shape())?;
        let Some(shared) = &self.shared else {
            return Ok(routed);
        };
        let mut shared = shared.forward(x, step)?;
        if let Some(gate) = &self.shared_gate {
            shared = shared.multiply(ops::sigmoid(gate.forward(x, lora)?)?)?;
        }
        Ok(routed.add(shared)?)
    }
}
