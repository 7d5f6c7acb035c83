//! The trait that every source of draft tokens implements.

use mlx_rs::Array;

use crate::backend::{Kernels, launch};
use crate::cache::{Caches, Content};
use crate::generate::queue::launch_over;
use crate::sampling::{NextToken, SampledTokens, Sampler};
use crate::{LanguageModel, Layout, Result, SequenceId};

/// A source of draft tokens. One drafter serves all the sequences that use it, in one call.
///
/// The provided methods suit a drafter that runs a network.
pub(crate) trait Drafter {
    /// Appends up to `max_len` tokens to each of `drafts`. The last may stay pending on the device.
    fn draft(&self, drafts: &mut [Draft], context: &mut DraftContext) -> Result<()>;

    /// The most tokens in a draft, if the request does not say.
    fn default_len(&self) -> usize {
        3
    }

    /// Whether [`Draft::hidden_state`] must be filled in.
    fn needs_hidden_states(&self) -> bool {
        false
    }

    /// The layout of the drafter's own cache, if it keeps one.
    fn cache_layout(&self) -> Option<&Layout> {
        None
    }

    /// Brings the drafter's own cache up to the first `len` tokens of a sequence.
    fn prefill(&self, _draft: &mut Draft, _len: usize, _caches: &mut Caches) -> Result<()> {
        Ok(())
    }
}

/// One sequence's draft, and what a drafter may make it from.
pub(crate) struct Draft<'a> {
    pub id: SequenceId,
    /// The model's cache holds all of these tokens but the last.
    pub content: &'a Content,
    pub sampler: &'a mut Sampler,
    /// The most tokens in a prefill chunk.
    pub chunk_size: usize,
    /// `[1, 1, D]`: the model's hidden state of the last token in its cache.
    pub hidden_state: Option<Array>,
    /// The tokens that known text suggests next.
    pub proposal: Vec<u32>,
    pub max_len: usize,
    pub tokens: Vec<NextToken>,
    /// Set by a drafter that can never draft for this sequence again.
    pub is_abandoned: bool,
}

/// What the runner lends to a drafter.
pub(crate) struct DraftContext<'a> {
    /// The model that will verify the drafts.
    pub target: &'a dyn LanguageModel,
    pub caches: &'a mut Caches,
    pub kernels: &'static dyn Kernels,
}

impl Draft<'_> {
    pub fn is_full(&self) -> bool {
        self.tokens.len() >= self.max_len
    }
}

impl DraftContext<'_> {
    /// Appends a token to each of `drafts`, sampled from its row of `logits`, `[R, V]`.
    ///
    /// The sampler gives the random key that the model will use at the same position, which makes the
    /// two agree more often.
    pub fn sample(&mut self, logits: &Array, drafts: &mut [&mut Draft]) -> Result<()> {
        let ids = Vec::from_iter(drafts.iter().map(|draft| draft.id));
        launch_over(self.caches.iter(), &ids, || launch([logits]))?;
        let mut choices = Vec::new();
        for draft in drafts.iter_mut() {
            let earlier = NextToken::wait_for_all(&draft.tokens)?;
            choices.push(draft.sampler.choice(&draft.content.tokens, &earlier)?);
        }
        let sampled = SampledTokens::new(logits, &choices, None, self.kernels)?;
        launch(sampled.arrays())?;
        for (row, draft) in drafts.iter_mut().enumerate() {
            draft.tokens.push(NextToken::Pending(sampled.row(row)));
        }
        Ok(())
    }
}
