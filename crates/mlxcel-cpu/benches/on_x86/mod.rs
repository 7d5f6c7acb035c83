//! Few rows are limited by memory, so their throughput is in bytes, and a plain read stands beside
//! them. For many rows it counts two operations a multiplication.

use std::hint::black_box;
use std::thread;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, Throughput};
use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops, transforms};
use mlxcel_cpu::{Cpu, Mode, Operands, Packing, Scoring, Tiled, Visible, Weight};

type Group<'a> = BenchmarkGroup<'a, WallTime>;

const INPUTS: i32 = 2048;
const OUTPUTS: i32 = 8192;
/// More than a last-level cache holds.
const STREAMED_BYTES: usize = 512 << 20;

/// The mode, bits and group size. `None` is bf16.
type Format = Option<(Mode, i32, i32)>;

const FORMATS: [(&str, Format); 10] = [
    ("bf16", None),
    ("2-bit", Some((Mode::Affine, 2, 64))),
    ("3-bit", Some((Mode::Affine, 3, 64))),
    ("4-bit", Some((Mode::Affine, 4, 64))),
    ("5-bit", Some((Mode::Affine, 5, 64))),
    ("6-bit", Some((Mode::Affine, 6, 64))),
    ("8-bit", Some((Mode::Affine, 8, 64))),
    ("mxfp4", Some((Mode::Mxfp4, 4, 32))),
    ("mxfp8", Some((Mode::Mxfp8, 8, 32))),
    ("nvfp4", Some((Mode::Nvfp4, 4, 16))),
];

fn random(shape: &[i32]) -> Array {
    Array::from_iter((0..shape.iter().product()).map(|_| fastrand::f32() - 0.5), shape)
}

/// Copies of one random matrix that together take at least `bytes`.
fn matrices(cpu: Cpu, format: Format, bytes: usize) -> Result<Vec<Tiled>> {
    let (mode, bits, group) = format.unwrap_or((Mode::Affine, 16, INPUTS));
    let shape = [OUTPUTS, INPUTS * bits / 32];
    let values = match format {
        Some(_) => Array::from_iter((0..shape[0] * shape[1]).map(|_| fastrand::u32(..)), &shape),
        None => random(&[OUTPUTS, INPUTS]).as_dtype(Dtype::Bfloat16)?,
    };
    let is_affine = mode == Mode::Affine;
    let dtype = if is_affine { Dtype::Bfloat16 } else { Dtype::Uint8 };
    let factors =
        ops::broadcast_to(Array::from_f32(120.0).as_dtype(dtype)?, &[OUTPUTS, INPUTS / group])?;
    let biases = is_affine.then_some(&factors);
    let packing = format.map(|_| Packing { mode, scales: &factors, biases, bits, group });
    let tile = || cpu.tile(Weight { values: &values, packing });
    let copies = (0..bytes.div_ceil(tile()?.array().nbytes())).map(|_| tile());
    let copies = copies.collect::<Result<Vec<_>>>()?;
    transforms::eval(copies.iter().map(Tiled::array))?;
    Ok(copies)
}

fn matmuls(group: &mut Group, cpu: Cpu) {
    let exact = [("4-bit exact", FORMATS[3].1)];
    for (name, format) in FORMATS.into_iter().chain(exact) {
        for rows in [1, 8, 256] {
            let bytes = if rows <= 8 { STREAMED_BYTES } else { 1 };
            let x = random(&[rows, INPUTS]);
            let mut weights = None;
            group.throughput(match rows {
                ..=8 => Throughput::Bytes(bytes as u64),
                _ => Throughput::Elements(2 * rows as u64 * (INPUTS * OUTPUTS) as u64),
            });
            group.bench_function(format!("{name} {rows}x{INPUTS}x{OUTPUTS}"), |bencher| {
                let weights =
                    weights.get_or_insert_with(|| matrices(cpu, format, bytes).expect("they fit"));
                let operands = Operands { may_round: name != exact[0].0, ..Operands::default() };
                let multiply = |tiled: &Tiled| tiled.multiply(&x, operands);
                bencher.iter(|| {
                    let results: Result<Vec<_>> = weights.iter().map(multiply).collect();
                    results
                        .and_then(|results| transforms::eval(&results))
                        .expect("the kernel runs");
                });
            });
        }
    }
}

fn attention(group: &mut Group, cpu: Cpu) {
    for (queries, heads, key_heads) in [(1, 32, 8), (1024, 12, 12)] {
        let x = random(&[1, heads, queries, 64]);
        let seen = random(&[1, key_heads, 1024, 64]);
        let seen = [Weight { values: &seen, packing: None }; 2];
        let visible = vec![0..1024; queries as usize];
        group.throughput(Throughput::Elements(4 * (heads * queries) as u64 * 1024 * 64));
        group.bench_function(format!("attention {queries}x1024"), |bencher| {
            bencher.iter(|| {
                let result = cpu.attention(
                    &x,
                    seen,
                    Scoring { scale: 0.125, soft_cap: None, may_use_bf16: false },
                    [None; 3],
                    Visible::Ranges(&visible, 0),
                );
                result.and_then(|result| result.eval()).expect("the kernel runs");
            });
        });
    }
}

fn plain_read(criterion: &mut Criterion) {
    let words = vec![1_u64; STREAMED_BYTES / 8];
    let mut group = criterion.benchmark_group("memory");
    group.throughput(Throughput::Bytes(STREAMED_BYTES as u64));
    group.bench_function("plain read", |bencher| {
        bencher.iter(|| {
            thread::scope(|scope| {
                for share in words.chunks(words.len().div_ceil(mlxcel_cpu::threads())) {
                    scope.spawn(|| black_box(share.iter().sum::<u64>()));
                }
            });
        });
    });
}

pub fn main() -> Result<()> {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    plain_read(&mut criterion);
    for cpu in Cpu::all() {
        let vnni = if cpu.has_vnni() { "-vnni" } else { "" };
        let mut group = criterion.benchmark_group(format!("{}{vnni}", cpu.name()));
        matmuls(&mut group, cpu);
        attention(&mut group, cpu);
    }
    criterion.final_summary();
    Ok(())
}
