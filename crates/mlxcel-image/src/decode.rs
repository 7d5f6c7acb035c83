//! Image files as people have them, decoded to the picture that a viewer shows.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::io::Cursor;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use image::metadata::Orientation;
use image::{
    DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage, RgbaImage,
};
use mlxcel_base::{Error, Result};
use tiff::tags::Tag;

use crate::Backdrop;

/// The most pixels that an image may have.
pub const MAX_PIXELS: u64 = 100_000_000;
/// The longest side. Resizing takes memory for each pixel of a side.
const MAX_SIDE: u32 = 100_000;
const FORMATS: &str = "JPEG, PNG, WebP, GIF, BMP or TIFF";

/// A picture for a model to look at. Clones share their pixels.
#[derive(Clone, PartialEq)]
pub struct Image {
    pixels: Arc<Pixels>,
}

/// Transparency is kept, because families differ in what they put behind it.
#[derive(PartialEq)]
enum Pixels {
    Opaque(RgbImage),
    Transparent(RgbaImage),
}

impl Image {
    /// Reads a JPEG, PNG, WebP, GIF, BMP or TIFF file, whatever its name; on macOS HEIC too.
    /// An animation gives its first frame, and a TIFF of several pages is refused.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::decode(
            &std::fs::read(path).map_err(|error| Error::reading(path, error))?,
            &path.display(),
        )
    }

    /// Decodes the content of a file that [`Self::open`] would take.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::decode(bytes, &"the image")
    }

    fn decode(bytes: &[u8], name: &dyn Display) -> Result<Self> {
        if is_heic(bytes) {
            return Self::decode(&convert_heic(bytes, name)?, name);
        }
        let refuse = |complaint: String| Error::input(format!("{name} {complaint}"));
        let failed = |error: ImageError| match error {
            ImageError::Unsupported(_) => {
                refuse(format!("cannot be decoded ({error}); save it as {FORMATS}"))
            }
            _ => refuse(format!("is damaged: {}", error.to_string().trim())),
        };
        let format =
            image::guess_format(bytes).map_err(|_| refuse(format!("is not a {FORMATS} image")))?;
        let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
        let mut limits = Limits::default();
        limits.max_alloc = Some(8 * MAX_PIXELS);
        reader.limits(limits);
        let mut decoder = reader.into_decoder().map_err(failed)?;
        let (width, height) = decoder.dimensions();
        let pixels = u64::from(width) * u64::from(height);
        if !(1..=MAX_PIXELS).contains(&pixels) || width.max(height) > MAX_SIDE {
            return Err(refuse(format!(
                "has {width} × {height} pixels; the limit is 100 megapixels, and {MAX_SIDE} a side"
            )));
        }
        if format == ImageFormat::Jpeg && !jpeg_is_whole(bytes) {
            return Err(refuse("is damaged: the JPEG data ends early".into()));
        }
        if format == ImageFormat::Tiff && has_second_page(bytes) {
            return Err(refuse(
                "is a TIFF of several pages; give each page as an image of its own".into(),
            ));
        }
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut picture = DynamicImage::from_decoder(decoder).map_err(failed)?;
        picture.apply_orientation(orientation);
        let pixels = if picture.has_alpha() {
            Pixels::Transparent(picture.into_rgba8())
        } else {
            Pixels::Opaque(picture.into_rgb8())
        };
        Ok(Self { pixels: pixels.into() })
    }

    /// The picture as it looks on `backdrop`.
    pub(crate) fn on(&self, backdrop: Backdrop) -> Cow<'_, RgbImage> {
        match &*self.pixels {
            Pixels::Opaque(picture) => Cow::Borrowed(picture),
            Pixels::Transparent(picture) => Cow::Owned(backdrop.behind(picture)),
        }
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (width, height) = match &*self.pixels {
            Pixels::Opaque(picture) => picture.dimensions(),
            Pixels::Transparent(picture) => picture.dimensions(),
        };
        write!(formatter, "Image({width} × {height})")
    }
}

