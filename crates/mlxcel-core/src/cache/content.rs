//! Everything that a sequence's state depends on, besides the model.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Digest;

/// An image or one tile of it, frames of a video, or a stretch of sound, that stands in for a run of
/// placeholder tokens.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct ImageSpan {
    /// Names the image by its content.
    pub digest: Digest,
    /// Where its placeholders lie in the sequence.
    pub positions: Range<usize>,
    /// Whether the image's tokens attend to each other in both directions. No chunk then splits them.
    #[serde(rename = "both_ways")]
    pub bidirectional: bool,
    /// Its frames, rows and columns of tokens, if the model gives positions three axes.
    pub grid: Option<[usize; 3]>,
    /// For frames whose grid shares its origin with the previous span's: how far from that origin they
    /// lie in time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<usize>,
}

/// What identifies a cached state: sequences with equal content have equal state.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Content {
    pub tokens: Vec<u32>,
    /// In the order of their positions.
    pub images: Vec<ImageSpan>,
    pub adapter: Option<Digest>,
    /// Has no effect on the state, but only requests with the same salt may reuse it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub salt: Option<Digest>,
}

impl Content {
    /// How many tokens, of at most `limit`, leave the same state in both sequences.
    pub fn shared_len(&self, other: &Self, limit: usize) -> usize {
        if self.adapter != other.adapter || self.salt != other.salt {
            return 0;
        }
        let same_images = self.images.iter().zip(&other.images).take_while(|(a, b)| a == b).count();
        let differing = [self, other].into_iter().filter_map(|side| side.images.get(same_images));
        let limit = differing.map(|image| image.positions.start).fold(limit, usize::min);
        self.whole_images_in(common_prefix(&self.tokens, &other.tokens).min(limit))
    }

    /// The content as a draft model sees it, with no images and no adapter.
    pub fn tokens_only(&self) -> Self {
        Self { tokens: self.tokens.clone(), salt: self.salt, ..Self::default() }
    }

    /// `len`, or less if that would split an image with bidirectional attention.
    pub fn whole_images_in(&self, len: usize) -> usize {
        self.bidirectional().find(|run| run.contains(&len)).map_or(len, |run| run.start)
    }

    pub fn bidirectional(&self) -> impl Iterator<Item = &Range<usize>> {
        self.images.iter().filter(|image| image.bidirectional).map(|image| &image.positions)
    }

    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.images.retain(|ImageSpan { positions, bidirectional, .. }| {
            if *bidirectional { positions.end <= len } else { positions.start < len }
        });
    }
}

fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    // Whole blocks compare as memory, many times faster.
    const BLOCK: usize = 64;
    let blocks = a.chunks_exact(BLOCK).zip(b.chunks_exact(BLOCK));
    let start = BLOCK * blocks.take_while(|(a, b)| a == b).count();
    start + a[start..].iter().zip(&b[start..]).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_image(digest: u8, bidirectional: bool) -> Content {
        let image = ImageSpan {
            digest: [digest; 32],
            time: None,
            positions: 2..8,
            bidirectional,
            grid: Some([1, 2, 3]),
        };
        Content { tokens: vec![7; 200], images: vec![image], ..Content::default() }
    }

    #[test]
    fn state_is_shared_up_to_the_first_token_image_or_adapter_that_differs() {
        let base = with_image(1, false);
        let mut edited = base.clone();
        edited.tokens[130] = 8;
        let text = Content { images: Vec::new(), ..base.clone() };
        let adapted = Content { adapter: Some([0; 32]), ..base.clone() };
        let others = [&base, &edited, &with_image(2, false), &text, &adapted];
        assert_eq!(others.map(|other| base.shared_len(other, 199)), [199, 130, 2, 2, 0]);
        assert_eq!(base.shared_len(&base, 5), 5);
        assert_eq!(with_image(1, true).shared_len(&with_image(1, true), 5), 2);
    }
}
