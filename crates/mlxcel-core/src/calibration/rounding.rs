//! Rounds a matrix so that later weights of a row make up for the errors of earlier ones, as GPTQ does.

use std::ops::Range;

use mlx_rs::{Array, Dtype};
use rayon::prelude::*;

use super::factor::{Factor, Square};
use super::hessian::PANEL;
use super::samples::with_floats;
use crate::Result;
use crate::backend::Format;
use crate::backend::ops::{cast, join, narrow};

/// How far inside a group's least or greatest weight its grid may end, in steps of the grid. Each pair
/// of these is tried.
const INSETS: [f32; 6] = [-0.1, 0.1, 0.3, 0.5, 0.75, 1.05];
const GRIDS: usize = INSETS.len().pow(2);
/// The most weights that are rounded at once, which bounds the memory for an LM head.
const WEIGHTS_AT_ONCE: i32 = 1 << 23;

/// A value for each grid that is tried. Loops over these are vectorised.
type Trials = [f32; GRIDS];

/// The codes, scales and biases of `weights`, `[out, in]`, in an affine `format`.
pub(super) fn round(weights: &Array, factor: &Factor, format: Format) -> Result<[Array; 3]> {
    let (rows, step) = (weights.dim(0), (WEIGHTS_AT_ONCE / weights.dim(1)).max(1));
    let slice = |first: i32| {
        let slice = narrow(weights, 0, first..rows.min(first + step))?;
        with_floats(&slice, |values| round_rows(values, factor, format, weights.dtype()))?
    };
    joined(&(0..rows).step_by(step as usize).map(slice).collect::<Result<Vec<_>>>()?)
}

/// The rows of all `parts` in turn.
pub(super) fn joined(parts: &[[Array; 3]]) -> Result<[Array; 3]> {
    let plane =
        |plane: usize| join(&Vec::from_iter(parts.iter().map(|part| part[plane].clone())), 0);
    Ok([plane(0)?, plane(1)?, plane(2)?])
}

fn round_rows(
    weights: &[f32],
    factor: &Factor,
    format: Format,
    dtype: Dtype,
) -> Result<[Array; 3]> {
    let inputs = factor.order.len();
    let mut rows =
        Vec::from_iter(weights.chunks_exact(inputs).map(|row| Row::new(row, format, dtype)));
    let count = rows.len() as i32;
    let mut later_errors: Option<Array> = None;
    for panel in factor.panels.iter().rev() {
        let size = panel.places.len();
        // Each row reads here what it has to make up for, and leaves its errors.
        let mut carried = match panel.from_later.as_ref().zip(later_errors.as_ref()) {
            Some((weights, errors)) => {
                with_floats(&weights.multiply(errors, None)?, <[f32]>::to_vec)?
            }
            None => vec![0.0; rows.len() * size],
        };
        let (order, square) = (&factor.order[panel.places.clone()], &panel.square);
        rows.par_iter_mut()
            .zip(carried.par_chunks_mut(size))
            .for_each(|(row, carried)| row.round_panel(square, order, carried));
        let errors = Array::from_slice(&carried, &[count, size as i32]);
        later_errors = Some(join(&Vec::from_iter([errors].into_iter().chain(later_errors)), 1)?);
    }
    let words = Vec::from_iter(rows.iter().flat_map(|row| row.words.iter().copied()));
    let factors = |which: usize| {
        let values = rows.iter().flat_map(|row| row.grids.iter().map(move |grid| grid[which]));
        cast(&Array::from_iter(values, &[count, inputs as i32 / format.group]), dtype)
    };
    Ok([Array::from_slice(&words, &[count, words.len() as i32 / count]), factors(0)?, factors(1)?])
}

/// One row of the matrix, and as much as is known of its quantised form.
struct Row<'a> {
    weights: &'a [f32],
    format: Format,
    /// The type of scales and biases.
    dtype: Dtype,
    /// The codes, packed from the lowest bit on, as MLX does.
    words: Vec<u32>,
    /// The scale and the bias of each group.
    grids: Vec<[f32; 2]>,
}

impl<'a> Row<'a> {
    fn new(weights: &'a [f32], format: Format, dtype: Dtype) -> Self {
        let words = vec![0; weights.len() * format.bits as usize / 32];
        let grids = vec![[0.0; 2]; weights.len() / format.group as usize];
        Self { weights, format, dtype, words, grids }
    }

