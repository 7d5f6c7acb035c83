//! Attention in MLX's own operations: fused where MLX offers that, and spelt out where not.

use std::ops::Range;

use mlx_rs::{Array, Dtype, ops};

use crate::Result;
use crate::backend::ffi::{self, Masking};
use crate::backend::ops::{cast, count_to, join, narrow, scalar, scale, soft_cap};
use crate::backend::{AttentionOptions, Matrix, Optimization, Packing, Visible};

/// The most queries that attend to a quantised KV cache directly. For more, dequantising the cache
/// takes less memory than their scores would.
const FEW_QUERIES: i32 = 16;
/// From this many rows on, Metal multiplies by quantised values in tiles, each of which walks all the
/// keys. For fewer, it splits the keys among its threads.
const TILED_ROWS: i32 = 4;

/// Returns `[B, H, L, Dv]`.
pub(super) fn run(
    queries: &Array,
    kv: &[Matrix; 2],
    options: &AttentionOptions,
    visible: Visible,
) -> Result<Array> {
    let [keys, values] = kv;
    if options.soft_cap.is_some() || (keys.packing.is_some() && queries.dim(2) <= FEW_QUERIES) {
        return unfused(queries, kv, options, visible);
    }
    let keys = keys.to_floats(queries.dtype())?;
    let values = values.to_floats(queries.dtype())?;
    let attend = |masking: Masking, force_fused: bool| {
        let AttentionOptions { scale, sinks, .. } = options;
        ffi::attention([queries, &keys, &values], *scale, masking, sinks.as_ref(), force_fused)
    };
    let key_count = keys.dim(2);
    if let Some(biases) = biases(options, visible, key_count)? {
        return attend(Masking { array: Some(&biases), ..Masking::default() }, false);
    }
    match by_rule(visible, key_count) {
        Some(masking) if gains_from_skipping(masking, queries, key_count) => {
            // MLX says whether it has a kernel only by failing.
            attend(masking, true).or_else(|_| attend(masking, false))
        }
        Some(masking) => attend(masking, false),
        None => {
            let array = mask(visible, key_count)?;
            attend(Masking { array: array.as_ref(), ..Masking::default() }, false)
        }
    }
}

/// What several queries see, if MLX has a rule for it. Its kernels skip the blocks of keys that a rule
/// hides, but score all those that an array hides.
fn by_rule(visible: Visible, key_count: i32) -> Option<Masking<'static>> {
    let Visible::Ranges(ranges @ [_, .., last], _) = visible else {
        return None;
    };
    let window = (last.start > 0).then_some(key_count - last.start);
    if window.is_some() && !Optimization::WindowSize.is_on() {
        return None;
    }
    let reach = window.unwrap_or(key_count);
    let follows = |is_causal: &bool| {
        ranges.iter().zip(key_count - ranges.len() as i32..).all(|(keys, own)| {
            let end = if *is_causal { own + 1 } else { key_count.min(own + reach) };
            own >= 0 && *keys == ((own + 1 - reach).max(0)..end)
        })
    };
    let is_causal = [true, false].into_iter().find(follows)?;
    Some(Masking { is_causal, window, array: None })
}

/// For wide heads MLX prefers the parts to its fused kernel, whatever the window. But the parts score
/// every key, so the kernel wins once it can skip half of them.
fn gains_from_skipping(masking: Masking, queries: &Array, key_count: i32) -> bool {
    let sides = if masking.is_causal { 1 } else { 2 };
    queries.dim(2) > FEW_QUERIES
        && queries.dtype() != Dtype::Float32
        && masking.window.is_some_and(|window| key_count / 2 >= sides * window)
}

/// True where a query sees a key, or `None` if that is everywhere.
fn mask(visible: Visible, key_count: i32) -> Result<Option<Array>> {
    let ranges = match visible {
        Visible::Mask(mask, _) => return Ok(Some(mask.clone())),
        Visible::Chosen(_) => unreachable!("chosen keys have become a mask by now"),
        Visible::Ranges(ranges, _) => ranges,
    };
    if ranges.iter().all(|keys| *keys == (0..key_count)) {
        return Ok(None);
    }
    let column = |bound: fn(&Range<i32>) -> i32| {
        Array::from_iter(ranges.iter().map(|keys| bound(keys) as u32), &[ranges.len() as i32, 1])
    };
    let keys = count_to(key_count);
    Ok(Some(keys.ge(column(|keys| keys.start))?.logical_and(keys.lt(column(|keys| keys.end))?)?))
}

