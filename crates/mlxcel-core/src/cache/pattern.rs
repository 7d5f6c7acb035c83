//! Which earlier tokens a query sees.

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

    /// The most tokens that a query sees, if there is a limit.
    pub(crate) fn limit(self) -> Option<i32> {
        match self {
            Self::Causal | Self::Bidirectional | Self::AfterFirst => None,
            Self::Window(tokens) | Self::Chunk(tokens) => Some(tokens),
        }
    }
}
