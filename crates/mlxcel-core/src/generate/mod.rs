//! The generate loop: a prompt in chunks, then one token at a time.

mod prefill;

use mlx_rs::{Array, transforms};
use prefill::Prefill;

use crate::ops::narrow;
use crate::sampling::Sampler;
use crate::{Cache, Error, ErrorKind, KernelChoice, LanguageModel, Result, Sampling, SequenceId};

/// The sequence that a [`Generation`] uses.
const ID: SequenceId = SequenceId::new(0);

/// Row `position` of `[B, L, W]`, as `[B, 1, W]`.
pub fn logits_at_position(logits: &Array, position: usize) -> Result<Array> {
    match *logits.shape() {
        [_, length, _] if position < length as usize => {
            narrow(logits, 1, position as i32..position as i32 + 1)
        }
        [_, length, _] => {
            Err(Error::input(format!("position {position} is out of range for {length} rows")))
        }
        _ => Err(Error::input(format!(
            "logits must be [batch, length, width], not {:?}",
            logits.shape()
        ))),
    }
}

/// What to generate, and what to report.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The most tokens to generate. `None` goes on until a stop token or a full context.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Tokens that end the output. The one that does is yielded too.
    pub stop_tokens: Vec<u32>,
    /// Whether to report each generated token's log-probability.
    pub logprobs: bool,
    /// Whether to score the prompt, which sends all of its rows through the head.
    pub prompt_logprobs: bool,
    /// The most prompt tokens in one forward pass.
    pub prefill_step_size: usize,
    /// Replaces the model's own context length.
    pub context_length: Option<usize>,
    /// Who computes the reductions over the vocabulary.
    pub kernels: KernelChoice,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_tokens: None,
            sampling: Sampling::default(),
            stop_tokens: Vec::new(),
            logprobs: false,
            prompt_logprobs: false,
            // A GPU needs long chunks to be busy; a processor only spends memory on them.
            prefill_step_size: if crate::device::IS_METAL { 2048 } else { 512 },
            context_length: None,
            kernels: KernelChoice::Auto,
        }
    }
}

/// What one turn of the loop did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The model has read this many tokens of the prompt.
    Prefilled(usize),
    /// The model has chosen a token.
    Token(Token),
}

/// A generated token.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Its log-probability under the raw logits, if that was asked for.
    pub logprob: Option<f32>,
}

/// Why an output ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum FinishReason {
    /// It reached an end token or a stop string.
    Stop,
    /// It reached the token limit, or filled the context.
    Length,
    /// The caller stopped it.
    Cancelled,
}

/// A token that the device may still be computing.
struct Queued {
    id: Array,
    logprob: Option<Array>,
}

/// An output in the making, as an iterator. Dropping it stops the work.
pub struct Generation<'a> {
    model: &'a dyn LanguageModel,
    cache: &'a mut Cache,
    options: Options,
    sampler: Sampler,
    /// The prompt, then the output.
    tokens: Vec<u32>,
    max_len: usize,
    cached_tokens: usize,
    prefill: Prefill,
    queued: Option<Queued>,
    finish: Option<Result<FinishReason, ()>>,
}

impl<'a> Generation<'a> {
    /// Checks the request. Whatever start of `prompt` an earlier generation left in `cache` is
    /// not read again.
    pub fn new(
        model: &'a dyn LanguageModel,
        cache: &'a mut Cache,
        prompt: &[u32],
        options: &Options,
    ) -> Result<Self> {
        let layout = model.layout();
        let context = options.context_length.unwrap_or(layout.context_length());
        if prompt.is_empty() {
            return Err(Error::input("the prompt is empty"));
        }
        if prompt.len() >= context {
            let message = format!(
                "the prompt has {} tokens, which leaves no room in a context of {context}; shorten it",
                prompt.len()
            );
            return Err(Error::new(ErrorKind::ContextExceeded, message));
        }
        prompt.iter().try_for_each(|&id| layout.check_token(id.into()))?;
        let sampler =
            Sampler::new(&options.sampling, prompt, layout.vocab_size(), options.kernels)?;
        let prefill = Prefill::new(options, options.prompt_logprobs)?;
        let cached_tokens = prefill.reuse(cache, ID, prompt, layout);
        Ok(Self {
            model,
            cache,
            options: options.clone(),
            sampler,
            tokens: prompt.to_vec(),
            max_len: context
                .min(prompt.len().saturating_add(options.max_tokens.unwrap_or(usize::MAX))),
            cached_tokens,
            prefill,
            queued: None,
            finish: None,
        })
    }

