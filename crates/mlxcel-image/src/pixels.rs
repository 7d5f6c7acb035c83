//! Resizing and normalisation, as `preprocessor_config.json` describes them.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use half::bf16;
use image::{Rgb, RgbImage, imageops};
use mlxcel_base::{Config, Error, Result};

/// An image that is this many times taller than wide is resized in one pass. Widening it first
/// could take gigabytes.
const MAX_TALLNESS: u32 = 100;

/// Width and height.
pub type Size = (u32, u32);

/// A lookup table for each channel, from an 8-bit value to its normalised value.
pub(crate) type Levels = [[f32; 256]; 3];

/// A filter for resizing.
#[derive(Clone, Copy)]
pub struct Resampler(ResizeAlg);

impl Resampler {
    /// Reads `resample`, which is one of Pillow's filter numbers.
    pub fn read(preprocessor: &Config) -> Result<Self> {
        Ok(Self(match preprocessor.index("resample")? {
            0 => ResizeAlg::Nearest,
            1 => ResizeAlg::Convolution(FilterType::Lanczos3),
            2 => ResizeAlg::Convolution(FilterType::Bilinear),
            3 => ResizeAlg::Convolution(FilterType::CatmullRom),
            _ => return Err(preprocessor.unsupported("resample")),
        }))
    }

    /// `image` at `size`, whatever its aspect ratio.
    pub fn resize(self, image: &RgbImage, size: Size) -> Result<RgbImage> {
        self.resize_and_crop(image, size, size)
    }

    /// Resizes `image` to `size`, and keeps the `crop` in the middle. Nothing outside the crop is
    /// computed, so a very thin image costs no more than any other.
    pub fn resize_and_crop(self, image: &RgbImage, size: Size, crop: Size) -> Result<RgbImage> {
        let span = |source: u32, size: u32, crop: u32| {
            let source = f64::from(source);
            let [start, length] =
                [(size - crop) / 2, crop].map(|value| f64::from(value) * source / f64::from(size));
            (start, length.min(source - start))
        };
        let across = span(image.width(), size.0, crop.0);
        let down = span(image.height(), size.1, crop.1);
        if image.height() / MAX_TALLNESS > image.width() {
            return self.resample(image, [across, down], crop);
        }
        // Each pass rounds to 8 bits, so their order matters. transformers' resizers go across first.
        let whole_height = (0.0, f64::from(image.height()));
        let narrowed = self.resample(image, [across, whole_height], (crop.0, image.height()))?;
        self.resample(&narrowed, [(0.0, f64::from(crop.0)), down], crop)
    }

    /// Resizes one rectangle of `image` to `size`.
    fn resample(
        self,
        image: &RgbImage,
        [(left, width), (top, height)]: [(f64, f64); 2],
        size: Size,
    ) -> Result<RgbImage> {
        let failed = |error: &dyn std::fmt::Display| {
            Error::input(format!("cannot resize an image: {error}"))
        };
        let mut result = RgbImage::new(size.0, size.1);
        // Naming the pixel type spares the build a dozen others.
        let source = TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), image)
            .map_err(|error| failed(&error))?;
        let mut target = TypedImage::<U8x3>::from_buffer(size.0, size.1, &mut result)
            .map_err(|error| failed(&error))?;
        let options = ResizeOptions::new().resize_alg(self.0).crop(left, top, width, height);
        Resizer::new()
            .resize_typed(&source, &mut target, &options)
            .map_err(|error| failed(&error))?;
        Ok(result)
    }
}

/// `image` on a canvas of one colour, with its top left corner `at`.
pub fn pad(image: &RgbImage, canvas: Size, at: Size, colour: [u8; 3]) -> RgbImage {
    let mut padded = RgbImage::from_pixel(canvas.0, canvas.1, Rgb(colour));
    imageops::replace(&mut padded, image, at.0.into(), at.1.into());
    padded
}

/// Cuts `image` into square tiles, row by row.
pub fn cut(image: &RgbImage, side: u32) -> Vec<Vec<RgbImage>> {
    let tile = |row: u32, column: u32| {
        imageops::crop_imm(image, column * side, row * side, side, side).to_image()
    };
    (0..image.height() / side)
        .map(|row| (0..image.width() / side).map(|column| tile(row, column)).collect())
        .collect()
}

/// Reads a field that has a value for each channel, or one value for all three.
pub fn per_channel(preprocessor: &Config, key: &str) -> Result<[f32; 3]> {
    preprocessor.get(key).map(|value| [value; 3]).or_else(|_| preprocessor.get(key))
}

/// Builds the table that rescales and normalises pixels. With `in_bf16`, every intermediate result
/// is rounded to that type.
pub(crate) fn levels(preprocessor: &Config, in_bf16: bool) -> Result<Levels> {
    let round = |value: f32| if in_bf16 { bf16::from_f32(value).to_f32() } else { value };
    let factor = if preprocessor.flag("do_rescale")? {
        preprocessor.positive("rescale_factor")?
    } else {
        1.0
    };
    let (mean, deviation) = match preprocessor.flag("do_normalize")? {
        true => (per_channel(preprocessor, "image_mean")?, per_channel(preprocessor, "image_std")?),
        false => ([0.0; 3], [1.0; 3]),
    };
    if deviation.contains(&0.0) {
        return Err(preprocessor.invalid("image_std", "holds a zero"));
    }
    Ok(std::array::from_fn(|channel| {
        std::array::from_fn(|value| {
            round(
                round(round(value as f32 * factor) - round(mean[channel]))
                    / round(deviation[channel]),
            )
        })
    }))
}
