//! Matmuls in every format, against plain matmuls with the weights that MLX dequantises.

use crate::backend::Chosen;
use std::rc::Rc;

use mlx_rs::{Array, Dtype, ops};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::{assert_agree, assert_close, cpu, each_cpu, gapped, laid_out, quantised, random};
use crate::backend::ops::join;
use crate::backend::ops::{cast, narrow};
use crate::backend::{Format, Kernels, Matrix, Mode, Packing, Projection, ffi};

const FLOATS: [Dtype; 3] = [Dtype::Float32, Dtype::Bfloat16, Dtype::Float16];

fn in_format(weights: &Array, format: Format) -> Matrix {
    let mut parts = ffi::quantize(weights, format).unwrap().into_iter();
    let (values, scales) = (parts.next().unwrap(), parts.next().unwrap());
    let packing =
        Packing { scales, biases: parts.next(), row_scales: None, hadamard: None, format };
    Matrix { values, packing: Some(packing) }
}

/// Floats of each type, and then each way to quantise, with scales of each type among them.
fn each_format(shape: &[i32]) -> Vec<(String, Matrix)> {
    let weights = |dtype| cast(&random(shape, 1), dtype).unwrap();
    let dense = FLOATS.map(|dtype| (format!("{dtype:?}"), Matrix::dense(weights(dtype))));
    let fitting = Format::all().filter(|format| format.widths(shape[shape.len() - 1]).is_some());
    let packed = fitting.enumerate().map(|(index, format)| {
        (format.to_string(), in_format(&weights(FLOATS[(index + index / 6) % 3]), format))
    });
    dense.into_iter().chain(packed).collect()
}

fn on_each_cpu(matrix: &Matrix, may_round: bool) -> Vec<Rc<dyn Projection>> {
    each_cpu(may_round).iter().map(|cpu| cpu.arrange(matrix.clone()).unwrap()).collect()
}

fn plain_matmul(x: &Array, matrix: &Matrix) -> Array {
    x.matmul(matrix.to_floats(Dtype::Float32).unwrap().swap_axes(-1, -2).unwrap()).unwrap()
}

fn bits_of(x: &Array) -> Vec<u32> {
    x.to_vec_exact::<f32>().unwrap().into_iter().map(f32::to_bits).collect()
}

#[test]
fn every_format_multiplies_as_its_unpacked_weights_do() {
    for (inputs, outputs) in [(1, 1), (43, 70), (32, 5), (96, 33), (576, 83), (640, 131)] {
        for (format, matrix) in each_format(&[outputs, inputs]) {
            let projections = on_each_cpu(&matrix, false);
            for rows in [1, 2, 5, 9, 37] {
                let x = gapped(&[1, rows, inputs], 2);
                let want = plain_matmul(&x, &matrix);
                for projection in &projections {
                    let got = projection.multiply(&x, None).unwrap();
                    assert_close((&format, inputs, rows), &got, &want);
                }
            }
        }
    }
}

#[test]
fn activations_that_are_bytes_already_lose_nothing_by_rounding() {
    // Each run of 16 reaches 127, so whole numbers stay whole.
    let mut rng = fastrand::Rng::with_seed(2);
    let values = (0..13 * 640).map(|at| f32::from(if at % 16 == 3 { 127 } else { rng.i8(-127..) }));
    let all = Array::from_iter(values, &[13, 640]);
    for (format, matrix) in each_format(&[45, 640]) {
        for projection in on_each_cpu(&matrix, true) {
            for rows in [1, 2, 3, 4, 7, 9, 11, 13] {
                let x = narrow(&all, 0, 0..rows).unwrap();
                let got = projection.multiply(&x, None).unwrap();
                assert_close((&format, rows), &got, &plain_matmul(&x, &matrix));
            }
        }
    }
}

#[test]
fn a_row_has_the_same_bits_beside_any_others_and_on_any_processor() {
    let all = random(&[70, 1152], 2);
    for (format, matrix) in each_format(&[75, 1152]) {
        for may_round in [false, true] {
            let projections = on_each_cpu(&matrix, may_round);
            let want = bits_of(&projections[0].multiply(&all, None).unwrap());
            for projection in &projections {
                for rows in [1, 2, 3, 4, 5, 8, 9, 12, 13] {
                    let got = projection.multiply(&narrow(&all, 0, 7..7 + rows).unwrap(), None);
                    let want = &want[7 * 75..(7 + rows as usize) * 75];
                    assert!(bits_of(&got.unwrap()) == want, "{format}, {may_round}, {rows} rows");
                }
            }
        }
    }
}

#[test]
fn some_outputs_and_single_rows_can_be_read() {
    let x = random(&[3, 384], 2);
    let ids = Array::from_slice(&[0_u32, 39, 32, 11], &[2, 2]);
    for (format, matrix) in each_format(&[100, 384]) {
        let part = matrix.rows(30..70).unwrap();
        let rows = part.to_floats(Dtype::Float32).unwrap().take_axis(&ids, 0).unwrap();
        for projection in on_each_cpu(&matrix, false) {
            let view = projection.outputs(10..90).unwrap().outputs(20..60).unwrap();
            assert_close(&format, &view.multiply(&x, None).unwrap(), &plain_matmul(&x, &part));
            assert_close(&format, &view.rows(&ids, Dtype::Float32).unwrap(), &rows);
        }
    }
}

