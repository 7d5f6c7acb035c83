//! A layer's state without its values, as a file describes it.

use mlx_rs::{Array, Dtype};
use serde::{Deserialize, Serialize};

use super::AttentionPattern;
use super::kv::TIME;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) enum LayerShape {
    Empty,
    /// A KV cache, with an entry for each position, or each pool, from `start` on. `token` is one entry, `[1, H, 1, D]`
    /// in each buffer.
    #[serde(rename = "History")]
    Kv {
        pattern: AttentionPattern,
        start: i32,
        token: Vec<TensorShape>,
    },
    /// Recurrent state after `len` tokens, with the inputs to `replay` some more.
    Recurrent {
        len: i32,
        arrays: Vec<TensorShape>,
        replay: Vec<TensorShape>,
    },
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct TensorShape {
    pub element: Element,
    pub dims: Vec<i32>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) enum Element {
    F32,
    F16,
    Bf16,
    U32,
    U8,
}

impl LayerShape {
    /// The arrays that the layer holds for a sequence of `len` tokens.
    pub fn tensors(&self, len: usize) -> Vec<TensorShape> {
        match self {
            Self::Empty => Vec::new(),
            Self::Kv { pattern, start, token } => {
                let entries = pattern.entries(0..len as i32 - start).end;
                token.iter().map(|token| token.with_tokens(entries)).collect()
            }
            Self::Recurrent { arrays, replay, .. } => {
                arrays.iter().chain(replay).cloned().collect()
            }
        }
    }

    /// Whether a sequence of `len` tokens can have such a layer, and go back to `earliest` with it.
    pub fn is_possible(&self, earliest: usize, len: usize) -> bool {
        let is_whole = match self {
            Self::Empty => true,
            Self::Kv { pattern, start, token } => {
                pattern.limit().unwrap_or(pattern.pool()) > 0
                    && (0..=pattern.first_visible(earliest as i32)).contains(start)
                    && !token.is_empty()
                    && token.iter().all(|token| matches!(token.dims[..], [1, _, 1, _]))
            }
            Self::Recurrent { len: seen, arrays, replay } => {
                let replayable = replay.first().and_then(|inputs| inputs.dims.get(1));
                (0..=earliest as i32).contains(seen)
                    && len as i32 - seen <= replayable.copied().unwrap_or(0)
                    && !arrays.is_empty()
                    && replay.iter().all(|inputs| inputs.dims.len() == 3)
            }
        };
        is_whole && self.tensors(len).iter().all(TensorShape::is_possible)
    }
}

impl TensorShape {
    pub(super) fn of(array: &Array) -> Result<Self> {
        let element = Element::ALL.into_iter().find(|element| element.dtype() == array.dtype());
        let element = element.ok_or_else(|| {
            let message = format!("state of type {:?} cannot be stored", array.dtype());
            Error::new(ErrorKind::Unsupported, message)
        })?;
        Ok(Self { element, dims: array.shape().to_vec() })
    }

    pub fn bytes(&self) -> u64 {
        let dims = self.dims.iter().map(|&size| size as u64);
        dims.fold(self.element.bytes() as u64, u64::saturating_mul)
    }

    /// The dimensions of the same array, seen as bytes.
    pub fn byte_dims(&self) -> Vec<i32> {
        let mut dims = self.dims.clone();
        if let Some(last) = dims.last_mut() {
            *last *= self.element.bytes();
        }
        dims
    }

    pub(super) fn with_tokens(&self, tokens: i32) -> Self {
        let mut shape = self.clone();
        shape.dims[TIME as usize] = tokens;
        shape
    }

    fn is_possible(&self) -> bool {
        matches!(self.dims[..], [1, _, ..])
            && self.dims.iter().all(|&size| size > 0)
            && i32::try_from(self.bytes()).is_ok()
    }
}

impl Element {
    const ALL: [Self; 5] = [Self::F32, Self::F16, Self::Bf16, Self::U32, Self::U8];

    pub(super) fn dtype(self) -> Dtype {
        match self {
            Self::F32 => Dtype::Float32,
            Self::F16 => Dtype::Float16,
            Self::Bf16 => Dtype::Bfloat16,
            Self::U32 => Dtype::Uint32,
            Self::U8 => Dtype::Uint8,
        }
    }

    fn bytes(self) -> i32 {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::U8 => 1,
        }
    }
}
