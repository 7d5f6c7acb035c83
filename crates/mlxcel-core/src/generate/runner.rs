//! Runs passes on the model: it builds each [`Batch`], calls [`forward()`] and samples.
//!
//! The runner returns what a pass yielded. The scheduler decides what that means for each sequence.

use std::collections::HashMap;
use std::ops::{Deref, Range};
use std::rc::Rc;

use mlx_rs::Array;

use super::ImageEncoder;
use super::plan::{Chunk, Decode};
use super::queue::{CommandBuffers, launch_over};
use super::speculative::{DraftContext, Speculation};
use super::task::{Phase, Task, Tasks, samples_of, task_mut};
use crate::backend::ops::{narrow, select_rows, token_row};
use crate::backend::{Kernels, launch, sharing};
use crate::cache::Caches;
use crate::forward::Output;
use crate::guard::guarded;
use crate::sampling::{NextToken, PendingToken, SampledTokens, Token, pack, score};
use crate::step::{ImageFeatures, Segment};
use crate::{Batch, Cache, Error, LanguageModel, Layout, Result, SequenceId, forward};

/// How many rows of a scored prompt go through the head at once.
const SCORED_ROWS: usize = 64;

pub(super) struct Runner<'a> {
    /// Borrowed, or shared through an `Rc`.
    pub model: Box<dyn Deref<Target = dyn LanguageModel + 'a> + 'a>,
    pub image_encoder: Option<Rc<dyn ImageEncoder>>,
    pub kernels: &'static dyn Kernels,
    pub caches: Caches,
    pub command_buffers: CommandBuffers,
}

/// Why a pass did not end.
pub(super) enum Failure {
    /// It failed while its graph was built, so the state before it is intact.
    Building(Error),
    Evaluating(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Evaluating(error)
    }
}

/// What a pass yielded for one sequence.
pub(super) struct Sampled {
    pub id: SequenceId,
    /// The tokens that were sampled before and after each token of `draft`. An error is this
    /// sequence's alone.
    pub tokens: Result<Vec<PendingToken>>,
    pub draft: Vec<u32>,
    /// `[1, tokens, D]`: the states that `tokens` came from, if the sequence's drafter needs them.
    pub hidden_states: Option<Array>,
}

/// What a prefill pass yielded.
pub(super) struct Prefilled {
    /// The first token of each sample whose prompt has ended.
    pub sampled: Vec<Sampled>,
    /// For a scored prompt: the token after each of the chunk's rows, with its log-probability.
    pub scores: Vec<Token>,
}

/// A decode pass that the device is working on.
pub(super) struct LaunchedDecode {
    /// Each sequence's rows: its next token, and then its draft.
    rows: Vec<(SequenceId, Vec<NextToken>)>,
    /// `[R, V]`.
    logits: Array,
    hidden_states: Option<Array>,
    pub has_network_drafts: bool,
}

impl LaunchedDecode {
    pub fn draft_rows(&self) -> usize {
        self.rows.iter().map(|(_, tokens)| tokens.len() - 1).sum()
    }
}

/// The rows of a pass that one sequence samples from.
struct Wanted {
    id: SequenceId,
    first_row: usize,
    draft: Vec<u32>,
    hidden_states: Option<Array>,
}

