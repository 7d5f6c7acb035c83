//! What an adapter does to one LoRA target, as MLX arrays.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, Dtype, ops, transforms};

use super::fit::PendingUpdate;
use super::origin::{Origin, TargetKind};
use crate::Result;
use crate::backend::ops::{cast, narrow};
use crate::backend::{Kernels, LowRank, Matrix, Projection};

/// To measure its norms, DoRA dequantises this many rows of the base's weight at a time.
const MEASURED_ROWS: usize = 2048;

/// A target's layer without any adapter.
pub(super) struct BaseLayer {
    pub origin: Origin,
    /// `None` for an embedding, whose table a tied head replaces with a rearranged copy.
    pub weight: Option<Rc<dyn Projection>>,
    pub bias: Option<Array>,
    pub kernels: &'static dyn Kernels,
    pub dtype: Dtype,
}

#[derive(Default)]
pub(super) struct Update {
    /// A weight that replaces the base's.
    pub weight: Option<Rc<dyn Projection>>,
    /// The factors for a linear layer.
    pub low_rank: Option<LowRank>,
    /// The factors for any other kind of target: into the rank's space, and out of it.
    pub chain: Option<[Rc<dyn Projection>; 2]>,
    /// DoRA's gains for MLA's maps, `[H, 1, _]`.
    pub head_gains: Option<Array>,
}

impl Update {
    pub fn new(base: &BaseLayer, pending: PendingUpdate) -> Result<Self> {
        let BaseLayer { origin, kernels, .. } = base;
        let dtype = kernels.weight_dtype(Dtype::Float32, base.dtype);
        let (inputs, outputs) = (origin.inputs as i32, origin.outputs() as i32);
        let mut update = Self::default();
        if let Some(weight) = &pending.weight {
            let stored = weight.to_array();
            let kept = cast(&stored, kernels.weight_dtype(stored.dtype(), base.dtype))?;
            update.weight = Some(match origin.kind {
                TargetKind::Embedding => Rc::new(Matrix::dense(kept)),
                _ => kernels.arrange(Matrix::dense(kept))?,
            });
        }
        let factors = pending.factors.as_ref().map(|factors| {
            let rows = factors.down.len() as i32 / inputs;
            let down = Array::from_slice(&factors.down, &[rows, inputs]);
            [down, Array::from_slice(&factors.up, &[rows, outputs])]
        });
        let gains = match &factors {
            Some(factors) if !pending.magnitudes.is_empty() => {
                Some(gains(base, update.weight.as_ref(), factors, &pending)?)
            }
            _ => None,
        };
        if origin.kind == TargetKind::Linear {
            let affine = affine(base, gains, &pending)?;
            if factors.is_some() || affine.is_some() {
                let nothing = |width| ops::zeros::<f32>(&[1, width]);
                let [down, up] = match factors {
                    Some(factors) => factors,
                    None => [nothing(inputs)?, nothing(outputs)?],
                };
                update.low_rank = Some(LowRank {
                    down: cast(&down, dtype)?,
                    up: cast(&up, dtype)?,
                    blocks: pending.blocks.into(),
                    affine,
                });
            }
        } else if let Some(factors) = factors {
            update.chain = Some(chain(base, factors, dtype)?);
            if let (
                Some(gains),
                TargetKind::LatentKeys { heads } | TargetKind::LatentValues { heads },
            ) = (gains, origin.kind)
            {
                update.head_gains = Some(Array::from_slice(&gains, &[heads, 1, outputs / heads]));
            }
        }
        transforms::eval(update.arrays())?;
        Ok(update)
    }

    fn arrays(&self) -> Vec<&Array> {
        let projections = self.weight.iter().chain(self.chain.iter().flatten());
        let factors = self.low_rank.iter().flat_map(|factors| [&factors.down, &factors.up]);
        projections.flat_map(|projection| projection.arrays()).chain(factors).collect()
    }
}

