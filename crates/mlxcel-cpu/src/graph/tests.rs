use mlx_rs::transforms::async_eval;

use super::*;

fn row(values: &[f32]) -> Array {
    Array::from_slice(values, &[values.len() as i32])
}

/// `a + b` and `a − b`.
fn sum_and_difference(cpu: Cpu, a: &Array, b: &Array) -> [Array; 2] {
    let kernel: Kernel<()> = |(), inputs, outputs| {
        for (at, (a, b)) in inputs[0].dense_f32().iter().zip(&*inputs[1].dense_f32()).enumerate() {
            (outputs[0][at], outputs[1][at]) = (a + b, a - b);
        }
    };
    cpu.launch_many(c"Both", kernel, (), &[a, b], [a.shape(); 2]).unwrap()
}

/// `x` with 1 added to each value.
fn incremented(cpu: Cpu, x: &Array) -> Array {
    let kernel: Kernel<()> = |(), _, outputs| outputs[0].iter_mut().for_each(|value| *value += 1.0);
    cpu.add_node(c"Increment", kernel, (), &[x], Outputs::Overwritten(1)).unwrap().remove(0)
}

fn address(x: &Array) -> usize {
    x.as_slice::<f32>().as_ptr().addr()
}

#[test]
fn an_output_that_cannot_be_allocated_is_an_error() {
    let Some(cpu) = Cpu::detect() else { return };
    let write_first = |x: &Array, shape: &[i32]| {
        let kernel: Kernel<()> = |(), _, outputs| outputs[0][0] = 7.0;
        cpu.launch(c"WriteFirst", kernel, (), &[x], shape).unwrap()
    };
    let huge = || write_first(&row(&[0.0]), &[1 << 30, 1 << 25]);
    let after_huge_scratch = write_first(&huge(), &[1]);
    assert_eq!(merge(&[&after_huge_scratch]), Some(1));
    for x in [huge(), after_huge_scratch] {
        let error = x.eval().unwrap_err();
        assert!(error.what().contains("out of memory"), "{error}");
    }
    assert_eq!(write_first(&row(&[0.0]), &[1]).as_slice::<f32>(), [7.0]);
}

#[test]
fn a_chain_of_kernels_becomes_one_node_and_an_operation_of_mlx_cuts_it() {
    let Some(cpu) = Cpu::detect() else { return };
    let twice_over = |[a, b]: [Array; 2]| {
        let [a, b] = sum_and_difference(cpu, &a, &b);
        sum_and_difference(cpu, &a, &b)
    };
    let [a, b] = twice_over(twice_over([row(&[1.0]), row(&[3.0])]));
    assert_eq!(merge(&[&a, &b]), Some(1));
    assert_eq!([a.item_exact::<f32>(), b.item_exact()], [4.0, 12.0]);

    let [a, b] = twice_over([row(&[1.0]), row(&[3.0])]);
    let [a, b] = twice_over([a.negative().unwrap(), b]);
    assert_eq!(merge(&[&a, &b]), Some(3));
    assert_eq!([a.item_exact::<f32>(), b.item_exact()], [-4.0, 12.0]);
}

#[test]
fn every_array_of_a_random_graph_that_is_still_held_keeps_its_value() {
    let Some(cpu) = Cpu::detect() else { return };
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut held = vec![(row(&[1.0; 3]), 1.0_f32), (row(&[0.5; 3]), 0.5)];
        for _ in 0..rng.usize(1..120) {
            let [(a, x), (b, y)] = [(); 2].map(|()| rng.choice(&held).unwrap().clone());
            match rng.u8(..24) {
                0 | 1 => held.push((a.multiply(row(&[0.25; 3])).unwrap(), 0.25 * x)),
                2..6 => held.push((incremented(cpu, &a), x + 1.0)),
                6 => {
                    merge(&[&a, &b]);
                    async_eval([&a]).unwrap();
                }
                _ => held.extend(sum_and_difference(cpu, &a, &b).into_iter().zip([x + y, x - y])),
            }
            while held.len() > rng.usize(2..8) {
                held.remove(rng.usize(..held.len()));
            }
        }
        merge(&[&held[held.len() - 1].0]);
        for (array, expected) in held.iter().rev() {
            assert_eq!(array.as_slice::<f32>(), [*expected; 3], "seed {seed}");
        }
    }
}

#[test]
fn a_write_is_in_place_in_a_buffer_that_nothing_else_holds() {
    let Some(cpu) = Cpu::detect() else { return };
    let mut buffer = incremented(cpu, &row(&[0.0; 4096]));
    let first = address(&buffer);
    for count in 2..6 {
        // Queued work holds its operands until the stream has come to its end.
        incremented(cpu, &row(&[0.0])).eval().unwrap();
        buffer = incremented(cpu, &buffer);
        let [sum, _] = sum_and_difference(cpu, &buffer, &buffer);
        assert_eq!(merge(&[&sum]), Some(1));
        assert_eq!(sum.as_slice::<f32>()[0], 2.0 * count as f32);
        assert_eq!(address(&buffer), first);
    }
}

#[test]
fn a_write_leaves_a_clone_and_a_view_of_the_buffer_as_they_were() {
    let Some(cpu) = Cpu::detect() else { return };
    let shares: [fn(&Array) -> Array; 2] = [Array::clone, |x| x.reshape(&[2, 2]).unwrap()];
    for share in shares {
        for is_merged in [false, true] {
            let mut buffer = incremented(cpu, &row(&[0.0; 4]));
            let other = share(&buffer);
            other.eval().unwrap();
            buffer = incremented(cpu, &buffer);
            let [sum, _] = sum_and_difference(cpu, &buffer, &buffer);
            if is_merged {
                merge(&[&sum]);
            }
            assert_eq!(sum.as_slice::<f32>(), [4.0; 4]);
            assert_eq!(other.as_slice::<f32>(), [1.0; 4]);
        }
    }
}
