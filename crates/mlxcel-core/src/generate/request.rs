//! Everything that one output is made from.

use std::rc::Rc;

use mlx_rs::Array;

use super::Options;
use crate::cache::MAX_DRAFT_TOKENS;
use crate::{Digest, Error, ErrorKind, ImageSpan, LanguageModel, Layout, Prediction, Result};

#[doc(hidden)]
pub struct Request {
    pub tokens: Vec<u32>,
    /// How many of the last `tokens` a later turn of the conversation may not repeat.
    pub generation_prompt_len: usize,
    /// Ascending token counts after which other prompts are likely to go another way. State that
    /// cannot rewind is kept there.
    pub snapshot_points: Vec<usize>,
    pub images: Vec<PlacedImage>,
    pub adapter: Option<Digest>,
    /// Only requests with equal salts share cached prefixes.
    pub cache_salt: Option<String>,
    pub options: Options,
    pub constraint: Option<Box<dyn Constraint>>,
    /// Who guesses ahead, and by how many tokens.
    pub speculation: Option<(Drafter, usize)>,
}

#[doc(hidden)]
impl Request {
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
            speculation: None,
        }
    }

    /// The drafter, if it is a model with a cache of its own.
    pub(super) fn draft_model(&self) -> Option<&Rc<dyn LanguageModel>> {
        match &self.speculation {
            Some((Drafter::Model(draft), _)) if !is_assistant(draft.as_ref()) => Some(draft),
            _ => None,
        }
    }

    /// Returns the most tokens that the output can have.
    pub(super) fn check(&self, layout: &Layout) -> Result<usize> {
        let Self { tokens: prompt, options, .. } = self;
        let context = options.context_length.unwrap_or(layout.context_length());
        if prompt.is_empty() {
            return Err(Error::input("the prompt is empty"));
        }
        // A prompt that is only scored needs no room after it.
        let most = context.saturating_sub(usize::from(options.max_tokens != Some(0)));
        if prompt.len() > most {
            // Clients match on these words and read the counts.
            let message = format!(
                "prompt is too long: {} tokens > {most} maximum, in a context of {context}; shorten it",
                prompt.len()
            );
            return Err(Error::new(ErrorKind::ContextExceeded, message));
        }
        prompt.iter().try_for_each(|&id| layout.check_token(id.into()))?;
        options.validate(layout)?;
        if layout.diffusion().is_none() {
            self.check_speculation(layout)?;
        }
        Ok(context - prompt.len())
    }

    fn check_speculation(&self, layout: &Layout) -> Result<()> {
        let Some((ref drafter, guesses)) = self.speculation else {
            return Ok(());
        };
        check_draft(layout, self.draft_model().map(|draft| draft.layout()))?;
        if matches!(drafter, Drafter::PredictionLayers)
            && layout.prediction() != Some(Prediction::OwnLayers)
        {
            return Err(Error::input("the model was loaded without prediction layers"));
        }
        if !(1..=MAX_DRAFT_TOKENS).contains(&guesses) {
            return Err(Error::input(format!(
                "the number of draft tokens is {guesses}, but must be from 1 to {MAX_DRAFT_TOKENS}"
            )));
        }
        Ok(())
    }
}

/// An image, or one tile of it, whose features replace a run of placeholder tokens.
#[derive(Clone)]
#[doc(hidden)]
pub struct PlacedImage {
    pub span: ImageSpan,
    /// `[1 + K, positions, D]`: the embeddings, then any features for the early layers. Called only
    /// if a position is not in the cache.
    pub features: Rc<dyn Fn() -> Result<Array>>,
}

/// Limits the output to a language, such as the JSON that fits a schema.
pub trait Constraint {
    /// For each token of the vocabulary, whether it may come next.
    fn allowed(&mut self) -> Result<Vec<bool>>;

    /// Takes the next token, and says whether the output is now complete.
    fn accept(&mut self, token: u32) -> Result<bool>;

    /// A copy, to follow guesses with.
    fn fork(&self) -> Box<dyn Constraint>;
}

/// Who guesses ahead.
#[derive(Clone)]
pub enum Drafter {
    /// What followed the last time that the text ended as it does now.
    Lookup,
    /// A smaller model with the same vocabulary, or an assistant that was made for this one.
    Model(Rc<dyn LanguageModel>),
    /// The model's own prediction layers.
    PredictionLayers,
}

pub(super) fn is_assistant(model: &dyn LanguageModel) -> bool {
    model.layout().prediction() == Some(Prediction::Assistant)
}

/// Refuses a model, or a draft model for it, that cannot speculate.
pub fn check_draft(target: &Layout, draft: Option<&Layout>) -> Result<()> {
    let refuse = |reason: String| {
        Err(Error::new(
            ErrorKind::Unsupported,
            format!("speculative decoding is impossible: {reason}"),
        ))
    };
    for (name, layout) in
        [("model", target)].into_iter().chain(draft.map(|draft| ("draft model", draft)))
    {
        if layout.diffusion().is_some() {
            return refuse(format!("the {name} decodes by diffusion"));
        }
    }
    Ok(())
}
