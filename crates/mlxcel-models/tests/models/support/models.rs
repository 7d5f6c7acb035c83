//! Fixtures, and ways to compare what models make of them.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::generate::{
    DraftSource, Event, Generation, Options, Request, SchedulerConfig, logits_at_position,
};
use mlxcel_core::{
    Cache, Config, KernelChoice, LanguageModel, Layout, Precision, Result, SequenceId, Step,
    Weights,
};
use serde_json::Value;
use tempfile::TempDir;

pub const BOTH_KERNELS: [KernelChoice; 2] = [KernelChoice::Auto, KernelChoice::Mlx];
pub const DEFAULT: SequenceId = SequenceId::new(0);

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/checkpoints").join(name)
}

pub fn try_load(
    folder: &Path,
    precision: Precision,
    kernels: KernelChoice,
) -> Result<Box<dyn LanguageModel>> {
    let config = Config::read(folder.join("config.json"))?;
    mlxcel_models::load(&config, &Weights::open(folder, &config, precision, kernels)?)
}

pub fn load(folder: &Path, kernels: KernelChoice) -> Box<dyn LanguageModel> {
    try_load(folder, Precision::F32, kernels).unwrap()
}

/// A copy of a fixture, with its config edited.
pub fn edited(name: &str, edit: impl FnOnce(&mut Value)) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(fixture(name)).unwrap().map(|entry| entry.unwrap()) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    let path = copy.path().join("config.json");
    let mut config = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    edit(&mut config);
    fs::write(path, config.to_string()).unwrap();
    copy
}

pub fn edit_tensors(folder: &Path, edit: impl FnOnce(&mut HashMap<String, Array>)) {
    let path = folder.join("model.safetensors");
    let mut tensors = Array::load_safetensors(&path).unwrap();
    edit(&mut tensors);
    mlx_rs::transforms::eval(tensors.values()).unwrap();
    Array::save_safetensors(tensors, None, path).unwrap();
}

pub fn prompt(length: usize) -> Vec<u32> {
    (0..length as u32).map(|index| 54 + (index * index * 31 + index * 17) % 256).collect()
}

pub fn full_logits(model: &dyn LanguageModel, tokens: &[u32]) -> Array {
    model.forward(&token_row(tokens), &mut Cache::new()).unwrap()
}

pub fn row(logits: &Array, position: usize) -> Array {
    logits_at_position(logits, position).unwrap()
}

pub fn difference(a: &Array, b: &Array) -> f32 {
    assert_eq!(a.shape(), b.shape());
    let difference = a.as_dtype(Dtype::Float32).unwrap().subtract(b).unwrap();
    difference.abs().unwrap().max(None).unwrap().try_item_exact().unwrap()
}

#[track_caller]
pub fn assert_close(case: impl Debug, got: &Array, want: &Array) {
    let error = difference(got, want);
    assert!(error < 2e-4, "{case:?}: off by {error}");
}

pub fn up_to(max_tokens: usize) -> Options {
    let mut options = Options::default();
    options.max_tokens = Some(max_tokens);
    options
}

/// `options`, with drafts of up to `tokens` from `source`.
pub fn drafting(source: DraftSource, tokens: usize, options: &Options) -> Options {
    let mut options = options.clone();
    options.drafts = source;
    options.num_draft_tokens = (source != DraftSource::Off).then_some(tokens);
    options
}

pub fn token_ids(generation: &mut Generation) -> Vec<u32> {
    let id = |event: Result<Event>| match event.unwrap() {
        Event::Token(token) => Some(token.id),
        _ => None,
    };
    generation.filter_map(id).collect()
}

pub fn generate(model: &dyn LanguageModel, prompt: &[u32], options: &Options) -> Vec<u32> {
    generate_with(KernelChoice::Auto, model, prompt, options)
}

/// `kernels` sample the tokens.
pub fn generate_with(
    kernels: KernelChoice,
    model: &dyn LanguageModel,
    prompt: &[u32],
    options: &Options,
) -> Vec<u32> {
    let config = SchedulerConfig { kernels, ..SchedulerConfig::default() };
    let request = Request::new(prompt, options);
    token_ids(&mut Generation::with_config(model, &mut Cache::new(), request, config).unwrap())
}

/// A model that notes how many rows each call of its head receives.
pub struct Watched<'a> {
    model: &'a dyn LanguageModel,
    pub head_rows: RefCell<Vec<i32>>,
}

impl<'a> Watched<'a> {
    pub fn new(model: &'a dyn LanguageModel) -> Self {
        Self { model, head_rows: RefCell::default() }
    }
}

