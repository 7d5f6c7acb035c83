//! The tokens of an image that is read whole, at its own aspect ratio.

use image::RgbImage;
use mlxcel_core::Result;

use crate::Image;
use crate::pixels::Resampler;

/// What a limit on tiles means where there are none. It is about what one tile takes elsewhere.
const TOKENS_PER_TILE: usize = 280;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Grid {
    pub rows: usize,
    pub columns: usize,
}

impl Grid {
    pub fn tokens(self) -> usize {
        self.rows * self.columns
    }

    /// This grid, or a smaller one of the same shape if `image` allows fewer tokens.
    pub fn allowed_by(self, image: &Image) -> Self {
        self.within(image.max_tiles.saturating_mul(TOKENS_PER_TILE))
    }

    fn within(self, tokens: usize) -> Self {
        if self.tokens() <= tokens {
            return self;
        }
        let scale = (tokens as f64 / self.tokens() as f64).sqrt();
        let shrunk = |side: usize| ((side as f64 * scale) as usize).clamp(1, tokens);
        Self { rows: shrunk(self.rows), columns: shrunk(self.columns) }
    }

    /// `image` with a square of `side` pixels for each token.
    pub fn fill(self, image: &Image, side: u32, resampler: Resampler) -> Result<RgbImage> {
        resampler.resize(&image.pixels, (self.columns as u32 * side, self.rows as u32 * side))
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
