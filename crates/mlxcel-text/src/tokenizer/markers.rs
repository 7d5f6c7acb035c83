//! The markers of media in a rendered text, and what takes their places.

use std::ops::Range;

use mlxcel_base::{Error, Result};
use mlxcel_media::{Expansion, MediaKind, Processor, Tags};

/// Where a text stands for one image, video or recording.
pub(super) struct Marker<'a> {
    bytes: Range<usize>,
    pub placeholder: &'a str,
    pub expansion: &'a Expansion,
}

/// Pairs each of `media` with the next marker of its kind. The result is in the order of `text`.
pub(super) fn find_markers<'a>(
    text: &str,
    media: &[&'a (MediaKind, Expansion)],
    processor: &'a Processor,
) -> Result<Vec<Marker<'a>>> {
    let mut markers = Vec::new();
    for kind in MediaKind::ALL {
        let of_kind = Vec::from_iter(media.iter().filter(|(own, _)| *own == kind));
        if of_kind.is_empty() {
            continue;
        }
        let Tags { marker, placeholder } = processor.tags(kind)?;
        let count = text.matches(marker).count();
        if count != of_kind.len() {
            return Err(Error::input(format!(
                "the prompt has {} {}s, but its text has {count} of the marker {marker}",
                of_kind.len(),
                kind.noun()
            )));
        }
        for ((start, _), (_, expansion)) in text.match_indices(marker).zip(of_kind) {
            markers.push(Marker { bytes: start..start + marker.len(), placeholder, expansion });
        }
    }
    markers.sort_by_key(|marker| marker.bytes.start);
    if !markers.is_sorted_by(|one, next| one.bytes.end <= next.bytes.start) {
        return Err(Error::model("this model has the same marker for two kinds of media"));
    }
    Ok(markers)
}

/// `text` with the expansion of each marker in its place. It may be only the start of the text in
/// which the markers were found.
pub(super) fn expand(text: &str, markers: &[Marker]) -> String {
    let (mut expanded, mut end) = (String::new(), 0);
    for marker in markers.iter().take_while(|marker| marker.bytes.end <= text.len()) {
        expanded.extend([&text[end..marker.bytes.start], &marker.expansion.text]);
        end = marker.bytes.end;
    }
    expanded + &text[end..]
}
