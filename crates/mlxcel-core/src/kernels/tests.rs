//! The CPU kernels against MLX's operations, at shapes that reach every tail and branch.

use mlx_rs::{Array, Dtype, ops};

use super::stock::Stock;
use super::{Kernels, Rotation, Scan, cpu};
use crate::Result;
use crate::layers::Activation;
use crate::ops::{cast, narrow};
use crate::weights::{Format, Matrix, Mode, Packing};

/// Values from −1 to 1 that depend only on the shape and the seed.
fn random(shape: &[i32], seed: u64) -> Array {
    let mut rng = fastrand::Rng::with_seed(seed);
    Array::from_iter((0..shape.iter().product()).map(|_| 2.0 * rng.f32() - 1.0), shape)
}

/// The same kind of values, as a view with gaps between its rows.
fn gapped(shape: &[i32], seed: u64) -> Array {
    let (&width, leading) = shape.split_last().unwrap();
    narrow(&random(&[leading, &[width + 5]].concat(), seed), -1, 3..3 + width).unwrap()
}

#[track_caller]
fn assert_close(case: impl std::fmt::Debug, got: &Array, want: &Array) {
    assert_eq!((got.shape(), got.dtype()), (want.shape(), want.dtype()), "{case:?}");
    let largest = |x: &Array| x.abs().unwrap().max(None).unwrap().try_item_exact::<f32>().unwrap();
    let error = largest(&got.subtract(want).unwrap());
    assert!(error <= 2e-5 * largest(want).max(1.0), "{case:?}: off by {error}");
}

#[track_caller]
fn assert_agree(case: impl std::fmt::Debug, operation: impl Fn(&dyn Kernels) -> Result<Array>) {
    let cpu = cpu::detect().expect("these tests need AVX2");
    assert_close(case, &operation(cpu).unwrap(), &operation(&Stock).unwrap());
}

fn quantised(weights: &Array, bits: i32, group: i32) -> Matrix {
    let (values, scales, biases) = ops::quantize(weights, group, bits).unwrap();
    Matrix {
        values,
        packing: Some(Packing {
            scales,
            biases: Some(biases),
            format: Format { mode: Mode::Affine, bits, group },
        }),
    }
}

/// Compares with a plain product by the weights that `matrix` stands for.
fn assert_product(case: impl std::fmt::Debug, x: &Array, matrix: &Matrix) {
    let unpacked = matrix.to_floats(Dtype::Float32).unwrap().swap_axes(-1, -2).unwrap();
    assert_close(
        case,
        &cpu::detect().unwrap().linear(x, matrix).unwrap(),
        &x.matmul(unpacked).unwrap(),
    );
}

#[test]
fn dense_products() {
    for dtype in [Dtype::Float32, Dtype::Bfloat16, Dtype::Float16] {
        for (rows, inputs, outputs) in
            [(1, 1, 1), (1, 43, 70), (3, 300, 5), (4, 7, 17), (13, 523, 131), (40, 256, 64)]
        {
            let matrix = Matrix::dense(cast(&random(&[outputs, inputs], 1), dtype).unwrap());
            assert_product((dtype, rows, inputs, outputs), &gapped(&[1, rows, inputs], 2), &matrix);
        }
    }
}

#[test]
fn quantised_products() {
    for bits in [2, 3, 4, 5, 6, 8] {
        for (group, inputs) in [(32, 96), (32, 384), (64, 576), (64, 128), (128, 640)] {
            let matrix =
                quantised(&cast(&random(&[83, inputs], 1), Dtype::Bfloat16).unwrap(), bits, group);
            for rows in [1, 2, 3, 4, 11, 37] {
                assert_product((bits, group, inputs, rows), &random(&[rows, inputs], 2), &matrix);
            }
        }
    }
}

#[test]
fn stacked_products() {
    let stack = random(&[5, 70, 64], 1);
    for matrix in [Matrix::dense(stack.clone()), quantised(&stack, 4, 32)] {
        for length in [1, 7] {
            assert_product(length, &gapped(&[2, 5, length, 64], 2), &matrix);
        }
        let choices = Array::from_slice(&[4_u32, 0, 0, 0, 0, 0, 0, 2, 2, 4], &[10]);
        assert_agree("chosen", |kernels| {
            kernels.chosen_linear(&random(&[10, 1, 64], 3), &matrix, &choices, false)
        });
    }
}

