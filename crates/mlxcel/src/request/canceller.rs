//! The state that a caller shares with the engine while an answer is under way.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Stops an answer from anywhere, such as a signal handler.
#[derive(Clone, Debug)]
pub struct Canceller(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    is_cancelled: AtomicBool,
    prefilled_tokens: AtomicUsize,
}

impl Canceller {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// Ends the answer after the current step, with [`FinishReason::Cancelled`].
    ///
    /// [`FinishReason::Cancelled`]: crate::FinishReason::Cancelled
    pub fn cancel(&self) {
        self.0.is_cancelled.store(true, Relaxed);
    }

    /// How many of the prompt's tokens are prefilled or were cached, for a progress bar.
    pub fn prefilled_tokens(&self) -> usize {
        self.0.prefilled_tokens.load(Relaxed)
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.is_cancelled.load(Relaxed)
    }

    pub(crate) fn record_progress(&self, prompt_tokens: usize) {
        self.0.prefilled_tokens.store(prompt_tokens, Relaxed);
    }
}