#[test]
fn stacks_multiply_by_head_and_by_choice() {
    let choices = Array::from_slice(&[4_u32, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, 2, 4], &[14]);
    let rows = random(&[14, 1, 64], 3);
    for (format, matrix) in each_format(&[5, 70, 64]) {
        let chosen = matrix.map(|array| Ok(array.take_axis(&choices, 0)?)).unwrap();
        for projection in on_each_cpu(&matrix, false) {
            for length in [1, 7] {
                let x = gapped(&[2, 5, length, 64], 2);
                let got = projection.multiply(&x, None).unwrap();
                assert_close((&format, length), &got, &plain_matmul(&x, &matrix));
            }
            let got = projection.multiply_chosen(&rows, Chosen::new(&choices, false)).unwrap();
            assert_close(&format, &got, &plain_matmul(&rows, &chosen));
        }
    }
}

#[test]
fn integer_matmuls_do_not_overflow_at_the_extremes() {
    let filled = |value: f32, shape: [i32; 2]| {
        Array::from_iter((0..shape[0] * shape[1]).map(|_| value), &shape)
    };
    for format in Format::all().filter(|format| format.mode != Mode::Mxfp8) {
        let [words, groups] = format.widths(128).unwrap();
        let is_affine = format.mode == Mode::Affine;
        // Every code is the least or the greatest, and every activation rounds to ±127.
        for word in if is_affine { [0, u32::MAX] } else { [0x7777_7777, u32::MAX] } {
            let mut matrix = in_format(&filled(1.0, [3, 128]), format);
            matrix.values =
                ops::broadcast_to(Array::from_slice(&[word], &[]), &[3, words]).unwrap();
            if let Some(packing) = matrix.packing.as_mut().filter(|_| is_affine) {
                packing.scales = filled(0.5, [3, groups]);
                packing.biases = Some(filled(-1.0, [3, groups]));
            }
            for projection in on_each_cpu(&matrix, true) {
                for (rows, value) in [(1, 2.0), (1, -2.0), (11, 2.0), (11, -2.0)] {
                    let x = filled(value, [rows, 128]);
                    let got = projection.multiply(&x, None).unwrap();
                    assert_close((format, word, rows, value), &got, &plain_matmul(&x, &matrix));
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 48,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn matmuls_at_any_shape(
        rows in prop_oneof![1..5, 5..90],
        inputs in 1..600,
        outputs in 1..300,
        layout in 0..3_usize,
    ) {
        let x = laid_out(&[rows, inputs], layout, 1);
        let matrix = Matrix::dense(laid_out(&[outputs, inputs], 2 - layout, 2));
        assert_agree("biased", |kernels| {
            kernels.arrange(matrix.clone())?.multiply(&x, Some(&random(&[outputs], 3)))
        });
    }

    #[test]
    fn integer_matmuls_stay_within_their_rounding(
        rows in prop_oneof![1..4, 4..30],
        format in select(Vec::from_iter(Format::all().filter(|format| format.mode != Mode::Mxfp8))),
        groups in 2..20_i32,
        outputs in 1..200,
        layout in 0..3_usize,
    ) {
        let group = format.group.max(32);
        let matrix = in_format(&random(&[outputs, group * groups], 1), format);
        // Each group is on a scale of its own.
        let sizes = Array::from_iter(
            (0..group * groups).map(|at| 3_f32.powi(at / group % 4)),
            &[group * groups],
        );
        let x = laid_out(&[rows, group * groups], layout, 2).multiply(sizes).unwrap();
        let want = plain_matmul(&x, &matrix);
        // An activation is off by at most 1/254 of its block's largest, evenly spread,
        // and a weight is below 1.
        let deviation = (0..groups)
            .map(|at| group as f32 * (3_f32.powi(at % 4) / 254.0).powi(2) / 9.0)
            .sum::<f32>()
            .sqrt();
        for projection in on_each_cpu(&matrix, true) {
            let errors = projection.multiply(&x, None).unwrap().subtract(&want).unwrap();
            let error: f32 = errors.abs().unwrap().max(None).unwrap().try_item_exact().unwrap();
            prop_assert!(error > 0.0 && error < 6.0 * deviation, "{error} against {deviation}");
        }
    }
}

#[test]
fn a_matrix_that_is_yet_to_be_joined_is_laid_out_from_its_parts() {
    let cpu = cpu::detect(false).unwrap();
    let x = random(&[3, 1, 128], 9);
    let choices = Array::from_slice(&[1_u32, 0, 1], &[3]);
    for (heights, axis) in [([64, 32], -2), ([40, 32], -2), ([32, 32], 0)] {
        let parts =
            heights.map(|height| quantised(&random(&[2, height, 128], height as u64), 4, 64));
        let joined = || Matrix::combine(&parts, |arrays| join(arrays, axis)).unwrap().unwrap();
        let (lazy, evaluated) = (joined(), joined());
        mlx_rs::transforms::eval(evaluated.arrays()).unwrap();
        let [got, want] = [lazy.clone(), evaluated].map(|matrix| {
            cpu.arrange(matrix).unwrap().multiply_chosen(&x, Chosen::new(&choices, false)).unwrap()
        });
        assert!(bits_of(&got) == bits_of(&want), "{heights:?}");
        let was_joined = crate::backend::ffi::is_ready(&lazy.values);
        assert_eq!(was_joined, heights != [64, 32], "{heights:?}");
    }
}
