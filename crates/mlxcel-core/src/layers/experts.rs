//! A mixture of experts that computes only the chosen ones.

use mlx_rs::{Array, ops};

use super::{Layer, Linear, Mlp, MlpSpec, Router};
use crate::matrix::Matrix;
use crate::ops::{cast, split};
use crate::{Result, Step, Weights};

/// From this many choices on, sorting them pays: each expert is then read once for all its rows.
const SORT_FROM: i32 = 64;

/// Routed experts, and perhaps one that every token uses.
pub struct Experts {
    router: Router,
    stack: Mlp,
    shared: Option<Mlp>,
    /// Projections into and out of a narrower space that the routed experts work in.
    latent: Option<[Linear; 2]>,
    /// Whether a share scales an expert's input rather than its output.
    shares_first: bool,
}

impl Experts {
    /// Loads the experts under `weights`, stored one by one or already stacked.
    pub fn load(router: Router, expert: &MlpSpec, weights: &Weights) -> Result<Self> {
        let transposed = load_transposed(router.experts, expert, weights)?;
        let stack = Mlp::assemble(expert, weights, |name, inputs, outputs| {
            let matrix = match (&transposed, name) {
                (Some([gate, ..]), "gate_proj") => gate.clone(),
                (Some([_, up, _]), "up_proj") => up.clone(),
                (Some([.., down]), _) => down.clone(),
                (None, _) => load_stack(weights, name, [router.experts, outputs, inputs])?,
            };
            Ok(Linear::new(matrix, weights))
        })?;
        Ok(Self { router, stack, shared: None, latent: None, shares_first: false })
    }

    pub fn with_shares_first(self) -> Self {
        Self { shares_first: true, ..self }
    }

    pub fn with_shared(self, shared: Option<Mlp>) -> Self {
        Self { shared, ..self }
    }

    pub fn with_latent(self, latent: Option<[Linear; 2]>) -> Self {
        Self { latent, ..self }
    }

    /// `[T, D]`, or `[T · K, D]` with a row for each choice, through the experts in `chosen`,
    /// `[T, K]`, to `[T, K, D]`.
    fn run_chosen(&self, x: &Array, chosen: &Array) -> Result<Array> {
        let (tokens, active) = (chosen.dim(0), chosen.dim(1));
        let x = x.expand_dims(1)?;
        let chosen = chosen.reshape(&[-1])?;
        let choices_per_row = tokens * active / x.dim(0);
        let owners = Array::from_iter(
            (0..tokens * active).map(|choice| choice / choices_per_row),
            &[tokens * active],
        );
        let run = |rows: Array, chosen: &Array, sorted: bool| {
            self.stack.apply(&rows, |linear, x| linear.forward_chosen(x, chosen, sorted))
        };
        let outputs = if x.dim(0) == 1 {
            run(ops::broadcast_to(&x, &[active, 1, x.dim(2)])?, &chosen, false)?
        } else if tokens * active < SORT_FROM {
            run(x.take_axis(owners, 0)?, &chosen, false)?
        } else {
            let order = ops::argsort(&chosen)?;
            run(x.take_axis(owners.take(&order)?, 0)?, &chosen.take(&order)?, true)?
                .take_axis(ops::argsort(&order)?, 0)?
        };
        Ok(outputs.reshape(&[tokens, active, -1])?)
    }
}

impl Layer for Experts {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let tokens = x.reshape(&[-1, x.dim(-1)])?;
        let (chosen, shares) = self.router.route(&tokens)?;
        let shares = cast(&shares, x.dtype())?.expand_dims(2)?;
        let inputs = match &self.latent {
            Some([into_latent, _]) => into_latent.forward(&tokens)?,
            None => tokens,
        };
        let outputs = if self.shares_first {
            self.run_chosen(&inputs.expand_dims(1)?.multiply(shares)?.flatten(0, 1)?, &chosen)?
        } else {
            self.run_chosen(&inputs, &chosen)?.multiply(shares)?
        };
        let mut routed = outputs.sum_axis(1, false)?;
        if let Some([_, out_of_latent]) = &self.latent {
            routed = out_of_latent.forward(&routed)?;
        }
        let routed = routed.reshape(x.shape())?;
        Ok(match &self.shared {
            Some(shared) => routed.add(shared.forward(x, step)?)?,
            None => routed,
        })
    }
}

/// Gate, up and down as Llama 4's originals store them: `[E, in, out]`, the first two joined.
fn load_transposed(count: i32, expert: &MlpSpec, weights: &Weights) -> Result<Option<[Matrix; 3]>> {
    let MlpSpec { width, hidden, .. } = *expert;
    let experts = weights.at("experts");
    if !experts.has("gate_up_proj") {
        return Ok(None);
    }
    let load = |name, inputs, outputs| -> Result<Array> {
        Ok(experts.unread_floats(name, &[count, inputs, outputs])?.swap_axes(1, 2)?)
    };
    let [gate, up] = split(&load("gate_up_proj", width, 2 * hidden)?, 1, [hidden; 2])?;
    Ok(Some([gate, up, load("down_proj", hidden, width)?.contiguous()?].map(Matrix::dense)))
}

/// One projection of every expert, under any of the names that checkpoints give it.
fn load_stack(weights: &Weights, projection: &str, shape: [i32; 3]) -> Result<Matrix> {
    let names: &[&str] = match projection {
        "gate_proj" => &["gate_proj", "w1"],
        "up_proj" => &["up_proj", "w3", "fc1"],
        _ => &["down_proj", "w2", "fc2"],
    };
    let find = |module: &str| {
        names.iter().copied().find(|name| weights.has(&format!("{module}.{name}.weight")))
    };
    if weights.is_blueprint() || find("switch_mlp").is_some() {
        return weights
            .at("switch_mlp")
            .at(find("switch_mlp").unwrap_or(projection))
            .matrix(&shape);
    }
    if let Some(name) = find("experts") {
        return weights.at("experts").at(name).matrix(&shape);
    }
    let experts = weights.at("experts");
    let name = find("experts.0").unwrap_or(projection);
    let matrices = (0..shape[0])
        .map(|expert| experts.at(expert).at(name).matrix(&shape[1..]))
        .collect::<Result<Vec<_>>>()?;
    let stacked = Matrix::combine(&matrices, |arrays| Ok(ops::stack(arrays, 0)?))?;
    stacked.ok_or_else(|| {
        experts.invalid(&format!("*.{name}"), "is not stored in the same way for every expert")
    })
}
