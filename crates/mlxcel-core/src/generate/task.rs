//! One sequence on its way from a prompt to its last token.

use std::collections::VecDeque;

use mlx_rs::{Array, transforms};

use super::choice::{Chooser, Constraint, Pending};
use super::diffusion::{self, Denoiser};
use super::prefill::{PlacedImage, Prefill};
use super::speculation::{Drafter, Speculation};
use super::{Event, FinishReason, Options, Token};
use crate::cache::{Content, Sequence};
use crate::{Cache, Error, ErrorKind, LanguageModel, Layout, Result, SequenceId};

/// Everything that one output is made from.
#[doc(hidden)]
pub struct Request {
    pub tokens: Vec<u32>,
    pub images: Vec<PlacedImage>,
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
            images: Vec::new(),
            options: options.clone(),
            constraint: None,
            speculation: None,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Match {
    pub shared: usize,
    pub usable: usize,
}

pub(super) struct Task {
    pub id: SequenceId,
    /// The prompt, then the output.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    pub max_len: usize,
    pub prefill: Prefill,
    pub chooser: Chooser,
    /// The token after `tokens`, which the model has not read.
    pub queued: Option<Pending>,
    pub constraint: Option<Box<dyn Constraint>>,
    /// What has happened and is not yet reported.
    pub events: VecDeque<Event>,
    pub outcome: Option<Result<FinishReason>>,
    stop_tokens: Vec<u32>,
    method: Method,
}

/// Where the tokens after the first come from.
#[derive(Default)]
enum Method {
    #[default]
    OneByOne,
    Speculation(Box<Speculation>),
    Diffusion(Box<Denoiser>),
}

impl Task {
    pub fn new(id: SequenceId, request: Request, layout: &Layout) -> Result<Self> {
        let Request { tokens: prompt, options, .. } = &request;
        let context = options.context_length.unwrap_or(layout.context_length());
        if prompt.is_empty() {
            return Err(Error::input("the prompt is empty"));
        }
        // A prompt that is only scored needs no room after it.
        if prompt.len() + usize::from(options.max_tokens != Some(0)) > context {
            let message = format!(
                "the prompt has {} tokens, which leaves no room in a context of {context}; shorten it",
                prompt.len()
            );
            return Err(Error::new(ErrorKind::ContextExceeded, message));
        }
        prompt.iter().try_for_each(|&id| layout.check_token(id.into()))?;
        options.validate(layout)?;

        let unlimited = layout.diffusion().map_or(usize::MAX, |_| diffusion::DEFAULT_BUDGET);
        let budget = options.max_tokens.unwrap_or(unlimited).min(context - prompt.len());
        let method = match (layout.diffusion(), &request.speculation) {
            (Some(kind), _) => Method::Diffusion(Denoiser::new(kind, &request, budget)?.into()),
            (None, Some((drafter, count))) => {
                Method::Speculation(Speculation::new(drafter, *count, &request, layout)?.into())
            }
            (None, None) => Method::OneByOne,
        };
        let prefill = Prefill::new(options, request.images.clone());
        Ok(Self {
            id,
            prompt_len: prompt.len(),
            max_len: prompt.len() + budget,
            prefill,
            chooser: Chooser::new(options, prompt, budget),
            queued: None,
            events: VecDeque::new(),
            outcome: None,
            stop_tokens: options.stop_tokens.clone(),
            method,
            constraint: request.constraint,
            tokens: request.tokens,
        })
    }

    /// How much of `sequence` this task could start from.
    pub fn matches(&self, sequence: &Sequence, layout: &Layout) -> Match {
        if self.prefill.is_scoring() || layout.diffusion().is_some() {
            return Match::default();
        }
        let len = self.tokens.len();
        if sequence.long_rope != layout.rope_switch().is_some_and(|limit| len > limit) {
            return Match::default();
        }
        let content =
            Content { tokens: self.tokens.clone(), images: self.prefill.spans(), adapter: None };
        let shared = sequence.content.shared_len(&content, len - 1);
        Match { shared, usable: if sequence.can_rewind(shared) { shared } else { 0 } }
    }

    /// Whether the next step can share a forward pass with other sequences.
    pub fn is_decoding(&self) -> bool {
        self.queued.is_some() && self.outcome.is_none()
    }

    /// Whether the next step is a round of guessing ahead.
    pub fn is_speculating(&self, cache: &Cache) -> bool {
        matches!(self.method, Method::Speculation(_))
            && self.tokens.len() > self.prompt_len
            && cache.len(self.id) + 1 == self.tokens.len()
    }

