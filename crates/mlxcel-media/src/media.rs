//! What a prompt may hold beside text.

use std::path::Path;

use mlxcel_audio::Recording;
use mlxcel_base::Result;
use mlxcel_image::Image;

use crate::video::Video;

/// An image, a video or a recording. Clones share their content.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Media {
    /// A picture.
    Image(Image),
    /// A video's frames, without its sound.
    Video(Video),
    /// Sound.
    Audio(Recording),
}

/// The kinds of [`Media`], in the order in which they open a message.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum MediaKind {
    /// An [`Image`].
    Image,
    /// A [`Video`].
    Video,
    /// A [`Recording`].
    Audio,
}

impl MediaKind {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::Image, Self::Video, Self::Audio];

    /// The `type` of a message's part, as chat templates know it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Image => "image",
            Self::Video => "video",
            Self::Audio => "audio",
        }
    }

    /// What a sentence calls one of this kind.
    pub fn noun(self) -> &'static str {
        if self == Self::Audio { "recording" } else { self.name() }
    }

    /// [`Self::noun`] with its indefinite article.
    pub fn one(self) -> String {
        format!("{} {}", if self == Self::Image { "an" } else { "a" }, self.noun())
    }
}

impl Media {
    /// Opens a file as the `kind` that it is meant to be.
    pub fn open(kind: MediaKind, path: impl AsRef<Path>) -> Result<Self> {
        match kind {
            MediaKind::Image => Image::open(path).map(Self::Image),
            MediaKind::Video => Video::open(path).map(Self::Video),
            MediaKind::Audio => Recording::open(path).map(Self::Audio),
        }
    }

    /// Takes the content of a file that [`Self::open`] would take.
    pub fn from_bytes(kind: MediaKind, bytes: Vec<u8>) -> Result<Self> {
        match kind {
            MediaKind::Image => Image::from_bytes(&bytes).map(Self::Image),
            MediaKind::Video => Video::from_bytes(bytes).map(Self::Video),
            MediaKind::Audio => Recording::from_bytes(bytes).map(Self::Audio),
        }
    }

    /// Which of the three this is.
    pub fn kind(&self) -> MediaKind {
        match self {
            Self::Image(_) => MediaKind::Image,
            Self::Video(_) => MediaKind::Video,
            Self::Audio(_) => MediaKind::Audio,
        }
    }
}
