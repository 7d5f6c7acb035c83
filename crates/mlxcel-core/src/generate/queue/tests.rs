//! Writes in place, on a model that is slow enough for each pass to be queued behind a running one.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use mlx_rs::{Array, Dtype, ops, transforms};

use super::in_place::{kv_buffers, launch_over};
use crate::backend::ops::{cast, narrow, token_row};
use crate::backend::{AttentionOptions, Format, Matrix, Mode, Packing, ffi};
use crate::cache::{AttentionPattern, RawState};
use crate::generate::{
    DraftSource, Event, Limits, Options, Request, Scheduler, SchedulerConfig, Update,
};
use crate::step::{Reach, Segment, View};
use crate::{
    Batch, Cache, DraftHead, KernelChoice, LanguageModel, Layout, Prediction, Result, SequenceId,
    Step, forward,
};

/// The size of the vocabulary, and of the one head.
const WIDTH: i32 = 32;
const FORMAT: Format = Format { mode: Mode::Affine, bits: 8, group: WIDTH };
const ID: SequenceId = SequenceId::new(1);
const OTHER: SequenceId = SequenceId::new(2);

/// One attention layer, whose queries take some milliseconds.
struct SlowModel {
    layout: Layout,
    table: Array,
    pattern: AttentionPattern,
    is_quantized: bool,
    kernels: KernelChoice,
    /// Where the KV caches lay as each pass began.
    addresses: RefCell<Vec<Vec<usize>>>,
}

impl SlowModel {
    fn new(pattern: AttentionPattern, is_quantized: bool) -> Self {
        let values = (0..WIDTH * WIDTH).map(|index| (index as f32).powi(2).sin());
        Self {
            layout: Layout::new(WIDTH as usize, 1024),
            table: Array::from_iter(values, &[WIDTH, WIDTH]),
            pattern,
            is_quantized,
            kernels: KernelChoice::Mlx,
            addresses: RefCell::default(),
        }
    }

    fn causal() -> Self {
        Self::new(AttentionPattern::Causal, false)
    }

    fn attend(&self, x: &Array, view: View, step: &mut Step) -> Result<Array> {
        let slow_one = ops::zeros::<f32>(&[1 << 20])?.cos()?.max(false)?;
        let queries = x.expand_dims(1)?.multiply(slow_one)?;
        step.attend_to(view, &queries, &|queries, seen, visible| {
            let matrix = |parts: &[Array]| Matrix {
                values: parts[0].clone(),
                packing: self.is_quantized.then(|| Packing {
                    scales: parts[1].clone(),
                    biases: Some(parts[2].clone()),
                    row_scales: None,
                    hadamard: None,
                    format: FORMAT,
                }),
            };
            let (keys, values) = seen.split_at(seen.len() / 2);
            let options = AttentionOptions::scaled(0.05);
            self.kernels.kernels().attention(
                queries,
                &[matrix(keys), matrix(values)],
                &options,
                visible,
            )
        })
    }

    /// How many of the last `passes` found a KV cache elsewhere than the pass before had.
    fn copies(&self, passes: usize) -> usize {
        let addresses = self.addresses.borrow();
        let last = &addresses[addresses.len() - passes - 1..];
        assert!(last.iter().all(|pass| !pass.is_empty()));
        last.windows(2).filter(|pair| pair[0] != pair[1]).count()
    }
}

impl LanguageModel for SlowModel {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        Ok(self.table.take_axis(ids, 0)?)
    }

    fn hidden_states(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let buffers = step.kv_buffers().unwrap_or_default();
        self.addresses.borrow_mut().push(buffers.into_iter().map(|x| ffi::address(&x)).collect());
        let positions = cast(&step.positions(), Dtype::Float32)?.expand_dims(1)?;
        let entry = x.add(positions)?.sin()?.expand_dims(1)?;
        let entry = if self.is_quantized { ffi::quantize(&entry, FORMAT)? } else { vec![entry] };
        step.append_kv(&[entry.clone(), entry].concat(), self.pattern, self.kernels.kernels())?;
        self.attend(x, View::default(), step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        Ok(hidden.matmul(&self.table)?)
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        Some(self)
    }
}

/// As an assistant, it reads the target's KV cache and writes none.
impl DraftHead for SlowModel {
    fn draft_states(&self, embeddings: &Array, _: &Array, step: &mut Step) -> Result<Array> {
        let view = View { source: Some(0), reach: Reach::Previous, ..View::default() };
        self.attend(embeddings, view, step)
    }

    fn next_previous(&self, draft_states: &Array) -> Result<Array> {
        Ok(draft_states.clone())
    }
}

/// A scheduler, and the tokens and log-probabilities of each sequence.
struct Run<'a> {
    model: &'a SlowModel,
    scheduler: Scheduler<'a>,
    outputs: HashMap<SequenceId, (Vec<u32>, Vec<f32>)>,
    drafted: usize,
}