    /// How many tokens of the prompt were in the cache already.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// The log-probability of each prompt token after the first, if those were asked for.
    pub fn prompt_logprobs(&self) -> Option<&[f32]> {
        self.prefill.scores()
    }

    /// Why the output ended, once it has.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish?.ok()
    }

    fn advance(&mut self) -> Result<Event> {
        let Some(current) = self.queued.take() else {
            return self.read_prompt();
        };
        // The device starts on the next token before the host waits for this one.
        let wants_more = self.tokens.len() + 1 < self.max_len;
        let switches_table = self.model.layout().rope_switch() == Some(self.tokens.len());
        if wants_more && !switches_table {
            let logits = self.model.forward_last_logits(&current.id, self.cache, 0)?;
            self.queue(&logits)?;
        }
        let token = Token {
            id: current.id.try_item_exact()?,
            logprob: current.logprob.map(|logprob| logprob.try_item_exact()).transpose()?,
        };
        self.tokens.push(token.id);
        if self.queued.is_some() {
            self.cache.sequence(ID).tokens.push(token.id);
        }
        if self.options.stop_tokens.contains(&token.id) {
            self.finish = Some(Ok(FinishReason::Stop));
        } else if !wants_more {
            self.finish = Some(Ok(FinishReason::Length));
        } else if switches_table {
            self.read_all_again()?;
        }
        Ok(Event::Token(token))
    }

    fn read_prompt(&mut self) -> Result<Event> {
        match self.prefill.read_chunk(self.model, self.cache, ID, &self.tokens)? {
            Some(_) if self.tokens.len() == self.max_len => {
                self.finish = Some(Ok(FinishReason::Length))
            }
            Some(logits) => self.queue(&logits)?,
            None => {}
        }
        // Waiting bounds the memory in flight, and lets the caller time or stop the prefill.
        transforms::eval(
            self.cache.arrays(ID).chain(self.queued.as_ref().map(|queued| &queued.id)),
        )?;
        Ok(Event::Prefilled(self.cache.len(ID)))
    }

    /// The sequence has outgrown LongRoPE's short table, so every cached key is wrong.
    fn read_all_again(&mut self) -> Result<()> {
        let mut prefill = Prefill::new(&self.options, false)?;
        self.cache.remove(ID);
        loop {
            if let Some(logits) = prefill.read_chunk(self.model, self.cache, ID, &self.tokens)? {
                return self.queue(&logits);
            }
            transforms::eval(self.cache.arrays(ID))?;
        }
    }

    fn queue(&mut self, logits: &Array) -> Result<()> {
        let logits = logits.reshape(&[1, -1])?;
        let id = self.sampler.sample(&logits)?;
        let logprob = self
            .options
            .logprobs
            .then(|| self.options.kernels.kernels().logprobs_of(&logits, &id))
            .transpose()?;
        transforms::async_eval([&id].into_iter().chain(&logprob).chain(self.cache.arrays(ID)))?;
        self.queued = Some(Queued { id, logprob });
        Ok(())
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        self.finish.is_none().then(|| {
            self.advance().inspect_err(|_| {
                self.cache.remove(ID);
                self.finish = Some(Err(()));
            })
        })
    }
}
