//! From a query and documents to a score for each.

use std::fmt;
use std::sync::Arc;

use mlxcel_core::Result;

use super::retriever::{Outputs, Retriever};

/// A loaded cross-encoder. Clones share it, and any thread may use one.
///
/// ```no_run
/// let reranker = mlxcel::Loader::new("cross-encoder/ms-marco-MiniLM-L6-v2").load_reranker()?;
/// let scored = reranker.score("Where is Paris?", &["Cats purr.", "Paris is in France."])?;
/// assert_eq!(scored.ranking(), [1, 0]);
/// # Ok::<(), mlxcel::Error>(())
/// ```
#[derive(Clone)]
pub struct Reranker {
    pub(crate) model: Arc<Retriever>,
}

/// The result of [`Reranker::score`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scores {
    /// One for each document, in order. A higher one is more relevant.
    pub scores: Vec<f32>,
    /// The number of input tokens, counting the query once for each document.
    pub tokens: usize,
    /// The indices of the documents whose pair was cut at [`Reranker::max_tokens`].
    pub truncated: Vec<usize>,
}

/// Where a request wants its texts cut, in tokens, if that is before the model's own limit.
#[derive(Clone, Copy, Default)]
pub struct PairLimits {
    /// The query alone.
    pub query: Option<usize>,
    /// A document alone.
    pub document: Option<usize>,
    /// Both, with their special tokens.
    pub pair: Option<usize>,
}

impl Scores {
    /// The indices of the documents, the best first.
    pub fn ranking(&self) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.scores.len());
        order.sort_by(|&one, &other| self.scores[other].total_cmp(&self.scores[one]));
        order
    }
}

impl Reranker {
    /// Where a query and a document together are cut, counting their special tokens.
    pub fn max_tokens(&self) -> usize {
        self.model.recipe.max_tokens
    }

    /// Scores any number of documents. This blocks.
    pub fn score(&self, query: &str, documents: &[impl AsRef<str>]) -> Result<Scores> {
        score_pairs(self, query, documents, PairLimits::default(), &|| false)
    }
}

impl fmt::Debug for Reranker {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("Reranker")
            .field("folder", &self.model.recipe.folder)
            .finish_non_exhaustive()
    }
}

/// Like [`Reranker::score`] with `limits`, but gives up between two passes if the request `is_abandoned`.
pub fn score_pairs(
    reranker: &Reranker,
    query: &str,
    documents: &[impl AsRef<str>],
    limits: PairLimits,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<Scores> {
    let tokenizer = &reranker.model.tokenizer;
    let limit = tokenizer.limit(limits.pair, true)?;
    let [of_query, of_document] =
        [limits.query, limits.document].map(|most| most.unwrap_or(usize::MAX));
    let query = tokenizer.query(reranker.model.prompt(None)?, query, of_query, limit)?;
    // The pairs alone hold the query, so the model can drop what it has read of it with the last of them.
    let pairs =
        documents.iter().map(move |text| tokenizer.pair(&query, text.as_ref(), of_document, limit));
    let Outputs { vectors, tokens, truncated } = reranker.model.run(pairs, is_abandoned)?;
    Ok(Scores { scores: vectors.concat(), tokens, truncated })
}