#[test]
fn attention() {
    for (heads, key_heads, length, keys, width, value_width) in [
        (4, 2, 1, 1, 8, 8),
        (9, 3, 1, 300, 64, 64),
        (2, 2, 131, 140, 10, 23),
        (6, 1, 40, 290, 40, 32),
    ] {
        let queries = random(&[2, length, heads, width], 1).swap_axes(1, 2).unwrap();
        let qkv = [
            queries,
            gapped(&[2, key_heads, keys, width], 2),
            gapped(&[2, key_heads, keys, value_width], 3),
        ];
        for (window, cap) in [(keys, None), (5, None), (keys, Some(2.0)), (150, Some(2.0))] {
            let visible: Vec<_> =
                (keys - length + 1..=keys).map(|end| (end - window).max(0)..end).collect();
            assert_agree((heads, length, window, cap), |kernels| {
                kernels.attention(qkv.each_ref(), 0.7, cap, &visible)
            });
        }
    }
}

#[test]
fn norms_and_activations() {
    for width in [1, 13, 9000] {
        let (x, weight, bias) = (
            gapped(&[2, 3, width], 1).multiply(Array::from_f32(6.0)).unwrap(),
            random(&[width], 2),
            random(&[width], 3),
        );
        let transposed = random(&[2, width, 3], 4).swap_axes(1, 2).unwrap();
        assert_agree(width, |kernels| kernels.rms_norm(&x, Some(&weight), 1e-5));
        assert_agree(width, |kernels| kernels.rms_norm(&transposed, None, 1e-5));
        assert_agree(width, |kernels| kernels.layer_norm(&x, &weight, Some(&bias), 1e-5));
        assert_agree(width, |kernels| kernels.log_sum_exp(&x));
        for activation in
            [Activation::Silu, Activation::Gelu, Activation::GeluTanh, Activation::SquaredRelu]
        {
            assert_agree(activation, |kernels| kernels.activate(activation, &x, None));
            assert_agree(activation, |kernels| kernels.activate(activation, &x, Some(&transposed)));
        }
    }
}

#[test]
fn rope() {
    for (interleaved, width, length) in [(false, 6, 1), (true, 6, 5), (false, 11, 5), (true, 8, 1)]
    {
        let rotation = Rotation {
            frequencies: [1.0, 0.25, 0.125].into(),
            periods: Array::from_slice(&[1.0_f32, 4.0, 8.0], &[3]),
            interleaved,
        };
        assert_agree((interleaved, width), |kernels| {
            kernels.rope(&gapped(&[2, 3, length, width], 1), &rotation, 17)
        });
    }
}

#[test]
fn state_space_recurrences() {
    assert_agree("conv", |kernels| {
        kernels.depthwise_conv(&gapped(&[2, 9, 13], 1), &random(&[13, 4, 1], 2))
    });
    // Lengths past 256 cross a block of the scan that MLX runs.
    for length in [1, 2, 7, 257, 300] {
        for (heads, width, groups, rates) in [(70, 1, 1, 9), (6, 20, 2, 1)] {
            let scan = Scan {
                x: gapped(&[2, length, heads, width], 1),
                dt: random(&[2, length, heads], 2).abs().unwrap(),
                a: random(&[heads, rates], 3).abs().unwrap().negative().unwrap(),
                b: random(&[2, length, groups, 9], 4),
                c: random(&[2, length, groups, 9], 5),
            };
            let state = random(&[2, heads, width, 9], 6);
            for output in 0..2 {
                assert_agree((length, heads, output), |kernels| {
                    Ok(kernels.selective_scan(&scan, &state)?[output].clone())
                });
            }
        }
    }
}

#[test]
fn mismatched_operands_are_an_error_before_any_kernel_runs() {
    let cpu = cpu::detect().unwrap();
    assert!(cpu.linear(&random(&[1, 5], 1), &Matrix::dense(random(&[3, 4], 2))).is_err());
    assert!(cpu.rms_norm(&random(&[1, 5], 1), Some(&random(&[4], 2)), 1e-5).is_err());
}
