//! Qwen's prediction layers, Gemma 4's assistants and DFlash. Wrong drafts would still give the right
//! tokens, so these tests look at the drafts themselves.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;

use mlx_rs::{Array, ops};
use mlxcel_core::backend::ops::narrow;
use mlxcel_core::generate::{DraftSource, Options, Request, SchedulerConfig};
use mlxcel_core::{
    BlockHead, Config, DraftHead, KernelChoice, LanguageModel, Layout, Precision, Result,
    Shortlist, Step, Weights,
};

use crate::support::run::{ROOMY, Run, within};
use crate::support::*;

const QWEN: [&str; 3] = ["qwen3_5-other", "qwen3_5_moe-other", "qwen3_next-other"];
const GEMMA: [&str; 2] = ["gemma4_text", "gemma4_text-moe"];
/// Drafters that are published alone, each with its target.
const ATTACHED: [(&str, &str); 6] = [
    ("mtp", "qwen3_5-other"),
    ("mtp-moe-4bit", "qwen3_5_moe-other"),
    ("mtp-next", "qwen3_next-other"),
    ("dflash", "qwen3"),
    ("dflash-causal-8bit", "qwen3_5-other"),
    ("dflash2", "qwen3_5_moe-other"),
];
const DRAFT_TOKENS: usize = 3;

type Log = Rc<RefCell<Vec<Array>>>;

/// Notes the logits of each pass that only drafts.
struct Overheard {
    model: Box<dyn LanguageModel>,
    is_drafting: RefCell<bool>,
    log: Log,
}

impl LanguageModel for Overheard {
    fn layout(&self) -> &Layout {
        self.model.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.model.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.is_drafting.replace(false);
        self.model.hidden_states(embeddings, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        let logits = self.model.head(hidden)?;
        if *self.is_drafting.borrow() {
            self.log.borrow_mut().push(logits.squeeze_axes(&[0])?);
        }
        Ok(logits)
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        Some(self)
    }

    fn block_head(&self) -> Option<&dyn BlockHead> {
        Some(self)
    }
}

impl BlockHead for Overheard {
    fn block_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.model.block_head().unwrap().block_states(embeddings, step)
    }

    fn block_logits(&self, states: &Array, shortlist: Option<&Shortlist>) -> Result<Array> {
        self.model.block_head().unwrap().block_logits(states, shortlist)
    }

    fn logits_after(&self, previous: &Array, states: &Array, logits: &Array) -> Result<Array> {
        let logits = self.model.block_head().unwrap().logits_after(previous, states, logits)?;
        // The tokens that a selector passes over are so far down that `f32` rounds them coarsely.
        let of_candidates = ops::maximum(&logits, Array::from_f32(-1000.0))?;
        self.log.borrow_mut().push(of_candidates.squeeze_axes(&[0])?);
        Ok(logits)
    }
}

impl DraftHead for Overheard {
    fn draft_states(&self, embeddings: &Array, previous: &Array, step: &mut Step) -> Result<Array> {
        self.is_drafting.replace(true);
        self.model.draft_head().unwrap().draft_states(embeddings, previous, step)
    }

    fn next_previous(&self, draft_states: &Array) -> Result<Array> {
        self.model.draft_head().unwrap().next_previous(draft_states)
    }
}

struct Pair {
    model: Box<dyn LanguageModel>,
    assistant: Option<Rc<dyn LanguageModel>>,
    log: Log,
}

fn recorded(name: &str) -> PathBuf {
    let is_attached = ATTACHED.iter().any(|(drafter, _)| name.split('.').next() == Some(drafter));
    fixture(if is_attached { "../drafters" } else { "../predictions" }).join(name)
}

