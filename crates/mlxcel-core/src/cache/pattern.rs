//! Which earlier tokens a query sees.

use serde::{Deserialize, Serialize};

/// Which tokens a layer attends to.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[doc(hidden)]
pub enum AttentionPattern {
    /// All up to the query's own.
    #[default]
    Causal,
    /// This many tokens, the query's own included.
    Window(i32),
    /// Those up to the query's own, within its chunk of this many.
    Chunk(i32),
    /// Later ones too.
    Bidirectional,
    /// All up to the query's own, but for the first.
    AfterFirst,
}

impl AttentionPattern {
    /// The first position that a query at `position` sees.
    pub(crate) fn first_visible(self, position: i32) -> i32 {
        match self {
            Self::Causal | Self::Bidirectional => 0,
            Self::AfterFirst => position.min(1),
            Self::Window(window) => (position + 1 - window).max(0),
            Self::Chunk(size) => position / size * size,
        }
    }

    pub(crate) fn limit(self) -> Option<i32> {
        match self {
            Self::Causal | Self::Bidirectional | Self::AfterFirst => None,
            Self::Window(tokens) | Self::Chunk(tokens) => Some(tokens),
        }
    }
}

/// What a layer's queries see of their own image, if that image is read both ways.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[doc(hidden)]
pub enum ImageSight {
    /// No more than of text.
    Causal,
    /// The rest of it too.
    #[default]
    Ahead,
    /// All of it, even what has left the window.
    Whole,
}

/// The entries that a layer attends to.
#[derive(Clone, Copy, Default)]
pub(crate) struct View {
    /// The earlier layer whose kv it reads, if not its own.
    pub source: Option<usize>,
    pub images: ImageSight,
    /// Whether the queries' own tokens have no entries, since the source has not read them.
    pub is_ahead_of_source: bool,
    /// Whether the kernels never touch what no query sees, so that cutting it off would be waste.
    pub takes_whole_buffers: bool,
}
