//! What an image, a video or a recording becomes in a prompt.

use std::num::NonZeroUsize;

use mlxcel_base::{Error, Result};
use mlxcel_image::TileGroup;

use crate::audio::AudioSpan;

/// What takes the place of one marker.
#[derive(Clone)]
pub struct Expansion {
    /// The placeholder tokens, with the family's tags and timestamps around them.
    pub text: String,
    /// What fills the placeholders in `text`, in order.
    pub spans: Vec<Span>,
}

/// What a tower encodes in one go, and whose features fill one run of placeholders.
#[derive(Clone)]
pub enum Span {
    /// Tiles of an image, or frames of a video.
    Tiles(TileGroup),
    /// A stretch of sound.
    Audio(AudioSpan),
}

/// What bounds the work on one image, video or recording.
#[derive(Clone, Copy)]
pub struct Limits<'a> {
    /// The most tiles of an image, or of each frame of a video.
    pub max_tiles: NonZeroUsize,
    /// Refuses a number of tokens for which the prompt has no room.
    pub check_tokens: &'a dyn Fn(usize) -> Result<()>,
    /// Asked again and again during the work. True ends it with an error.
    pub is_abandoned: &'a dyn Fn() -> bool,
}

impl Expansion {
    /// How many placeholders its spans fill.
    pub fn tokens(&self) -> usize {
        self.spans.iter().map(Span::tokens).sum()
    }
}

impl Span {
    /// How many placeholders its features fill.
    pub fn tokens(&self) -> usize {
        match self {
            Self::Tiles(group) => group.tokens,
            Self::Audio(sound) => sound.tokens,
        }
    }

    /// A hash of its content, by which features and prefixes are cached.
    pub fn digest(&self) -> [u8; 32] {
        match self {
            Self::Tiles(group) => group.digest,
            Self::Audio(sound) => sound.digest,
        }
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Tiles(group) => group.bytes(),
            Self::Audio(sound) => size_of_val(sound.values()),
        }
    }
}

impl Limits<'_> {
    /// Fails if the request has been given up.
    pub fn check_wanted(&self) -> Result<()> {
        if (self.is_abandoned)() { Err(Error::input("the request was given up")) } else { Ok(()) }
    }
}