impl Pair {
    fn load(name: &str, kernels: KernelChoice) -> Self {
        let open = |folder: PathBuf| {
            let config = Config::read(folder.join("config.json")).unwrap();
            (Weights::open(folder, &config, Precision::F32, kernels).unwrap(), config)
        };
        let log = Log::default();
        let overheard = |model| Overheard { model, is_drafting: false.into(), log: log.clone() };
        let target = ATTACHED.iter().find(|(drafter, _)| *drafter == name).map(|pair| pair.1);
        let (mut weights, mut config) = open(fixture(target.unwrap_or(name)));
        if GEMMA.contains(&name) {
            let (its_weights, its_config) = open(recorded(&format!("{name}-assistant")));
            let assistant =
                mlxcel_models::load_assistant(&its_config, &its_weights, &config).unwrap();
            assert_eq!(its_weights.unused_tensors(), [""; 0]);
            let assistant = Some(Rc::new(overheard(assistant)) as _);
            return Self { model: mlxcel_models::load(&config, &weights).unwrap(), assistant, log };
        }
        if config.raw("text_config").is_some() {
            config = config.section("text_config").unwrap();
            weights = weights.renamed(&[("model", "model.language_model")]);
        }
        if target.is_some() {
            let (its_weights, its_config) = open(recorded(name));
            let weights = weights.with_drafter(its_config, its_weights.clone());
            let model = mlxcel_models::load(&config, &weights).unwrap();
            assert_eq!(its_weights.unused_tensors(), [""; 0]);
            return Self { model: Box::new(overheard(model)), assistant: None, log };
        }
        // As they were recorded, since mlx-vlm has no other activation.
        let config = config.with_fields(serde_json::json!({"hidden_act": "silu"}));
        let model = mlxcel_models::load(&config, &weights.with_prediction_layers(true)).unwrap();
        assert!(!weights.mentions("mtp"));
        Self { model: Box::new(overheard(model)), assistant: None, log }
    }

    fn request(&self, prompt: &[u32], options: &Options) -> Request {
        Request::new(prompt, &drafting(DraftSource::Network, DRAFT_TOKENS, options))
    }

    fn run(&self) -> Run<'_> {
        let config = SchedulerConfig { draft_model: self.assistant.clone(), ..within(ROOMY) };
        Run::with(self.model.as_ref(), config)
    }

    /// The logits of every draft token in an answer.
    fn draft_logits(&self, prompt: &[u32], options: &Options) -> Vec<Array> {
        self.log.take();
        self.run().answer(self.request(prompt, options));
        self.log.take()
    }
}

fn for_every_pair(check: impl Fn((&str, KernelChoice), &Pair)) {
    for name in QWEN.into_iter().chain(GEMMA).chain(ATTACHED.map(|(drafter, _)| drafter)) {
        for kernels in BOTH_KERNELS {
            check((name, kernels), &Pair::load(name, kernels));
        }
    }
}

/// So few tokens are likely that even a random drafter is often right, whatever clusters it chooses.
fn narrowed(max_tokens: usize, seed: u64) -> Options {
    let mut options = up_to(max_tokens);
    options.sampling.logit_bias = [70, 71, 72].map(|token| (token, 2e4)).into();
    options.sampling.temperature = 2.0;
    options.sampling.seed = Some(seed);
    options
}

#[test]
fn drafts_have_the_logits_that_mlx_vlm_and_transformers_give() {
    for_every_pair(|case @ (name, _), pair| {
        let recorded = Array::load_safetensors(recorded(&format!("{name}.safetensors"))).unwrap();
        for length in [3, 40] {
            let tokens = recorded[&format!("{length}.tokens")].to_vec_exact::<i32>().unwrap();
            let prompt = Vec::from_iter(tokens[..length].iter().map(|&token| token as u32));
            let mut options = up_to(DRAFT_TOKENS + 2);
            options.prefill_step_size = Some(7);
            let mut got =
                ops::concatenate(&pair.draft_logits(&prompt, &options)[..DRAFT_TOKENS], 0).unwrap();
            let want = &recorded[&format!("{length}.logits")];
            if name == "gemma4_text" {
                // Outside the chosen clusters, transformers writes the least logit less one.
                got = ops::maximum(got, want.min_axis(-1, true).unwrap()).unwrap();
            }
            if name == "dflash2" {
                // mlx-vlm scores only the candidates.
                let candidates = got.dim(1) - want.dim(1)..got.dim(1);
                got = narrow(&ops::sort_axis(got, 1).unwrap(), 1, candidates).unwrap();
            }
            assert_close((case, length), &got, want);
        }
    });
}

#[test]
fn an_originals_prediction_layer_drafts_alike_from_a_sidecar_of_a_conversion() {
    let (original, folder) = (fixture(QWEN[0]), tempfile::tempdir().unwrap());
    let mut tensors = Array::load_safetensors(original.join("model.safetensors")).unwrap();
    let sidecar: HashMap<_, _> = tensors.extract_if(|name, _| name.starts_with("mtp.")).collect();
    for (name, tensor) in &mut tensors {
        if name.ends_with("conv1d.weight") {
            *tensor = tensor.swap_axes(1, 2).unwrap();
        } else if name.ends_with("norm.weight") && !name.contains("linear_attn") {
            *tensor = tensor.add(Array::from_slice(&[1.0_f32], &[1])).unwrap();
        }
    }
    for (file, tensors) in [("model.safetensors", tensors), ("mtp.safetensors", sidecar)] {
        Array::save_safetensors(&tensors, None, folder.path().join(file)).unwrap();
    }
    let mut fields = Config::read(original.join("config.json")).unwrap().fields().clone();
    fields.insert("mtp_file".into(), "mtp.safetensors".into());
    std::fs::write(folder.path().join("config.json"), serde_json::to_string(&fields).unwrap())
        .unwrap();

    let [got, want] = [folder.path().to_str().unwrap(), QWEN[0]].map(|name| {
        Pair::load(name, KernelChoice::Mlx)
            .draft_logits(&prompt(9), &up_to(DRAFT_TOKENS + 2))
            .remove(0)
    });
    assert_close("sidecar", &got, &want);
}

