//! A learnt grid of position embeddings, resampled to the patches of each picture.

use mlx_rs::{Array, Dtype};
use mlxcel_core::Result;
use mlxcel_core::backend::ops::cast;

/// How a line of embeddings is resampled. Unless a variant says otherwise, points are the centres of
/// equal cells, and the embedding at each end repeats beyond it.
#[derive(Clone, Copy)]
pub(crate) enum Filter {
    Linear,
    /// Linear, with the first and the last point on the first and the last embedding.
    Aligned,
    /// Linear, with zeros beyond the ends.
    ZeroPadded,
    /// Linear, but widened to average over each cell where there are fewer points than embeddings.
    Antialiased,
    /// PyTorch's bicubic filter.
    Cubic,
}

impl Filter {
    /// The matrix `[to, from]` that resamples `from` embeddings to `to` points.
    fn matrix(self, to: i32, from: i32) -> Array {
        Array::from_iter((0..to).flat_map(|point| self.shares(point, to, from)), &[to, from])
    }

    /// How much each embedding gives to one point.
    fn shares(self, point: i32, to: i32, from: i32) -> Vec<f32> {
        let step = from as f32 / to as f32;
        let centre = match self {
            Self::Aligned => point as f32 * (from - 1) as f32 / (to - 1).max(1) as f32,
            _ => (point as f32 + 0.5) * step - 0.5,
        };
        let reach = match self {
            Self::Antialiased => step.max(1.0),
            Self::Cubic => 2.0,
            _ => 1.0,
        };
        let mut shares = vec![0.0; from as usize];
        for source in (centre - reach).ceil() as i32..=(centre + reach).floor() as i32 {
            let nearest = source.clamp(0, from - 1);
            let distance = (source as f32 - centre).abs();
            shares[nearest as usize] += match self {
                Self::ZeroPadded | Self::Antialiased if source != nearest => 0.0,
                Self::Cubic => cubic(distance),
                _ => (1.0 - distance / reach).max(0.0),
            };
        }
        if let Self::Antialiased = self {
            let total: f32 = shares.iter().sum();
            shares.iter_mut().for_each(|share| *share /= total);
        }
        shares
    }
}

/// Keys' cubic kernel, for distances up to 2.
fn cubic(distance: f32) -> f32 {
    const SLOPE: f32 = -0.75;
    if distance <= 1.0 {
        1.0 + distance.powi(2) * ((SLOPE + 2.0) * distance - SLOPE - 3.0)
    } else {
        SLOPE * (distance - 1.0) * (distance - 2.0).powi(2)
    }
}

pub(crate) struct PositionGrid {
    /// `[rows, columns, width]`.
    table: Array,
    filter: Filter,
}

impl PositionGrid {
    /// `table` holds the embeddings of `rows` × `columns` places, in reading order.
    pub fn new(table: &Array, [rows, columns]: [i32; 2], filter: Filter) -> Result<Self> {
        Ok(Self { table: table.reshape(&[rows, columns, -1])?, filter })
    }

    /// Adds their positions to `patches`, which is `[N, rows · columns, width]` in reading order.
    pub fn add_to(&self, patches: &Array, [rows, columns]: [i32; 2]) -> Result<Array> {
        let down = self.filter.matrix(rows, self.table.dim(0));
        let across = self.filter.matrix(columns, self.table.dim(1));
        let table = cast(&self.table, Dtype::Float32)?.flatten(1, 2)?;
        let by_row = down.matmul(table)?.reshape(&[rows, self.table.dim(1), -1])?;
        let positions = across.matmul(by_row)?.flatten(0, 1)?;
        Ok(patches.add(cast(&positions, patches.dtype())?)?)
    }
}