impl<'a> Run<'a> {
    fn new(model: &'a SlowModel, draft_model: Option<Rc<dyn LanguageModel>>) -> Self {
        let config = SchedulerConfig {
            limits: Limits { batch_size: 4, prefix_cache_bytes: 1 << 30, ..Limits::default() },
            kernels: model.kernels,
            draft_model,
            ..SchedulerConfig::default()
        };
        let scheduler = Scheduler::new(model as &dyn LanguageModel, config).unwrap();
        Self { model, scheduler, outputs: HashMap::new(), drafted: 0 }
    }

    fn submit(&mut self, prompt: &[u32], drafts: DraftSource) -> SequenceId {
        let options = Options {
            max_tokens: Some(200),
            logprobs: true,
            num_draft_tokens: (drafts == DraftSource::Network).then_some(3),
            drafts,
            ..Options::default()
        };
        let id = self.scheduler.submit(&Request::new(prompt, &options), 1).unwrap()[0];
        self.outputs.insert(id, (prompt.to_vec(), Vec::new()));
        id
    }

    fn steps(&mut self, count: usize) {
        for _ in 0..count {
            self.scheduler.step(&mut |id, update| match update {
                Update::Event(Event::Token(token)) => {
                    let (tokens, logprobs) = self.outputs.get_mut(&id).unwrap();
                    tokens.push(token.id);
                    logprobs.extend(token.logprob);
                }
                Update::Event(Event::Verified { drafted, .. }) => self.drafted += drafted,
                Update::Finished(ending) => drop(ending.unwrap()),
                Update::Event(_) => {}
            });
        }
    }

    /// Compares each sequence with one pass over all of its tokens, which writes nothing in place.
    fn assert_right(&self) {
        for (tokens, logprobs) in self.outputs.values() {
            let logits = self.model.forward(&token_row(tokens), &mut Cache::new()).unwrap();
            let all = values(&logits.subtract(logits.logsumexp_axis(-1, true).unwrap()).unwrap());
            assert!(logprobs.len() > 2);
            for (at, got) in (tokens.len() - logprobs.len()..).zip(logprobs) {
                let want = all[(at - 1) * WIDTH as usize + tokens[at] as usize];
                assert!((got - want).abs() < 1e-4, "token {at}: {got} for {want}");
            }
        }
    }
}

fn values(x: &Array) -> Vec<f32> {
    x.contiguous().unwrap().to_vec_exact().unwrap()
}

#[test]
fn a_pass_behind_a_running_one_copies_no_cache() {
    for pattern in [AttentionPattern::Causal, AttentionPattern::Window(40)] {
        // One sequence has buffers of its own, and several share a slab.
        for (sequences, is_quantized) in [(1, false), (3, false), (1, true), (3, true)] {
            let model = SlowModel::new(pattern, is_quantized);
            let mut run = Run::new(&model, None);
            for first in 0..sequences {
                run.submit(&[first, 7, 9, 4][..2 + first as usize], DraftSource::Off);
            }
            run.steps(24);
            assert_eq!(model.copies(20), 0, "{pattern:?}, {sequences} sequences, {is_quantized}");
            run.assert_right();
        }
    }
}

#[test]
fn nor_does_a_pass_of_the_default_kernels() {
    for sequences in [1, 3] {
        let model = SlowModel { kernels: KernelChoice::Auto, ..SlowModel::causal() };
        let mut run = Run::new(&model, None);
        for first in 0..sequences {
            run.submit(&[first, 7, 9], DraftSource::Off);
        }
        run.steps(24);
        assert_eq!(model.copies(20), 0, "{sequences} sequences");
        run.assert_right();
    }
}

#[test]
fn nor_does_a_draft_models_pass_or_the_pass_that_verifies_an_assistants_draft() {
    for (sequences, is_assistant) in [(1, true), (3, true), (1, false), (3, false)] {
        let (model, mut draft) = (SlowModel::causal(), SlowModel::causal());
        // Another table gives other tokens now and then, so some drafts are rewound.
        draft.table = draft.table.add(Array::from_f32(0.02)).unwrap();
        if is_assistant {
            draft.layout = draft.layout.with_prediction(Prediction::Assistant);
        }
        let draft = Rc::new(draft);
        let mut run = Run::new(&model, Some(draft.clone()));
        for first in 0..sequences {
            run.submit(&[first, 7, 9], DraftSource::Network);
        }
        run.steps(10);
        assert!(run.drafted > 12, "{sequences} sequences, {is_assistant}");
        assert_eq!(model.copies(6), 0, "{sequences} sequences, {is_assistant}");
        assert!(is_assistant || draft.copies(10) == 0, "{sequences} sequences");
        run.assert_right();
    }
}

