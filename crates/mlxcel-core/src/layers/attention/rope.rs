//! Rotary position embedding.

use mlx_rs::{Array, ops};

use super::RopeSpec;
use super::rope_spec::Axes;
use crate::backend::ops::{cast, join, narrow};
use crate::backend::{HeadsSpec, Kernels, Positions, Rotation};
use crate::step::{RowPositions, Side};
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
        if let Some(Axes::InSections(sections)) = spec.axes
            && sections.iter().fold(0, |sum: usize, &pairs| sum.saturating_add(pairs))
                != width as usize / 2
        {
            return Err(spec
                .parameters
                .invalid("mrope_section", format!("must add up to {}", width / 2)));
        }
        let table = spec.table(width)?;
        let rotation = |frequencies| Rotation::new(frequencies, spec.interleaved);
        let by_axis = spec.axes.map(|axes| by_axis(&table.frequencies, axes).map(rotation));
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

    /// This rotation for heads of `head_dim` features, such as an indexer's.
    pub(super) fn for_heads_of(&self, head_dim: i32) -> Result<Self> {
        self.placed(head_dim, 0)
    }

    /// This rotation of neighbouring features, for the last ones of heads of `head_dim`.
    pub(super) fn at_end_of(&self, head_dim: i32) -> Result<Self> {
        let placed = self.placed(head_dim, head_dim - self.width())?;
        let still = vec![0.0; (head_dim - self.width()) as usize / 2];
        Ok(Self {
            rotation: Rotation::new([&still, &self.rotation.frequencies[..]].concat(), true),
            ..placed
        })
    }

    /// The rotation that undoes this one's.
    pub(super) fn reversed(&self) -> Self {
        let frequencies = self.rotation.frequencies.iter().map(|frequency| -frequency).collect();
        Self { rotation: Rotation::new(frequencies, self.rotation.interleaved), ..self.clone() }
    }

    /// A copy whose gain suits heads of `head_dim` features, which turn from `first` on.
    fn placed(&self, head_dim: i32, first: i32) -> Result<Self> {
        let width = self.width();
        if self.long.is_some() {
            return Err(Error::model(
                "LongRoPE is not supported with an indexer or with pooled keys",
            ));
        }
        if width > head_dim || first % 2 != 0 {
            return Err(Error::model(format!(
                "RoPE's {width} features do not fit heads of {head_dim}"
            )));
        }
        let moved = |gain: &Array| {
            let ones = |count| ops::ones_dtype(&[count], gain.dtype());
            join(&[ones(first)?, narrow(gain, 0, 0..width)?, ones(head_dim - first - width)?], 0)
        };
        let gain = self.gain.as_ref().map(moved).transpose()?;
        Ok(Self { gain, ..self.clone() })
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
        self.amplified(self.kernels.rope(x, &self.rotation, positions)?)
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
            _ => return self.at_rows(x, step.rows_of(side)),
        };
        self.amplified(rotated)
    }

    /// Rotates `[B, H, L, D]` by the positions of `rows`, with LongRoPE's short table.
    pub(super) fn at_rows(&self, x: &Array, rows: &RowPositions) -> Result<Array> {
        self.amplified(match (&self.by_axis, &rows.on_grid[..]) {
            (Some(_), [shifted]) => self.kernels.rope(x, &self.rotation, shifted)?,
            (Some(rotations), axes @ [_, _, _]) => {
                let mut rotated = x.clone();
                for (rotation, positions) in rotations.iter().zip(axes) {
                    rotated = self.kernels.rope(&rotated, rotation, positions)?;
                }
                rotated
            }
            _ => self.kernels.rope(x, &self.rotation, &rows.in_sequence)?,
        })
    }

    fn amplified(&self, rotated: Array) -> Result<Array> {
        Ok(match &self.gain {
            Some(gain) => rotated.multiply(gain)?,
            None => rotated,
        })
    }
}

/// The frequencies of the pairs that follow time, rows and columns. Each has 0 for the other pairs.
fn by_axis(frequencies: &[f32], axes: Axes) -> [Vec<f32>; 3] {
    let mut parts = [(); 3].map(|()| vec![0.0; frequencies.len()]);
    for (pair, &frequency) in frequencies.iter().enumerate() {
        parts[axes.of(pair)][pair] = frequency;
    }
    parts
}
