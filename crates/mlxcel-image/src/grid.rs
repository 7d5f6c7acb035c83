//! The tokens of an image that a model takes whole, at its own aspect ratio.

use image::RgbImage;
use mlxcel_base::Result;

use crate::pixels::Resampler;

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
        resampler.resize(image, (self.columns as u32 * side, self.rows as u32 * side))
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
