//! Every set of kernels against loops in `f64` that follow the definitions.

use std::fmt::Debug;

use fastrand::Rng;

use super::*;
use crate::KernelChoice;

fn for_each_set(check: impl Fn(&str, &dyn Kernels)) {
    check("mlx", &MlxKernels::DEFAULT);
    check("compiled", KernelChoice::Compiled.kernels());
    each_cpu(false).iter().for_each(|cpu| check(cpu.name(), cpu));
}

#[track_caller]
fn assert_gives(
    case: impl Debug,
    want: &[f64],
    shape: &[i32],
    operation: impl Fn(&dyn Kernels) -> Result<Array>,
) {
    let want = Array::from_iter(want.iter().map(|&value| value as f32), shape);
    for_each_set(|name, kernels| {
        let got = operation(kernels).unwrap();
        assert!(values_of(&got).iter().all(|value| value.is_finite()), "{case:?} {name}");
        assert_close((&case, name), &got, &want);
    });
}

fn values_of(x: &Array) -> Vec<f64> {
    let dense = x.as_dtype(Dtype::Float32).unwrap().contiguous().unwrap();
    dense.eval().unwrap();
    dense.as_slice::<f32>().iter().map(|&value| value.into()).collect()
}

/// An array on the host, read by its rows.
struct Rows(Vec<f64>, Vec<i32>);

impl Rows {
    fn of(x: &Array) -> Self {
        Self(values_of(x), x.shape().into())
    }

    fn at(&self, indices: &[i32]) -> &[f64] {
        let row = indices.iter().zip(&self.1).fold(0, |row, (index, size)| row * size + index);
        let width = self.1[indices.len()] as usize;
        &self.0[row as usize * width..][..width]
    }
}

