//! One sequence on its way from a prompt to its last token.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::mpsc::Receiver;

use super::diffusion::{self, Denoiser};
use super::draw::Pending;
use super::guide::Guide;
use super::lookup::look_up;
use super::pace::Pace;
use super::plan::{Decoding, Prompt};
use super::request::is_assistant;
use super::{Drafter, EndThinkBoost, Event, FinishReason, PlacedImage, Request, Token};
use crate::backend::Kernels;
use crate::cache::{Content, pins};
use crate::prefix_cache::disk::Found;
use crate::sampling::{Choice, Sampler};
use crate::{Error, LanguageModel, Layout, Result, SequenceId};

/// The oldest first.
pub(super) type Tasks = BTreeMap<SequenceId, Task>;

pub(super) struct Task {
    pub phase: Phase,
    pub method: Method,
    pub disk: DiskLookup,
    /// The prompt, then the output.
    pub content: Content,
    pub images: Vec<PlacedImage>,
    pub prompt: Prompt,
    pub prompt_len: usize,
    /// The start of the prompt that a later turn is sure to repeat.
    pub history_len: usize,
    /// Where the request asks for snapshots that outlast later turns.
    pub pins: Vec<usize>,
    /// The most snapshots that the plan has memory for.
    pub snapshot_room: usize,
    pub max_len: usize,
    /// Once it is, reading it again after an eviction is not reported.
    pub prompt_is_read: bool,
    /// Whether its state may outlive it, for later prompts to start from.
    pub is_cacheable: bool,
    /// The prompt's tokens from the second on, while they are being scored.
    pub prompt_scores: Vec<Token>,
    pub logprobs: bool,
    pub top_logprobs: usize,
    pub prompt_top_logprobs: Option<usize>,
    pub kernels: &'static dyn Kernels,
    /// What has happened and is not yet reported.
    pub events: VecDeque<Event>,
    /// The decode passes that it must still take alone, and the shared ones that it saw fail.
    pub solo_passes: u32,
    failures: u32,
    sampler: Sampler,
    is_sampled: bool,
    /// With the budget that it counts against.
    boost: Option<(EndThinkBoost, usize)>,
    pub guide: Option<Guide>,
    stop_tokens: Vec<u32>,
}

pub(super) enum Phase {
    /// For a place in the batch. It holds no state.
    Waiting,
    /// For another sample of the same request to read their prompt.
    Following(SequenceId),
    /// It has a place, and has not looked for a cached prefix yet.
    Admitted,
    Prefilling,
    /// The model has read every known token, and the next is on the device.
    Decoding(Pending),
    /// The model has read all but the last token.
    Speculating,
    Finished(Result<FinishReason>),
}

/// The search for the prompt's start in the prefix cache on disk.
pub(super) enum DiskLookup {
    Unasked,
    /// For the model's state and the draft's.
    Pending(Receiver<[Found; 2]>),
    /// Some entry has this many tokens in common with the prompt.
    Done {
        shared: usize,
    },
}

/// Where the tokens after the first come from.
pub(super) enum Method {
    OneByOne,
    Lookup(Pace),
    Draft(Source, Pace),
    Diffusion(Box<Denoiser>),
}

/// The network that drafts.
#[derive(Clone)]
pub(super) enum Source {
    /// The scheduler's, which has a cache of its own.
    DraftModel,
    PredictionLayers,
    Assistant(Rc<dyn LanguageModel>),
}

impl Task {
    pub fn new(request: Request, layout: &Layout) -> Result<Self> {
        let room = request.check(layout)?;
        let unlimited = layout.diffusion().map_or(usize::MAX, |_| diffusion::DEFAULT_BUDGET);
        let budget = request.options.max_tokens.unwrap_or(unlimited).min(room);
        let method = match (layout.diffusion(), &request.speculation) {
            (Some(kind), _) => Method::Diffusion(Denoiser::new(kind, &request, budget)?.into()),
            (None, &Some((Drafter::Lookup, guesses))) => Method::Lookup(Pace::new(guesses)),
            (None, Some((drafter, guesses))) => {
                let source = match drafter {
                    Drafter::Model(model) if is_assistant(model.as_ref()) => {
                        Source::Assistant(model.clone())
                    }
                    Drafter::Model(_) => Source::DraftModel,
                    _ => Source::PredictionLayers,
                };
                Method::Draft(source, Pace::new(*guesses))
            }
            (None, None) => Method::OneByOne,
        };
        let Request { tokens, images, adapter, cache_salt, options, constraint, .. } = request;
        let prompt_len = tokens.len();
        let content = Content {
            tokens,
            images: images.iter().map(|image| image.span.clone()).collect(),
            adapter,
            salt: cache_salt.map(|salt| blake3::hash(salt.as_bytes()).into()),
        };
        let history_len = content
            .whole_images_in(prompt_len.saturating_sub(request.generation_prompt_len.max(1)));
        let points = request.snapshot_points.iter();
        let pins = pins(points.map(|&point| content.whole_images_in(point.min(history_len))));
        Ok(Self {
            phase: Phase::Waiting,
            method,
            disk: DiskLookup::Unasked,
            images,
            prompt: Prompt {
                chunk: options.step_size(),
                snapshots: Vec::new(),
                bidirectional: content.bidirectional().cloned().collect(),
                is_scored: options.prompt_logprobs,
            },
            prompt_len,
            history_len,
            pins,
            snapshot_room: 0,
            max_len: prompt_len + budget,
            content,
            prompt_is_read: false,
            is_cacheable: true,
            prompt_scores: Vec::new(),
            logprobs: options.logprobs,
            top_logprobs: options.top_logprobs,
            prompt_top_logprobs: options.prompt_top_logprobs,
            kernels: options.kernels.kernels(),
            events: VecDeque::new(),
            solo_passes: 0,
            failures: 0,
            sampler: Sampler::new(&options.sampling, prompt_len),
            is_sampled: options.sampling.temperature > 0.0,
            boost: options.end_think.map(|boost| (boost, budget.max(1))),
            guide: constraint.map(Guide::new),
            stop_tokens: options.stop_tokens,
        })
    }

