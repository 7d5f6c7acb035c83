//! One sequence on its way from a prompt to its last token.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use mlx_rs::Array;

use super::diffusion::{self, Denoiser};
use super::plan::Chunking;
use super::speculative::{Candidate, Draft, Drafter, Speculation, verify};
use super::{Event, FinishReason, PromptImage, Request};
use crate::cache::{Content, pins};
use crate::prefix_cache::DiskLookup;
use crate::sampling::{PendingToken, Sampler, Token};
use crate::{CrossKv, ImageSpan, Layout, Result, SequenceId};

/// A scheduler's sequences, the oldest first.
pub(super) type Tasks = BTreeMap<SequenceId, Task>;

/// How a sequence ended. Where it is optional, `None` means that the sequence goes on.
pub(super) type Ending = Result<FinishReason>;

pub(super) struct Task {
    phase: Phase,
    /// The prompt and then the output, with the images, adapter and salt.
    pub content: Content,
    /// One for each of `content.images`.
    pub images: Vec<PromptImage>,
    /// For an encoder-decoder model, the encoder's output.
    pub cross_kv: Option<Rc<CrossKv>>,
    pub prompt_len: usize,
    /// The most tokens that the prompt and the output can have together.
    pub max_len: usize,
    /// What has happened and is not yet reported.
    pub events: VecDeque<Event>,

    pub chunking: Chunking,
    /// Set once the prompt's prefill is reported, so that a prefill after preemption is not.
    pub was_prefilled: bool,
    /// The prompt's tokens from the second on, while they are being scored.
    pub prompt_scores: Vec<Token>,

    pub sampler: Sampler,
    pub logprobs: bool,
    pub top_logprobs: usize,
    pub prompt_top_logprobs: Option<usize>,
    stop_tokens: Vec<u32>,
    pub speculation: Option<Speculation>,
    /// Set for a diffusion model, which neither prefills nor decodes.
    pub denoiser: Option<Box<Denoiser>>,

    pub disk: DiskLookup,
    /// The length of the start of the prompt that a later turn is sure to repeat.
    pub history_len: usize,
    /// Where the request asks for snapshots that outlast later turns.
    pub pins: Vec<usize>,
    /// The most snapshots that the plan has memory for.
    pub snapshot_room: usize,
    /// Whether the state may go to the prefix cache when the sequence ends.
    pub is_cacheable: bool,

    /// How many decode passes the sequence must still take alone.
    pub isolated_passes: u32,
    /// How many failed passes the sequence was part of.
    failures: u32,
}

/// Where a sequence is in its life. Only the scheduler changes it.
pub(super) enum Phase {
    /// It waits for a place in the batch, and holds no state.
    Waiting,
    /// It waits for this other sample of the same request to prefill their prompt.
    Following(SequenceId),
    /// It has a place in the batch, and has not looked for a cached prefix yet.
    Admitted,
    Prefilling,
    /// The cache holds every known token, and the next token is still on the device.
    Decoding(PendingToken),
    /// The cache holds all but the last known token, so the host can draft what follows it.
    Speculating,
    Finished(Ending),
}