impl LanguageModel for Watched<'_> {
    fn layout(&self) -> &Layout {
        self.model.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.model.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.model.hidden_states(embeddings, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.head_rows.borrow_mut().push(hidden.dim(1));
        self.model.head(hidden)
    }
}

/// Counts the tokens that a model reads.
pub struct Counted(pub Box<dyn LanguageModel>, pub Cell<i32>);

impl LanguageModel for Counted {
    fn layout(&self) -> &Layout {
        self.0.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.1.set(self.1.get() + ids.dim(1));
        self.0.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.0.hidden_states(embeddings, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.0.head(hidden)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum EntryPoint {
    Plain,
    WithSequenceId,
    WithEmbeddings,
}

impl EntryPoint {
    pub const ALL: [Self; 3] = [Self::Plain, Self::WithSequenceId, Self::WithEmbeddings];

    /// Checks this entry point at `position` against the full forward, and that the cache then
    /// holds the whole input.
    pub fn assert_matches_forward(
        self,
        case: impl Debug,
        model: &dyn LanguageModel,
        position: usize,
    ) {
        let (tokens, mut cache) = (prompt(22), Cache::new());
        let (ids, full) = (token_row(&tokens[..21]), full_logits(model, &tokens));
        let id = if matches!(self, Self::Plain) { DEFAULT } else { SequenceId::new(7) };
        let logits = match self {
            Self::Plain => model.forward_last_logits(&ids, &mut cache, position),
            Self::WithSequenceId => {
                model.forward_last_logits_with_sequence_id(&ids, &mut cache, id, position)
            }
            Self::WithEmbeddings => {
                // Other ids, so that only the embeddings can give the right answer.
                let embeddings = model.embed(&ids).unwrap();
                let ids = if reads_ids(model) { ids } else { token_row(&[0; 21]) };
                model.forward_last_logits_with_embeddings_and_sequence_id(
                    &ids,
                    Some(&embeddings),
                    &mut cache,
                    id,
                    position,
                )
            }
        };
        assert_close((&case, self, position), &logits.unwrap(), &row(&full, position));
        assert_eq!(cache.len(id), 21, "{case:?}");
        let next = model.forward_last_logits_with_sequence_id(
            &token_row(&tokens[21..]),
            &mut cache,
            id,
            0,
        );
        assert_close((&case, self, "the token after"), &next.unwrap(), &row(&full, 21));
    }
}

/// Whether the layers look ids up themselves, so that other ids give other hidden states.
fn reads_ids(model: &dyn LanguageModel) -> bool {
    let embeddings = model.embed(&token_row(&[60])).unwrap();
    let [first, second] = [60, 61].map(|id| {
        let mut cache = Cache::new();
        let step = cache.step_with_ids(DEFAULT, &token_row(&[id]), &embeddings, 0..1);
        model.hidden_states(&embeddings, &mut step.unwrap()).unwrap()
    });
    difference(&first, &second) > 0.0
}

pub fn is_recurrent(name: &str) -> bool {
    [
        "bailing",
        "glm5_next",
        "granitemoehybrid",
        "inkling2",
        "jamba",
        "lfm",
        "nemotron_h",
        "qwen3_5",
        "qwen3_next",
        "qwen4",
    ]
    .iter()
    .any(|family| name.starts_with(family))
}

pub const DIFFUSION: [&str; 2] = ["illada", "llada"];

/// The name of every fixture of a family in the registry that decodes token by token.
pub fn table() -> Vec<String> {
    super::one_core::stay_on_this_core();
    let mut names = Vec::new();
    for model_type in mlxcel_models::model_types().filter(|name| !DIFFUSION.contains(name)) {
        let all = fs::read_dir(fixture(""))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let fixtures: Vec<String> =
            all.filter(|name| name.split('-').next() == Some(model_type)).collect();
        assert!(!fixtures.is_empty(), "{model_type} has no fixture");
        names.extend(fixtures);
    }
    names
}

pub fn for_every_model(check: impl Fn((&str, KernelChoice), &dyn LanguageModel)) {
    for name in table() {
        for kernels in BOTH_KERNELS {
            check((&name, kernels), load(&fixture(&name), kernels).as_ref());
        }
    }
}

/// Draws at a temperature, with a penalty, so that every part of the sampler's state matters.
pub fn seeded(max_tokens: usize, seed: u64) -> Options {
    let mut options = up_to(max_tokens);
    (options.sampling.temperature, options.sampling.frequency_penalty, options.sampling.seed) =
        (0.8, 0.3, Some(seed));
    options
}

pub fn logits_of(folder: &Path) -> Array {
    full_logits(load(folder, KernelChoice::Auto).as_ref(), &prompt(40))
}