    pub fn len(&self) -> usize {
        self.content.tokens.len()
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished(_))
    }

    pub fn has_draft(&self) -> bool {
        matches!(self.method, Method::Draft(Source::DraftModel, _))
    }

    pub fn guesses_from_hidden(&self) -> bool {
        matches!(self.method, Method::Draft(Source::PredictionLayers | Source::Assistant(_), _))
    }

    pub fn decoding(&self) -> Decoding {
        let most_guesses = match &self.method {
            Method::Lookup(pace) | Method::Draft(_, pace) => pace.most,
            Method::OneByOne | Method::Diffusion(_) => 0,
        };
        Decoding { most_guesses, needs_probabilities: self.logprobs || self.is_sampled }
    }

    /// The most tokens that it would guess ahead now.
    pub fn guesses(&self) -> usize {
        match &self.method {
            Method::Lookup(pace) => look_up(&self.content.tokens, pace.worthwhile()).len(),
            Method::Draft(_, pace) => pace.guesses_to_draft(),
            _ => 0,
        }
    }

    /// Takes the tokens `chosen` before and after each of `guesses`, as far as those were right.
    pub fn check_guesses(&mut self, chosen: &[Pending], guesses: &[u32]) -> Result<()> {
        let first_event = self.events.len();
        let mut kept = 0;
        for (row, pending) in chosen.iter().enumerate() {
            self.accept(pending.read()?);
            let is_right = self.content.tokens.last() == guesses.get(row);
            kept += usize::from(is_right);
            if self.is_finished() || !is_right {
                break;
            }
        }
        let made = guesses.len();
        if made > 0 {
            // Before the tokens, since a stop string among them ends the listening.
            self.events.insert(first_event, Event::Guessed { made, kept });
            if let Method::Draft(_, pace) = &mut self.method {
                pace.note_draft(made, kept);
            }
        }
        Ok(())
    }

    /// Moves on to `phase`, unless the task has finished.
    pub fn enter(&mut self, phase: Phase) {
        if !self.is_finished() {
            self.phase = phase;
        }
    }

    /// For a task whose state is gone.
    pub fn restart(&mut self, phase: Phase) {
        self.disk = DiskLookup::Unasked;
        self.enter(phase);
    }

    pub fn fail(&mut self, error: Error) {
        self.enter(Phase::Finished(Err(error)));
    }

    /// Has it run alone for a while, and for longer each time, so that a culprit shows itself.
    pub fn isolate(&mut self) {
        self.failures += 1;
        self.solo_passes = 1 << self.failures.min(16);
    }

    /// How to choose the token that follows the known ones and then `guesses`.
    pub fn choice(&mut self, guesses: &[u32]) -> Result<Choice> {
        let mut choice = self.sampler.choice(&self.content.tokens, guesses);
        if let Some((boost, budget)) = &self.boost {
            let output = [&self.content.tokens[self.prompt_len..], guesses].concat();
            if let Some((token, amount)) = boost.next(&output, *budget) {
                choice.add_bias(token, amount);
            }
        }
        if let Some(guide) = &mut self.guide {
            choice.allowed = guide.allowed(guesses)?.map(Vec::from);
        }
        Ok(choice)
    }

    /// Adds a token to the output, which may end it.
    pub fn accept(&mut self, token: Result<Token>) {
        match token.and_then(|token| self.push(token)) {
            Ok(None) => {}
            Ok(Some(reason)) => self.enter(Phase::Finished(Ok(reason))),
            Err(error) => self.fail(error),
        }
    }

    fn push(&mut self, mut token: Token) -> Result<Option<FinishReason>> {
        let id = token.id;
        // A draw is scored as far as any of its rows asks.
        token.top_logprobs.truncate(self.top_logprobs);
        self.events.push_back(Event::Token(if self.logprobs {
            token
        } else {
            Token::unscored(id)
        }));
        match &mut self.method {
            // A lookup costs so little that it is judged on every token, whether or not it was sent.
            Method::Lookup(pace) => {
                for &guess in look_up(&self.content.tokens, 1) {
                    pace.note_guess(guess == id);
                }
            }
            Method::Draft(_, pace) => pace.note_token(),
            _ => {}
        }
        self.content.tokens.push(id);
        let output = &self.content.tokens[self.prompt_len..];
        self.boost.take_if(|(boost, _)| output.ends_with(boost.sequence()));

        if self.stop_tokens.contains(&id) {
            return Ok(Some(FinishReason::Stop));
        }
        if let Some(guide) = &mut self.guide
            && guide.accept(id)?
        {
            return Ok(Some(FinishReason::Stop));
        }
        Ok((self.len() >= self.max_len).then_some(FinishReason::Length))
    }
}
