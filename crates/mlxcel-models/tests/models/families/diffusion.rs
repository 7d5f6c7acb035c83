//! Masked diffusion, beyond what the recorded references cover.

use mlxcel_core::generate::{DiffusionOptions, Options};
use mlxcel_core::{ErrorKind, KernelChoice, LanguageModel, Precision};
use serde_json::json;

use crate::support::*;

const MASK: u32 = 5;

fn blocks_of_8(budget: usize, change: impl FnOnce(&mut DiffusionOptions)) -> Options {
    let mut options = up_to(budget);
    (options.mask_token, options.diffusion.block_length) = (Some(MASK), Some(8));
    change(&mut options.diffusion);
    options
}

/// The tokens, and the rows that the head got at each step.
fn watch(model: &dyn LanguageModel, options: &Options) -> (Vec<u32>, Vec<i32>) {
    let watched = Watched::new(model);
    (generate(&watched, &prompt(11), options), watched.head_rows.take())
}

#[test]
fn the_head_sees_only_the_block_and_a_short_last_block_takes_fewer_steps() {
    for name in DIFFUSION {
        let (tokens, rows) = watch(
            load(&fixture(name), KernelChoice::Auto).as_ref(),
            &blocks_of_8(10, |options| options.steps_per_block = Some(3)),
        );
        assert_eq!((tokens.len(), rows), (10, vec![8, 8, 8, 2, 2]), "{name}");
    }
}

#[test]
fn guidance_moves_the_logits_away_from_those_without_a_prompt() {
    for kernels in BOTH_KERNELS {
        let model = load(&fixture("llada"), kernels);
        let [prompted, masked] = [[prompt(11), vec![MASK; 8]].concat(), vec![MASK; 19]]
            .map(|canvas| full_logits(model.as_ref(), &canvas).to_vec_exact::<f32>().unwrap());
        let best = |position: usize| {
            let guided = |&id: &u32| {
                masked[position * 320 + id as usize]
                    + 3.0
                        * (prompted[position * 320 + id as usize]
                            - masked[position * 320 + id as usize])
            };
            (0..320)
                .filter(|&id| id != MASK)
                .max_by(|a, b| guided(a).total_cmp(&guided(b)))
                .unwrap()
        };
        let at_once = |guidance| {
            watch(
                model.as_ref(),
                &blocks_of_8(8, |options| {
                    (options.steps_per_block, options.guidance) = (Some(1), guidance)
                }),
            )
            .0
        };
        assert_eq!(at_once(2.0), Vec::from_iter((11..19).map(best)));
        assert_ne!(at_once(2.0), at_once(0.0));
    }
}

#[test]
fn a_threshold_spans_from_one_step_a_block_to_one_a_position() {
    let model = load(&fixture("illada"), KernelChoice::Auto);
    for (threshold, steps) in [(0.0, 1), (1.0, 8)] {
        assert_eq!(
            watch(model.as_ref(), &blocks_of_8(16, |options| options.threshold = Some(threshold))),
            watch(
                model.as_ref(),
                &blocks_of_8(16, |options| options.steps_per_block = Some(steps))
            )
        );
    }
}

#[test]
fn the_prefix_cache_is_exact_with_one_layer_and_only_then() {
    // A first layer's keys and values depend on nothing but their own tokens.
    for (layers, is_exact) in [(1, true), (2, false)] {
        let folder = edited("llada", |config| config["n_layers"] = layers.into());
        let model = load(folder.path(), KernelChoice::Auto);
        let [plain, cached] = [false, true].map(|on| {
            watch(
                model.as_ref(),
                &blocks_of_8(48, |options| (options.prefix_cache, options.guidance) = (on, 1.0)),
            )
            .0
        });
        assert_eq!(plain == cached, is_exact);
    }
}

#[test]
fn draws_follow_the_seed_and_never_give_the_mask() {
    let model = load(&fixture("llada"), KernelChoice::Auto);
    let draw = |seed| {
        let mut options = blocks_of_8(800, |options| {
            (options.block_length, options.steps_per_block) = (Some(800), Some(1))
        });
        (options.sampling.temperature, options.sampling.seed) = (100.0, Some(seed));
        watch(model.as_ref(), &options)
    };
    assert!(draw(1) == draw(1) && draw(1) != draw(2));
    assert!((1..5).all(|seed| draw(seed).1.len() == 1 && !draw(seed).0.contains(&MASK)));
}

#[test]
fn a_mixture_of_experts_that_calls_itself_llada_is_refused() {
    let folder = edited("llada", |config| config["architectures"] = json!(["LLaDAMoEModel"]));
    let error = try_load(folder.path(), Precision::F32, KernelChoice::Auto).err().unwrap();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("LLaDAMoEModel"),
        "{error}"
    );
}
