//! Keeps attention within each text of a pass.
//!
//! The CPU kernels make one call for each run of equally long texts, so a text's result has the
//! same bits in any batch. With MLX's operations each call would cost launches, so the texts are
//! padded to the longest and attend as one batch. Only the attention sees that padding.

use std::ops::Range;

use mlx_rs::Array;

use super::PackedTexts;
use crate::Result;
use crate::backend::ops::{count_to, join, select_rows};
use crate::backend::{AttentionOptions, Kernels, Matrix, Visible};

/// Which tokens of its own text a token attends to.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum EncoderPattern {
    /// Every token.
    Bidirectional,
    /// Itself, and this many tokens on each side.
    Window(i32),
    /// Itself and the tokens before it, within a sliding window if one is given.
    Causal(Option<i32>),
}

impl EncoderPattern {
    fn keys(self, position: i32, length: i32) -> Range<i32> {
        match self {
            Self::Bidirectional => 0..length,
            Self::Window(reach) => {
                (position - reach).max(0)..length.min(position.saturating_add(reach) + 1)
            }
            Self::Causal(window) => {
                window.map_or(0, |window| (position + 1 - window).max(0))..position + 1
            }
        }
    }
}

/// The attention calls of a pass, for the layers that share an [`EncoderPattern`].
pub(super) struct Grouping {
    groups: Vec<Group>,
    /// The rows of the groups' outputs that are not padding.
    real_rows: Vec<i32>,
}

/// Texts that attend in one call. A shorter text is padded with copies of its last row, which no
/// query sees.
struct Group {
    texts: i32,
    query_rows: Vec<i32>,
    key_rows: Vec<i32>,
    visible: VisibleKeys,
}

/// The keys that each query of a group sees.
enum VisibleKeys {
    /// A range for each query, which is the same in every text.
    Ranges(Vec<Range<i32>>),
    Mask(Array),
}

impl Grouping {
    /// With `narrows`, the only query of a text is its wanted row. With `pads`, all texts form one
    /// group.
    pub fn new(
        texts: &PackedTexts,
        pattern: EncoderPattern,
        narrows: bool,
        pads: bool,
    ) -> Result<Self> {
        let wanted = texts.wanted.as_deref().filter(|_| narrows);
        let shape = |text: usize| (texts.spans[text].len(), wanted.map(|wanted| wanted[text]));
        let numbers = Vec::from_iter(0..texts.spans.len());
        let mut groups = Vec::new();
        let mut real_rows = Vec::new();
        let mut start = 0;
        for members in numbers.chunk_by(|&one, &next| pads || shape(one) == shape(next)) {
            let group = Group::new(texts, members, wanted, pattern)?;
            let stride = group.query_rows.len() as i32 / group.texts;
            for &text in members {
                real_rows.extend(start..start + stride.min(texts.spans[text].len() as i32));
                start += stride;
            }
            groups.push(group);
        }
        Ok(Self { groups, real_rows })
    }

    /// Heads `[1, H, rows, D]` to `[1, queries, H · D]`.
    pub fn attend(
        &self,
        [queries, keys, values]: [&Array; 3],
        options: &AttentionOptions,
        kernels: &dyn Kernels,
    ) -> Result<Array> {
        let attend = |group: &Group| {
            let by_text = |x: &Array, rows: &[i32]| -> Result<Array> {
                let shape = [x.dim(1), group.texts, -1, x.dim(3)];
                Ok(select_rows(x, 2, rows)?.reshape(&shape)?.swap_axes(0, 1)?)
            };
            let kv = [by_text(keys, &group.key_rows)?, by_text(values, &group.key_rows)?];
            let visible = match &group.visible {
                VisibleKeys::Ranges(ranges) => Visible::Ranges(ranges, 0),
                VisibleKeys::Mask(mask) => Visible::Mask(mask, None),
            };
            let queries = by_text(queries, &group.query_rows)?;
            let mixed = kernels.attention(&queries, &kv.map(Matrix::dense), options, visible)?;
            Ok(mixed.reshape(&[1, -1, mixed.dim(2)])?)
        };
        let outputs = self.groups.iter().map(attend).collect::<Result<Vec<_>>>()?;
        select_rows(&join(&outputs, 1)?, 1, &self.real_rows)
    }
}

impl Group {
    fn new(
        texts: &PackedTexts,
        members: &[usize],
        wanted: Option<&[i32]>,
        pattern: EncoderPattern,
    ) -> Result<Self> {
        let longest = members.iter().map(|&text| texts.spans[text].len()).max().unwrap_or(0) as i32;
        // The rows of a shared prefix come first among the keys, and it has no queries.
        let before = texts.prefix_length();
        let mut query_rows = Vec::new();
        let mut key_rows = Vec::new();
        let mut ranges = Vec::new();
        for &text in members {
            let span = &texts.spans[text];
            let length = span.len() as i32;
            let keys = |place| pattern.keys(before + place, before + length);
            let places = (0..longest).map(|place| place.min(length - 1));
            key_rows
                .extend((0..before).chain(places.clone().map(|place| before + span.start + place)));
            if let Some(wanted) = wanted {
                query_rows.push(text as i32);
                ranges.push(keys(wanted[text]));
            } else {
                query_rows.extend(places.clone().map(|place| span.start + place));
                // No token looks ahead to the padding, so causal texts need no mask of their own.
                match pattern {
                    EncoderPattern::Causal(_) => ranges.extend((0..longest).map(keys)),
                    _ => ranges.extend(places.map(keys)),
                }
            }
        }
        let visible = VisibleKeys::new(ranges, members.len(), before + longest)?;
        Ok(Self { texts: members.len() as i32, query_rows, key_rows, visible })
    }
}

impl VisibleKeys {
    /// `ranges` has the keys of each query, with equally many queries for each text.
    fn new(mut ranges: Vec<Range<i32>>, texts: usize, key_count: i32) -> Result<Self> {
        let queries = ranges.len() / texts;
        if ranges.chunks(queries).all(|text| text == &ranges[..queries]) {
            ranges.truncate(queries);
            return Ok(Self::Ranges(ranges));
        }
        if ranges.chunks(queries).all(|text| text.iter().all(|keys| *keys == text[0])) {
            ranges = ranges.into_iter().step_by(queries).collect();
        }
        let shape = [texts as i32, 1, (ranges.len() / texts) as i32, 1];
        let starts = Array::from_iter(ranges.iter().map(|keys| keys.start as u32), &shape);
        let ends = Array::from_iter(ranges.iter().map(|keys| keys.end as u32), &shape);
        let keys = count_to(key_count);
        Ok(Self::Mask(keys.ge(starts)?.logical_and(keys.lt(ends)?)?))
    }
}
