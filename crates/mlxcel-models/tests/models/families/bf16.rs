//! Every family's values in bf16, against transformers' and mlx-lm's in f32.
//!
//! How far rounding to 8 bits moves a score depends on the model, so each record holds the error
//! that its source makes in bf16. Ours may be twice that, which is one bit. Errors are compared at
//! their upper quartile, since rounding now and then sends a token to another expert.

use std::path::Path;

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::{Cache, Config, KernelChoice, LanguageModel, Precision};

use crate::support::*;

const ALLOWED_RATIO: f32 = 2.0;
/// Tokens before the first scored one. bf16 cannot count further, so positions must be kept wider.
const CONTEXT: usize = 256;
/// Scored tokens that are read in one pass. As many again are decoded one by one. A recurrent
/// layer carries one error through dozens of tokens, so fewer would make the quartile a matter of luck.
const CHUNK: usize = 128;

/// The logits of each position from `CONTEXT` on.
fn logits(model: &dyn LanguageModel, tokens: &[u32]) -> Vec<Array> {
    let scored = CONTEXT..CONTEXT + 2 * CHUNK;
    if model.layout().diffusion().is_some() {
        let all = full_logits(model, tokens);
        return scored.map(|position| row(&all, position)).collect();
    }
    let mut cache = Cache::new();
    model.forward_last_logits(&token_row(&tokens[..CONTEXT]), &mut cache, CONTEXT - 1).unwrap();
    let chunk = model.forward(&token_row(&tokens[CONTEXT..][..CHUNK]), &mut cache).unwrap();
    let mut rows: Vec<Array> = (0..CHUNK).map(|position| row(&chunk, position)).collect();
    for &token in &tokens[scored][CHUNK..] {
        let next = model.forward_last_logits(&token_row(&[token]), &mut cache, 0).unwrap();
        next.eval().unwrap();
        rows.push(next);
    }
    rows
}

fn logprob(logits: &Array, token: u32) -> f32 {
    let logits = logits.as_dtype(Dtype::Float32).unwrap().to_vec_exact::<f32>().unwrap();
    logits[token as usize] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln()
}

/// Our error over the source's own, in the chunk and in the decode steps.
fn error_ratios(
    name: &str,
    folder: &Path,
    precision: Precision,
    kernels: KernelChoice,
) -> [f32; 2] {
    let records = Config::read(fixture("../bf16.json")).unwrap();
    let tokens: Vec<u32> = records.get("tokens").unwrap();
    let record = records.section(name).unwrap();
    let expected: Vec<f32> = record.get("logprobs").unwrap();

    let model = try_load(folder, precision, kernels).unwrap();
    let rows = logits(model.as_ref(), &tokens);
    let mut errors: Vec<f32> = (0..2 * CHUNK)
        .map(|index| (logprob(&rows[index], tokens[CONTEXT + index + 1]) - expected[index]).abs())
        .collect();
    assert!(errors.iter().all(|error| error.is_finite()), "{name} {kernels:?}");

    let (chunk, steps) = errors.split_at_mut(CHUNK);
    [chunk, steps].map(|errors| {
        errors.sort_by(f32::total_cmp);
        errors[CHUNK * 3 / 4] / record.positive("rounding").unwrap()
    })
}

fn assert_within_one_bit(kernels: KernelChoice) {
    let mut failures = Vec::new();
    for name in table().into_iter().chain(DIFFUSION.map(String::from)) {
        let ratios = error_ratios(&name, &fixture(&name), Precision::Bf16, kernels);
        if ratios.iter().any(|&ratio| ratio > ALLOWED_RATIO) {
            failures.push((name, ratios));
        }
    }
    assert!(failures.is_empty(), "{failures:?}");
}

#[test]
fn with_the_default_kernels() {
    assert_within_one_bit(KernelChoice::Auto);
}

#[test]
fn with_mlx_operations() {
    assert_within_one_bit(KernelChoice::Mlx);
}

#[test]
fn with_mlx_operations_compiled_as_on_metal() {
    assert_within_one_bit(KernelChoice::Compiled);
}

/// `f16` has three more bits than `bf16`, so it may make an eighth of the error that is allowed above.
#[test]
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
fn the_cpu_kernels_cache_of_16_bits_costs_three_bits_less() {
    // Those also round their linear layers' inputs to 8 bits.
    let is_quantised = |name: &String| {
        let config = Config::read(fixture(name).join("config.json")).unwrap();
        config.keys().any(|key| key.starts_with("quantization"))
    };
    let mut failures = Vec::new();
    for name in table().into_iter().filter(|name| !is_quantised(name)) {
        let ratios = error_ratios(&name, &fixture(&name), Precision::Auto, KernelChoice::Auto);
        if ratios.iter().any(|&ratio| ratio > ALLOWED_RATIO / 8.0) {
            failures.push((name, ratios));
        }
    }
    assert!(failures.is_empty(), "{failures:?}");
}

#[test]
fn the_tolerance_notices_weights_that_lose_three_bits() {
    for name in mlxcel_models::model_types() {
        let coarse = edited(name, |_| {});
        edit_tensors(coarse.path(), |tensors| {
            for tensor in tensors.values_mut().filter(|tensor| tensor.dtype() == Dtype::Bfloat16) {
                let bits = tensor.view_dtype(Dtype::Uint16).unwrap().to_vec_exact::<u16>().unwrap();
                let rounded = bits.into_iter().map(|bits| (bits + 0b100) & !0b111);
                *tensor =
                    Array::from_iter(rounded, tensor.shape()).view_dtype(Dtype::Bfloat16).unwrap();
            }
        });
        let ratios = error_ratios(name, coarse.path(), Precision::Bf16, KernelChoice::Auto);
        assert!(ratios.iter().any(|&ratio| ratio > ALLOWED_RATIO), "{name}: {ratios:?}");
    }
}