/// What `options` add to the score of each query and key, or minus infinity where the key is hidden.
fn biases(options: &AttentionOptions, visible: Visible, key_count: i32) -> Result<Option<Array>> {
    let biases = match (&options.distance_bias, &options.age_bias) {
        (Some(table), _) => {
            let reach = table.dim(1) / 2;
            let of_first_key = Array::from_iter(
                (0..key_count).map(|query| (reach - query) as u32),
                &[key_count, 1],
            );
            table.take_axis(of_first_key.add(count_to(key_count))?, 1)?
        }
        (None, Some(table)) => {
            table.take_along_axis(ages(visible, key_count, table.dim(3) - 1)?, 3)?
        }
        (None, None) => return Ok(None),
    };
    Ok(Some(match mask(visible, key_count)? {
        Some(mask) => ops::select(mask, &biases, scalar(f32::NEG_INFINITY, &biases)?)?,
        None => biases,
    }))
}

/// `[B, 1, L, S]`: how many tokens each key lies before each query, but from 0 to `most`.
fn ages(visible: Visible, key_count: i32, most: i32) -> Result<Array> {
    let ages = match visible {
        Visible::Ranges([only], _) => {
            let ages = (0..key_count).map(|key| (only.end - 1 - key).clamp(0, most));
            return Ok(Array::from_iter(ages, &[1, 1, 1, key_count]));
        }
        Visible::Ranges(ranges, _) => {
            let own = Array::from_iter(
                ranges.iter().map(|keys| keys.end - 1),
                &[1, 1, ranges.len() as i32, 1],
            );
            ops::maximum(
                own.subtract(Array::from_iter(0..key_count, &[key_count]))?,
                Array::from_int(0),
            )?
        }
        Visible::Mask(_, Some(ages)) => ages.clone(),
        _ => unreachable!("no layer has both an indexer and a bias by age"),
    };
    Ok(ops::minimum(ages, Array::from_int(most))?)
}

/// MLX's fused attention has no soft cap, and takes no quantised KV cache.
fn unfused(
    queries: &Array,
    [keys, values]: &[Matrix; 2],
    options: &AttentionOptions,
    visible: Visible,
) -> Result<Array> {
    let (batch, heads, length) = (queries.dim(0), queries.dim(1), queries.dim(2));
    let (key_heads, key_count) = (keys.values.dim(1), keys.values.dim(2));
    // The query heads that share a key head become rows of one matmul.
    let by_key_head = |x: &Array| x.reshape(&[batch, key_heads, -1, x.dim(3)]);
    let scores = matmul(&by_key_head(&scale(queries, options.scale)?)?, keys, true)?;
    let mut scores = scores.reshape(&[batch, heads, length, key_count])?;
    if let Some(biases) = biases(options, visible, key_count)? {
        scores = scores.add(biases)?;
    }
    if let Some(cap) = options.soft_cap {
        scores = soft_cap(&scores, cap)?;
    }
    if let Some(mask) = mask(visible, key_count)? {
        scores = ops::select(mask, &scores, scalar(f32::NEG_INFINITY, &scores)?)?;
    }
    if let Some(sinks) = &options.sinks {
        let sinks = cast(sinks, scores.dtype())?.reshape(&[heads, 1, 1])?;
        scores = join(&[scores, ops::broadcast_to(sinks, &[batch, heads, length, 1])?], -1)?;
    }
    let probabilities = narrow(&ops::softmax_axis(scores, -1, true)?, -1, 0..key_count)?;
    let mixed = if values.packing.is_some() && Optimization::BatchedHeads.is_on() {
        // As rows, a key head's queries would make few tiles, and leave most of a GPU idle.
        let rows = if length < TILED_ROWS { 1 } else { length };
        let probabilities = probabilities.reshape(&[batch, key_heads, -1, rows, key_count])?;
        matmul(&probabilities, &with_batch_axis(values)?, false)?
    } else {
        matmul(&by_key_head(&probabilities)?, values, false)?
    };
    Ok(mixed.reshape(&[batch, heads, length, -1])?)
}

/// `[B, Hk, S, D]` as `[B, Hk, 1, S, D]`.
fn with_batch_axis(matrix: &Matrix) -> Result<Matrix> {
    let expand = |x: &Array| x.expand_dims(2);
    let packing = matrix.packing.as_ref().map(|packing| -> Result<Packing> {
        let biases = packing.biases.as_ref().map(expand).transpose()?;
        Ok(Packing { scales: expand(&packing.scales)?, biases, ..packing.clone() })
    });
    Ok(Matrix { values: expand(&matrix.values)?, packing: packing.transpose()? })
}

