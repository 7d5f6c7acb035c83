//! `XᵀX` of a matrix's inputs `X`. It says how much each rounding error changes the outputs, and which
//! errors cancel each other.

use mlx_rs::transforms::eval;
use mlx_rs::{Array, Dtype};
use rayon::prelude::*;

use super::samples::with_floats;
use crate::backend::ops::{narrow, plus};
use crate::backend::{Kernels, Matrix};
use crate::{Error, Result};

/// Inputs are factored and rounded in panels of so many. It is a multiple of every group size.
pub(super) const PANEL: usize = 128;

pub(super) struct Hessian {
    /// The inputs from the weakest to the strongest, with each group kept together. All else here is
    /// in this order.
    pub order: Vec<usize>,
    /// The rows of each panel, from the diagonal on: `[panel, inputs − first]`.
    pub panels: Vec<Array>,
    /// The diagonal.
    energies: Vec<f32>,
    /// The rows of `X`.
    pub rows: usize,
}

impl Hessian {
    /// `X` is all `pieces`, each `[rows, in]`. `kernels` may round it to `bf16`.
    pub fn new(pieces: &[Array], group: usize, kernels: &dyn Kernels) -> Result<Self> {
        let inputs = pieces[0].dim(1) as usize;
        let mut energies = vec![0.0_f32; inputs];
        for piece in pieces {
            with_floats(piece, |values| {
                for row in values.chunks_exact(inputs) {
                    energies.iter_mut().zip(row).for_each(|(sum, value)| *sum += value * value);
                }
            })?;
        }
        if !energies.iter().sum::<f32>().is_finite() {
            return Err(Error::model("its inputs are not finite"));
        }
        let order = order_by_energy(&energies, group);

        let fast = kernels.for_tower(Dtype::Bfloat16);
        let mut panels: Vec<Array> = Vec::new();
        for piece in pieces {
            let columns = with_floats(piece, |values| transposed(values, &order))?;
            let columns = Array::from_slice(&columns, &[inputs as i32, piece.dim(0)]);
            let all = match fast {
                Some(fast) => fast.arrange(Matrix::dense(fast.cast(&columns, Dtype::Bfloat16)?))?,
                None => kernels.arrange(Matrix::dense(columns.clone()))?,
            };
            let mut sums = panels.into_iter();
            let add_panel = |first: i32| {
                let own = narrow(&columns, 0, first..(first + PANEL as i32).min(inputs as i32))?;
                plus(all.outputs(first..inputs as i32)?.multiply(&own, None)?, sums.next().as_ref())
            };
            panels = (0..inputs as i32).step_by(PANEL).map(add_panel).collect::<Result<_>>()?;
            eval(&panels)?;
        }
        let rows = pieces.iter().map(|piece| piece.dim(0) as usize).sum();
        let energies = order.iter().map(|&input| energies[input]).collect();
        Ok(Self { order, panels, energies, rows })
    }

    /// Whether all inputs were zero, or too near it to compute with.
    pub fn is_blank(&self) -> bool {
        self.energies.iter().all(|energy| *energy < 1e-20)
    }

    /// What to add to the diagonal, so that weights do not move far along directions that the text happens
    /// to lack. There are more of those the fewer rows there are for each input.
    pub fn damping(&self) -> Vec<f32> {
        let scarcity = self.order.len() as f32 / self.rows as f32;
        // A few inputs can be a thousand times as strong as the rest, and would decide a mean.
        let mut live = Vec::from_iter(self.energies.iter().copied().filter(|energy| *energy > 0.0));
        live.sort_by(f32::total_cmp);
        let floor = (0.01 + 0.5 * scarcity) * live[live.len() / 2];
        self.energies.iter().map(|energy| floor + (0.05 + 3.0 * scarcity) * energy).collect()
    }
}

/// Sorts the inputs within each group, and the groups by their strongest.
fn order_by_energy(energies: &[f32], group: usize) -> Vec<usize> {
    let by_energy = |a: &usize, b: &usize| energies[*a].total_cmp(&energies[*b]);
    let mut inputs = Vec::from_iter(0..energies.len());
    let mut groups = Vec::from_iter(inputs.chunks_mut(group));
    groups.iter_mut().for_each(|members| members.sort_by(by_energy));
    groups.sort_by(|a, b| by_energy(&a[group - 1], &b[group - 1]));
    groups.into_iter().flat_map(|members| members.iter().copied()).collect()
}

/// The columns of `values` as rows, in `order`. MLX's CPU build takes several times as long for this.
fn transposed(values: &[f32], order: &[usize]) -> Vec<f32> {
    /// The floats in a cache line.
    const LINE: usize = 16;
    let (width, rows) = (order.len(), values.len() / order.len());
    let mut columns = vec![0.0; values.len()];
    columns.par_chunks_mut(PANEL * rows).zip(order.par_chunks(PANEL)).for_each(
        |(panel, inputs)| {
            for (index, block) in values.chunks(LINE * width).enumerate() {
                for (column, &input) in panel.chunks_exact_mut(rows).zip(inputs) {
                    let block = block.chunks_exact(width);
                    column[index * LINE..]
                        .iter_mut()
                        .zip(block)
                        .for_each(|(to, row)| *to = row[input]);
                }
            }
        },
    );
    columns
}