    /// Whether the model should read the queued token before the host has.
    pub fn runs_ahead(&self, layout: &Layout) -> bool {
        matches!(self.method, Method::OneByOne)
            && self.tokens.len() + 1 < self.max_len
            && layout.rope_switch() != Some(self.tokens.len())
    }

    /// A chunk of the prompt, a round of speculation or a step of diffusion. `siblings` have the
    /// same prompt, and start from this task's state when it has been read.
    pub fn advance_alone(
        &mut self,
        model: &dyn LanguageModel,
        cache: &mut Cache,
        siblings: &mut [Task],
    ) -> Result<()> {
        let speculating = self.is_speculating(cache);
        let mut method = std::mem::take(&mut self.method);
        let result = match &mut method {
            Method::Diffusion(denoiser) => denoiser.step(self, model, cache),
            Method::Speculation(speculation) if speculating => {
                speculation.round(self, model, cache)
            }
            _ => self.read_prompt(model, cache, siblings),
        };
        self.method = method;
        result
    }

    fn read_prompt(
        &mut self,
        model: &dyn LanguageModel,
        cache: &mut Cache,
        siblings: &mut [Task],
    ) -> Result<()> {
        let wants_logits = self.tokens.len() < self.max_len;
        let logits = self.prefill.read_chunk(model, cache, self.id, &self.tokens, wants_logits)?;
        let len = cache.len(self.id);
        self.record(cache);
        let is_first_reading = self.tokens.len() == self.prompt_len;
        if len == self.tokens.len() {
            let scores = self.prefill.take_scores();
            for sibling in siblings.iter_mut() {
                cache.copy(self.id, sibling.id);
                sibling.prefill.take_scores();
                sibling.events.push_back(Event::Prefilled(len));
                if let Err(error) = sibling.start_output(logits.as_ref(), scores.clone()) {
                    sibling.outcome = Some(Err(error));
                }
            }
            self.start_output(logits.as_ref(), scores)?;
        }
        // Waiting bounds the memory in flight, and lets the caller time or stop the prefill.
        let first_tokens = siblings.iter().map(|sibling| &sibling.queued).chain([&self.queued]);
        transforms::eval(
            cache.arrays(self.id).chain(first_tokens.flatten().flat_map(Pending::arrays)),
        )?;
        if is_first_reading {
            self.events.push_back(Event::Prefilled(len));
        }
        Ok(())
    }

    fn start_output(&mut self, logits: Option<&Array>, scores: Option<Vec<Token>>) -> Result<()> {
        self.events.extend(scores.map(Event::Scored));
        match logits {
            Some(logits) => self.queue(logits)?,
            None => self.outcome = Some(Ok(FinishReason::Length)),
        }
        Ok(())
    }

    /// Chooses the next token from `[1, 1, V]` logits.
    pub fn queue(&mut self, logits: &Array) -> Result<()> {
        let allowed =
            self.constraint.as_mut().map(|constraint| constraint.allowed()).transpose()?;
        self.queued = Some(self.chooser.choose(logits, allowed.as_deref())?);
        Ok(())
    }

    /// Adds tokens to the output, up to the one that ends it.
    pub fn accept(&mut self, tokens: Vec<Token>) -> Result<()> {
        for token in tokens {
            let id = token.id;
            self.tokens.push(id);
            self.events.push_back(Event::Token(token));
            let stops = self.stop_tokens.contains(&id)
                || self
                    .constraint
                    .as_mut()
                    .map_or(Ok(false), |constraint| constraint.accept(id))?;
            if stops || self.tokens.len() >= self.max_len {
                self.outcome =
                    Some(Ok(if stops { FinishReason::Stop } else { FinishReason::Length }));
                break;
            }
        }
        Ok(())
    }

    /// Tells the cache what the tokens that it holds were.
    pub fn record(&self, cache: &mut Cache) {
        let sequence = cache.sequence(self.id);
        let known = sequence.len.min(self.tokens.len());
        sequence
            .content
            .tokens
            .extend(&self.tokens[sequence.content.tokens.len().min(known)..known]);
    }

    /// Drops the state if the sequence has just outgrown LongRoPE's short table, with which every
    /// cached key was rotated. The next step then reads it all again.
    pub fn check_rope(&self, cache: &mut Cache, layout: &Layout) {
        if self.outcome.is_none() && layout.rope_switch() == Some(self.tokens.len() - 1) {
            cache.remove(self.id);
        }
    }

    /// Frees the state without losing a token. The next step reads the sequence again.
    pub fn evict(&mut self, cache: &mut Cache) {
        cache.remove(self.id);
        if let Some(queued) = self.queued.take().filter(|_| self.outcome.is_none())
            && let Err(error) = queued.read().and_then(|tokens| self.accept(tokens))
        {
            self.outcome = Some(Err(error));
        }
    }
}