fn matmul(x: &Array, matrix: &Matrix, transposed: bool) -> Result<Array> {
    match &matrix.packing {
        Some(packing) => ffi::quantized_matmul(x, &matrix.values, packing, transposed),
        None if transposed => Ok(x.matmul(matrix.values.swap_axes(-1, -2)?)?),
        None => Ok(x.matmul(&matrix.values)?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Format, Mode};

    fn noise(shape: [i32; 4], seed: f32) -> Array {
        let values = (0..shape.iter().product()).map(|index: i32| (index as f32 * seed).sin());
        Array::from_iter(values, &shape)
    }

    /// What the last `queries` of `key_count` positions see, so far `back` and `ahead` of themselves.
    fn ranges(queries: i32, key_count: i32, [back, ahead]: [i32; 2]) -> Vec<Range<i32>> {
        let around = |own: i32| (own - back).max(0)..key_count.min(own + 1 + ahead);
        (key_count - queries..key_count).map(around).collect()
    }

    #[track_caller]
    fn assert_close(got: &Array, want: &Array) {
        let difference = got.subtract(want).unwrap().abs().unwrap().max(false).unwrap();
        assert!(got.shape() == want.shape() && difference.try_item_exact::<f32>().unwrap() < 1e-5);
    }

    #[test]
    fn a_window_goes_to_mlx_as_a_rule_and_gives_what_its_mask_does() {
        for (queries, reach, rule) in [
            (40, [99, 0], Some((true, None))),
            (40, [6, 0], Some((true, Some(7)))),
            (3, [6, 0], Some((true, Some(7)))),
            (40, [0, 0], Some((true, Some(1)))),
            (40, [6, 6], Some((false, Some(7)))),
            (40, [99, 99], Some((false, None))),
            (40, [6, 2], None),
            (1, [6, 0], None),
        ] {
            let seen = ranges(queries, 46, reach);
            let visible = Visible::Ranges(&seen, 0);
            let masking = by_rule(visible, 46);
            assert_eq!(masking.map(|found| (found.is_causal, found.window)), rule, "{reach:?}");

            let queries = noise([1, 4, queries, 64], 0.3);
            let kv = [0.7, 1.1].map(|seed| Matrix::dense(noise([1, 2, 46, 64], seed)));
            let sinks = Some(Array::from_slice(&[0.0_f32, 1.0, 2.0, -1.0], &[4]));
            let options = AttentionOptions { sinks, ..AttentionOptions::scaled(0.2) };
            let [got, want] = [run, unfused].map(|how| how(&queries, &kv, &options, visible));
            assert_close(&got.unwrap(), &want.unwrap());
        }
    }

    #[test]
    fn the_kernel_is_forced_where_it_skips_half_of_the_keys() {
        let is_forced = |queries, window, dtype| {
            let masking = Masking { is_causal: true, window, array: None };
            let key_count = queries + window.unwrap_or(0);
            let queries = ops::zeros_dtype(&[1, 8, queries, 256], dtype).unwrap();
            gains_from_skipping(masking, &queries, key_count)
        };
        assert!(is_forced(2048, Some(1024), Dtype::Bfloat16));
        assert!(!is_forced(512, Some(1024), Dtype::Bfloat16));
        assert!(!is_forced(2048, None, Dtype::Bfloat16));
        assert!(!is_forced(2048, Some(1024), Dtype::Float32));
    }

    #[test]
    fn a_quantised_cache_gives_what_its_unpacked_values_do() {
        let format = Format { mode: Mode::Affine, bits: 8, group: 32 };
        let kv = [0.7, 1.1].map(|seed| {
            let parts = ffi::quantize(&noise([2, 2, 20, 64], seed), format).unwrap();
            let [values, scales, biases] = parts.try_into().unwrap();
            let packing =
                Packing { scales, biases: Some(biases), row_scales: None, hadamard: None, format };
            Matrix { values, packing: Some(packing) }
        });
        let unpacked =
            kv.each_ref().map(|one| Matrix::dense(one.to_floats(Dtype::Float32).unwrap()));
        for length in [1, 3, 5] {
            let (queries, seen) = (noise([2, 8, length, 64], 0.3), ranges(length, 20, [99, 0]));
            let attend =
                |kv| run(&queries, kv, &AttentionOptions::scaled(0.2), Visible::Ranges(&seen, 0));
            assert_close(&attend(&kv).unwrap(), &attend(&unpacked).unwrap());
        }
    }
}
