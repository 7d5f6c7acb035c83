//! On our kernels, a token's logits are the same bits in any pass.

use std::rc::Rc;

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::generate::{DraftSource, Options, Request};
use mlxcel_core::{Cache, Config, KernelChoice, LanguageModel, Precision, Weights};

use crate::support::run::{ROOMY, Run, with_draft};
use crate::support::*;

/// Past one block of attention's keys.
const LENGTH: usize = 300;

fn for_every_family(
    precision: Precision,
    cache_bits: Option<i32>,
    check: impl Fn(&str, Rc<dyn LanguageModel>),
) {
    for name in table() {
        let config = Config::read(fixture(&name).join("config.json")).unwrap();
        let weights = Weights::open(fixture(&name), &config, precision, KernelChoice::Auto);
        let model = mlxcel_models::load(&config, &weights.unwrap().with_cache_bits(cache_bits));
        check(&format!("{name}, {precision:?}"), model.unwrap().into());
    }
}

fn bits(logits: &Array) -> Vec<u32> {
    let values = logits.as_dtype(Dtype::Float32).unwrap().contiguous().unwrap();
    let values = values.to_vec_exact::<f32>().unwrap();
    values.into_iter().map(f32::to_bits).collect()
}

fn scored(max_tokens: usize, seed: u64) -> Options {
    let mut options = seeded(max_tokens, seed);
    options.logprobs = true;
    options
}

#[test]
fn a_prompt_gives_the_same_bits_in_any_chunks() {
    let tokens = prompt(LENGTH);
    let check = |name: &str, model: Rc<dyn LanguageModel>| {
        let whole = full_logits(model.as_ref(), &tokens);
        let mut cache = Cache::new();
        cache.expect_len(DEFAULT, LENGTH);
        let mut start = 0;
        for length in [1, 2, 70, 9, 1, 160, 5, 1, 30, 20, 1] {
            let ids = token_row(&tokens[start..start + length]);
            let last = model.forward_last_logits(&ids, &mut cache, length - 1).unwrap();
            start += length;
            assert!(bits(&last) == bits(&row(&whole, start - 1)), "{name}, {start}");
        }
    };
    for_every_family(Precision::Auto, None, check);
    for_every_family(Precision::F32, Some(8), check);
    for_every_family(Precision::Bf16, None, check);
}

#[test]
fn decoding_alone_in_a_batch_with_drafts_and_scoring_again_all_agree() {
    for_every_family(Precision::Auto, None, |name, model| {
        let request = |seed: u64| Request::new(&prompt(248 + seed as usize), &scored(12, seed));
        let mut run = Run::with(model.as_ref(), with_draft(model.clone(), ROOMY));
        let alone = run.answer(request(0));
        let (tokens, logprobs) = (alone.tokens.clone(), alone.logprobs.clone());
        assert_eq!(logprobs.len(), 12);

        // These start from the prefix cache too.
        let ids = [DraftSource::Off, DraftSource::Network, DraftSource::Text].map(|source| {
            run.submit_request(request(3));
            run.submit(&prompt(248), &drafting(source, 5, &scored(12, 0)))
        });
        for id in ids {
            assert_eq!(run.finish(id).logprobs, logprobs, "{name}");
        }

        let mut scoring = up_to(0);
        scoring.prompt_logprobs = true;
        let again = run.answer(Request::new(&[prompt(248), tokens].concat(), &scoring));
        assert_eq!(again.logprobs[247..], logprobs, "{name}");
    });
}
