//! Draws against their exact distributions.

use mlx_rs::{Array, ops};

use super::choose::{Chosen, choose};
use super::{Choice, Sampler, Sampling};
use crate::KernelChoice;

const BOTH_KERNELS: [KernelChoice; 2] = [KernelChoice::Auto, KernelChoice::Mlx];

fn chosen(logits: &[f32], choices: &[Choice], kernels: KernelChoice) -> Vec<u32> {
    let row = Array::from_slice(logits, &[1, logits.len() as i32]);
    let rows = ops::broadcast_to(row, &[choices.len() as i32, logits.len() as i32]).unwrap();
    let Chosen { tokens, .. } =
        choose(&rows.contiguous().unwrap(), choices, kernels.kernels()).unwrap();
    tokens.to_vec_exact().unwrap()
}

/// The choices for the first `count` places of an output.
fn choices(settings: &Sampling, count: usize) -> Vec<Choice> {
    let mut sampler = Sampler::new(settings, 0);
    let output = vec![0; count];
    (0..count).map(|place| sampler.choice(&output[..place], &[]).unwrap()).collect()
}

fn drawing(seed: Option<u64>) -> Sampling {
    Sampling { temperature: 1.0, seed, ..Sampling::default() }
}

/// Each count must be within four standard deviations of what its weight predicts.
#[track_caller]
fn assert_drawn_from(case: impl std::fmt::Debug, classes: &[u32], weights: &[f32]) {
    let draws = classes.len() as f32;
    for (class, weight) in (0..).zip(weights) {
        let share = weight / weights.iter().sum::<f32>();
        let count = classes.iter().filter(|&&drawn| drawn == class).count() as f32;
        let deviation = (draws * share * (1.0 - share)).sqrt();
        assert!(
            (count - draws * share).abs() <= 4.0 * deviation,
            "{case:?}: {count} of class {class}"
        );
    }
}

#[test]
fn flat_logits_on_a_worker_thread_vary_and_follow_the_seed() {
    let on_worker = |seed| {
        let work = move || chosen(&[0.0; 100], &choices(&drawing(seed), 20), KernelChoice::Auto);
        std::thread::spawn(work).join().unwrap()
    };
    let first = on_worker(Some(1));
    assert!(first.iter().any(|&token| token != first[0]));
    assert_eq!(first, on_worker(Some(1)));
    assert_ne!(first[1..], on_worker(Some(2))[..19]);
    assert_ne!(first, on_worker(Some(2)));
    assert_ne!(on_worker(None), on_worker(None));
}

#[test]
fn draws_follow_the_filtered_and_tempered_distribution_alone_and_in_any_company() {
    let logits = [0.15_f32, 0.5, 0.05, 0.3].map(f32::ln);
    let base = drawing(Some(7));
    let cases = [
        (base.clone(), [0.15, 0.5, 0.05, 0.3]),
        (Sampling::default(), [0.0, 1.0, 0.0, 0.0]),
        (Sampling { temperature: 0.5, ..base.clone() }, [0.0225, 0.25, 0.0025, 0.09]),
        (Sampling { temperature: 1e-30, ..base.clone() }, [0.0, 1.0, 0.0, 0.0]),
        (Sampling { top_k: 3, ..base.clone() }, [0.15, 0.5, 0.0, 0.3]),
        (Sampling { top_k: 9, ..base.clone() }, [0.15, 0.5, 0.05, 0.3]),
        (Sampling { top_p: 0.7, ..base.clone() }, [0.0, 0.5, 0.0, 0.3]),
        (Sampling { top_p: 0.0, ..base.clone() }, [0.0, 1.0, 0.0, 0.0]),
        (Sampling { min_p: 0.2, ..base.clone() }, [0.15, 0.5, 0.0, 0.3]),
        (Sampling { min_p: 0.2, top_k: 2, top_p: 0.99, ..base.clone() }, [0.0, 0.5, 0.0, 0.3]),
        (Sampling { logit_bias: vec![(2, 10_f32.ln())], ..base.clone() }, [0.15, 0.5, 0.5, 0.3]),
    ];
    for kernels in BOTH_KERNELS {
        let all: Vec<_> = cases.iter().flat_map(|(settings, _)| choices(settings, 2000)).collect();
        let together = chosen(&logits, &all, kernels);
        for ((settings, weights), tokens) in cases.iter().zip(together.chunks(2000)) {
            assert_drawn_from(settings, tokens, weights);
            assert_eq!(
                chosen(&logits, &choices(settings, 50), kernels),
                tokens[..50],
                "{settings:?}"
            );
        }
    }
}

