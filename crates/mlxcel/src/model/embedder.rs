//! From texts to vectors.

use std::fmt;
use std::sync::Arc;

use mlxcel_core::{Error, Result};
use mlxcel_text::tokenizer::Passage;

use super::retriever::{Outputs, Retriever};

/// A loaded embedding model. Clones share it, and any thread may use one.
///
/// ```no_run
/// use mlxcel::{EmbedOptions, Loader};
///
/// let embedder = Loader::new("sentence-transformers/all-MiniLM-L6-v2").load_embedder()?;
/// let embeddings = embedder.embed(&["A cat.", "A kitten."], &EmbedOptions::default())?;
/// assert_eq!(embeddings.vectors[0].len(), embedder.dimensions());
/// # Ok::<(), mlxcel::Error>(())
/// ```
#[derive(Clone)]
pub struct Embedder {
    pub(crate) model: Arc<Retriever>,
}

/// How texts are embedded.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EmbedOptions {
    /// Puts the model's prompt of this name, such as `query`, before each text. By default that is
    /// the one that the model names as its default, if any.
    pub prompt_name: Option<String>,
    /// Puts this before each text instead.
    pub prompt: Option<String>,
    /// Keeps only the first values of each vector, normalised again if the model normalises.
    pub dimensions: Option<usize>,
    /// Cuts each text at so many tokens, if that is fewer than [`Embedder::max_tokens`].
    pub max_tokens: Option<usize>,
}

/// The result of [`Embedder::embed`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embeddings {
    /// One for each text, in order.
    pub vectors: Vec<Vec<f32>>,
    /// The number of input tokens.
    pub tokens: usize,
    /// The indices of the texts that were cut at [`Embedder::max_tokens`].
    pub truncated: Vec<usize>,
}

impl Embedder {
    /// The length of a whole vector.
    pub fn dimensions(&self) -> usize {
        self.model.dimensions
    }

    /// Where a text is cut, counting its prompt and its special tokens.
    pub fn max_tokens(&self) -> usize {
        self.model.recipe.max_tokens
    }

    /// Embeds any number of texts. This blocks.
    pub fn embed(&self, texts: &[impl AsRef<str>], options: &EmbedOptions) -> Result<Embeddings> {
        embed_texts(self, texts, options, &|| false)
    }

    fn run(
        &self,
        passages: impl Iterator<Item = Result<Passage>>,
        dimensions: Option<usize>,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<Embeddings> {
        let most = self.dimensions();
        let dimensions = dimensions.unwrap_or(most);
        if !(1..=most).contains(&dimensions) {
            return Err(Error::input(format!(
                "dimensions is {dimensions}, but must be from 1 to the model's {most}"
            )));
        }
        let Outputs { mut vectors, tokens, truncated } = self.model.run(passages, is_abandoned)?;
        if dimensions < most {
            for vector in &mut vectors {
                vector.truncate(dimensions);
                let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
                if self.model.recipe.normalizes() && length > 0.0 {
                    vector.iter_mut().for_each(|value| *value /= length);
                }
            }
        }
        Ok(Embeddings { vectors, tokens, truncated })
    }
}

impl fmt::Debug for Embedder {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("Embedder")
            .field("folder", &self.model.recipe.folder)
            .finish_non_exhaustive()
    }
}

/// Like [`Embedder::embed`], but gives up between two passes if the request `is_abandoned`.
pub fn embed_texts(
    embedder: &Embedder,
    texts: &[impl AsRef<str>],
    options: &EmbedOptions,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<Embeddings> {
    let prompt = match (&options.prompt, &options.prompt_name) {
        (Some(_), Some(_)) => {
            return Err(Error::input("give a prompt or a prompt's name, not both"));
        }
        (Some(prompt), None) => prompt,
        (None, name) => embedder.model.prompt(name.as_deref())?,
    };
    let tokenizer = &embedder.model.tokenizer;
    let limit = tokenizer.limit(options.max_tokens, false)?;
    let prompt_tokens = tokenizer.prompt_tokens(prompt, limit)?;
    let passages = texts.iter().map(|text| {
        let mut passage = tokenizer.single(prompt, text.as_ref(), limit)?;
        passage.text.prompt_tokens = prompt_tokens;
        Ok(passage)
    });
    embedder.run(passages, options.dimensions, is_abandoned)
}

/// Like [`embed_texts`], for token ids. They get no prompt, and must have their special tokens.
pub fn embed_token_ids(
    embedder: &Embedder,
    texts: &[Vec<u32>],
    options: &EmbedOptions,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<Embeddings> {
    if options.prompt.is_some() || options.prompt_name.is_some() {
        return Err(Error::input("a prompt goes before a text, and cannot go before token ids"));
    }
    let tokenizer = &embedder.model.tokenizer;
    let limit = tokenizer.limit(options.max_tokens, false)?;
    let passages = texts.iter().map(|ids| tokenizer.given(ids, limit));
    embedder.run(passages, options.dimensions, is_abandoned)
}