impl Runner<'_> {
    /// Prefills `chunks` in one pass, and waits for it. Waiting bounds the memory in flight, and lets
    /// the caller time or stop a prefill.
    pub fn prefill(&mut self, chunks: &[&Chunk], tasks: &mut Tasks) -> Result<Prefilled, Failure> {
        let build = || {
            let batch = self.prefill_batch(chunks, tasks)?;
            let output = forward(&**self.model, &batch, &mut self.caches.target)?;
            let hidden_states = output.hidden_states.clone();
            let (logits, scores) = match chunks {
                [chunk] if is_scored(chunk, &tasks[&chunk.id]) => {
                    self.score_chunk(chunk, &tasks[&chunk.id], output)?
                }
                _ if output.logit_slices.is_empty() => (None, Vec::new()),
                _ => (Some(output.logits()?.squeeze_axes(&[0])?), Vec::new()),
            };
            Ok((prompt_ends(chunks, &batch, hidden_states, tasks)?, logits, scores))
        };
        let (wanted, logits, scores) = guarded(build).map_err(Failure::Building)?;
        let (sampled, tokens) = match logits {
            Some(logits) => self.sample(&logits, wanted, tasks)?,
            None => (Vec::new(), None),
        };
        let sequences = chunks.iter().flat_map(|chunk| self.caches.sequences(chunk.id));
        let states = sequences.flat_map(|sequence| sequence.arrays());
        let outputs = states.chain(tokens.iter().flat_map(|tokens| tokens.arrays()));
        let ids = Vec::from_iter(chunks.iter().map(|chunk| chunk.id));
        let rows = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        launch_over([&self.caches.target], &ids, || sharing::eval(outputs, rows))?;

        for chunk in chunks {
            self.prefill_drafter(chunk, task_mut(tasks, chunk.id))?;
        }
        Ok(Prefilled { sampled, scores })
    }

    /// Drafts, and starts the device on the next token and the draft of each of `decodes`. It does
    /// not wait for tokens that are pending. `None` if no sequence has rows.
    pub fn launch_decode(
        &mut self,
        decodes: &[Decode],
        tasks: &mut Tasks,
    ) -> Result<Option<LaunchedDecode>, Failure> {
        let mut drafts = self.draft(decodes, tasks)?;
        let mut rows = Vec::new();
        for &Decode { id, .. } in decodes.iter().filter(|decode| decode.rows > 0) {
            let task = &tasks[&id];
            let mut tokens = vec![match task.phase() {
                Phase::Decoding(pending) => NextToken::Pending(pending.clone()),
                _ => NextToken::Known(task.content.tokens[task.len() - 1]),
            }];
            tokens.extend(drafts.remove(&id).unwrap_or_default());
            rows.push((id, tokens));
        }
        if rows.is_empty() {
            return Ok(None);
        }
        let cache = &mut self.caches.target;
        rows.sort_by_key(|(id, _)| cache.slot(*id));
        let build = || {
            let output = forward(&**self.model, &decode_batch(&rows, tasks, cache)?, cache)?;
            Ok((output.logits()?.squeeze_axes(&[0])?, output.hidden_states))
        };
        let (logits, hidden_states) = guarded(build).map_err(Failure::Building)?;

        let ids = Vec::from_iter(rows.iter().map(|(id, _)| *id));
        let outputs = [&logits].into_iter().chain(cache.arrays_beside_logits(&ids));
        let is_behind_another =
            ids.iter().any(|id| matches!(tasks[id].phase(), Phase::Decoding(_)));
        let size = if is_behind_another { self.command_buffers } else { CommandBuffers::Usual };
        size.during(|| launch_over([&*cache], &ids, || launch(outputs)))?;
        let has_network_drafts = rows.iter().any(|(id, tokens)| {
            tokens.len() > 1
                && tasks[id].speculation.as_ref().is_some_and(Speculation::is_by_network)
        });
        Ok(Some(LaunchedDecode { rows, logits, hidden_states, has_network_drafts }))
    }

    /// Starts the device on sampling from every row of `pass`, except those of finished sequences.
    pub fn sample_decode(
        &mut self,
        pass: LaunchedDecode,
        tasks: &mut Tasks,
    ) -> Result<Vec<Sampled>> {
        let mut wanted = Vec::new();
        let mut first_row = 0;
        for (id, tokens) in &pass.rows {
            let (task, rows) = (&tasks[id], first_row..first_row + tokens.len());
            first_row = rows.end;
            if !task.is_finished() {
                wanted.push(Wanted {
                    id: *id,
                    first_row: rows.start,
                    draft: NextToken::wait_for_all(&tokens[1..])?,
                    hidden_states: hidden_states_for(task, pass.hidden_states.as_ref(), rows)?,
                });
            }
        }
        let (sampled, tokens) = self.sample(&pass.logits, wanted, tasks)?;
        if let Some(tokens) = tokens {
            launch(tokens.arrays())?;
        }
        Ok(sampled)
    }

    /// One step of masked diffusion. Returns the block's tokens once the block is full.
    pub fn denoise(&mut self, id: SequenceId, task: &mut Task) -> Result<Vec<u32>> {
        let Some(denoiser) = &mut task.denoiser else { return Ok(Vec::new()) };
        let cache = &mut self.caches.target;
        denoiser.step(&**self.model, self.kernels, cache, id, &task.content.tokens, task.max_len)
    }

    /// Lets a sequence go on without its draft model, and frees that model's state.
    pub fn drop_draft_model(&mut self, id: SequenceId, task: &mut Task) {
        self.caches.remove_draft(id);
        task.speculation.iter_mut().for_each(Speculation::drop_network);
    }

    fn prefill_batch(&self, chunks: &[&Chunk], tasks: &Tasks) -> Result<Batch> {
        let (mut segments, mut ids, mut image_features) = (Vec::new(), Vec::new(), Vec::new());
        for &chunk @ Chunk { id, tokens, .. } in chunks {
            let task = &tasks[id];
            let mut segment = Segment::of(&task.content, *id, tokens.start, tokens.len());
            if is_scored(chunk, task) {
                segment.wanted = 0..tokens.len();
            } else {
                segment.needs_logits = is_sampled(chunk, task);
            }
            segments.push(segment);
            image_features.extend(self.encode_images(task, tokens, ids.len())?);
            ids.extend(&task.content.tokens[tokens.clone()]);
        }
        let any = |test: fn(&Chunk, &Task) -> bool| {
            chunks.iter().any(|chunk| test(chunk, &tasks[&chunk.id]))
        };
        let mut batch = batch_of(segments, token_row(&ids), tasks)?;
        batch.image_features = image_features;
        batch.rows_per_head_call = any(is_scored).then_some(SCORED_ROWS);
        batch.returns_hidden_states =
            any(|chunk, task| is_sampled(chunk, task) && task.needs_hidden_states());
        Ok(batch)
    }

    /// The features of the images within `chunk`, whose rows in the batch begin at `first_row`.
    fn encode_images(
        &self,
        task: &Task,
        chunk: &Range<usize>,
        first_row: usize,
    ) -> Result<Vec<ImageFeatures>> {
        let mut encoded = Vec::new();
        for (image, span) in task.images.iter().zip(&task.content.images) {
            let Range { start, end } = span.positions;
            let within = start.max(chunk.start)..end.min(chunk.end);
            let Some(encoder) = self.image_encoder.as_ref().filter(|_| !within.is_empty()) else {
                continue;
            };
            let features = encoder.encode(image)?;
            if features.ndim() != 3 || features.dim(1) as usize != end - start {
                return Err(Error::model(format!(
                    "the image encoder returned shape {:?}, but the prompt has {} placeholders",
                    features.shape(),
                    end - start
                )));
            }
            let rows = (within.start - start) as i32..(within.end - start) as i32;
            let features = narrow(&features, 1, rows)?;
            encoded.push(ImageFeatures {
                first_row: first_row + within.start - chunk.start,
                features,
            });
        }
        Ok(encoded)
    }

    /// Scores the token after each row of `chunk`, one slice of logits at a time. Also returns the
    /// logits of the prompt's last row, `[1, V]`, if a token is sampled from them.
    fn score_chunk(
        &self,
        chunk: &Chunk,
        task: &Task,
        output: Output,
    ) -> Result<(Option<Array>, Vec<Token>)> {
        let top = task.prompt_top_logprobs.unwrap_or(task.top_logprobs);
        let with_ranks = task.prompt_top_logprobs.is_some();
        let mut following = &task.content.tokens[chunk.tokens.start + 1..];
        let (mut last_row, mut scores) = (None, Vec::new());
        sharing::eval(output.logit_slices.first(), chunk.tokens.len())?;
        for logits in output.logit_slices {
            let logits = logits.squeeze_axes(&[0])?;
            let rows = logits.dim(0);
            let (tokens, rest) = following.split_at(following.len().min(rows as usize));
            following = rest;
            if tokens.len() < rows as usize && is_sampled(chunk, task) {
                last_row = Some(narrow(&logits, 0, rows - 1..rows)?);
            }
            if !tokens.is_empty() {
                let logits = narrow(&logits, 0, 0..tokens.len() as i32)?;
                scores.extend(score(tokens, &logits, top, with_ranks, self.kernels)?);
            }
        }
        Ok((last_row, scores))
    }

    fn prefill_drafter(&mut self, chunk: &Chunk, task: &mut Task) -> Result<()> {
        let Some(drafter) = task.network_drafter().cloned() else { return Ok(()) };
        let mut draft = task.draft(chunk.id, 0);
        drafter.prefill(&mut draft, chunk.tokens.end, &mut self.caches)?;
        if draft.is_abandoned {
            self.drop_draft_model(chunk.id, task);
        }
        Ok(())
    }

    /// The draft of each of `decodes` that has rows for one. Each drafter is called once.
    fn draft(
        &mut self,
        decodes: &[Decode],
        tasks: &mut Tasks,
    ) -> Result<HashMap<SequenceId, Vec<NextToken>>> {
        let with_room = decodes.iter().filter(|decode| decode.rows > 1);
        let max_lens: HashMap<_, _> = with_room.map(|one| (one.id, one.rows - 1)).collect();
        let mut tokens = HashMap::new();
        let mut abandoned = Vec::new();
        for by_network in [false, true] {
            let (mut drafter, mut drafts) = (None, Vec::new());
            for (&id, task) in tasks.iter_mut() {
                if let (Some(speculation), Some(&max_len)) = (&task.speculation, max_lens.get(&id))
                    && speculation.is_by_network() == by_network
                {
                    drafter.get_or_insert_with(|| speculation.drafter());
                    drafts.push(task.draft(id, max_len));
                }
            }
            let Some(drafter) = drafter else { continue };
            let mut context = DraftContext {
                target: &**self.model,
                caches: &mut self.caches,
                kernels: self.kernels,
            };
            drafter.draft(&mut drafts, &mut context)?;
            abandoned
                .extend(drafts.iter().filter(|draft| draft.is_abandoned).map(|draft| draft.id));
            tokens.extend(drafts.into_iter().map(|draft| (draft.id, draft.tokens)));
        }
        for id in abandoned {
            self.drop_draft_model(id, task_mut(tasks, id));
        }
        // The graph of a hidden state that nobody used would keep the pass from writing in place.
        for decode in decodes {
            task_mut(tasks, decode.id).swap_hidden_state(None);
        }
        Ok(tokens)
    }

    /// Builds the graph that samples all that is `wanted` from `logits`, `[R, V]`. Also returns that
    /// graph's outputs, for the caller to launch.
    fn sample(
        &self,
        logits: &Array,
        wanted: Vec<Wanted>,
        tasks: &mut Tasks,
    ) -> Result<(Vec<Sampled>, Option<Rc<SampledTokens>>)> {
        let (mut rows, mut choices, mut top) = (Vec::new(), Vec::new(), None);
        let mut places: Vec<Result<Range<usize>>> = Vec::new();
        for Wanted { id, first_row, draft, .. } in &wanted {
            let Task { sampler, content, logprobs, top_logprobs, .. } = task_mut(tasks, *id);
            let each = (0..=draft.len()).map(|len| sampler.choice(&content.tokens, &draft[..len]));
            places.push(each.collect::<Result<Vec<_>>>().map(|of_sequence| {
                let place = choices.len()..choices.len() + of_sequence.len();
                rows.extend((*first_row as i32..).take(of_sequence.len()));
                choices.extend(of_sequence);
                top = top.max(logprobs.then_some(*top_logprobs));
                place
            }));
        }
        let tokens = (!rows.is_empty())
            .then(|| {
                SampledTokens::new(&select_rows(logits, 0, &rows)?, &choices, top, self.kernels)
            })
            .transpose()?;
        let pending = |place: Range<usize>| place.filter_map(|row| Some(tokens.as_ref()?.row(row)));
        let sampled = wanted.into_iter().zip(places).map(|(wanted, place)| Sampled {
            id: wanted.id,
            tokens: place.map(|place| pending(place).collect()),
            draft: wanted.draft,
            hidden_states: wanted.hidden_states,
        });
        Ok((sampled.collect(), tokens))
    }
}

