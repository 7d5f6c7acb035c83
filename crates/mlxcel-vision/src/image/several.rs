//! Files that hold several pictures, of which a decoder would give the first and say nothing.

use std::io::Cursor;

use image::ImageFormat;
use image::codecs::png::PngDecoder;
use image::codecs::webp::WebPDecoder;
use tiff::tags::Tag;

/// More than a pyramid of the largest image has.
const MOST_PREVIEWS: usize = 64;

/// What is wrong with the file, if it holds several. No pixel is decoded.
pub(super) fn complaint(bytes: &[u8], format: ImageFormat) -> Option<String> {
    let file = Cursor::new(bytes);
    let animated = |name| format!("is an animated {name}; give the frames that matter as images");
    match format {
        ImageFormat::Tiff if has_second_page(bytes) => {
            Some("is a TIFF of several pages; give each page as an image of its own".into())
        }
        ImageFormat::Gif if has_second_frame(bytes) => Some(animated("GIF")),
        ImageFormat::Png => PngDecoder::new(file).ok()?.is_apng().ok()?.then(|| animated("PNG")),
        ImageFormat::WebP => WebPDecoder::new(file).ok()?.has_animation().then(|| animated("WebP")),
        _ => None,
    }
}

/// A smaller copy of the picture, or its mask, is no page.
fn has_second_page(bytes: &[u8]) -> bool {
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

fn has_second_frame(bytes: &[u8]) -> bool {
    let mut options = gif::DecodeOptions::new();
    options.skip_frame_decoding(true);
    options
        .read_info(bytes)
        .is_ok_and(|mut file| (0..2).all(|_| matches!(file.next_frame_info(), Ok(Some(_)))))
}