/// How many pixels an image file has, by its header alone. `None` if the header does not say.
pub fn count_pixels(bytes: &[u8]) -> Option<u64> {
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().ok()?;
    let (width, height) = reader.into_dimensions().ok()?;
    Some(u64::from(width) * u64::from(height))
}

/// Whether a JPEG has its end marker. The decoder would silently fill a missing part with grey.
fn jpeg_is_whole(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xDA;
    const END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];
    // Segments are skipped by their lengths, since one may hold a whole thumbnail with markers of
    // its own.
    let mut rest = bytes.get(2..).unwrap_or_default();
    loop {
        rest = match *rest {
            [0xFF, START_OF_SCAN, ..] => return rest.windows(2).any(|pair| pair == END_OF_IMAGE),
            [0xFF, 0xC0..=0xFE, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ..] => &rest[1..],
            [] => return false,
        };
    }
}

/// Whether a TIFF has several pages, of which the decoder would silently give the first. A preview
/// or a mask is not a page. No pixel is decoded.
fn has_second_page(bytes: &[u8]) -> bool {
    /// More previews than a pyramid of the largest image has.
    const MOST_PREVIEWS: usize = 64;
    const PREVIEW_OR_MASK: u32 = 0b101;
    let Ok(mut file) = tiff::decoder::Decoder::new(Cursor::new(bytes)) else {
        return false;
    };
    for _ in 0..MOST_PREVIEWS {
        if !file.more_images() {
            return false;
        }
        let kind = file.next_image().and_then(|()| file.get_tag_u32(Tag::NewSubfileType));
        if kind.unwrap_or(0) & PREVIEW_OR_MASK == 0 {
            break;
        }
    }
    true
}

fn is_heic(bytes: &[u8]) -> bool {
    let brands = ["heic", "heix", "hevc", "hevx", "heim", "heis", "mif1", "msf1"];
    let rest = bytes.get(4..).and_then(|rest| rest.strip_prefix(b"ftyp"));
    rest.is_some_and(|rest| brands.iter().any(|brand| rest.starts_with(brand.as_bytes())))
}

/// Converts with macOS's `sips` to a JPEG of the best quality, which keeps the orientation tag.
fn convert_heic(bytes: &[u8], name: &dyn Display) -> Result<Vec<u8>> {
    if !cfg!(target_os = "macos") {
        return Err(Error::input(format!(
            "{name} is a HEIC image, which is decoded on macOS only; convert it first: heif-convert \
             photo.heic photo.jpg"
        )));
    }
    let convert = || -> std::io::Result<Vec<u8>> {
        let folder = tempfile::tempdir()?;
        let (source, target) = (folder.path().join("image.heic"), folder.path().join("image.jpg"));
        std::fs::write(&source, bytes)?;
        let sips = |arguments: &[&str]| {
            let mut command = Command::new("/usr/bin/sips");
            command.args(arguments).arg(&source);
            command
        };
        let sizes = sips(&["-g", "pixelWidth", "-g", "pixelHeight"]).output()?.stdout;
        let sizes = String::from_utf8_lossy(&sizes);
        if sizes
            .split_whitespace()
            .filter_map(|word| word.parse().ok())
            .fold(1, u64::saturating_mul)
            > MAX_PIXELS
        {
            return Err(std::io::Error::other("it has more than 100 megapixels"));
        }
        sips(&["-s", "format", "jpeg", "-s", "formatOptions", "100"])
            .arg("--out")
            .arg(&target)
            .output()?;
        std::fs::read(target).map_err(|_| std::io::Error::other("sips finds it damaged"))
    };
    convert().map_err(|error| {
        Error::input(format!("{name} is a HEIC image that cannot be converted: {error}"))
    })
}

#[cfg(test)]
mod tests;
