//! The three entry points of `Llama3Model`.

use mlx_rs::Array;
use mlxcel_core::backend::ops::{narrow, token_row};
use mlxcel_core::generate::logits_at_position;
use mlxcel_core::{Cache, Config, LanguageModel, Precision, SequenceId, Weights};
use mlxcel_models::Llama3Model;

use crate::support::*;

fn models() -> impl Iterator<Item = Llama3Model> {
    BOTH_KERNELS.into_iter().map(|kernels| {
        let config = Config::read(fixture("llama/config.json")).unwrap();
        let weights = Weights::open(fixture("llama"), &config, Precision::F32, kernels).unwrap();
        Llama3Model::load(&config, &weights).unwrap()
    })
}

fn assert_last_and_interior(entry_point: EntryPoint) {
    for model in models() {
        for position in [20, 9, 0] {
            entry_point.assert_matches_forward("llama", &model, position);
        }
    }
}

#[test]
fn forward_last_logits_equals_the_sliced_forward() {
    assert_last_and_interior(EntryPoint::Plain);
}

#[test]
fn forward_last_logits_with_sequence_id_equals_the_sliced_forward() {
    assert_last_and_interior(EntryPoint::WithSequenceId);
}

#[test]
fn forward_last_logits_with_embeddings_and_sequence_id_equals_the_sliced_forward() {
    assert_last_and_interior(EntryPoint::WithEmbeddings);
}

#[test]
fn sequences_in_one_cache_do_not_disturb_each_other() {
    let tokens = prompt(20);
    for model in models() {
        let (mut cache, halves) = (Cache::new(), [&tokens[..10], &tokens[10..]]);
        for position in 0..10 {
            for (id, half) in (1..).map(SequenceId::new).zip(halves) {
                let ids = token_row(&half[position..=position]);
                let logits =
                    model.forward_last_logits_with_sequence_id(&ids, &mut cache, id, 0).unwrap();
                assert_close((id, position), &logits, &row(&full_logits(&model, half), position));
            }
        }
    }
}

#[test]
fn bad_arguments_are_errors_and_leave_the_cache_alone() {
    for model in models() {
        let mut cache = Cache::new();
        model.forward_last_logits(&token_row(&[60]), &mut cache, 0).unwrap();
        let cases = [
            (token_row(&[60, 61]), 2, "position 2 is out of range"),
            (token_row(&[60]), usize::MAX, "out of range"),
            (token_row(&[60, 320]), 0, "token id 320 is out of range"),
            (Array::from_slice(&[-1], &[1, 1]), 0, "token id -1 is out of range"),
            (Array::from_slice(&[60, 61], &[2]), 0, "[batch, length]"),
            (Array::from_slice(&[60, 61], &[2, 1]), 0, "the input has 2"),
        ];
        for (ids, position, expected) in cases {
            let error = model.forward_last_logits(&ids, &mut cache, position).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
            assert_eq!(cache.len(DEFAULT), 1);
        }
    }
}

#[test]
fn logits_at_position_takes_one_row_of_each_sequence() {
    let logits = Array::from_iter(0..12, &[2, 3, 2]);
    let middle = logits_at_position(&logits, 1).unwrap().contiguous().unwrap();
    assert_eq!(
        (middle.shape(), middle.to_vec_exact::<i32>().unwrap()),
        (&[2, 1, 2][..], vec![2, 3, 8, 9])
    );
    assert!(logits_at_position(&logits, 3).is_err());
    assert!(logits_at_position(&narrow(&logits, 0, 0..1).unwrap().squeeze().unwrap(), 0).is_err());
}
