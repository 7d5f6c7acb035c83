//! What shows through the transparent parts of an image.

use image::{Rgb, RgbImage, RgbaImage};

/// What a transparent image is laid on.
#[derive(Clone, Copy)]
pub enum Backdrop {
    /// White, as on a page.
    White,
    /// Squares of 8 pixels in two greys, as in an image editor.
    Checkerboard,
}

impl Backdrop {
    fn grey(self, x: u32, y: u32) -> u32 {
        match self {
            Self::White => 255,
            Self::Checkerboard if (x / 8 + y / 8).is_multiple_of(2) => 204,
            Self::Checkerboard => 153,
        }
    }

    pub(crate) fn behind(self, picture: &RgbaImage) -> RgbImage {
        RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
            let [red, green, blue, alpha] = picture[(x, y)].0.map(u32::from);
            let through = self.grey(x, y) * (255 - alpha);
            Rgb([red, green, blue].map(|value| ((value * alpha + through + 127) / 255) as u8))
        })
    }
}