impl Task {
    /// Sample number `sample` of `request`, with room for an output of `room` tokens.
    pub fn new(
        request: &Request,
        sample: usize,
        room: usize,
        images: Vec<ImageSpan>,
        speculation: Option<Speculation>,
        layout: &Layout,
    ) -> Result<Self> {
        let Request { tokens, options, .. } = request;
        let prompt_len = tokens.len();
        let unlimited = layout.diffusion().map_or(usize::MAX, |_| diffusion::DEFAULT_BUDGET);
        let budget = options.max_tokens.unwrap_or(unlimited).min(room);
        let mut sampling = options.sampling.clone();
        sampling.seed = sampling.seed.map(|seed| seed.wrapping_add(sample as u64));
        let denoiser = layout.diffusion().map(|kind| {
            Denoiser::new(kind, request, sampling.seed, budget, speculation.is_some()).map(Box::new)
        });
        let content = Content {
            tokens: tokens.clone(),
            images,
            adapter: request.adapter,
            salt: request.cache_salt.as_ref().map(|salt| blake3::hash(salt.as_bytes()).into()),
        };
        let history_len = content
            .whole_images_in(prompt_len.saturating_sub(request.generation_prompt_len.max(1)));
        let points = request.snapshot_points.iter();
        Ok(Self {
            phase: Phase::Waiting,
            images: request.images.clone(),
            cross_kv: None,
            prompt_len,
            max_len: prompt_len + budget,
            events: VecDeque::new(),
            chunking: Chunking {
                size: options.step_size(layout),
                snapshots: Vec::new(),
                bidirectional: content.bidirectional().cloned().collect(),
                is_scored: options.prompt_logprobs,
            },
            was_prefilled: false,
            prompt_scores: Vec::new(),
            sampler: Sampler::new(&sampling, prompt_len)
                .with_boost(options.end_think.clone(), budget)
                .with_constraint(request.constraint.as_ref().map(|constraint| constraint.fork())),
            logprobs: options.logprobs,
            top_logprobs: options.top_logprobs,
            prompt_top_logprobs: options.prompt_top_logprobs,
            stop_tokens: options.stop_tokens.clone(),
            speculation,
            denoiser: denoiser.transpose()?,
            disk: DiskLookup::Unasked,
            history_len,
            pins: pins(points.map(|&point| content.whole_images_in(point.min(history_len)))),
            snapshot_room: 0,
            is_cacheable: true,
            isolated_passes: 0,
            failures: 0,
            content,
        })
    }

    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    /// Moves on to `phase`, unless the sequence has finished.
    pub fn enter(&mut self, phase: Phase) {
        if !self.is_finished() {
            self.phase = phase;
        }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished(_))
    }

    /// The number of tokens that the host knows.
    pub fn len(&self) -> usize {
        self.content.tokens.len()
    }

    /// Makes the sequence run alone for a while, and for longer each time. If it caused a shared pass
    /// to fail, it then fails by itself.
    pub fn isolate(&mut self) {
        self.failures += 1;
        self.isolated_passes = 1 << self.failures.min(16);
    }

    /// Whether sampling needs more than the largest logit.
    pub fn needs_probabilities(&self) -> bool {
        self.logprobs || !self.sampler.is_greedy()
    }

    /// The network that may draft for the sequence.
    pub fn network_drafter(&self) -> Option<&Rc<dyn Drafter>> {
        self.speculation.as_ref()?.network_drafter()
    }

    /// Whether the sequence has state in a draft model's cache too.
    pub fn has_draft_cache(&self) -> bool {
        self.network_drafter().is_some_and(|drafter| drafter.cache_layout().is_some())
    }

    pub fn needs_hidden_states(&self) -> bool {
        self.network_drafter().is_some_and(|drafter| drafter.needs_hidden_states())
    }

    /// Replaces the hidden state that is kept for the next draft, and returns the old one.
    pub fn swap_hidden_state(&mut self, state: Option<Array>) -> Option<Array> {
        self.speculation.as_mut()?.swap_hidden_state(state)
    }

    /// The length of the sequence's next draft.
    pub fn planned_draft_len(&self) -> usize {
        self.speculation.as_ref().map_or(0, Speculation::planned_len)
    }

    /// The sequence as the speculator plans for it, if it speculates.
    pub fn candidate(&mut self) -> Option<Candidate<'_>> {
        Some(Candidate {
            room: self.max_len.saturating_sub(self.len() + 1),
            speculation: self.speculation.as_mut()?,
            content: &self.content,
            sampler: &mut self.sampler,
        })
    }

    /// An empty draft of up to `max_len` tokens, for the sequence's drafter to fill.
    pub fn draft(&mut self, id: SequenceId, max_len: usize) -> Draft<'_> {
        Draft {
            id,
            hidden_state: self.swap_hidden_state(None),
            proposal: self.speculation.as_ref().map(Speculation::proposal).unwrap_or_default(),
            content: &self.content,
            sampler: &mut self.sampler,
            chunk_size: self.chunking.size,
            max_len,
            tokens: Vec::new(),
            is_abandoned: false,
        }
    }

    /// Adds the tokens that were `sampled` around `draft` to the output, as far as the model agrees
    /// with the draft. An error is the whole pass's.
    pub fn append_verified(
        &mut self,
        sampled: &[PendingToken],
        draft: &[u32],
    ) -> Result<Option<Ending>> {
        let first_event = self.events.len();
        let mut accepted = 0;
        let ending = verify(sampled, draft)?.into_iter().find_map(|(token, was_drafted)| {
            accepted += usize::from(was_drafted);
            self.append(token)
        });
        if let Some(speculation) = self.speculation.as_mut().filter(|_| !draft.is_empty()) {
            speculation.observe_draft(draft.len(), accepted);
            // Before the tokens, since a listener stops at a stop string among them.
            self.events.insert(first_event, Event::Verified { drafted: draft.len(), accepted });
        }
        Ok(ending)
    }

    /// Adds a token to the output.
    pub fn append(&mut self, token: Result<Token>) -> Option<Ending> {
        token.and_then(|token| self.push(token)).transpose()
    }

    fn push(&mut self, mut token: Token) -> Result<Option<FinishReason>> {
        let id = token.id;
        // A pass computes as many alternatives as any of its sequences asks for.
        token.top_logprobs.truncate(self.top_logprobs);
        let reported = if self.logprobs { token } else { Token::unscored(id) };
        self.events.push_back(Event::Token(reported));
        if let Some(speculation) = &mut self.speculation {
            speculation.observe_token(&self.content.tokens, id);
        }
        self.content.tokens.push(id);
        if self.stop_tokens.contains(&id) || self.sampler.accept(&self.content.tokens)? {
            return Ok(Some(FinishReason::Stop));
        }
        Ok((self.len() >= self.max_len).then_some(FinishReason::Length))
    }
}

/// `leader`, and then the other samples that wait for its prefill.
pub(super) fn samples_of(tasks: &Tasks, leader: SequenceId) -> Vec<SequenceId> {
    let follows = |task: &Task| matches!(task.phase, Phase::Following(id) if id == leader);
    let followers = tasks.iter().filter(|(_, task)| follows(task)).map(|(id, _)| *id);
    [leader].into_iter().chain(followers).collect()
}

pub(super) fn task_mut(tasks: &mut Tasks, id: SequenceId) -> &mut Task {
    tasks.get_mut(&id).expect("a plan names only tasks that exist")
}