/// The model's layout. If that does not say what its cache takes, as with an application's own
/// family, the graph of one token is built, and never run, to see what it leaves in a cache.
pub(super) fn measured_layout(model: &dyn LanguageModel, uses_slabs: bool) -> Layout {
    let layout = model.layout().clone();
    if layout.knows_its_states() {
        return layout;
    }
    let (id, mut cache) = (SequenceId::default(), Cache::new());
    let segment = Segment { needs_logits: false, ..Segment::new(id, 0, 1) };
    let probe = || forward(model, &Batch::new(vec![segment], Some(token_row(&[0])))?, &mut cache);
    match guarded(probe) {
        Ok(_) => layout.with_states(cache.sequence(id).state_sizes(uses_slabs)),
        // The first request meets the same failure, and reports it.
        Err(_) => layout,
    }
}

fn batch_of(segments: Vec<Segment>, ids: Array, tasks: &Tasks) -> Result<Batch> {
    let cross_kvs = segments.iter().filter_map(|segment| tasks[&segment.id].cross_kv.clone());
    let cross_kvs = cross_kvs.collect();
    let mut batch = Batch::new(segments, Some(ids))?;
    batch.cross_kvs = cross_kvs;
    Ok(batch)
}

fn decode_batch(
    rows: &[(SequenceId, Vec<NextToken>)],
    tasks: &Tasks,
    cache: &Cache,
) -> Result<Batch> {
    let segment = |(id, tokens): &(SequenceId, Vec<NextToken>)| Segment {
        wanted: 0..tokens.len(),
        draft_tokens: tokens.len() - 1,
        ..Segment::of(&tasks[id].content, *id, cache.len(*id), tokens.len())
    };
    let ids = pack(rows.iter().flat_map(|(_, tokens)| tokens))?;
    let mut batch = batch_of(rows.iter().map(segment).collect(), ids, tasks)?;
    batch.returns_hidden_states = rows.iter().any(|(id, _)| tasks[id].needs_hidden_states());
    Ok(batch)
}

