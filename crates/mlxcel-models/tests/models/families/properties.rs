//! One table of checkpoints, and what must hold for each with both kinds of kernels.

use mlx_rs::{Array, Dtype, ops};
use mlxcel_core::backend::ops::{narrow, token_row};
use mlxcel_core::generate::Generation;
use mlxcel_core::{Cache, Config, KernelChoice, Precision, Weights};

use crate::support::*;

#[test]
fn entry_points_equal_the_sliced_forward() {
    for_every_model(|case, model| {
        for entry_point in EntryPoint::ALL {
            for position in [20, 11] {
                entry_point.assert_matches_forward(case, model, position);
            }
        }
    });
}

#[test]
fn whole_chunked_and_token_by_token_runs_agree() {
    let tokens = prompt(45);
    for_every_model(|case, model| {
        let full = full_logits(model, &tokens);
        // The last plan is a prompt of 21 in chunks of 5, then 24 new tokens.
        for sizes in
            [vec![45], vec![1; 45], vec![17, 2, 26], [vec![5, 5, 5, 5], vec![1; 25]].concat()]
        {
            let mut cache = Cache::new();
            cache.expect_len(DEFAULT, tokens.len());
            for size in &sizes {
                let start = cache.len(DEFAULT);
                let logits = model.forward_last_logits(
                    &token_row(&tokens[start..start + size]),
                    &mut cache,
                    size - 1,
                );
                assert_close(
                    (case, &sizes, start),
                    &logits.unwrap(),
                    &row(&full, start + size - 1),
                );
            }
        }
    });
}

#[test]
fn rows_of_a_batch_equal_their_own_runs() {
    let tokens = prompt(24);
    for_every_model(|case, model| {
        let (ids, mut cache) = (Array::from_slice(&tokens, &[2, 12]), Cache::new());
        let interior =
            model.forward_last_logits(&narrow(&ids, 1, 0..11).unwrap(), &mut cache, 4).unwrap();
        let next =
            model.forward_last_logits(&narrow(&ids, 1, 11..12).unwrap(), &mut cache, 0).unwrap();
        for (index, part) in (0..).zip(tokens.chunks(12)) {
            for (logits, position) in [(&interior, 4), (&next, 11)] {
                assert_close(
                    (case, index, position),
                    &narrow(logits, 0, index..index + 1).unwrap(),
                    &row(&full_logits(model, part), position),
                );
            }
        }
    });
}

#[test]
fn the_head_receives_one_row_for_each_generated_token() {
    for_every_model(|case, model| {
        for step_size in [512, 5] {
            let (watched, mut options) = (Watched::new(model), up_to(3));
            options.prefill_step_size = Some(step_size);
            generate(&watched, &prompt(21), &options);
            assert_eq!(*watched.head_rows.borrow(), [1, 1, 1], "{case:?}");
        }
    });
}

#[test]
fn greedy_output_is_the_same_with_last_row_and_with_full_logits() {
    for_every_model(|case, model| {
        // This crosses the length at which the Phi-3 fixture changes its RoPE table.
        let mut tokens = prompt(29);
        for _ in 0..6 {
            let logits = row(&full_logits(model, &tokens), tokens.len() - 1);
            tokens.push(ops::indexing::argmax(logits, None).unwrap().try_item_exact().unwrap());
        }
        assert_eq!(generate(model, &tokens[..29], &up_to(6)), tokens[29..], "{case:?}");
    });
}

#[test]
fn a_used_cache_gives_the_answer_of_a_cold_one() {
    for_every_model(|case, model| {
        let first = prompt(30);
        for (kept, added) in [(30, 9), (30, 0), (20, 5), (3, 1), (0, 4)] {
            let mut cache = Cache::new();
            token_ids(&mut Generation::new(model, &mut cache, &first, &up_to(1)).unwrap());
            let second = [&first[..kept], &vec![99; added]].concat();
            let warm =
                token_ids(&mut Generation::new(model, &mut cache, &second, &up_to(4)).unwrap());
            assert_eq!(warm, generate(model, &second, &up_to(4)), "{case:?} {kept} {added}");
        }
    });
}

#[test]
fn half_precision_is_never_promoted() {
    let ids = token_row(&prompt(40));
    for name in table().into_iter().chain(DIFFUSION.map(String::from)) {
        for (precision, dtype) in
            [(Precision::Bf16, Dtype::Bfloat16), (Precision::F16, Dtype::Float16)]
        {
            for kernels in BOTH_KERNELS.into_iter().chain([KernelChoice::Compiled]) {
                let (model, mut cache) =
                    (try_load(&fixture(&name), precision, kernels).unwrap(), Cache::new());
                for ids in [&ids, &token_row(&[60])] {
                    let embeddings = model.embed(ids).unwrap();
                    let hidden = model
                        .hidden_states(
                            &embeddings,
                            &mut cache.step_with_ids(DEFAULT, ids, &embeddings, 0..1).unwrap(),
                        )
                        .unwrap();
                    let logits = model.head(&hidden).unwrap();
                    assert_eq!(
                        [embeddings.dtype(), hidden.dtype(), logits.dtype()],
                        [dtype; 3],
                        "{name} {kernels:?}"
                    );
                    assert!(
                        logits
                            .is_finite()
                            .unwrap()
                            .all(None)
                            .unwrap()
                            .try_item_exact::<bool>()
                            .unwrap(),
                        "{name} {kernels:?}"
                    );
                }
                // A scan's state, which follows its convolution's of rank 3, is f32 on purpose. So are
                // Inkling's convolutions.
                let is_ids = |array: &&Array| array.dtype() == Dtype::Uint32;
                let arrays = Vec::from_iter(cache.arrays(DEFAULT).filter(|array| !is_ids(array)));
                for (index, array) in arrays.iter().enumerate() {
                    let follows_convolution = index > 0 && arrays[index - 1].ndim() == 3;
                    let is_wide = match name.split(['_', '-']).next().unwrap() {
                        "inkling2" => array.ndim() == 3,
                        "lfm2" | "lfm3" => false,
                        "qwen4" => follows_convolution && array.ndim() == 4,
                        _ => follows_convolution,
                    };
                    assert_eq!(
                        array.dtype(),
                        if is_wide { Dtype::Float32 } else { dtype },
                        "{name} {kernels:?} {index}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_blueprint_measures_what_loading_takes() {
    for name in table().into_iter().chain(DIFFUSION.map(String::from)) {
        let config = Config::read(fixture(&name).join("config.json")).unwrap();
        let real =
            Weights::open(fixture(&name), &config, Precision::Auto, KernelChoice::Mlx).unwrap();
        let blueprint = Weights::blueprint(&config, Precision::Auto, KernelChoice::Mlx).unwrap();
        for weights in [&real, &blueprint] {
            mlxcel_models::load(&config, weights).unwrap();
        }
        assert_eq!(real.unused_tensors(), [""; 0], "{name}");
        assert_eq!(blueprint.parameters(), real.parameters(), "{name}");
        // A config does not always say that a router was left unquantised.
        assert!(
            blueprint.bytes().abs_diff(real.bytes()) * 50 < real.bytes(),
            "{name}: {} and {}",
            blueprint.bytes(),
            real.bytes()
        );
    }
}
