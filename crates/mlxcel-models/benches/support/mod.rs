//! Models with random weights, and measurements that take turns.

pub mod random;

use std::time::{Duration, Instant};

use criterion::Criterion;
use mlx_rs::memory;
use serde_json::json;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Benchmarks two ways to do `task`. They alternate throughout, so that a change in the machine's
/// speed hits both. A line of JSON then gives each one's mean time and peak memory.
pub fn compare(
    criterion: &mut Criterion,
    task: &str,
    names: [&str; 2],
    run: impl FnMut(usize) -> Result<()>,
) {
    compare_after(criterion, task, names, |_| Ok(()), run);
}

/// Like [`compare`], with work to `prepare` each run that is not timed.
pub fn compare_after(
    criterion: &mut Criterion,
    task: &str,
    names: [&str; 2],
    mut prepare: impl FnMut(usize) -> Result<()>,
    mut run: impl FnMut(usize) -> Result<()>,
) {
    let (mut totals, mut peaks, mut turns) = ([Duration::ZERO; 2], [0; 2], 0);
    let mut measure = |side: usize| -> Result<(Duration, usize)> {
        prepare(side)?;
        memory::reset_peak_memory()?;
        let started = Instant::now();
        run(side)?;
        Ok((started.elapsed(), memory::peak_memory()?))
    };
    for (measured, name) in names.into_iter().enumerate() {
        criterion.bench_function(&format!("{task}/{name}"), |bencher| {
            bencher.iter_custom(|count| {
                let before = totals[measured];
                for side in (0..count).flat_map(|_| [0, 1]) {
                    let (time, peak) = measure(side).expect("the benchmark runs");
                    (totals[side], peaks[side]) = (totals[side] + time, peak);
                }
                turns += count;
                totals[measured] - before
            });
        });
    }
    if turns > 0 {
        let seconds = totals.map(|total| total.as_secs_f64() / turns as f64);
        println!(
            "{}",
            json!({"task": task, "names": names, "seconds": seconds, "peak_bytes": peaks})
        );
    }
}