#[test]
fn after_right_and_wrong_drafts_the_next_are_those_of_a_fresh_start() {
    for_every_pair(|case, pair| {
        let start = prompt(9);
        let tokens = generate(pair.model.as_ref(), &start, &narrowed(30, 1));
        let in_passing = pair.draft_logits(&start, &narrowed(30, 1));
        let fresh = |count: usize, draft_tokens: usize| {
            let mut options = up_to(draft_tokens + 2);
            options.sampling.logit_bias = vec![(tokens[count], 100.0)];
            pair.draft_logits(&[&start, &tokens[..count]].concat(), &options).remove(0)
        };
        // Each round starts after some token, and its first draft token knows nothing but those tokens
        // and, in a block, the length of the draft.
        let is_among =
            |logits: &Array| in_passing.iter().any(|other| difference(other, logits) < 2e-4);
        let longest = if case.0.starts_with("dflash") { DRAFT_TOKENS } else { 1 };
        let is_start = |&count: &usize| (1..=longest).any(|length| is_among(&fresh(count, length)));
        let starts = (0..tokens.len() - 2).filter(is_start).count();
        let mut run = pair.run();
        let output = run.answer(pair.request(&start, &narrowed(30, 1)));
        assert_eq!(output.tokens, tokens, "{case:?}");
        assert!(output.accepted > 3 && output.accepted < output.drafted, "{case:?}");
        assert!(starts >= output.rounds, "{case:?}: {starts} of {}", output.rounds);
    });
}

#[test]
fn a_batch_and_the_prefix_cache_change_no_draft() {
    for_every_pair(|case, pair| {
        let request =
            |seed: u64| pair.request(&prompt(14 + 5 * seed as usize), &narrowed(40, seed));
        let alone = [0, 1, 2].map(|seed| {
            let mut run = pair.run();
            let output = run.answer(request(seed));
            (output.tokens.clone(), output.drafted, output.accepted)
        });
        let mut run = pair.run();
        for is_cached in [false, true] {
            let ids = [0, 1, 2].map(|seed| run.submit_request(request(seed)));
            run.submit(&[60, 61], &up_to(20));
            for (id, expected) in ids.into_iter().zip(&alone) {
                let output = run.finish(id);
                assert_eq!(
                    &(output.tokens.clone(), output.drafted, output.accepted),
                    expected,
                    "{case:?}"
                );
                assert!(output.reused > 0 || !is_cached, "{case:?}");
            }
        }
    });
}

#[test]
fn the_blocks_of_a_batch_have_the_logits_that_each_has_alone() {
    for name in ["dflash", "dflash-causal-8bit", "dflash2"] {
        for kernels in BOTH_KERNELS {
            let pair = Pair::load(name, kernels);
            // These lengths share a slab and go round its ring, with blocks of different sizes.
            let cases = [(66, 3), (91, 1), (70, 2)];
            let request = |&(length, draft_tokens): &(usize, usize)| {
                let mut request = pair.request(&prompt(length), &up_to(12));
                request.options.num_draft_tokens = Some(draft_tokens);
                request
            };
            let rows_of = |cases: &[(usize, usize)]| {
                let mut run = pair.run();
                let ids = Vec::from_iter(cases.iter().map(|one| run.submit_request(request(one))));
                ids.into_iter().for_each(|id| _ = run.finish(id));
                let log = pair.log.take();
                (log.iter().any(|logits| logits.dim(0) > 1), ops::concatenate(&log, 0).unwrap())
            };
            let alone = Vec::from_iter(cases.chunks(1).map(|case| rows_of(case).1));
            let alone = ops::concatenate(&alone, 0).unwrap();
            let (was_shared, together) = rows_of(&cases);
            assert!(was_shared, "{name}");
            let distances =
                together.expand_dims(1).unwrap().subtract(alone).unwrap().abs().unwrap();
            let nearest = distances.max_axis(2, false).unwrap().min_axis(1, false).unwrap();
            assert_close((name, kernels), &nearest, &ops::zeros_like(&nearest).unwrap());
        }
    }
}
