//! Sequences with different adapters in one batch. The end-to-end tests compare each with its library.

use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use mlx_rs::Array;
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::generate::{DraftSource, Limits, Request, SchedulerConfig};
use mlxcel_core::{
    Adapters, Batch, Cache, Config, Digest, KernelChoice, LanguageModel, Precision, Weights,
    forward,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::run::{ROOMY, Run, with_kernels};
use crate::support::*;

struct Adapted {
    model: Rc<dyn LanguageModel>,
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    adapters: Adapters,
    kernels: KernelChoice,
    /// The base, the fixture's adapter, and the same at two other scales.
    policies: [Option<Digest>; 4],
}

fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn rescaled(folder: &Path, factor: f64) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap()) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    let mut config = read_json(folder.join("adapter_config.json"));
    let key = if config["peft_type"].is_null() { "/lora_parameters/scale" } else { "/lora_alpha" };
    let scale = config.pointer_mut(key).unwrap();
    *scale = (scale.as_f64().unwrap() * factor).into();
    fs::write(copy.path().join("adapter_config.json"), config.to_string()).unwrap();
    copy
}

/// Every adapter whose base is a text model.
fn for_every_adapter(precision: Precision, kernels: KernelChoice, check: impl Fn(&str, &Adapted)) {
    let mut count = 0;
    for entry in fs::read_dir(fixture("../adapters")).unwrap() {
        let folder = entry.unwrap().path();
        let base = folder.join(read_json(folder.join("cases.json"))[0]["base"].as_str().unwrap());
        let name = base.file_name().unwrap().to_str().unwrap();
        if !table().iter().any(|fixture| fixture == name) {
            continue;
        }
        let config = Config::read(base.join("config.json")).unwrap();
        let adapters = Adapters::default();
        let weights = Weights::open(&base, &config, precision, kernels).unwrap();
        let weights = weights.with_prediction_layers(name == "qwen3_next-other");
        let model = mlxcel_models::load(&config, &weights.with_adapters(&adapters)).unwrap().into();
        let policies = [None, Some(1.0), Some(-0.5), Some(0.3)].map(|factor| {
            let fitted = adapters.origins().fit(rescaled(&folder, factor?).path());
            Some(adapters.install(fitted.unwrap()).unwrap())
        });
        let case = format!("{:?}, {precision:?}", folder.file_name().unwrap());
        check(&case, &Adapted { model, adapters, kernels, policies });
        count += 1;
    }
    assert!(count >= 30, "only {count} adapters were checked");
}