fn times(x: Array, factor: f32) -> Array {
    x.multiply(Array::from_f32(factor)).unwrap()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Each sequence with each of its positions.
fn tokens(batch: i32, length: i32) -> impl Iterator<Item = (i32, i32)> {
    (0..batch).flat_map(move |sequence| (0..length).map(move |at| (sequence, at)))
}

#[test]
fn an_indexer_chooses_the_best_keys_and_the_earlier_of_equals() {
    let mut rng = Rng::with_seed(1);
    for (batch, heads, length, key_count, width, budget) in [
        (1, 1, 1, 1, 1, 1),
        (2, 1, 3, 40, 2, 25),
        (1, 4, 1, 2500, 16, 64),
        (2, 13, 5, 300, 23, 7),
        (2, 3, 2, 1100, 300, 1100),
    ] {
        // Small whole numbers make every score exact, even in bf16's operands, and many of them equal.
        let whole = |x| times(x, 2.4).round(0).unwrap();
        let queries = whole(random(&[batch, length, heads, width], 1)).swap_axes(1, 2).unwrap();
        let stored = whole(random(&[batch, 1, key_count + 3, width + 2], 2));
        let weights = whole(random(&[batch, length, heads], 3));
        for (dtype, weights, count_rows) in [
            (Dtype::Float32, None, 1),
            (Dtype::Float32, Some(&weights), batch),
            (Dtype::Bfloat16, Some(&weights), 1),
        ] {
            let [queries, stored] = [&queries, &stored].map(|x| x.as_dtype(dtype).unwrap());
            let keys = narrow(&narrow(&stored, 2, 0..key_count).unwrap(), 3, 1..1 + width).unwrap();
            let mut counts =
                Vec::from_iter((0..count_rows * length).map(|_| rng.i32(0..=key_count)));
            counts[0] = 0;
            *counts.last_mut().unwrap() = key_count;

            let (query_rows, key_rows, weight_rows) =
                (Rows::of(&queries), Rows::of(&keys), weights.map(Rows::of));
            let best = |(sequence, at): (i32, i32)| {
                let score = |key: i32| -> f64 {
                    let of_head = |head: i32| {
                        let weight = weight_rows
                            .as_ref()
                            .map_or(1.0, |rows| rows.at(&[sequence, at])[head as usize]);
                        weight
                            * dot(
                                query_rows.at(&[sequence, head, at]),
                                key_rows.at(&[sequence, 0, key]),
                            )
                            .max(0.0)
                    };
                    (0..heads).map(of_head).sum()
                };
                let mut keys =
                    Vec::from_iter(0..counts[(sequence % count_rows * length + at) as usize]);
                keys.sort_by_cached_key(|&key| (-score(key) as i64, key));
                keys.truncate(budget as usize);
                keys.sort_unstable();
                keys
            };
            let want = Vec::from_iter(tokens(batch, length).map(best));
            for_each_set(|name, kernels| {
                let got = kernels.top_keys([&queries, &keys], weights, &counts, budget).unwrap();
                assert_eq!(
                    (got.shape(), got.dtype()),
                    (&[batch, length, budget][..], Dtype::Int32)
                );
                for (got, want) in values_of(&got).chunks(budget as usize).zip(&want) {
                    let mut got = Vec::from_iter(got[..want.len()].iter().map(|&key| key as i32));
                    got.sort_unstable();
                    assert_eq!(&got, want, "{name}: {key_count} keys in {dtype:?}");
                }
            });
        }
    }
}

#[test]
fn sinkhorn_divides_by_the_columns_first_and_last() {
    for side in [1, 3, 4, 9] {
        // An epsilon this large shows wherever it is left out.
        for (rounds, epsilon, spread) in
            [(1, 0.01, 3.0), (2, 0.01, 3.0), (20, 1e-6, 8.0), (20, 1e-6, 200.0)]
        {
            let logits = times(random(&[2, 5, side, side], 1), spread).swap_axes(2, 3).unwrap();
            let (n, small) = (side as usize, f64::from(epsilon));
            let mut want = values_of(&logits);
            for matrix in want.chunks_mut(n * n) {
                for row in matrix.chunks_mut(n) {
                    let total: f64 = row.iter().map(|logit| logit.exp()).sum();
                    row.iter_mut().for_each(|logit| *logit = logit.exp() / total + small);
                }
                for round in 0..rounds {
                    for row in matrix.chunks_mut(n).filter(|_| round > 0) {
                        let total = row.iter().sum::<f64>() + small;
                        row.iter_mut().for_each(|value| *value /= total);
                    }
                    for column in 0..n {
                        let total = matrix[column..].iter().step_by(n).sum::<f64>() + small;
                        matrix[column..].iter_mut().step_by(n).for_each(|value| *value /= total);
                    }
                }
            }
            assert_gives((side, rounds, spread), &want, logits.shape(), |kernels| {
                kernels.sinkhorn(&logits, rounds, epsilon)
            });
        }
    }
}

/// Two sequences.
struct Attention {
    queries: Array,
    kv: [Matrix; 2],
}

impl Attention {
    /// The cache is quantised to `bits`, if there are any.
    fn new(
        [heads, key_heads]: [i32; 2],
        length: i32,
        key_count: i32,
        widths: [i32; 2],
        bits: Option<i32>,
    ) -> Self {
        let queries = random(&[2, length, heads, widths[0]], 1).swap_axes(1, 2).unwrap();
        let kv = [0, 1].map(|side| {
            let entries = gapped(&[2, key_heads, key_count, widths[side]], 2 + side as u64);
            bits.map_or(Matrix::dense(entries.clone()), |bits| quantised(&entries, bits, 32))
        });
        Self { queries, kv }
    }

    /// `seen` lists the keys of a sequence's query. The last is the query's own.
    #[track_caller]
    fn check(
        &self,
        options: &AttentionOptions,
        visible: Visible,
        seen: impl Fn(i32, i32) -> Vec<i32>,
    ) {
        let (heads, length) = (self.queries.dim(1), self.queries.dim(2));
        let queries = Rows::of(&self.queries);
        let [keys, values] =
            self.kv.each_ref().map(|x| Rows::of(&x.to_floats(Dtype::Float32).unwrap()));
        let (sinks, by_age) =
            (options.sinks.as_ref().map(values_of), options.age_bias.as_ref().map(Rows::of));
        let mut want = Vec::new();
        for (sequence, at) in tokens(2, length) {
            let seen = seen(sequence, at);
            for head in 0..heads {
                let row = |key| [sequence, head / (heads / keys.1[1]), key];
                let weigh = |&key: &i32| {
                    let product = dot(queries.at(&[sequence, head, at]), keys.at(&row(key)));
                    let bias = by_age.as_ref().map_or(0.0, |table| {
                        let biases = table.at(&[sequence, head, at]);
                        biases[((seen[seen.len() - 1] - key) as usize).min(biases.len() - 1)]
                    });
                    (f64::from(options.scale) * product + bias).exp()
                };
                let weights = Vec::from_iter(seen.iter().map(weigh));
                let sink = sinks.as_ref().map_or(0.0, |sinks| sinks[head as usize].exp());
                let total = weights.iter().sum::<f64>() + sink;
                let mut mixed = vec![0.0; values.1[3] as usize];
                for (&key, weight) in seen.iter().zip(weights) {
                    mixed
                        .iter_mut()
                        .zip(values.at(&row(key)))
                        .for_each(|(sum, value)| *sum += value * weight / total);
                }
                want.extend(mixed);
            }
        }
        let case = (&queries.1, &keys.1, self.kv[0].packing.is_some(), sinks.is_some());
        assert_gives(case, &want, &[2, length, heads * values.1[3]], |kernels| {
            kernels.attention(&self.queries, &self.kv, options, visible)
        });
    }
}

#[test]
fn attention_sees_the_chosen_keys_and_not_the_gaps() {
    let mut rng = Rng::with_seed(1);
    // MLX copies the chosen keys if they are fewer than all the keys, and otherwise masks the rest.
    for (heads, length, key_count, each, widths, bits) in [
        ([1, 1], 1, 1, 1, [8, 8], None),
        ([6, 2], 1, 700, 300, [10, 23], None),
        ([6, 2], 3, 50, 7, [16, 8], None),
        ([6, 3], 20, 50, 7, [16, 8], None),
        ([40, 1], 2, 300, 290, [300, 260], None),
        ([4, 2], 3, 50, 7, [64, 64], Some(8)),
        ([4, 2], 20, 300, 140, [64, 64], Some(4)),
    ] {
        let attention = Attention::new(heads, length, key_count, widths, bits);
        for sinks in [None, Some(times(random(&[heads[0]], 4), 3.0))] {
            let mut chosen = Vec::new();
            for token in 0..2 * length {
                let mut keys = Vec::from_iter(0..key_count);
                rng.shuffle(&mut keys);
                // With a sink, a query need not see any key.
                let count = if token == 1 && sinks.is_some() { 0 } else { rng.i32(1..=each) };
                keys.truncate(count as usize);
                keys.resize_with(each as usize, || *rng.choice(&[-1, -1, -7]).unwrap());
                rng.shuffle(&mut keys);
                chosen.push(keys);
            }
            let array = Array::from_slice(&chosen.concat(), &[2, length, each]);
            let options = AttentionOptions { sinks, ..AttentionOptions::scaled(0.4) };
            attention.check(&options, Visible::Chosen(&array), |sequence, at| {
                let keys = chosen[(sequence * length + at) as usize].iter();
                keys.copied().filter(|&key| key >= 0).collect()
            });
        }
    }
}

#[test]
fn a_bias_by_age_counts_back_from_each_querys_own_key() {
    for (heads, length, key_count, span, widths, bits) in [
        ([2, 2], 1, 1, 4, [8, 8], None),
        ([6, 2], 1, 700, 300, [10, 23], None),
        ([6, 2], 3, 50, 1, [16, 8], None),
        ([4, 1], 5, 9, 20, [16, 8], None),
        ([4, 2], 131, 300, 17, [16, 8], None),
        ([4, 2], 2, 300, 17, [64, 64], Some(8)),
        ([4, 2], 20, 50, 17, [64, 64], Some(4)),
    ] {
        let attention = Attention::new(heads, length, key_count, widths, bits);
        let age_bias = times(random(&[2, length, heads[0], span], 5), 3.0).swap_axes(1, 2).ok();
        for (window, sinks) in [(key_count, None), (6, None), (150, Some(random(&[heads[0]], 4)))] {
            let options = AttentionOptions {
                sinks,
                age_bias: age_bias.clone(),
                ..AttentionOptions::scaled(0.4)
            };
            let ends = key_count - length + 1..=key_count;
            let ranges = Vec::from_iter(ends.map(|end| (end - window).max(0)..end));
            for origin in [0, 100] {
                attention.check(&options, Visible::Ranges(&ranges, origin), |_, at| {
                    ranges[at as usize].clone().collect()
                });
            }

            // In a padded batch, the second sequence's keys end earlier than the first's.
            let seen = |sequence: i32, at: i32| {
                let end = (ranges[at as usize].end - 2 * sequence).max(1);
                (end - window).max(0)..end
            };
            let pairs = || {
                let of_query =
                    |(sequence, at)| (0..key_count).map(move |key| (seen(sequence, at), key));
                tokens(2, length).flat_map(of_query)
            };
            let shape = [2, 1, length, key_count];
            let mask = Array::from_iter(pairs().map(|(seen, key)| seen.contains(&key)), &shape);
            let ages =
                Array::from_iter(pairs().map(|(seen, key)| (seen.end - 1 - key).max(0)), &shape);
            attention.check(&options, Visible::Mask(&mask, Some(&ages)), |sequence, at| {
                seen(sequence, at).collect()
            });
        }
    }
}

#[test]
fn gates_clamp_or_cap_both_their_operands() {
    fn sigmoid(x: f64) -> f64 {
        1.0 / (1.0 + (-x).exp())
    }
    /// What becomes of the gate, and of the factor.
    type Definition = [fn(f64) -> f64; 2];
    let clamped: Definition =
        [|x| x.min(1.5) * sigmoid(x.min(1.5)), |factor| factor.clamp(-1.5, 1.5)];
    let capped: Definition =
        [|x| 2.0 * (x / 2.0).tanh() * sigmoid(x), |factor| 5.0 * (factor / 5.0).tanh()];
    for (activation, [of_gate, of_factor]) in [
        (Activation::ClampedSilu(1.5), clamped),
        (Activation::SoftCappedSilu { cap: 2.0, factor_cap: 5.0 }, capped),
    ] {
        for (width, spread) in [(1, 4.0), (13, 4.0), (9000, 8.0), (40, 1000.0)] {
            let [x, factor] = [1, 2]
                .map(|seed| times(random(&[2, width, 3], seed), spread).swap_axes(1, 2).unwrap());
            let alone = Vec::from_iter(values_of(&x).into_iter().map(of_gate));
            assert_gives((activation, width), &alone, x.shape(), |kernels| {
                kernels.activate(activation, &x, None)
            });
            let products =
                alone.iter().zip(values_of(&factor)).map(|(gate, factor)| gate * of_factor(factor));
            assert_gives((activation, width), &Vec::from_iter(products), x.shape(), |kernels| {
                kernels.activate(activation, &x, Some(&factor))
            });
        }
    }
}
