//! Branch-free arithmetic that the compiler vectorises once it is inlined into a kernel.

const LANES: usize = 16;

/// `eˣ` within two units in the last place; 0 below −87, and finite however large `x` is.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding this rounds to an integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let bounded = x.clamp(-87.0, 88.0);
    let rounded = bounded.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let power = rounded - ROUNDER;
    let rest = power.mul_add(-LN_2_LOW, power.mul_add(-LN_2_HIGH, bounded));
    let mut series: f32 = 1.0 / 5040.0;
    for coefficient in TAYLOR {
        series = series.mul_add(rest, coefficient);
    }
    let two_to_power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * two_to_power }
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    // The closed form cancels near zero, where a soft cap spends most of its time.
    let square = x * x;
    let series =
        square.mul_add(-17.0 / 315.0, 2.0 / 15.0).mul_add(square, -1.0 / 3.0).mul_add(square, 1.0);
    if square < 0.04 { x * series } else { 1.0 - 2.0 / (exp(2.0 * x) + 1.0) }
}

/// The normal distribution function, within 1e-7 (Abramowitz and Stegun, 7.1.26).
#[inline(always)]
pub(crate) fn normal_cdf(x: f32) -> f32 {
    let z = x.abs() * std::f32::consts::FRAC_1_SQRT_2;
    let t = 1.0 / z.mul_add(0.327_591_1, 1.0);
    let mut series: f32 = 1.061_405_4;
    for coefficient in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = series.mul_add(t, coefficient);
    }
    let tail = 0.5 * series * t * exp(-z * z);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// Folds `values` in independent lanes, then merges the lanes.
#[inline(always)]
fn reduce(
    values: &[f32],
    start: f32,
    term: impl Fn(f32) -> f32,
    merge: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (blocks, tail) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for block in blocks {
        for (lane, &value) in lanes.iter_mut().zip(block) {
            *lane = merge(*lane, term(value));
        }
    }
    // Seeing the merge, the compiler would split the loop above along the same lines.
    let mut lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = merge(lanes[lane], lanes[lane + half]);
        }
    }
    tail.iter().map(|&value| term(value)).fold(lanes[0], merge)
}

#[inline(always)]
pub(crate) fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, 0.0, term, |a, b| a + b)
}

#[inline(always)]
pub(crate) fn max(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, |value| value, |a, b| if a > b { a } else { b })
}

/// `ln Σ exp(x)`.
#[inline(always)]
pub(crate) fn log_sum_exp(values: &[f32]) -> f32 {
    // Finite even if every value is masked, and the sum is then 0.
    let (largest, mut total) = (max(values).max(f32::MIN), 0.0);
    // One running f32 sum would round away the unlikely tokens, which together matter.
    for block in values.chunks(256) {
        total += f64::from(sum_of(
            block,
            #[inline(always)]
            |x| exp(x - largest),
        ));
    }
    largest + total.ln() as f32
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_blocks, a_tail), (b_blocks, b_tail)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for lane in 0..LANES {
            lanes[lane] = a[lane].mul_add(b[lane], lanes[lane]);
        }
    }
    lanes.iter().sum::<f32>() + a_tail.iter().zip(b_tail).map(|(a, b)| a * b).sum::<f32>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_and_tanh_follow_the_standard_library() {
        for x in (-8600..8700).map(|hundredths| hundredths as f32 / 100.0) {
            assert!((exp(x) / x.exp() - 1.0).abs() < 3e-7, "exp({x})");
            assert!((tanh(x) - x.tanh()).abs() <= 1e-6 * x.tanh().abs(), "tanh({x})");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }
}
