//! Attention within each text of a pass.
//!
//! The CPU kernels take each run of equally long texts by itself, so a text's result is the same
//! bits in any company. On a device each run would cost launches. There the texts are gathered into
//! one batch, as long as the longest, for the attention alone.

use std::ops::Range;

use mlx_rs::Array;

use super::PackedTexts;
use crate::Result;
use crate::backend::ops::{count_to, join, select_rows};
use crate::backend::{AttentionOptions, Kernels, Matrix, Visible};

/// The tokens of its own text that a token sees.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Sight {
    All,
    /// Itself, and this many on each side.
    Around(i32),
    /// Itself and those before it, which are at most this many together.
    Causal(Option<i32>),
}

impl Sight {
    fn keys(self, position: i32, length: i32) -> Range<i32> {
        match self {
            Self::All => 0..length,
            Self::Around(reach) => {
                (position - reach).max(0)..length.min(position.saturating_add(reach) + 1)
            }
            Self::Causal(window) => {
                window.map_or(0, |window| (position + 1 - window).max(0))..position + 1
            }
        }
    }
}

/// The attention calls of a pass, for the layers that share a [`Sight`].
pub(super) struct Grouping {
    groups: Vec<Group>,
    /// The rows of the groups' outputs that belong to a token.
    real_rows: Vec<i32>,
}

/// Texts that attend in one call. A shorter one repeats its last row, which nothing sees.
struct Group {
    texts: i32,
    query_rows: Vec<i32>,
    key_rows: Vec<i32>,
    seen: Seen,
}

enum Seen {
    /// The same in each text.
    Ranges(Vec<Range<i32>>),
    Mask(Array),
}

impl Grouping {
    /// If it `narrows`, the queries are only the wanted row of each text.
    pub fn new(texts: &PackedTexts, sight: Sight, narrows: bool, pads: bool) -> Result<Self> {
        let wanted = texts.wanted.as_deref().filter(|_| narrows);
        let shape = |text: usize| (texts.spans[text].len(), wanted.map(|wanted| wanted[text]));
        let numbers = Vec::from_iter(0..texts.spans.len());
        let mut groups = Vec::new();
        let mut real_rows = Vec::new();
        let mut start = 0;
        for members in numbers.chunk_by(|&one, &next| pads || shape(one) == shape(next)) {
            let group = Group::new(texts, members, wanted, sight)?;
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
            let seen = [by_text(keys, &group.key_rows)?, by_text(values, &group.key_rows)?];
            let visible = match &group.seen {
                Seen::Ranges(ranges) => Visible::Ranges(ranges, 0),
                Seen::Mask(mask) => Visible::Mask(mask),
            };
            let queries = by_text(queries, &group.query_rows)?;
            let mixed = kernels.attention(&queries, &seen.map(Matrix::dense), options, visible)?;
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
        sight: Sight,
    ) -> Result<Self> {
        let longest = members.iter().map(|&text| texts.spans[text].len()).max().unwrap_or(0) as i32;
        let mut query_rows = Vec::new();
        let mut key_rows = Vec::new();
        let mut ranges = Vec::new();
        for &text in members {
            let span = &texts.spans[text];
            let length = span.len() as i32;
            let positions = (0..longest).map(|position| position.min(length - 1));
            key_rows.extend(positions.clone().map(|position| span.start + position));
            if let Some(wanted) = wanted {
                query_rows.push(text as i32);
                ranges.push(sight.keys(wanted[text], length));
            } else {
                query_rows.extend(positions.clone().map(|position| span.start + position));
                // No token looks ahead to the padding, so causal texts need no mask of their own.
                match sight {
                    Sight::Causal(_) => {
                        ranges.extend((0..longest).map(|at| sight.keys(at, length)))
                    }
                    _ => ranges.extend(positions.map(|at| sight.keys(at, length))),
                }
            }
        }
        let seen = Seen::new(ranges, members.len(), longest)?;
        Ok(Self { texts: members.len() as i32, query_rows, key_rows, seen })
    }
}

impl Seen {
    /// `ranges` has equally many for each text.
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