    /// Rounds the inputs in `order`, and replaces what was `carried` to them with their errors.
    fn round_panel(&mut self, square: &Square, order: &[usize], carried: &mut [f32]) {
        let (size, group) = (order.len(), self.format.group as usize);
        let mut weights = [0.0; PANEL];
        weights.iter_mut().zip(order).for_each(|(weight, &input)| *weight = self.weights[input]);
        let mut errors = [[0.0; GRIDS]; PANEL];
        for first in (0..size).step_by(group).rev() {
            let places = first..first + group;
            let [scales, biases] = self.grids_around(square, &weights, carried, places.clone());
            let top = self.top_code();
            let inverses = scales.map(|scale| if scale > 0.0 { scale.recip() } else { 0.0 });
            // Every grid is tried in full, since which one is best depends on the errors that it passes on.
            let mut losses = [0.0; GRIDS];
            for place in places.clone().rev() {
                let mut targets = [weights[place] + carried[place]; GRIDS];
                for (later, errors) in (place + 1..).zip(&errors[place + 1..places.end]) {
                    let share = square.shares[later * size + place];
                    (0..GRIDS).for_each(|grid| targets[grid] += share * errors[grid]);
                }
                for grid in 0..GRIDS {
                    let code = nearest((targets[grid] - biases[grid]) * inverses[grid], top);
                    let rounded = code * scales[grid] + biases[grid];
                    losses[grid] += square.importance[place] * (targets[grid] - rounded).powi(2);
                    errors[place][grid] = weights[place] - rounded;
                }
            }
            let best = (0..GRIDS).min_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap_or(0);
            self.grids[order[first] / group] = [scales[best], biases[best]];
            for place in places {
                let error = errors[place][best];
                let code = nearest((weights[place] - error - biases[best]) * inverses[best], top);
                self.set_code(order[place], code as u64);
                pass_on(error, &square.shares[place * size..], &mut carried[..first]);
                carried[place] = error;
            }
        }
    }

    /// The scales and the biases to try for a group. They span the weights that would be best for it if
    /// it needed no rounding.
    fn grids_around(
        &self,
        square: &Square,
        weights: &[f32],
        carried: &[f32],
        places: Range<usize>,
    ) -> [Trials; 2] {
        let mut shifts = [0.0; PANEL];
        shifts[places.clone()].copy_from_slice(&carried[places.clone()]);
        let (mut least, mut greatest) = (f32::INFINITY, f32::NEG_INFINITY);
        for place in places.clone().rev() {
            let (shift, shares) = (shifts[place], &square.shares[place * carried.len()..]);
            pass_on(-shift, &shares[places.start..], &mut shifts[places.start..place]);
            least = least.min(weights[place] + shift);
            greatest = greatest.max(weights[place] + shift);
        }
        let top = self.top_code();
        let step = (greatest - least) / top;
        let biases: Trials =
            std::array::from_fn(|grid| self.as_stored(least + INSETS[grid / INSETS.len()] * step));
        let scales = std::array::from_fn(|grid| {
            self.as_stored((greatest - INSETS[grid % INSETS.len()] * step - biases[grid]) / top)
        });
        [scales, biases]
    }

    fn top_code(&self) -> f32 {
        ((1 << self.format.bits) - 1) as f32
    }

    fn as_stored(&self, value: f32) -> f32 {
        match self.dtype {
            Dtype::Bfloat16 => half::bf16::from_f32(value).to_f32(),
            Dtype::Float16 => half::f16::from_f32(value).to_f32(),
            _ => value,
        }
    }

    fn set_code(&mut self, input: usize, code: u64) {
        let bit = input * self.format.bits as usize;
        let shifted = code << (bit % 32);
        self.words[bit / 32] |= shifted as u32;
        if shifted >> 32 != 0 {
            self.words[bit / 32 + 1] |= (shifted >> 32) as u32;
        }
    }
}

/// Adds `error` to each of `carried`, by its share.
fn pass_on(error: f32, shares: &[f32], carried: &mut [f32]) {
    carried.iter_mut().zip(shares).for_each(|(sum, share)| *sum += error * share);
}

/// The whole number from 0 to `top` that is nearest to `value`.
fn nearest(value: f32, top: f32) -> f32 {
    /// Adding this leaves an `f32` no bits for a fraction. Unlike `round`, that vectorises on any x86-64.
    const WHOLE: f32 = (1 << 23) as f32;
    (value.clamp(0.0, top) + WHOLE) - WHOLE
}
