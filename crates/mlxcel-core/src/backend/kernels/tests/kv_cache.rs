//! Keys and values of 16 bits: their rounding, their writes and attention over them.

use super::cpu::Rounding;
use super::*;
use crate::backend::ops::cast;

const HALVES: [Dtype; 2] = [Dtype::Float16, Dtype::Bfloat16];

fn floats(x: &Array) -> Vec<f32> {
    cast(x, Dtype::Float32).unwrap().contiguous().unwrap().to_vec_exact().unwrap()
}

fn through(x: &Array, dtype: Dtype) -> Array {
    cast(&cast(x, dtype).unwrap(), Dtype::Float32).unwrap()
}

#[test]
fn rounding_to_16_bits_gives_what_the_half_crate_does() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut values = vec![0.0, -0.0, f32::INFINITY, f32::MIN, 65519.0, 65520.0, 1e-7, f32::NAN];
    // Every other value lies halfway between two of one type.
    values.extend(
        (0..3003).map(|at| f32::from_bits(rng.u32(..) & [!0, !0xfff, !0, !0x7fff][at % 4])),
    );
    let x = Array::from_slice(&values, &[values.len() as i32]);
    let rounders: [fn(f32) -> f32; 2] =
        [|x| half::f16::from_f32(x).to_f32(), |x| half::bf16::from_f32(x).to_f32()];
    for (dtype, round) in HALVES.into_iter().zip(rounders) {
        let got = cpu::detect(true).unwrap().cast(&x, dtype).unwrap();
        assert_eq!(got.dtype(), dtype);
        for (value, got) in values.iter().zip(floats(&got)) {
            assert!(
                got.to_bits() == round(*value).to_bits() || got.is_nan() && value.is_nan(),
                "{value}"
            );
        }
    }
}

#[test]
fn writes_and_joins_put_entries_where_those_of_mlx_do() {
    let cpu = cpu::detect(true).unwrap();
    for dtype in [Dtype::Float32, Dtype::Float16, Dtype::Uint32] {
        let typed = |x: Array| {
            cast(&x.multiply(Array::from_f32(99.0)).unwrap().abs().unwrap(), dtype).unwrap()
        };
        let buffers = [
            typed(random(&[2, 3, 9, 5], 1)),
            narrow(&typed(random(&[2, 3, 12, 2], 2)), 2, 1..10).unwrap(),
        ];
        let entries = [
            typed(random(&[2, 4, 3, 5], 3)).swap_axes(1, 2).unwrap(),
            typed(random(&[2, 3, 4, 2], 4)),
        ];
        let want = MlxKernels::DEFAULT.write_entries(&buffers, &entries, 5).unwrap();
        for (got, want) in cpu.write_entries(&buffers, &entries, 5).unwrap().iter().zip(&want) {
            assert_eq!((got.dtype(), floats(got)), (dtype, floats(want)));
        }
        assert!(cpu.write_entries(&buffers, &entries, 6).is_err());

        let parts = [buffers[0].clone(), narrow(&buffers[0], 2, 0..0).unwrap(), entries[0].clone()];
        let zeros = ops::zeros_dtype(&[2, 3, 7, 5], dtype).unwrap();
        let want = join(&[&parts[..], &[zeros]].concat(), 2).unwrap();
        let got = cpu.join_entries(&parts, 7).unwrap().unwrap();
        assert_eq!((got.shape(), floats(&got)), (want.shape(), floats(&want)));
    }
}

#[test]
fn attention_over_16_bits_has_the_bits_of_attention_over_the_same_values_in_32() {
    for (width, value_width, keys, length) in
        [(64, 64, 530, 1), (64, 64, 300, 40), (21, 45, 33, 3), (288, 256, 17, 5), (8, 8, 1, 1)]
    {
        let queries = gapped(&[2, 6, length, width], 1);
        let kv = [random(&[2, 2, keys, width], 2), random(&[2, 2, keys, value_width], 3)];
        let visible = Vec::from_iter((keys - length..keys).map(|last| last / 3..last + 1));
        let options = AttentionOptions::scaled(0.3);
        for (cpu, dtype) in each_cpu(true).iter().flat_map(|cpu| HALVES.map(|dtype| (cpu, dtype))) {
            let over = |[keys, values]: [Array; 2]| {
                floats(&attend(cpu, [&queries, &keys, &values], &options, &visible).unwrap())
            };
            let narrow = over(kv.each_ref().map(|x| cast(x, dtype).unwrap()));
            assert!(
                narrow == over(kv.each_ref().map(|x| through(x, dtype))),
                "{width}, {keys}, {dtype:?}"
            );
        }
    }
}

