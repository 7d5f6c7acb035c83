//! Sampling's filters.

use super::*;
use crate::backend::Filter;

#[test]
fn the_filters_keep_the_tokens_that_a_full_sort_does() {
    let plain = Filter { top_k: 0, top_p: 1.0, min_p: 0.0, temperature: 0.7 };
    let mut filters = vec![Filter { min_p: 0.05, ..plain }];
    for top_k in [0, 1, 40, 64, 65, 700, 3000, 200_000] {
        filters.extend([0.0, 0.1, 0.6, 0.95, 1.0].map(|top_p| Filter { top_k, top_p, ..plain }));
    }
    // The spread sets the size of the nucleus, from a few tokens to most of them.
    for (vocabulary, spread) in [(70, 3.0), (5000, 200.0), (70_001, 100.0), (70_001, 4.0)] {
        let row = random(&[1, vocabulary], 1).multiply(Array::from_f32(spread)).unwrap();
        let logits = ops::broadcast_to(&row, &[filters.len() as i32, vocabulary]).unwrap();
        let values = row.as_slice::<f32>();
        let mut sorted = Vec::from_iter(values.iter().map(|&logit| f64::from(logit)));
        sorted.sort_by(|a, b| b.total_cmp(a));
        let total: f64 = sorted.iter().map(|logit| (logit - sorted[0]).exp()).sum();
        let cpu = cpu::detect(false).unwrap();
        let got = cpu.temper(&logits, &cpu.max(&logits).unwrap(), &filters).unwrap();
        for (filter, got) in filters.iter().zip(got.as_slice::<f32>().chunks(values.len())) {
            let (mut held, mut count) = (0.0, 0);
            for weight in sorted.iter().map(|logit| (logit - sorted[0]).exp()) {
                let is_full = filter.top_p < 1.0 && held >= f64::from(filter.top_p);
                if count > 0 && (is_full || count == filter.top_k || weight < filter.min_p.into()) {
                    break;
                }
                (held, count) = (held + weight / total, count + 1);
            }
            let kept = Vec::from_iter(values.iter().zip(got).filter(|(_, got)| got.is_finite()));
            let case = format!("{vocabulary}, {spread}, {} and {}", filter.top_k, filter.top_p);
            // In `f32`, the last token may tie with the next, or fall on the other side of `top_p`.
            assert!(
                kept.len().abs_diff(count) <= count / 1000,
                "{case}: {} of {count}",
                kept.len()
            );
            for &(&logit, &got) in &kept {
                assert!(f64::from(logit) >= sorted[kept.len() - 1], "{case}");
                assert_eq!(got, (logit - sorted[0] as f32) / 0.7, "{case}");
            }
        }
    }
}

#[test]
fn a_mask_rules_out_just_its_tokens() {
    let allowed = Array::from_slice(&[true, false, false, true, true, false], &[2, 3]);
    let logits = Array::from_slice(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3]);
    let no = f32::NEG_INFINITY;
    for dtype in [Dtype::Float32, Dtype::Bfloat16] {
        let got = cpu::detect(false).unwrap().mask(&logits.as_dtype(dtype).unwrap(), &allowed);
        assert_eq!(got.unwrap().as_slice::<f32>(), [1.0, no, no, 4.0, 5.0, no]);
    }
}