#[test]
fn the_unlikely_tokens_of_a_large_vocabulary_get_their_share() {
    // One token holds 98.7%, and each of the others less than an `f32` can add to that.
    let mut logits = vec![(0.013_f32 / 262_143.0).ln(); 1 << 18];
    logits[0] = 0.987_f32.ln();
    for kernels in BOTH_KERNELS {
        let choices = choices(&drawing(Some(3)), 1600);
        let tokens = choices.chunks(100).flat_map(|choices| chosen(&logits, choices, kernels));
        let is_unlikely: Vec<u32> = tokens.map(|token| u32::from(token > 0)).collect();
        assert_drawn_from(kernels, &is_unlikely, &[0.987, 0.013]);
    }
}

#[test]
fn draws_are_exact_across_blocks_that_are_whole_partial_or_ruled_out() {
    let tokens = [3, 511, 1024, 1025, 1299];
    let weights = [0.1_f32, 0.3, 0.25, 0.15, 0.2];
    let mut logits = vec![f32::NEG_INFINITY; 1300];
    for (token, weight) in tokens.into_iter().zip(weights) {
        logits[token as usize] = weight.ln();
    }
    for kernels in BOTH_KERNELS {
        let drawn = chosen(&logits, &choices(&drawing(Some(5)), 4000), kernels);
        let class = |token| tokens.iter().position(|other| other == token).unwrap() as u32;
        assert_drawn_from(kernels, &Vec::from_iter(drawn.iter().map(class)), &weights);
    }
}

#[test]
fn penalties_count_the_tokens_that_they_should() {
    let greedy = |settings: Sampling, logits: [f32; 3]| {
        let mut sampler = Sampler::new(&settings, 1);
        let mut tokens = vec![0];
        while tokens.len() < 5 {
            // All but the first token of the output count as draft.
            let (known, draft) = tokens.split_at(tokens.len().min(2));
            let choice = sampler.choice(known, draft).unwrap();
            tokens.extend(chosen(&logits, &[choice], KernelChoice::Auto));
        }
        tokens.split_off(1)
    };
    let repetition = Sampling { repetition_penalty: 2.0, ..Sampling::default() };
    let presence = Sampling { presence_penalty: 1.2, ..Sampling::default() };
    let frequency = Sampling { frequency_penalty: 1.2, ..Sampling::default() };
    assert_eq!(greedy(repetition.clone(), [4.0, 3.0, 2.5]), [1, 2, 0, 0]);
    let recent = |size| Sampling { repetition_context_size: Some(size), ..repetition.clone() };
    assert_eq!(greedy(recent(0), [4.0, 3.0, 2.5]), [0, 0, 0, 0]);
    assert_eq!(greedy(recent(1), [4.0, 3.0, 2.5]), [1, 0, 1, 0]);
    assert_eq!(greedy(recent(2), [4.0, 3.0, 2.5]), [1, 2, 0, 1]);
    assert_eq!(greedy(repetition, [-2.0, -2.5, -3.0]), [1, 2, 0, 0]);
    assert_eq!(greedy(presence, [4.0, 3.0, 2.5]), [0, 1, 0, 0]);
    assert_eq!(greedy(frequency, [4.0, 3.0, 2.5]), [0, 1, 0, 2]);
}

#[test]
fn one_nan_anywhere_shows_in_its_own_row_only() {
    for (kernels, place) in
        BOTH_KERNELS.into_iter().flat_map(|kernels| [0, 300, 599].map(|place| (kernels, place)))
    {
        let mut logits = vec![1.0; 1200];
        logits[place] = f32::NAN;
        let logits = Array::from_slice(&logits, &[2, 600]);
        let Chosen { tokens, best, .. } =
            choose(&logits, &choices(&drawing(None), 2), kernels.kernels()).unwrap();
        let best: Vec<f32> = best.to_vec_exact().unwrap();
        assert!(best[0].is_nan() && best[1] == 1.0, "{kernels:?} {place}: {best:?}");
        assert!(tokens.to_vec_exact::<u32>().unwrap().iter().all(|&token| token < 600));
    }
}
