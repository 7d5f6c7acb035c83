//! The CPU kernels against MLX's operations, at shapes that reach every tail and branch.

mod definitions;
mod kv_cache;
mod matmul;
mod sampling;

use mlx_rs::{Array, Dtype, ops};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::cpu::{self, CpuKernels};
use super::{
    Activation, AttentionOptions, Delta, DeltaLayer, HeadsSpec, Kernels, MlxKernels, Positions,
    Rotation, Scan, Visible,
};
use crate::Result;
use crate::backend::ops::{join, narrow, softplus, split, split_heads};
use crate::backend::{Format, Matrix, Mode, Packing};

/// Values from −1 to 1 that depend only on the shape and the seed.
fn random(shape: &[i32], seed: u64) -> Array {
    let mut rng = fastrand::Rng::with_seed(seed);
    Array::from_iter((0..shape.iter().product()).map(|_| 2.0 * rng.f32() - 1.0), shape)
}

/// Like [`random`], as a view with gaps between its rows.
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
    let want = operation(&MlxKernels::DEFAULT).unwrap();
    for cpu in each_cpu(false) {
        assert_close((&case, cpu.name()), &operation(&cpu).unwrap(), &want);
    }
}

fn each_cpu(may_round: bool) -> Vec<CpuKernels> {
    let cpus = mlxcel_cpu::Cpu::all();
    assert!(!cpus.is_empty(), "these tests need AVX2");
    let rounding = cpu::detect(may_round).unwrap().rounding;
    cpus.into_iter().map(|cpu| CpuKernels { cpu, rounding }).collect()
}

fn quantised(weights: &Array, bits: i32, group: i32) -> Matrix {
    let (values, scales, biases) = ops::quantize(weights, group, bits).unwrap();
    Matrix {
        values,
        packing: Some(Packing {
            row_scales: None,
            hadamard: None,
            scales,
            biases: Some(biases),
            format: Format { mode: Mode::Affine, bits, group },
        }),
    }
}

fn attend(
    kernels: &dyn Kernels,
    [queries, keys, values]: [&Array; 3],
    options: &AttentionOptions,
    visible: &[std::ops::Range<i32>],
) -> Result<Array> {
    let seen = [keys, values].map(|x| Matrix::dense(x.clone()));
    kernels.attention(queries, &seen, options, Visible::Ranges(visible, 100))
}

#[test]
fn attention() {
    for (heads, key_heads, length, keys, width, value_width) in [
        (4, 2, 1, 1, 8, 8),
        (9, 3, 1, 300, 64, 64),
        (2, 2, 131, 140, 10, 23),
        (6, 1, 40, 290, 40, 32),
        (3, 1, 5, 9, 300, 260),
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
            for sinks in [None, Some(random(&[heads], 4))] {
                let options =
                    AttentionOptions { soft_cap: cap, sinks, ..AttentionOptions::scaled(0.7) };
                assert_agree((heads, length, window, cap, options.sinks.is_some()), |kernels| {
                    attend(kernels, qkv.each_ref(), &options, &visible)
                });
            }
        }
    }
}

#[test]
fn attention_with_a_bias_by_distance() {
    for length in [1, 5, 300] {
        let queries = random(&[2, 4, length, 16], 1);
        let kv = [2, 3].map(|seed| Matrix::dense(random(&[2, 2, length, 16], seed)));
        let distance_bias = Some(random(&[4, 2 * 299 + 1], 4));
        let options = AttentionOptions { distance_bias, ..AttentionOptions::scaled(0.3) };
        for reach in [2, length] {
            let ranges =
                Vec::from_iter((0..length).map(|at| (at - reach).max(0)..length.min(at + reach)));
            assert_agree(length, |kernels| {
                kernels.attention(&queries, &kv, &options, Visible::Ranges(&ranges, 0))
            });
        }
    }
}