#[test]
fn running_passes_stay_right_as_a_ring_wraps_a_slot_changes_hands_and_a_prefix_is_shared() {
    let model = SlowModel::new(AttentionPattern::Window(5), false);
    let mut run = Run::new(&model, None);
    let [leaving, staying, _] = [1, 2, 3].map(|first| run.submit(&[first; 50], DraftSource::Off));
    run.steps(30);
    run.scheduler.cancel(leaving);
    for source in [leaving, staying] {
        let mut prompt = run.outputs[&source].0.clone();
        prompt.push(11);
        run.submit(&prompt, DraftSource::Off);
    }
    run.steps(8);
    run.assert_right();
}

/// Launches a pass over the next `tokens` of `id`, and returns its logits without waiting for them.
fn launch(model: &SlowModel, cache: &mut Cache, id: SequenceId, tokens: &[u32]) -> Array {
    let segment = Segment::new(id, cache.len(id), tokens.len());
    let batch = Batch::new(vec![segment], Some(token_row(tokens))).unwrap();
    let logits = forward(model, &batch, cache).unwrap().logits().unwrap();
    launch_over([&*cache], &[id], || Ok(transforms::async_eval([&logits])?)).unwrap();
    logits
}

/// The logits after `tokens`, from a cache that nothing else has touched.
fn alone(model: &SlowModel, tokens: &[u32]) -> Vec<f32> {
    values(&launch(model, &mut Cache::new(), ID, tokens))
}

#[track_caller]
fn assert_close(got: &Array, want: &[f32]) {
    let got = values(got);
    assert!(got.iter().zip(want).all(|(a, b)| (a - b).abs() < 1e-4), "{got:?} for {want:?}");
}

#[test]
fn a_write_never_shows_in_a_buffer_that_is_shared() {
    type Share = fn(&mut Cache) -> Vec<Array>;
    let sharers: [(&str, Share); 4] = [
        ("a copy", |cache| {
            cache.copy(ID, OTHER);
            cache.arrays(OTHER).cloned().collect()
        }),
        ("a fork", |cache| {
            cache.fork(ID, OTHER, 3).unwrap();
            cache.arrays(OTHER).cloned().collect()
        }),
        ("a view", |cache| cache.arrays(ID).map(|x| narrow(x, 2, 1..4).unwrap()).collect()),
        ("the disk's writer", |cache| {
            let raw = RawState::of(cache.get(ID).unwrap()).unwrap();
            raw.kv.arrays.concat().iter().map(|x| x.view_dtype(Dtype::Float32).unwrap()).collect()
        }),
    ];
    let model = SlowModel::causal();
    for (name, share) in sharers {
        let start = || {
            let mut cache = Cache::new();
            launch(&model, &mut cache, ID, &[1, 2, 3]);
            launch(&model, &mut cache, ID, &[4]);
            let shared = share(&mut cache);
            transforms::async_eval(&shared).unwrap();
            (cache, shared)
        };
        let want = Vec::from_iter(start().1.iter().map(values));
        let (mut cache, shared) = start();
        // A pass that only reads the cache, as an assistant's does, must not release it either.
        let sum = kv_buffers(&cache, &[ID])[0].sum(false).unwrap();
        launch_over([&cache], &[ID], || Ok(transforms::async_eval([&sum])?)).unwrap();
        assert!(cache.rewind(ID, 1));
        launch(&model, &mut cache, ID, &[8]);
        assert_close(&launch(&model, &mut cache, ID, &[9]), &alone(&model, &[1, 8, 9]));
        assert_eq!(Vec::from_iter(shared.iter().map(values)), want, "{name}");
    }
}

#[test]
fn a_buffer_that_is_shared_before_a_pass_reads_it_is_not_released() {
    let (model, mut cache) = (SlowModel::causal(), Cache::new());
    launch(&model, &mut cache, ID, &[1, 2, 3]);
    let view = narrow(kv_buffers(&cache, &[ID])[0], 2, 0..3).unwrap();
    let want = values(&view);
    launch_over([&cache], &[ID], || Ok(())).unwrap();
    assert!(cache.rewind(ID, 1));
    values(&launch(&model, &mut cache, ID, &[8]));
    assert_eq!(values(&view), want);
}

#[test]
fn a_running_pass_keeps_what_it_reads_through_a_rewind_and_a_removal() {
    let model = SlowModel::causal();
    let want = [alone(&model, &[1, 2, 3, 4]), alone(&model, &[1, 8])];
    let mut cache = Cache::new();
    values(&launch(&model, &mut cache, ID, &[1, 2, 3]));
    let earlier = launch(&model, &mut cache, ID, &[4]);
    assert!(cache.rewind(ID, 1));
    let later = launch(&model, &mut cache, ID, &[8]);
    let size = kv_buffers(&cache, &[ID])[0].size();
    cache.remove(ID);
    // MLX would hand a freed buffer to one of these, which the host fills at once.
    let _others = [(); 8].map(|()| Array::from_slice(&vec![f32::NAN; size], &[size as i32]));
    assert_close(&earlier, &want[0]);
    assert_close(&later, &want[1]);
}
