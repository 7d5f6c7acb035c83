//! The tokens of an image that a model takes whole, at its own aspect ratio.

use image::RgbImage;
use mlxcel_base::Result;

use crate::pixels::{Resampler, Size};

/// What one tile counts for in a limit on tiles, for a family that cuts none. Tiles of other
/// families take about as many tokens.
const TOKENS_PER_TILE: usize = 280;

/// The rows and the columns of an image's tokens.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Grid {
    /// Tokens down.
    pub rows: usize,
    /// Tokens across.
    pub columns: usize,
}

impl Grid {
    /// The grid nearest to an image of `size`, with tokens of `side` pixels. A side of under half a
    /// token gets none.
    pub fn nearest(size: Size, side: u32) -> Self {
        Self::from_edges(size, |edge| (edge / f64::from(side)).round_ties_even())
    }

    /// The smallest grid that covers an image of `size`, with tokens of `side` pixels.
    pub fn covering(size: Size, side: u32) -> Self {
        Self::from_edges(size, |edge| (edge / f64::from(side)).ceil())
    }

    fn from_edges((width, height): Size, count: impl Fn(f64) -> f64) -> Self {
        Self { rows: count(height.into()) as usize, columns: count(width.into()) as usize }
    }

    /// This grid, if it has from `least` to `most` pixels. Otherwise the grid of an image of `size`
    /// that is rescaled to the bound that was crossed.
    pub fn within_area(self, size: Size, side: u32, bounds: [f64; 2]) -> Self {
        self.within_volume(size, 1, side, bounds)
    }

    /// Like [`Self::within_area`], with bounds on the pixels of so many `frames` together.
    pub fn within_volume(
        self,
        size: Size,
        frames: usize,
        side: u32,
        [least, most]: [f64; 2],
    ) -> Self {
        let side = f64::from(side);
        let area = frames as f64 * f64::from(size.0) * f64::from(size.1);
        let pixels = (frames * self.tokens()) as f64 * side * side;
        if pixels > most {
            let excess = (area / most).sqrt();
            Self::from_edges(size, |edge| (edge / excess / side).floor().max(1.0))
        } else if pixels < least {
            let shortfall = (least / area).sqrt();
            Self::from_edges(size, |edge| (edge * shortfall / side).ceil())
        } else {
            self
        }
    }

    /// The pixels that the grid covers, with tokens of `side` pixels.
    pub fn size(self, side: u32) -> Size {
        (self.columns as u32 * side, self.rows as u32 * side)
    }

    /// How many tokens the grid has.
    pub fn tokens(self) -> usize {
        self.rows * self.columns
    }

    /// This grid, shrunk with its aspect ratio if it has more tokens than `max_tiles` allow.
    pub fn within_tiles(self, max_tiles: usize) -> Self {
        self.within(max_tiles.saturating_mul(TOKENS_PER_TILE))
    }

    fn within(self, tokens: usize) -> Self {
        if self.tokens() <= tokens {
            return self;
        }
        let scale = (tokens as f64 / self.tokens() as f64).sqrt();
        let shrunk = |side: usize| ((side as f64 * scale) as usize).clamp(1, tokens);
        Self { rows: shrunk(self.rows), columns: shrunk(self.columns) }
    }

    /// Resizes `image` so that each token covers a square of `side` pixels.
    pub fn fill(self, image: &RgbImage, side: u32, resampler: Resampler) -> Result<RgbImage> {
        resampler.resize(image, self.size(side))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_keeps_the_shape_and_at_least_one_token_a_side() {
        let within = |rows, columns| {
            let Grid { rows, columns } = Grid { rows, columns }.within(200);
            [rows, columns]
        };
        assert_eq!(within(10, 20), [10, 20]);
        assert_eq!(within(40, 80), [10, 20]);
        assert_eq!(within(1, 900), [1, 200]);
        assert_eq!(within(900, 1), [200, 1]);
    }
}
