//! A TIFF may hold several pages, of which a decoder would give the first and say nothing.

use std::io::Cursor;

use tiff::tags::Tag;

/// More than a pyramid of the largest image has.
const MOST_PREVIEWS: usize = 64;

/// A smaller copy of the picture, or its mask, is no page. No pixel is decoded.
pub(super) fn has_second_page(bytes: &[u8]) -> bool {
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