#[test]
fn hadamard_rotations() {
    for (width, block) in [(32, 32), (192, 64), (8192, 4096)] {
        let signs = ops::sign(random(&[width], 2)).unwrap();
        let (x, hadamard) = (gapped(&[2, 3, width], 1), crate::backend::Hadamard { signs, block });
        assert_agree(block, |kernels| kernels.hadamard(&x, &hadamard));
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
        for activation in [
            Activation::Silu,
            Activation::Gelu,
            Activation::GeluTanh,
            Activation::QuickGelu,
            Activation::Relu,
            Activation::SquaredRelu,
            Activation::Sigmoid,
            Activation::Tanh,
            Activation::ClampedSwiglu { alpha: 1.3, limit: 0.5 },
            Activation::CappedSilu(0.3),
        ] {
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
        for (batch, stride) in [(2, 1), (1, -3)] {
            let positions = Positions::new((0..length).map(|row| 17 + stride * row).collect());
            assert_agree((interleaved, width, stride), |kernels| {
                kernels.rope(&gapped(&[batch, 3, length, width], 1), &rotation, &positions)
            });
        }
    }
}

#[test]
fn heads_that_are_cut_and_rotated_at_once() {
    for (interleaved, width, batch, length) in
        [(false, 6, 1, 1), (true, 8, 2, 5), (false, 11, 2, 3)]
    {
        let rotation = Rotation::new(vec![1.0, 0.25, 0.125], interleaved);
        let positions = Positions::new((17..17 + length).collect());
        let x = gapped(&[batch, length, 10 * width], 1);
        let [queries, keys, values] = split(&split_heads(&x, 10).unwrap(), 1, [6, 2, 2]).unwrap();
        let rotate = |x| MlxKernels::DEFAULT.rope(x, &rotation, &positions).unwrap();
        let want = [rotate(&queries), rotate(&keys), values];
        for cpu in each_cpu(false) {
            let got = cpu
                .rotated_heads(
                    &x,
                    HeadsSpec { counts: [6, 2], norms: [None; 3], kv_dtype: Dtype::Float32 },
                    &rotation,
                    &positions,
                )
                .unwrap()
                .unwrap();
            got.iter().zip(&want).for_each(|(got, want)| assert_close(width, got, want));
        }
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

/// Two sequences, with two heads of keys and `heads` of values.
fn delta_operands(length: i32, heads: i32, [width, size]: [i32; 2]) -> (Delta, Array) {
    let keys = random(&[2, length, 2, size], 2);
    let lengths = keys.square().unwrap().sum_axis(-1, true).unwrap().sqrt().unwrap();
    let rates = |seed| random(&[2, length, heads], seed).abs().unwrap();
    let log_decay = rates(4).multiply(Array::from_f32(-0.2)).unwrap();
    let delta = Delta {
        queries: gapped(&[2, length, 2, size], 1),
        keys: keys.divide(lengths).unwrap(),
        values: gapped(&[2, length, heads, width], 3),
        decay: log_decay.exp().unwrap(),
        log_decay,
        beta: rates(5),
    };
    (delta, random(&[2, heads, width, size], 6))
}

/// Without Metal, MLX's fused operation is the plain recurrence.
#[track_caller]
fn assert_follows_the_recurrence(case: impl std::fmt::Debug, delta: &Delta, state: &Array) {
    for (output, want) in super::mlx::delta::fused(delta, state).unwrap().iter().enumerate() {
        assert_close((&case, output), &super::gated_delta(delta, state).unwrap()[output], want);
    }
}

#[test]
fn the_delta_rule_agrees_with_mlx_at_every_length() {
    for length in [1, 2, 5, 64, 65, 200] {
        for (heads, widths) in [(2, [5, 9]), (6, [40, 35]), (4, [128, 128])] {
            let (delta, state) = delta_operands(length, heads, widths);
            assert_follows_the_recurrence((length, heads), &delta, &state);
        }
    }
}

#[test]
fn so_does_the_delta_rule_with_a_decay_for_each_feature_however_sudden() {
    for (length, rate) in [(1, -0.2), (2, -0.2), (5, -300.0), (65, -5.0), (200, -0.05)] {
        let (delta, state) = delta_operands(length, 2, [5, 9]);
        let log_decay =
            random(&[2, length, 2, 9], 7).abs().unwrap().multiply(Array::from_f32(rate)).unwrap();
        let delta = Delta { decay: log_decay.exp().unwrap(), log_decay, ..delta };
        assert_follows_the_recurrence(length, &delta, &state);
    }
}

#[test]
fn a_fused_delta_layer_agrees_with_its_separate_operations() {
    for (length, heads, [width, size], count, decays, decay_bound) in [
        (1, 2, [5, 9], 2, 2, None),
        (17, 6, [40, 35], 5, 6, None),
        (70, 4, [128, 128], 4, 4, None),
        (1, 2, [5, 9], 2, 2 * 9, None),
        (37, 2, [40, 35], 4, 2 * 35, Some(-2.0)),
    ] {
        let channels = 4 * size + heads * width;
        let inputs = [channels, heads, decays].map(|last| gapped(&[2, length, last], last as u64));
        let inputs = [inputs[0].clone(), inputs[1].clone(), inputs[2].negative().unwrap()];
        let state = [random(&[2, count - 1, channels], 1), random(&[2, heads, width, size], 2)];
        let taps = random(&[channels, count, 1], 3);
        let rates = random(&[decays], 4).abs().unwrap().negative().unwrap();
        let (dt_bias, weight) = (random(&[decays], 5), random(&[width], 6));

        let separately = || -> Result<[Array; 3]> {
            let padded = join(&[state[0].clone(), inputs[0].clone()], 1)?;
            let mixed = MlxKernels::DEFAULT.activate(
                Activation::Silu,
                &MlxKernels::DEFAULT.depthwise_conv(&padded, &taps)?,
                None,
            )?;
            let [queries, keys, values] = split(&mixed, 2, [2 * size, 2 * size, heads * width])?;
            let unit = |x: Array| {
                let x = x.reshape(&[2, length, 2, size])?;
                x.multiply(x.square()?.sum_axis(-1, true)?.add(Array::from_f32(0.01))?.rsqrt()?)
            };
            let logits = inputs[2].add(&dt_bias)?;
            let mut log_decay = match decay_bound {
                Some(bound) => ops::sigmoid(logits.multiply(rates.negative()?)?)?
                    .multiply(Array::from_f32(bound))?,
                None => softplus(&logits)?.multiply(&rates)?,
            };
            if decays > heads {
                log_decay = log_decay.reshape(&[2, length, heads, size])?;
            }
            let delta = Delta {
                queries: unit(queries)?,
                keys: unit(keys)?,
                values: values.reshape(&[2, length, heads, width])?,
                decay: log_decay.exp()?,
                log_decay,
                beta: ops::sigmoid(&inputs[1])?,
            };
            let [y, memory] = super::mlx::delta::fused(&delta, &state[1])?;
            let y = MlxKernels::DEFAULT.rms_norm(&y, Some(&weight), 0.1)?.flatten(2, 3)?;
            Ok([y, narrow(&padded, 1, length..length + count - 1)?, memory])
        };
        let want = separately().unwrap();
        for cpu in each_cpu(false) {
            let layer = DeltaLayer {
                taps: &taps,
                activation: Activation::Silu,
                length_epsilon: 0.01,
                rates: &rates,
                dt_bias: &dt_bias,
                decay_bound,
                norm: (&weight, 0.1),
            };
            let got = cpu.fused_delta(layer, &inputs, &state).unwrap().unwrap();
            for output in 0..3 {
                assert_close((length, output), &got[output], &want[output]);
            }
        }
    }
}

#[test]
fn the_delta_rule_survives_one_key_repeated_and_sudden_forgetting() {
    let (delta, state) = delta_operands(130, 2, [8, 16]);
    let keys = ops::broadcast_to(narrow(&delta.keys, 1, 0..1).unwrap(), delta.keys.shape());
    let constant = |value| ops::broadcast_to(Array::from_f32(value), &[2, 130, 2]).unwrap();
    let mut delta = Delta { keys: keys.unwrap(), beta: constant(1.0), ..delta };
    for log_decay in [0.0f32, -200.0] {
        (delta.log_decay, delta.decay) = (constant(log_decay), constant(log_decay.exp()));
        assert_follows_the_recurrence(log_decay, &delta, &state);
    }
}

#[test]
fn the_delta_rule_adds_no_node_for_each_token() {
    let [short, long] = [70, 128].map(|length| {
        let (delta, state) = delta_operands(length, 4, [8, 8]);
        let [y, state] = super::gated_delta(&delta, &state).unwrap();
        crate::backend::ffi::pending_operations(&[&y, &state]).len()
    });
    assert!(long <= short, "{short} and {long}");
}

#[test]
fn mismatched_operands_are_an_error_before_any_kernel_runs() {
    let cpu = cpu::detect(false).unwrap();
    let matrix = cpu.arrange(Matrix::dense(random(&[3, 4], 2))).unwrap();
    assert!(matrix.multiply(&random(&[1, 5], 1), None).is_err());
    assert!(cpu.rms_norm(&random(&[1, 5], 1), Some(&random(&[4], 2)), 1e-5).is_err());
}

#[test]
fn argmax_takes_the_first_of_equals() {
    let mut values = vec![f32::NEG_INFINITY; 3 * 1500];
    for at in [700, 1400, 1500 + 1499] {
        values[at] = -3.0;
    }
    let indices =
        cpu::detect(false).unwrap().argmax(&Array::from_slice(&values, &[3, 1500])).unwrap();
    assert_eq!(indices.to_vec_exact::<u32>().unwrap(), [700, 1499, 0]);
}

/// `random`, stored densely, with gaps, or transposed.
fn laid_out(shape: &[i32], layout: usize, seed: u64) -> Array {
    let mut swapped = shape.to_vec();
    swapped.swap(shape.len() - 1, shape.len() - 2);
    match layout {
        0 => random(shape, seed),
        1 => gapped(shape, seed),
        _ => random(&swapped, seed).swap_axes(-1, -2).unwrap(),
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
    fn attention_at_any_shape(
        key_heads in 1..3,
        sharing in 1..4,
        length in prop_oneof![1..3, 3..40_i32],
        before in 0..300_i32,
        width in 1..70,
        window in 1..400,
        layout in 0..3_usize,
    ) {
        let keys = before + length;
        let [k, v] = [2, 3].map(|seed| laid_out(&[1, key_heads, keys, width], layout, seed));
        let queries = laid_out(&[1, key_heads * sharing, length, width], 2 - layout, 1);
        let visible: Vec<_> = (before + 1..=keys)
            .map(|end: i32| 0.max(end - window)..i32::min(keys, end + end % 3))
            .collect();
        assert_agree("plain", |kernels| {
            attend(kernels, [&queries, &k, &v], &AttentionOptions::scaled(0.5), &visible)
        });
    }

    #[test]
    fn attention_to_a_quantised_cache(
        length in 1..24,
        before in 0..300,
        groups in 1..4,
        bits in select(vec![4, 8]),
        cap in select(vec![None, Some(3.0)]),
    ) {
        let (keys, queries) = (before + length, random(&[1, 4, length, 32 * groups], 1));
        let stored = |seed| {
            quantised(&random(&[1, 2, keys + 3, 32 * groups], seed), bits, 32)
                .rows(1..keys + 1)
                .unwrap()
        };
        let (seen, visible) =
            ([2, 3].map(stored), Vec::from_iter((before + 1..=keys).map(|end| 0..end)));
        let [k, v] = seen.each_ref().map(|matrix| matrix.to_floats(Dtype::Float32).unwrap());
        let options = AttentionOptions { soft_cap: cap, ..AttentionOptions::scaled(0.3) };
        let packed = |kernels: &dyn Kernels| {
            kernels.attention(&queries, &seen, &options, Visible::Ranges(&visible, 0))
        };
        assert_close(
            "unpacked",
            &packed(&MlxKernels::DEFAULT).unwrap(),
            &attend(&MlxKernels::DEFAULT, [&queries, &k, &v], &options, &visible).unwrap(),
        );
        assert_agree("packed", packed);
    }

    #[test]
    fn convolutions_at_any_shape(
        height in 1..9,
        width in 1..9,
        channels in 1..20,
        copies in 0..3,
        size in select(vec![1, 3, 7]),
        stride in 1..3,
        layout in 0..3_usize,
    ) {
        let weight = if copies == 0 {
            [5, size, size, channels]
        } else {
            [channels * copies, size, size, 1]
        };
        assert_agree("conv", |kernels| {
            kernels.conv2d(
                &laid_out(&[2, height, width, channels], layout, 1),
                &random(&weight, 2),
                stride,
            )
        });
    }
}
