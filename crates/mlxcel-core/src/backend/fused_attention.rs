//! The numbers of queries for which MLX fuses attention, and so stores no scores.
//!
//! They depend on the heads, the chip and MLX's version and settings. MLX does not tell them, so this
//! builds graphs, which are never run, and looks for the kernel in each.

use std::cell::RefCell;
use std::collections::HashMap;

use mlx_rs::{Dtype, ops};

use super::ffi::{self, Masking};
use crate::Result;

/// Metal has one kernel for up to this many queries, and another for more.
const FEW_QUERIES: usize = 8;
/// A kernel that takes no chunk of this many queries counts as none.
const MANY_QUERIES: usize = 1 << 14;
/// The keys before the queries' own. MLX fuses some shapes only at the start of a prompt, or only
/// after it, and the scores matter after it.
const EARLIER_KEYS: i32 = 4096;

/// The shape of one layer's attention.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(crate) struct AttentionShape {
    pub heads: i32,
    pub kv_heads: i32,
    pub head_dim: i32,
    pub dtype: Dtype,
    /// Whether a query sees only its latest keys.
    pub has_window: bool,
}

/// Where MLX fuses one layer's attention. The default is nowhere.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct FusedAttention {
    /// The shortest chunk that is fused under the layer's own pattern. It is 0 if all are.
    pub from_chunk: Option<usize>,
    /// The same under a mask array, as with an image whose tokens see each other.
    pub from_masked_chunk: Option<usize>,
    /// The most queries of a draft's verification that are fused, if any are.
    pub up_to_queries: Option<usize>,
}

impl FusedAttention {
    pub fn of(shape: AttentionShape) -> Self {
        thread_local! {
            static KNOWN: RefCell<HashMap<AttentionShape, FusedAttention>> = RefCell::default();
        }
        let probe = |queries, is_masked| is_fused(shape, queries, is_masked).unwrap_or(false);
        KNOWN.with_borrow_mut(|known| *known.entry(shape).or_insert_with(|| Self::find(probe)))
    }

    /// `is_fused` takes a number of queries, and whether there is a mask array.
    fn find(is_fused: impl Fn(usize, bool) -> bool) -> Self {
        let from_chunk = |is_masked| {
            is_fused(MANY_QUERIES, is_masked).then(|| {
                let chunks = Vec::from_iter(FEW_QUERIES + 1..MANY_QUERIES);
                match chunks.partition_point(|&queries| !is_fused(queries, is_masked)) {
                    0 => 0,
                    unfused => FEW_QUERIES + 1 + unfused,
                }
            })
        };
        Self {
            from_chunk: from_chunk(false),
            from_masked_chunk: from_chunk(true),
            up_to_queries: (2..=FEW_QUERIES).take_while(|&queries| is_fused(queries, false)).last(),
        }
    }

    /// Whether every chunk is fused, whatever its length and its mask.
    pub fn takes_every_chunk(self) -> bool {
        self.from_chunk == Some(0) && self.from_masked_chunk == Some(0)
    }
}

fn is_fused(shape: AttentionShape, queries: usize, is_masked: bool) -> Result<bool> {
    let (length, key_count) = (queries as i32, queries as i32 + EARLIER_KEYS);
    let zeros = |heads, length| ops::zeros_dtype(&[1, heads, length, shape.head_dim], shape.dtype);
    let (queries, keys) = (zeros(shape.heads, length)?, zeros(shape.kv_heads, key_count)?);
    let array = ops::ones::<bool>(&[length, key_count])?;
    let masking = if is_masked {
        Masking { array: Some(&array), ..Masking::default() }
    } else {
        Masking { is_causal: true, window: shape.has_window.then_some(EARLIER_KEYS), array: None }
    };
    let output = ffi::attention([&queries, &keys, &keys], 1.0, masking, None, false)?;
    Ok(ffi::pending_operations(&[&output]).iter().any(|name| name == "ScaledDotProductAttention"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Device;

    #[test]
    fn the_limits_follow_what_mlx_answers() {
        let limits = |from_chunk, from_masked_chunk, up_to_queries| FusedAttention {
            from_chunk,
            from_masked_chunk,
            up_to_queries,
        };
        let narrow = FusedAttention::find(|queries, _| !(5..=8).contains(&queries));
        assert_eq!(narrow, limits(Some(0), Some(0), Some(4)));
        let wide = FusedAttention::find(|queries, is_masked| queries >= 1024 && !is_masked);
        assert_eq!(wide, limits(Some(1024), None, None));
        assert_eq!([narrow, wide].map(FusedAttention::takes_every_chunk), [true, false]);
    }

    #[test]
    fn common_heads_are_fused_on_metal_and_none_on_a_cpu() {
        for (has_window, is_masked) in [(false, false), (true, false), (false, true)] {
            let dtype = Dtype::Bfloat16;
            let shape = AttentionShape { heads: 32, kv_heads: 8, head_dim: 128, dtype, has_window };
            assert_eq!(is_fused(shape, 512, is_masked).unwrap(), Device::CURRENT.is_metal());
        }
    }
}
