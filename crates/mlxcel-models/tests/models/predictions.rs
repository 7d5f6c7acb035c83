//! Qwen's prediction layers and Gemma 4's assistants. Wrong guesses would still give the right
//! tokens, so these tests look at the guesses themselves.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;

use mlx_rs::{Array, ops};
use mlxcel_core::generate::{Drafter, Options, Request};
use mlxcel_core::{Config, KernelChoice, LanguageModel, Layout, Precision, Result, Step, Weights};

use crate::run::{ROOMY, Run};
use crate::support::*;

const QWEN: [&str; 3] = ["qwen3_5-other", "qwen3_5_moe-other", "qwen3_next-other"];
const GEMMA: [&str; 2] = ["gemma4_text", "gemma4_text-moe"];
const GUESSES: usize = 3;

type Log = Rc<RefCell<Vec<Array>>>;

/// Notes the logits of each pass that only guesses.
struct Overheard {
    model: Box<dyn LanguageModel>,
    is_guessing: RefCell<bool>,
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
        self.is_guessing.replace(step.previous_hidden().is_some());
        self.model.hidden_states(embeddings, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        let logits = self.model.head(hidden)?;
        if *self.is_guessing.borrow() {
            self.log.borrow_mut().push(logits.squeeze_axes(&[0])?);
        }
        Ok(logits)
    }
}

struct Pair {
    model: Box<dyn LanguageModel>,
    drafter: Drafter,
    log: Log,
}

fn recorded(name: &str) -> PathBuf {
    fixture("../predictions").join(name)
}

impl Pair {
    fn load(name: &str, kernels: KernelChoice) -> Self {
        let open = |folder: PathBuf| {
            let config = Config::read(folder.join("config.json")).unwrap();
            (Weights::open(folder, &config, Precision::F32, kernels).unwrap(), config)
        };
        let log = Log::default();
        let overheard = |model| Overheard { model, is_guessing: false.into(), log: log.clone() };
        let (mut weights, mut config) = open(fixture(name));
        if GEMMA.contains(&name) {
            let (own_weights, own) = open(recorded(&format!("{name}-assistant")));
            let assistant = mlxcel_models::load_assistant(&own, &own_weights, &config).unwrap();
            assert_eq!(own_weights.unused_tensors(), [""; 0]);
            let drafter = Drafter::Model(Rc::new(overheard(assistant)));
            return Self { model: mlxcel_models::load(&config, &weights).unwrap(), drafter, log };
        }
        if config.raw("text_config").is_some() {
            config = config.section("text_config").unwrap();
            weights = weights.renamed(&[("model", "model.language_model")]);
        }
        // As they were recorded, since mlx-vlm has no other activation.
        let config = config.with_fields(serde_json::json!({"hidden_act": "silu"}));
        let model = mlxcel_models::load(&config, &weights.with_prediction_layers(true)).unwrap();
        assert!(!weights.mentions("mtp"));
        Self { model: Box::new(overheard(model)), drafter: Drafter::PredictionLayers, log }
    }

    fn request(&self, prompt: &[u32], options: &Options) -> Request {
        Request {
            speculation: Some((self.drafter.clone(), GUESSES)),
            ..Request::new(prompt, options)
        }
    }

    /// The logits of every guess in an answer.
    fn guesses(&self, prompt: &[u32], options: &Options) -> Vec<Array> {
        self.log.take();
        Run::new(self.model.as_ref(), ROOMY).answer(self.request(prompt, options));
        self.log.take()
    }
}

fn for_every_pair(check: impl Fn((&str, KernelChoice), &Pair)) {
    for name in QWEN.into_iter().chain(GEMMA) {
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
fn guesses_have_the_logits_that_mlx_vlm_and_transformers_give() {
    for_every_pair(|case @ (name, _), pair| {
        let recorded = Array::load_safetensors(recorded(&format!("{name}.safetensors"))).unwrap();
        for length in [3, 40] {
            let tokens = recorded[&format!("{length}.tokens")].to_vec_exact::<i32>().unwrap();
            let prompt = Vec::from_iter(tokens[..length].iter().map(|&token| token as u32));
            let mut options = up_to(GUESSES + 2);
            options.prefill_step_size = Some(7);
            let mut got = ops::concatenate(&pair.guesses(&prompt, &options)[..GUESSES], 0).unwrap();
            let want = &recorded[&format!("{length}.logits")];
            if name == "gemma4_text" {
                // Outside the chosen clusters, transformers writes the least logit less one.
                got = ops::maximum(got, want.min_axis(-1, true).unwrap()).unwrap();
            }
            assert_close((case, length), &got, want);
        }
    });
}

#[test]
fn after_right_and_wrong_guesses_the_next_are_those_of_a_fresh_start() {
    for_every_pair(|case, pair| {
        let start = prompt(9);
        let tokens = generate(pair.model.as_ref(), &start, &narrowed(30, 1));
        let in_passing = pair.guesses(&start, &narrowed(30, 1));
        let fresh = |count: usize| {
            let mut options = up_to(3);
            options.sampling.logit_bias = vec![(tokens[count], 100.0)];
            pair.guesses(&[&start, &tokens[..count]].concat(), &options).remove(0)
        };
        // Each round starts after some token, and its first guess knows nothing but those tokens.
        let is_among = |logits: &Array| in_passing.iter().any(|own| difference(own, logits) < 2e-4);
        let starts = (0..tokens.len() - 2).filter(|&count| is_among(&fresh(count))).count();
        let mut run = Run::new(pair.model.as_ref(), ROOMY);
        let output = run.answer(pair.request(&start, &narrowed(30, 1)));
        assert_eq!(output.tokens, tokens, "{case:?}");
        assert!(output.guesses[1] > 3 && output.guesses[1] < output.guesses[0], "{case:?}");
        assert!(starts >= output.rounds, "{case:?}: {starts} of {}", output.rounds);
    });
}

#[test]
fn a_batch_and_the_prefix_cache_change_no_guess() {
    for_every_pair(|case, pair| {
        let request =
            |seed: u64| pair.request(&prompt(14 + 5 * seed as usize), &narrowed(40, seed));
        let alone = [0, 1, 2].map(|seed| {
            let mut run = Run::new(pair.model.as_ref(), ROOMY);
            let output = run.answer(request(seed));
            (output.tokens.clone(), output.guesses)
        });
        let mut run = Run::new(pair.model.as_ref(), ROOMY);
        for is_cached in [false, true] {
            let ids = [0, 1, 2].map(|seed| run.submit_request(request(seed)));
            run.submit(&[60, 61], &up_to(20));
            for (id, expected) in ids.into_iter().zip(&alone) {
                let output = run.finish(id);
                assert_eq!(&(output.tokens.clone(), output.guesses), expected, "{case:?}");
                assert!(output.reused > 0 || !is_cached, "{case:?}");
            }
        }
    });
}