/// The two factors as matrices that are multiplied in the same way as the target's own.
fn chain(
    base: &BaseLayer,
    [down, up]: [Array; 2],
    dtype: Dtype,
) -> Result<[Rc<dyn Projection>; 2]> {
    let matrix = |values: Array| -> Result<Matrix> {
        Ok(Matrix::dense(cast(&values, dtype)?.contiguous()?))
    };
    let rank = down.dim(0);
    let by_head = |heads| -> Result<[Array; 2]> {
        let shared = ops::broadcast_to(&down, &[heads, rank, down.dim(1)])?;
        Ok([shared, up.reshape(&[rank, heads, -1])?.swap_axes(0, 1)?])
    };
    let [first, second] = match base.origin.kind {
        TargetKind::Experts { count, .. } => {
            let by_expert = |all: &Array| all.reshape(&[count as i32, -1, all.dim(1)]);
            [by_expert(&down)?, by_expert(&up)?]
        }
        TargetKind::LatentValues { heads } => by_head(heads)?,
        TargetKind::LatentKeys { heads } => {
            let [shared, per_head] = by_head(heads)?;
            [per_head, shared]
        }
        TargetKind::Linear | TargetKind::Embedding => {
            let table = Rc::new(matrix(up.swap_axes(0, 1)?)?);
            return Ok([table, base.kernels.arrange(matrix(down.swap_axes(0, 1)?)?)?]);
        }
    };
    let arrange = |values| base.kernels.arrange(matrix(values)?);
    Ok([arrange(first)?, arrange(second.swap_axes(1, 2)?)?])
}

/// DoRA's gain for each output: its magnitude divided by the norm of its adapted row.
fn gains(
    base: &BaseLayer,
    replaced: Option<&Rc<dyn Projection>>,
    [down, up]: &[Array; 2],
    pending: &PendingUpdate,
) -> Result<Vec<f32>> {
    let mut gains = vec![1.0; base.origin.outputs()];
    let Some(weight) = replaced.or(base.weight.as_ref()) else {
        return Ok(gains);
    };
    for (outputs, magnitudes) in &pending.magnitudes {
        for (start, magnitudes) in
            outputs.clone().step_by(MEASURED_ROWS).zip(magnitudes.chunks(MEASURED_ROWS))
        {
            let rows = start as i32..(start + magnitudes.len()) as i32;
            let up_rows = narrow(up, 1, rows.clone())?.swap_axes(0, 1)?;
            let stored = base_rows(base, weight.as_ref(), rows)?;
            let adapted = ops::addmm(stored, up_rows, down, None, None)?;
            let squares: Vec<f32> = adapted.square()?.sum_axis(1, false)?.to_vec_exact()?;
            for ((gain, magnitude), square) in
                gains[start..].iter_mut().zip(magnitudes).zip(squares)
            {
                *gain = if square > 0.0 { magnitude / square.sqrt() } else { 0.0 };
            }
        }
    }
    Ok(gains)
}

/// Some rows of the base's matrix, in `f32`.
fn base_rows(base: &BaseLayer, weight: &dyn Projection, rows: Range<i32>) -> Result<Array> {
    let inputs = base.origin.inputs as i32;
    // A stack of heads cannot look up rows, but multiplying the identity by it gives its transpose.
    let transposed = |heads: i32, width: i32| {
        let identity = ops::eye::<f32>(width, None, None)?;
        weight.multiply(&ops::broadcast_to(identity, &[1, heads, width, width])?, None)
    };
    let all = match base.origin.kind {
        TargetKind::LatentKeys { heads } => {
            transposed(heads, base.origin.outputs() as i32 / heads)?
        }
        TargetKind::LatentValues { heads } => transposed(heads, inputs)?.swap_axes(2, 3)?,
        _ => {
            let ids = Array::from_iter(rows.clone(), &[rows.len() as i32]);
            return weight.rows(&ids, Dtype::Float32);
        }
    };
    narrow(&all.reshape(&[-1, inputs])?, 0, rows)
}

/// A gain and an offset for each output. The base's output includes its bias, which DoRA must not
/// scale, so the offset corrects for that.
fn affine(
    base: &BaseLayer,
    gains: Option<Vec<f32>>,
    pending: &PendingUpdate,
) -> Result<Option<[Array; 2]>> {
    if gains.is_none() && pending.biases.is_empty() && pending.added_biases.is_empty() {
        return Ok(None);
    }
    let count = base.origin.outputs();
    let gains = gains.unwrap_or_else(|| vec![1.0; count]);
    let stored: Vec<f32> = match &base.bias {
        Some(bias) => cast(bias, Dtype::Float32)?.contiguous()?.to_vec_exact()?,
        None => vec![0.0; count],
    };
    let mut offsets = stored.clone();
    for (outputs, values) in &pending.biases {
        offsets[outputs.clone()].copy_from_slice(values);
    }
    for (outputs, values) in &pending.added_biases {
        offsets[outputs.clone()].iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
    }
    for ((offset, gain), stored) in offsets.iter_mut().zip(&gains).zip(stored) {
        *offset -= gain * stored;
    }
    Ok(Some([gains, offsets].map(|values| Array::from_slice(&values, &[count as i32]))))
}
