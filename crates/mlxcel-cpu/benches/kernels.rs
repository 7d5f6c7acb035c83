//! The products and attention at each vector width. Throughput counts two operations a multiplication.

#[cfg(target_arch = "x86_64")]
fn main() -> Result<(), mlx_rs::error::Exception> {
    use criterion::{Criterion, Throughput};
    use mlx_rs::{Array, Dtype, ops};
    use mlxcel_cpu::{Affine, Cpu, Weight};

    let random = |shape: &[i32]| {
        Array::from_iter((0..shape.iter().product()).map(|_| fastrand::f32() - 0.5), shape)
    };
    let mut cpus = Vec::from_iter(Cpu::detect().into_iter().flat_map(|cpu| [cpu, cpu.narrow()]));
    cpus.dedup();
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    for cpu in cpus {
        let mut group = criterion.benchmark_group(cpu.name());
        let mut measure = |name: String,
                           multiplications: [i32; 3],
                           run: &dyn Fn() -> Result<Array, _>| {
            group.throughput(Throughput::Elements(
                2 * multiplications.map(|count| count as u64).iter().product::<u64>(),
            ));
            group.bench_function(name, |bencher| {
                bencher.iter(|| run().and_then(|result| result.eval()).expect("the kernel runs"))
            });
        };
        for [rows, inputs, outputs] in [
            [1, 2048, 8192],
            [8, 2048, 8192],
            [256, 2048, 8192],
            [1024, 3072, 768],
            [1024, 768, 3072],
        ] {
            let (x, floats) =
                (random(&[rows, inputs]), random(&[outputs, inputs]).as_dtype(Dtype::Bfloat16)?);
            let (codes, scales, biases) = ops::quantize(&floats, 64, 4)?;
            let packed = |may_round| Weight {
                values: &codes,
                affine: Some(Affine {
                    scales: &scales,
                    biases: &biases,
                    bits: 4,
                    group: 64,
                    may_round,
                }),
            };
            for (name, weight) in [
                ("bf16", Weight { values: &floats, affine: None }),
                ("4-bit exact", packed(false)),
                ("4-bit integer", packed(true)),
            ] {
                measure(
                    format!("{name} {rows}x{inputs}x{outputs}"),
                    [rows, inputs, outputs],
                    &|| cpu.linear(&x, weight, None, None),
                );
            }
        }
        for (queries, heads, key_heads) in [(1, 32, 8), (1024, 12, 12)] {
            let (x, seen) = (random(&[1, heads, queries, 64]), random(&[1, key_heads, 1024, 64]));
            let (seen, visible) =
                ([Weight { values: &seen, affine: None }; 2], vec![0..1024; queries as usize]);
            measure(format!("attention {queries}x1024"), [heads * queries, 1024, 2 * 64], &|| {
                cpu.attention(&x, seen, 0.125, None, None, &visible)
            });
        }
    }
    criterion.final_summary();
    Ok(())
}

#[cfg(not(target_arch = "x86_64"))]
fn main() {}