/// What each sample wants of a prefill pass, whose logits have a row for each prompt that it ends.
fn prompt_ends(
    chunks: &[&Chunk],
    batch: &Batch,
    hidden_states: Option<Array>,
    tasks: &Tasks,
) -> Result<Vec<Wanted>> {
    let mut wanted = Vec::new();
    let (mut logit_rows, mut hidden_rows) = (0, 0);
    for (chunk, segment) in chunks.iter().zip(&batch.segments) {
        hidden_rows += segment.wanted.len();
        if !is_sampled(chunk, &tasks[&chunk.id]) {
            continue;
        }
        for id in samples_of(tasks, chunk.id) {
            let last = hidden_rows - 1..hidden_rows;
            let hidden_states = hidden_states_for(&tasks[&id], hidden_states.as_ref(), last)?;
            wanted.push(Wanted { id, first_row: logit_rows, draft: Vec::new(), hidden_states });
        }
        logit_rows += 1;
    }
    Ok(wanted)
}

fn hidden_states_for(
    task: &Task,
    all: Option<&Array>,
    rows: Range<usize>,
) -> Result<Option<Array>> {
    let all = all.filter(|_| task.needs_hidden_states());
    all.map(|all| narrow(all, 1, rows.start as i32..rows.end as i32)).transpose()
}

/// Whether a token is sampled after `chunk`: it ends its prompt, and the output has room.
fn is_sampled(chunk: &Chunk, task: &Task) -> bool {
    chunk.tokens.end == task.len() && task.len() < task.max_len
}

/// Whether `chunk` has rows that score the prompt. The plan gives such a chunk a pass of its own.
fn is_scored(chunk: &Chunk, task: &Task) -> bool {
    task.chunking.is_scored && chunk.tokens.start + 1 < task.len()
}
