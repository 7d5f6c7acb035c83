//! Rotary position embedding.

use mlx_rs::{Array, ops};

use super::RopeSpec;
use crate::backend::ops::cast;
use crate::backend::{HeadsSpec, Kernels, Positions, Rotation};
use crate::step::Side;
use crate::{Error, Result, Step, Weights};

/// Rotates queries and keys by their positions.
#[derive(Clone)]
pub struct Rope {
    rotation: Rotation,
    /// LongRoPE's second table, for sequences longer than the limit beside it.
    long: Option<(usize, Rotation)>,
    /// For multimodal RoPE: the parts of `rotation` that follow time, rows and columns. Each part
    /// leaves the other two's pairs unrotated.
    by_axis: Option<[Rotation; 3]>,
    /// `[D]`: the scaling rule's amplitude for the rotated features, and 1 for the rest.
    gain: Option<Array>,
    kernels: &'static dyn Kernels,
}

impl Rope {
    /// The rotation that `spec` gives heads of `head_dim` features.
    pub fn new(spec: &RopeSpec, head_dim: i32, weights: &Weights) -> Result<Self> {
        let width = spec.width(head_dim)?;
        if width == 0 || width % 2 != 0 || width > head_dim {
            let key = if spec.fraction == 1.0 { "head_dim" } else { "partial_rotary_factor" };
            return Err(spec.model.invalid(
                key,
                format!(
                    "leaves {width} of {head_dim} features to rotate, but RoPE turns them in pairs"
                ),
            ));
        }
        let table = spec.table(width)?;
        let rotation = |frequencies| Rotation::new(frequencies, spec.interleaved);
        let by_axis = spec.grid_pairs.map(|pairs| by_axis(&table.frequencies, pairs).map(rotation));
        let gain = Array::from_iter(
            (0..head_dim).map(|feature| if feature < width { table.amplitude } else { 1.0 }),
            &[head_dim],
        );
        Ok(Self {
            rotation: rotation(table.frequencies),
            long: table.long.map(|(limit, frequencies)| (limit, rotation(frequencies))),
            by_axis,
            gain: (table.amplitude != 1.0).then(|| cast(&gain, weights.dtype())).transpose()?,
            kernels: weights.kernels(),
        })
    }

    /// The number of features that turn.
    pub(super) fn width(&self) -> i32 {
        2 * self.rotation.periods.dim(0)
    }

    /// The sequence length beyond which LongRoPE uses its second table.
    pub(super) fn switch(&self) -> Option<usize> {
        self.long.as_ref().map(|(limit, _)| *limit)
    }

    /// Splits and rotates heads in one kernel, with [`Kernels::rotated_heads`]. `None` unless this
    /// RoPE is a single plain rotation.
    pub(super) fn rotated_heads(
        &self,
        x: &Array,
        heads: HeadsSpec,
        step: &mut Step,
    ) -> Option<Result<[Array; 3]>> {
        let (None, None, None) = (&self.long, &self.by_axis, &self.gain) else { return None };
        self.kernels.rotated_heads(x, heads, &self.rotation, step.positions_of(Side::Input))
    }

    /// Rotates `[1, H, L, D]` by the given positions, for an encoder, which has no step.
    pub(crate) fn at(&self, x: &Array, positions: &Positions) -> Result<Array> {
        if self.long.is_some() {
            return Err(Error::model("LongRoPE is supported in language models only"));
        }
        let rotated = self.kernels.rope(x, &self.rotation, positions)?;
        Ok(match &self.gain {
            Some(gain) => rotated.multiply(gain)?,
            None => rotated,
        })
    }

    /// Rotates `[B, H, L, D]`. `side` says whether those are the layer's input rows or its output
    /// rows.
    pub(super) fn forward(&self, x: &Array, step: &mut Step, side: Side) -> Result<Array> {
        let is_long = match self.switch() {
            Some(limit) => step.rows_longer_than(limit, side)?,
            None => Vec::new(),
        };
        let rotate = |rotation| self.kernels.rope(x, rotation, step.positions_of(side));
        let rotated = match &self.long {
            Some((_, long)) if !is_long.contains(&false) => rotate(long)?,
            Some((_, long)) if is_long.contains(&true) => {
                let is_long = Array::from_slice(&is_long, &[x.dim(2), 1]);
                ops::select(is_long, rotate(long)?, rotate(&self.rotation)?)?
            }
            _ => match (&self.by_axis, step.grid_positions(side)) {
                (Some(_), [shifted]) => self.kernels.rope(x, &self.rotation, shifted)?,
                (Some(rotations), axes @ [_, _, _]) => {
                    let mut rotated = x.clone();
                    for (rotation, positions) in rotations.iter().zip(axes) {
                        rotated = self.kernels.rope(&rotated, rotation, positions)?;
                    }
                    rotated
                }
                _ => rotate(&self.rotation)?,
            },
        };
        Ok(match &self.gain {
            Some(gain) => rotated.multiply(gain)?,
            None => rotated,
        })
    }
}

/// Assigns the pairs to time, rows and columns in turn. Time also takes the pairs that are left
/// over.
fn by_axis(frequencies: &[f32], [rows, columns]: [usize; 2]) -> [Vec<f32>; 3] {
    let mut axes = [(); 3].map(|()| vec![0.0; frequencies.len()]);
    for (pair, &frequency) in frequencies.iter().enumerate() {
        let axis = match pair % 3 {
            1 if pair / 3 < rows => 1,
            2 if pair / 3 < columns => 2,
            _ => 0,
        };
        axes[axis][pair] = frequency;
    }
    axes
}
