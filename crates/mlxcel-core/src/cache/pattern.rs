//! Which earlier tokens a query sees.

/// Which tokens a layer attends to.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[doc(hidden)]
pub enum AttentionPattern {
    /// All up to the query's own.
    Causal,
    /// This many tokens, the query's own included.
    Window(i32),
    /// Those up to the query's own, within its chunk of this many.
    Chunk(i32),
    /// Later ones too.
    Bidirectional,
}

impl AttentionPattern {
    /// The first position that a query at `position` sees.
    pub(crate) fn first_visible(self, position: i32) -> i32 {
        match self {
            Self::Causal | Self::Bidirectional => 0,
            Self::Window(window) => (position + 1 - window).max(0),
            Self::Chunk(size) => position / size * size,
        }
    }

    pub(crate) fn limit(self) -> Option<i32> {
        match self {
            Self::Causal | Self::Bidirectional => None,
            Self::Window(tokens) | Self::Chunk(tokens) => Some(tokens),
        }
    }
}
