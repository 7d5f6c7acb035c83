//! Everything that an output is made from.

use std::any::Any;
use std::sync::Arc;

use mlx_rs::Array;

use super::Options;
use crate::sampling::Constraint;
use crate::{Digest, Error, ErrorKind, ImageSpan, Layout, Result};

/// A prompt and what to generate after it. It holds no MLX array, so any thread can make one.
pub struct Request {
    /// The prompt.
    pub tokens: Vec<u32>,
    /// How many of the last `tokens` a later turn of the conversation may not repeat.
    pub generation_prompt_len: usize,
    /// Ascending token counts after which other prompts are likely to go another way. State that
    /// cannot rewind gets a snapshot there.
    pub snapshot_points: Vec<usize>,
    /// The prompt's images, in order.
    pub images: Vec<PromptImage>,
    /// A LoRA adapter, which must stay installed in the model until the request has finished.
    pub adapter: Option<Digest>,
    /// Only requests with equal salts share cached prefixes.
    pub cache_salt: Option<String>,
    /// What to generate, and what to report.
    pub options: Options,
    /// Limits which tokens may be generated.
    pub constraint: Option<Box<dyn Constraint>>,
    /// Text to draft from, beside the prompt.
    pub hints: DraftHints,
}

/// Text that an output is likely to contain. It is only ever drafted from, so it changes no output.
#[derive(Clone, Debug, Default)]
pub struct DraftHints {
    /// The output that the caller expects, such as a file before a small edit.
    pub prediction: Vec<u32>,
    /// Pieces of markup, such as those of a tool call around its arguments, in their usual order.
    pub markup: Vec<Vec<u32>>,
}

/// An image or one tile of it, frames of a video, or a stretch of sound, whose features replace a run
/// of placeholder tokens. The scheduler treats them all alike.
#[derive(Clone)]
pub struct PromptImage {
    /// The position of its first placeholder.
    pub start: usize,
    /// Its content, in the form that the model's [`ImageEncoder`] takes.
    pub input: Arc<dyn Any + Send + Sync>,
}

/// The part of a vision model that turns images into features for its text model.
pub trait ImageEncoder {
    /// The placeholders that `image` fills, and the digest that names it in the prefix cache.
    fn span(&self, image: &PromptImage) -> Result<ImageSpan>;

    /// `[1 + K, positions, D]`: the embeddings, and then any features for the early layers. This is
    /// called only when a prefill chunk holds some of those positions.
    fn encode(&self, image: &PromptImage) -> Result<Array>;
}

impl DraftHints {
    /// The memory of their tokens.
    pub fn bytes(&self) -> usize {
        self.markup.iter().chain([&self.prediction]).map(|tokens| size_of_val(&tokens[..])).sum()
    }
}

impl Request {
    /// A request for a prompt of plain text.
    pub fn new(tokens: &[u32], options: &Options) -> Self {
        Self {
            tokens: tokens.to_vec(),
            generation_prompt_len: 0,
            snapshot_points: Vec::new(),
            images: Vec::new(),
            adapter: None,
            cache_salt: None,
            options: options.clone(),
            constraint: None,
            hints: DraftHints::default(),
        }
    }

    /// Refuses what the model cannot do. Returns the most tokens that `context` leaves for the output.
    pub(super) fn check(&self, layout: &Layout, context: usize) -> Result<usize> {
        let Self { tokens: prompt, options, .. } = self;
        if prompt.is_empty() {
            return Err(Error::input("the prompt is empty"));
        }
        // A prompt that is only scored needs no room after it.
        let most = context.saturating_sub(usize::from(options.max_tokens != Some(0)));
        if prompt.len() > most {
            // Clients match on these words and parse the counts.
            let message = format!(
                "prompt is too long: {} tokens > {most} maximum, in a context of {context}; shorten it",
                prompt.len()
            );
            return Err(Error::new(ErrorKind::ContextExceeded, message));
        }
        prompt.iter().try_for_each(|&id| layout.check_token(id.into()))?;
        options.validate(layout)?;
        Ok(context - prompt.len())
    }
}