impl Adapted {
    fn run(&self, limits: Limits) -> Run<'_> {
        Run::with(self.model.as_ref(), with_kernels(self.kernels, limits))
    }

    fn request(&self, policy: usize, length: usize) -> Request {
        let mut options = seeded(6, length as u64);
        options.logprobs = true;
        Request { adapter: self.policies[policy], ..Request::new(&prompt(length), &options) }
    }

    /// The log-probabilities of some answers, each from a run of its own and then from a shared one.
    fn alone_and_together(&self) -> Vec<[Vec<f32>; 2]> {
        // The last ones start as an earlier one does, with another adapter and with the same.
        let cases = [(1, 9), (0, 9), (2, 14), (3, 5), (1, 1), (0, 30), (2, 40), (1, 33)];
        let sources =
            [DraftSource::Network, DraftSource::Off, DraftSource::Text, DraftSource::Network];
        // Without prediction layers the model drafts for itself, with no adapter, and is often wrong.
        let draft_model = self.model.layout().prediction().is_none().then(|| self.model.clone());
        let config = SchedulerConfig { draft_model, ..with_kernels(self.kernels, ROOMY) };
        let mut run = Run::with(self.model.as_ref(), config);
        let mut ids = Vec::new();
        for (index, (policy, length)) in cases.into_iter().enumerate() {
            let mut request = self.request(policy, length);
            request.options = drafting(sources[index % 4], 3, &request.options);
            request.options.prefill_step_size = (index == 6).then_some(7);
            ids.push(run.submit_request(request));
            if index == 4 {
                run.step();
            }
        }
        let both = |((policy, length), id)| {
            let alone = self.run(ROOMY).answer(self.request(policy, length)).logprobs.clone();
            assert_eq!(alone.len(), 6);
            [alone, run.finish(id).logprobs.clone()]
        };
        let pairs = Vec::from_iter(cases.into_iter().zip(ids).map(both));
        assert_ne!(pairs[0][0], pairs[1][0], "the adapter changes nothing");
        pairs
    }

    /// Those of a decode step of `sequences`, which take turns among `policies`.
    #[cfg(target_os = "linux")]
    fn dispatches(&self, sequences: usize, policies: &[usize]) -> usize {
        let mut run = self.run(Limits { batch_size: sequences, ..ROOMY });
        for row in 0..sequences {
            let mut request = self.request(policies[row % policies.len()], 1);
            request.tokens = prompt(row + 3 + row % 2)[row..].to_vec();
            run.submit_request(request);
        }
        (0..3).for_each(|_| run.step());
        assert_eq!(run.scheduler.load().running, sequences);
        mlxcel_dispatches::count(|| run.step()).dispatches.len()
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn on_our_kernels_an_answer_has_the_same_bits_beside_other_adapters() {
    for precision in [Precision::Auto, Precision::Bf16] {
        for_every_adapter(precision, KernelChoice::Auto, |case, adapted| {
            for (row, [alone, together]) in adapted.alone_and_together().iter().enumerate() {
                assert_eq!(alone, together, "{case}, sequence {row}");
            }
        });
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn scoring_a_rollout_as_a_prompt_gives_its_own_bits() {
    for_every_adapter(Precision::Auto, KernelChoice::Auto, |case, adapted| {
        let mut run = adapted.run(ROOMY);
        let drawn = run.answer(adapted.request(1, 20));
        let (tokens, logprobs) = (drawn.tokens.clone(), drawn.logprobs.clone());
        let mut scoring = adapted.request(1, 20);
        scoring.tokens.extend(tokens);
        scoring.options.max_tokens = Some(0);
        scoring.options.prompt_logprobs = true;
        assert_eq!(run.answer(scoring).logprobs[19..], logprobs, "{case}");
    });
}

#[test]
fn with_mlx_operations_an_answer_is_the_same_beside_other_adapters() {
    for_every_adapter(Precision::F32, KernelChoice::Mlx, |case, adapted| {
        for [alone, together] in adapted.alone_and_together() {
            let is_close = alone.iter().zip(&together).all(|(a, b)| (a - b).abs() < 2e-4);
            assert!(is_close && together.len() == 6, "{case}: {together:?} is not {alone:?}");
        }
    });
}

#[cfg(target_os = "linux")]
#[test]
fn on_metals_branch_launches_grow_with_the_adapters_and_not_with_the_sequences() {
    for_every_adapter(Precision::F32, KernelChoice::Mlx, |case, adapted| {
        let added = |sequences, policies: &[usize]| {
            adapted.dispatches(sequences, policies) - adapted.dispatches(sequences, &[0])
        };
        let (one, three) = (added(4, &[0, 1]), added(4, &[0, 1, 2, 3]));
        assert!(one > 0 && three <= 3 * one, "{case}: {one} for one adapter, {three} for three");
        assert_eq!(added(8, &[0, 1, 2, 3]), three, "{case}");
        // Products with sorted rows of experts take a few other operations, however many the rows.
        assert_eq!(added(48, &[0, 1, 2, 3]), added(32, &[0, 1, 2, 3]), "{case}");
    });
}

#[cfg(target_os = "linux")]
#[test]
fn adapters_that_are_not_in_use_cost_no_dispatch() {
    for kernels in BOTH_KERNELS {
        for_every_adapter(Precision::F32, kernels, |case, adapted| {
            let with_adapters = adapted.dispatches(2, &[0]);
            adapted.policies.iter().flatten().for_each(|&digest| adapted.adapters.remove(digest));
            assert_eq!(with_adapters, adapted.dispatches(2, &[0]), "{case}");
            assert_eq!(with_adapters, adapted.dispatches(2, &[1]), "{case}: it was not removed");
        });
    }
}

#[test]
fn after_a_reset_a_running_sequence_goes_on_and_serves_nobody() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let request = |count| Request::new(&prompt(40), &seeded(count, 0));
    let expected = Run::new(model.as_ref(), ROOMY).answer(request(20)).tokens.clone();
    for waits_for_its_end in [false, true] {
        let mut run = Run::new(model.as_ref(), ROOMY);
        let running = run.submit_request(request(20));
        (0..3).for_each(|_| run.step());
        run.scheduler.forget_prefixes(None);
        if waits_for_its_end {
            run.finish(running);
            assert_eq!(run.scheduler.load().prefix_cache_bytes, 0);
        }
        assert_eq!(run.answer(request(1)).reused, 0);
        assert_eq!(run.finish(running).tokens, expected);
    }
}

/// The fixtures are narrower than one task of our kernel, and their ranks fewer than it reads at once.
#[test]
fn our_kernel_agrees_with_mlx_on_wide_layers_and_high_ranks() {
    const HIDDEN: i32 = 1100;
    const RANK: i32 = 19;
    let mut rng = fastrand::Rng::with_seed(0);
    let mut noise = |shape: [i32; 2]| {
        Array::from_iter((0..shape[0] * shape[1]).map(|_| 0.2 * (rng.f32() - 0.5)), &shape)
    };
    let folder = edited("llama", |config| config["intermediate_size"] = HIDDEN.into());
    let mut factors = Vec::new();
    edit_tensors(folder.path(), |tensors| {
        for layer in 0..2 {
            for (name, shape) in
                [("gate", [HIDDEN, 64]), ("up", [HIDDEN, 64]), ("down", [64, HIDDEN])]
            {
                let module = format!("model.layers.{layer}.mlp.{name}_proj");
                tensors.insert(format!("{module}.weight"), noise(shape));
                factors.push((format!("{module}.lora_A.weight"), noise([RANK, shape[1]])));
                factors.push((format!("{module}.lora_B.weight"), noise([shape[0], RANK])));
            }
        }
    });
    let adapter = TempDir::new().unwrap();
    Array::save_safetensors(factors, None, adapter.path().join("adapter_model.safetensors"))
        .unwrap();
    let settings = serde_json::json!({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK});
    fs::write(adapter.path().join("adapter_config.json"), settings.to_string()).unwrap();

    let config = Config::read(folder.path().join("config.json")).unwrap();
    let [ours, of_mlx] = BOTH_KERNELS.map(|kernels| {
        let adapters = Adapters::default();
        let weights = Weights::open(folder.path(), &config, Precision::F32, kernels).unwrap();
        let model = mlxcel_models::load(&config, &weights.with_adapters(&adapters)).unwrap();
        let digest = adapters.install(adapters.origins().fit(adapter.path()).unwrap()).unwrap();
        let mut cache = Cache::new();
        let batch = Batch::single(&cache, DEFAULT, &token_row(&prompt(11)), 0..11, Some(digest));
        forward(model.as_ref(), &batch.unwrap(), &mut cache).unwrap().logits().unwrap()
    });
    assert_close("a wide adapter", &ours, &of_mlx);
    let base = full_logits(load(folder.path(), KernelChoice::Auto).as_ref(), &prompt(11));
    assert!(difference(&ours, &base) > 0.1);
}

#[test]
fn a_sequence_cannot_go_on_with_another_adapter() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    // One row takes an entry point, and two do not.
    for wanted in [1..2, 0..2] {
        let (ids, mut cache) = (token_row(&prompt(2)), Cache::new());
        let mut pass = |adapter| {
            let batch = Batch::single(&cache, DEFAULT, &ids, wanted.clone(), adapter).unwrap();
            forward(model.as_ref(), &batch, &mut cache).map(drop)
        };
        pass(Some([1; 32])).unwrap();
        assert!(pass(None).unwrap_err().to_string().contains("another adapter"));
        pass(Some([1; 32])).unwrap();
    }
}
