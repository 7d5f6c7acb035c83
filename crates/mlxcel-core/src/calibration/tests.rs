//! The solver against its definitions, computed plainly in `f64`.

use mlx_rs::{Array, Dtype};

use super::allocation::{Claim, WIDTHS, allocate};
use super::factor::Factor;
use super::hessian::Hessian;
use super::rounding::round;
use super::samples::with_floats;
use crate::backend::ops::cast;
use crate::backend::{Format, Kernels, Matrix, Mode, Packing, ffi};
use crate::{KernelChoice, Precision};

/// Two panels and a half.
const INPUTS: usize = 320;
const ROWS: usize = 701;

fn both_kernels() -> [&'static dyn Kernels; 2] {
    [KernelChoice::Auto, KernelChoice::Mlx].map(KernelChoice::kernels)
}

fn noise(count: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| (0..4).map(|_| random.f32() - 0.5).sum()).collect()
}

/// Rows in which each input is much like the one before, and a few are far stronger than the rest.
fn correlated_inputs(inputs: usize) -> Vec<f32> {
    let mut values = noise(ROWS * inputs, 1);
    for row in values.chunks_mut(inputs) {
        (1..inputs).for_each(|input| row[input] = 0.95 * row[input - 1] + 0.3 * row[input]);
        row.iter_mut().step_by(97).for_each(|value| *value *= 5.0);
    }
    values
}

fn hessian_of(x: &[f32], group: i32, kernels: &dyn Kernels) -> Hessian {
    let inputs = x.len() / ROWS;
    let pieces = x
        .chunks(400 * inputs)
        .map(|piece| Array::from_slice(piece, &[(piece.len() / inputs) as i32, inputs as i32]));
    Hessian::new(&Vec::from_iter(pieces), group as usize, kernels).unwrap()
}

/// `Σ (x · errors)²` over the rows of both.
fn output_error(x: &[f32], errors: &[f32]) -> f64 {
    let inputs = x.len() / ROWS;
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    errors
        .chunks(inputs)
        .flat_map(|row| x.chunks(inputs).map(|input| dot(row, input).powi(2)))
        .sum()
}

fn floats(x: &Array) -> Vec<f32> {
    with_floats(x, <[f32]>::to_vec).unwrap()
}

/// The differences between `weights` and what MLX makes of their codes, scales and biases.
fn errors_of(weights: &Array, [values, scales, biases]: [Array; 3], format: Format) -> Vec<f32> {
    let rounded = Matrix { values, packing: Some(Packing::affine(scales, biases, format)) };
    floats(&weights.subtract(rounded.to_floats(Dtype::Float32).unwrap()).unwrap())
}

#[test]
fn the_factor_splits_a_rows_error_into_independent_squares() {
    let (x, errors) = (correlated_inputs(INPUTS), noise(INPUTS, 2));
    for kernels in both_kernels() {
        let hessian = hessian_of(&x, 64, kernels);
        let factor = Factor::new(&hessian, kernels).unwrap();
        let sorted = Vec::from_iter(factor.order.iter().map(|&input| errors[input]));
        let mut total = 0.0;
        for panel in &factor.panels {
            let (own, later) = (&sorted[panel.places.clone()], &sorted[panel.places.end..]);
            let carried = panel.from_later.as_ref().map_or(vec![0.0; own.len()], |weights| {
                floats(
                    &weights
                        .multiply(&Array::from_slice(later, &[1, later.len() as i32]), None)
                        .unwrap(),
                )
            });
            for (place, importance) in panel.square.importance.iter().enumerate() {
                let shares = panel.square.shares.iter().skip(place).step_by(own.len());
                let within: f32 = own.iter().zip(shares).map(|(error, share)| error * share).sum();
                total += f64::from(importance * (within + carried[place]).powi(2));
            }
        }
        let damped: f32 =
            sorted.iter().zip(hessian.damping()).map(|(error, by)| by * error * error).sum();
        let expected = output_error(&x, &errors) + f64::from(damped);
        assert!((total / expected - 1.0).abs() < 1e-3, "{total} is not {expected}");
    }
}

#[test]
fn every_affine_format_changes_the_outputs_far_less_than_plain_rounding() {
    for (index, format) in Format::all().filter(|format| format.mode == Mode::Affine).enumerate() {
        let inputs = INPUTS.next_multiple_of(format.group as usize);
        let x = correlated_inputs(inputs);
        let dtype = [Dtype::Float32, Dtype::Float16, Dtype::Bfloat16, Dtype::Bfloat16][index % 4];
        let weights =
            cast(&Array::from_slice(&noise(9 * inputs, 3), &[9, inputs as i32]), dtype).unwrap();
        let choice = [KernelChoice::Auto, KernelChoice::Mlx][index % 2];
        let hessian = hessian_of(&x, format.group, choice.kernels_for(Precision::Auto));
        let ours =
            round(&weights, &Factor::new(&hessian, choice.kernels()).unwrap(), format).unwrap();
        let plain: [Array; 3] = ffi::quantize(&weights, format).unwrap().try_into().unwrap();
        for (ours, plain) in ours.iter().zip(&plain) {
            assert_eq!((ours.shape(), ours.dtype()), (plain.shape(), plain.dtype()));
        }
        let [ours, plain] =
            [ours, plain].map(|parts| output_error(&x, &errors_of(&weights, parts, format)));
        assert!(ours < 0.3 * plain, "{format}: {ours} against {plain}");
    }
}

#[test]
fn constant_rows_and_dead_inputs_come_out_exact() {
    let mut x = correlated_inputs(INPUTS);
    x.chunks_mut(INPUTS).for_each(|row| row[..70].fill(0.0));
    let weights =
        Array::from_slice(&[[0.0_f32; INPUTS], [-0.75; INPUTS]].concat(), &[2, INPUTS as i32]);
    let (format, kernels) = (Format { mode: Mode::Affine, bits: 4, group: 64 }, both_kernels()[0]);
    let rounded =
        round(&weights, &Factor::new(&hessian_of(&x, 64, kernels), kernels).unwrap(), format)
            .unwrap();
    assert_eq!(errors_of(&weights, rounded, format), [0.0; 2 * INPUTS]);
}

#[test]
fn inputs_that_are_not_finite_are_an_error() {
    let piece = Array::from_slice(&[f32::INFINITY; 64], &[2, 32]);
    assert!(Hessian::new(&[piece], 32, both_kernels()[0]).is_err());
}

#[test]
fn claims_of_one_size_get_the_best_widths_that_the_bits_allow() {
    let claims = [0.001, 0.3, 0.02].map(|harm| Claim { weights: 10, harm });
    let harm = |widths: &[i32]| -> f64 {
        claims
            .iter()
            .zip(widths)
            .map(|(claim, width)| claim.harm / f64::from((1 << width) - 1).powi(2))
            .sum()
    };
    // Up to where the step from 6 bits to 8 would need two at once.
    for spare in 0..=7 {
        let widths = allocate(&claims, 10 * spare as u64 + 9);
        let all = WIDTHS
            .iter()
            .flat_map(|&a| WIDTHS.iter().flat_map(move |&b| WIDTHS.map(|c| [a, b, c])));
        let affordable = all.filter(|widths| widths.iter().sum::<i32>() <= 6 + spare);
        assert_eq!(widths, affordable.min_by(|a, b| harm(a).total_cmp(&harm(b))).unwrap());
    }
    assert_eq!(allocate(&claims, u64::MAX), [8; 3]);
}
