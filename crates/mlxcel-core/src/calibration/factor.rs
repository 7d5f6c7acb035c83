//! The Cholesky factor of a Hessian, as the weights with which one input makes up for another's error.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, Stream, linalg, ops};

use super::hessian::Hessian;
use super::samples::with_floats;
use crate::backend::ops::{join, narrow, split};
use crate::backend::{Kernels, Matrix, Projection};
use crate::{Error, Result};

/// With `H = L·D·Lᵀ` and ones on the diagonal of `L`, the error of a row `w` that is rounded to `ŵ` is
/// `Σₖ Dₖ·(wₖ − ŵₖ + Σⱼ (wⱼ − ŵⱼ)·Lⱼₖ)²`, where `j > k`. So inputs are rounded from the last to the first.
pub(super) struct Factor {
    /// The input at each place.
    pub order: Vec<usize>,
    pub panels: Vec<Panel>,
}

/// Some columns of `L`.
pub(super) struct Panel {
    pub places: Range<usize>,
    pub square: Square,
    /// Turns the errors of all later places, `[rows, later]`, into what these must make up for.
    pub from_later: Option<Rc<dyn Projection>>,
}

/// The part of the factor that links a panel's places with each other.
pub(super) struct Square {
    /// Their part of `D`.
    pub importance: Vec<f32>,
    /// Their part of `L`, row by row.
    pub shares: Vec<f32>,
}

impl Factor {
    pub fn new(hessian: &Hessian, kernels: &dyn Kernels) -> Result<Self> {
        // Rounding can leave a Hessian that is nearly singular without a factor.
        for more in [1.0, 10.0, 100.0] {
            let damping = Vec::from_iter(hessian.damping().iter().map(|amount| more * amount));
            if let Some(panels) = factorise(hessian, &damping, kernels)? {
                return Ok(Self { order: hessian.order.clone(), panels });
            }
        }
        Err(Error::model("the statistics of its inputs have no Cholesky factor"))
    }
}

/// MLX factors each panel's square. The rest is matmuls, which a GPU or our kernels do far faster than
/// LAPACK. `None` if the Hessian with `damping` on its diagonal is not positive definite.
fn factorise(
    hessian: &Hessian,
    damping: &[f32],
    kernels: &dyn Kernels,
) -> Result<Option<Vec<Panel>>> {
    let transposed = |x: &Array| x.t().contiguous();
    let times_transposed =
        |a: &Array, b: &Array| kernels.arrange(Matrix::dense(b.clone()))?.multiply(a, None);
    let mut panels = Vec::new();
    // The finished columns of `L·√D`, from the current panel's first row down.
    let mut finished: Option<Array> = None;
    for rows in &hessian.panels {
        let (size, later) = (rows.dim(0), rows.dim(1) - rows.dim(0));
        let rows = match &finished {
            Some(all) => rows.subtract(times_transposed(&narrow(all, 0, 0..size)?, all)?)?,
            None => rows.clone(),
        };
        let first = damping.len() - (size + later) as usize;
        let places = first..first + size as usize;
        let damping = &damping[places.clone()];
        let square =
            narrow(&rows, 1, 0..size)?.add(ops::diag(Array::from_slice(damping, &[size]), 0)?)?;
        let on_cpu = |work: &dyn Fn() -> _| mlx_rs::with_stream(&Stream::cpu(), work);
        let lower = on_cpu(&|| linalg::cholesky(&square, Some(false)))?;
        let roots = lower.diagonal(0, 0, 1)?;
        let importance = with_floats(&roots.square()?, <[f32]>::to_vec)?;
        // Each pivot is at least its damping, unless LAPACK has given up.
        let is_sound = |(root, damping): (&f32, &f32)| *root > damping.sqrt() / 2.0;
        if !with_floats(&roots, |roots| roots.iter().zip(damping).all(is_sound))? {
            return Ok(None);
        }
        let mut from_later = None;
        if later > 0 {
            let inverse = on_cpu(&|| linalg::tri_inv(&lower, Some(false)))?;
            let [_, beside] = split(&rows, 1, [size, later])?;
            let below = times_transposed(&transposed(&beside)?, &inverse)?;
            let weights = kernels.arrange(Matrix::dense(transposed(&below.divide(&roots)?)?))?;
            let earlier = finished.map(|all| narrow(&all, 0, size..size + later)).transpose()?;
            finished = Some(join(&Vec::from_iter(earlier.into_iter().chain([below])), 1)?);
            mlx_rs::transforms::eval(weights.arrays().into_iter().chain(&finished))?;
            from_later = Some(weights);
        }
        let shares = with_floats(&lower.divide(&roots)?, <[f32]>::to_vec)?;
        let square = Square { importance, shares };
        panels.push(Panel { places, square, from_later });
    }
    Ok(Some(panels))
}