#[test]
fn heads_from_one_kernel_have_the_bits_of_the_separate_operations() {
    let (cpu, x) = (cpu::detect(true).unwrap(), random(&[1, 3, 7 * 20], 1));
    let (rotation, positions) =
        (Rotation::new(vec![0.5; 6], false), Positions::new([4, 9, 2].into()));
    let weights = [random(&[20], 2), random(&[20], 3)];
    let norms = [Some((Some(&weights[0]), 0.1)), Some((Some(&weights[1]), 0.2)), Some((None, 0.3))];
    let parts = split(&split_heads(&x, 7).unwrap(), 1, [3, 2, 2]).unwrap();
    for norms in [[None; 3], norms] {
        let heads = HeadsSpec { counts: [3, 2], norms, kv_dtype: Dtype::Float16 };
        let got = cpu.rotated_heads(&x, heads, &rotation, &positions).unwrap().unwrap();
        for (kind, dtype) in
            [Dtype::Float32, Dtype::Float16, Dtype::Float16].into_iter().enumerate()
        {
            let mut want = parts[kind].clone();
            if let Some((weight, epsilon)) = norms[kind] {
                want = cpu.rms_norm(&want, weight, epsilon).unwrap();
            }
            if kind < 2 {
                want = cpu.rope(&want, &rotation, &positions).unwrap();
            }
            assert_eq!(
                (got[kind].dtype(), floats(&got[kind])),
                (dtype, floats(&through(&want, dtype)))
            );
        }
    }
}

#[test]
fn only_auto_rounds_and_never_for_a_checkpoint_in_f32() {
    let (exact, auto) = (cpu::detect(false).unwrap(), cpu::detect(true).unwrap());
    for (kernels, checkpoint, want) in [
        (auto, Dtype::Bfloat16, Dtype::Float16),
        (auto, Dtype::Float16, Dtype::Float16),
        (auto, Dtype::Float32, Dtype::Float32),
        (exact, Dtype::Bfloat16, Dtype::Float32),
    ] {
        assert_eq!(kernels.kv_dtype(Dtype::Float32, checkpoint), want);
        let gains = want == Dtype::Float16 && checkpoint == Dtype::Bfloat16 && auto.cpu.has_bf16();
        assert_eq!(kernels.for_tower(checkpoint).is_some(), gains);
    }
}

#[test]
fn a_tower_multiplies_its_operands_as_bf16_has_them() {
    let bf16 = |x: &Array| through(x, Dtype::Bfloat16);
    for cpu in mlxcel_cpu::Cpu::all().into_iter().filter(|cpu| cpu.has_bf16()) {
        let tower = CpuKernels { cpu, rounding: Rounding::Tower };
        for (rows, inputs, outputs) in [(1, 7, 5), (13, 588, 70), (70, 1101, 300)] {
            let (x, weights) = (gapped(&[1, rows, inputs], 1), random(&[outputs, inputs], 2));
            let matrix = Matrix::dense(cast(&weights, Dtype::Bfloat16).unwrap());
            let got = tower.arrange(matrix).unwrap().multiply(&x, None).unwrap();
            assert_close(inputs, &got, &bf16(&x).matmul(bf16(&weights).t()).unwrap());
        }
        for (length, width) in [(1, 8), (301, 72), (64, 21)] {
            let [queries, keys, values] =
                [1, 2, 3].map(|seed| bf16(&random(&[1, 2, length, width], seed)));
            let (all, options) = (vec![0..length; length as usize], AttentionOptions::scaled(0.5));
            let [got, want] = [&tower as &dyn Kernels, &MlxKernels::DEFAULT].map(|kernels| {
                floats(&attend(kernels, [&queries, &keys, &values], &options, &all).unwrap())
            });
            // Only the weights are rounded here, each by at most 2⁻⁸ of itself, and no value exceeds 1.
            assert!(
                got.iter().zip(want).all(|(got, want)| (got - want).abs() <= 1.0 / 256.0),
                "{length}"
            );
        }
    }
}
