//! Which earlier tokens a query sees.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Which tokens a layer attends to.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub enum AttentionPattern {
    /// All up to the query's own.
    #[default]
    Causal,
    /// This many tokens, the query's own included.
    Window(i32),
    /// The tokens up to the query's own, within its chunk of this many.
    Chunk(i32),
    /// All tokens, the later ones too.
    Bidirectional,
    /// All up to the query's own, but for the first.
    AfterFirst,
    /// All the whole pools of this many tokens, each of which is one entry.
    Pooled(i32),
}

impl AttentionPattern {
    /// The first position that a query at `position` sees.
    pub(crate) fn first_visible(self, position: i32) -> i32 {
        match self {
            Self::Causal | Self::Bidirectional | Self::Pooled(_) => 0,
            Self::AfterFirst => position.min(1),
            Self::Window(window) => (position + 1 - window).max(0),
            Self::Chunk(size) => position / size * size,
        }
    }

    /// How many tokens make one entry.
    pub(crate) fn pool(self) -> i32 {
        if let Self::Pooled(tokens) = self { tokens } else { 1 }
    }

    /// The entries that hold `tokens`. An unfinished pool has its place already, which is never read.
    pub(crate) fn entries(self, tokens: Range<i32>) -> Range<i32> {
        tokens.start / self.pool()..(tokens.end as u32).div_ceil(self.pool() as u32) as i32
    }

    /// The most tokens that a query sees, if there is a limit.
    pub(crate) fn limit(self) -> Option<i32> {
        match self {
            Self::Causal | Self::Bidirectional | Self::AfterFirst | Self::Pooled(_) => None,
            Self::Window(tokens) | Self::Chunk(tokens) => Some(tokens),
        }
    }
}
