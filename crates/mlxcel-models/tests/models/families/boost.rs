//! The batched end-of-thinking boost, against its specification and a plain version.

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::device::pending_operations;
use mlxcel_core::generate::{EndThinkBoost, apply_end_think_logit_boost};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const MASK: u32 = 0;
const VOCABULARY: usize = 10;

/// Each entry that the boost changes, as (batch row, position, token, amount).
fn changes(
    rows: &[Vec<u32>],
    block: std::ops::Range<usize>,
    generated: std::ops::Range<usize>,
    boost: &EndThinkBoost,
) -> Vec<(usize, usize, usize, f32)> {
    let tokens = Array::from_slice(&rows.concat(), &[rows.len() as i32, rows[0].len() as i32]);
    let logits =
        mlx_rs::ops::zeros::<f32>(&[rows.len() as i32, block.len() as i32, VOCABULARY as i32])
            .unwrap();
    let boosted =
        apply_end_think_logit_boost(&logits, &tokens, MASK, block.start, generated, boost).unwrap();
    let values: Vec<f32> = boosted.to_vec_exact().unwrap();
    assert!(logits.to_vec_exact::<f32>().unwrap().iter().all(|&logit| logit == 0.0));
    let changed = values.into_iter().enumerate().filter(|&(_, amount)| amount != 0.0);
    changed
        .map(|(at, amount)| {
            (
                at / VOCABULARY / block.len(),
                block.start + at / VOCABULARY % block.len(),
                at % VOCABULARY,
                amount,
            )
        })
        .collect()
}

#[test]
fn the_specified_rows_get_the_specified_boosts() {
    let rows = [
        [1, 1, 0, 0, 0, 0],
        [7, 8, 0, 0, 0, 0],
        [1, 1, 7, 0, 0, 0],
        [1, 7, 8, 9, 0, 0],
        [1, 1, 4, 7, 8, 0],
        [1, 1, 0, 7, 8, 9],
    ];
    let boost = EndThinkBoost::new(vec![7, 8, 9], 100.0, 3.0).unwrap();
    assert_eq!(
        changes(&rows.map(Vec::from), 2..6, 2..10, &boost),
        [
            (0, 2, 7, 25.0 / 128.0),
            (1, 2, 7, 25.0 / 128.0),
            (2, 3, 8, 1.5625),
            (3, 4, 7, 675.0 / 128.0),
            (4, 5, 9, 12.5)
        ]
    );
}

#[test]
fn the_boost_keeps_the_type_waits_for_nothing_and_has_no_node_for_each_position() {
    let boost = EndThinkBoost::new(vec![7, 8, 9], 100.0, 3.0).unwrap();
    let nodes = [64, 4096].map(|length| {
        let tokens = mlx_rs::ops::zeros::<i32>(&[2, length]).unwrap().square().unwrap();
        let logits = mlx_rs::ops::zeros_dtype(&[2, 32, 10], Dtype::Bfloat16).unwrap();
        let boosted =
            apply_end_think_logit_boost(&logits, &tokens, MASK, 16, 8..length as usize, &boost)
                .unwrap();
        assert_eq!(boosted.dtype(), Dtype::Bfloat16);
        assert!(pending_operations(&[&tokens]).contains(&"Square".into()));
        pending_operations(&[&boosted]).len()
    });
    assert_eq!(nodes[0], nodes[1]);
}

#[test]
fn impossible_arguments_are_errors() {
    assert!(
        EndThinkBoost::new(vec![7], -1.0, 2.0).is_err()
            && EndThinkBoost::new(vec![7], 1.0, f64::NAN).is_err()
    );
    assert!(EndThinkBoost::new(vec![], 1.0, 2.0).is_err());
    let (logits, tokens) = (
        mlx_rs::ops::zeros::<f32>(&[1, 4, 10]).unwrap(),
        mlx_rs::ops::zeros::<u32>(&[1, 6]).unwrap(),
    );
    for (token, block_start, generated) in [(10, 2, 2..6), (7, 3, 2..6), (7, 1, 2..6), (7, 2, 2..2)]
    {
        let boost = EndThinkBoost::new(vec![token], 1.0, 2.0).unwrap();
        assert!(
            apply_end_think_logit_boost(&logits, &tokens, MASK, block_start, generated, &boost)
                .is_err()
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 600,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    // With so few distinct tokens, the sequence often lies in the prompt or across its end.
    #[test]
    fn it_equals_a_loop_over_positions(
        rows in prop::collection::vec(prop::collection::vec(0..4_u32, 14), 1..5),
        sequence in prop::collection::vec(1..3_u32, 1..5),
        (start, skipped, length, budget) in (0..6_usize, 0..5_usize, 1..6_usize, 1..12_usize),
    ) {
        let block = start + skipped..start + skipped + length;
        let plain = |(index, row): (usize, &Vec<u32>)| {
            let position = block.clone().find(|&position| row[position] == MASK)?;
            let matched = (0..sequence.len())
                .rfind(|&count| row[start..position].ends_with(&sequence[..count]))?;
            let amount = 50.0 * ((position - start + 1) as f64 / budget as f64).min(1.0).powf(1.5);
            let is_over = row[start..].windows(sequence.len()).any(|window| window == sequence);
            (!is_over).then_some((index, position, sequence[matched] as usize, amount as f32))
        };
        let boost = EndThinkBoost::new(sequence.clone(), 50.0, 1.5).unwrap();
        prop_assert_eq!(
            changes(&rows, block.clone(), start..start + budget, &boost),
            Vec::from_iter(rows.iter().enumerate().filter_map(plain))
        );
    }
}
