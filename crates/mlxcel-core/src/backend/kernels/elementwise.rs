//! Chains of element-wise operations, which MLX compiles into one launch each.

use std::any::Any;
use std::array::from_fn;
use std::cell::RefCell;

use mlx_rs::Array;
use mlx_rs::error::Exception;
use mlx_rs::transforms::compile::compile;

use super::Kernels;
use crate::Result;

/// Takes settings, `N` operands and `K` optional operands, and returns `M` results.
type Chain<S, const N: usize, const K: usize, const M: usize> =
    fn(S, [&Array; N], [Option<&Array>; K]) -> Result<[Array; M]>;

type Compiled = dyn FnMut(&[Array]) -> Result<Vec<Array>, Exception>;

thread_local! {
    /// Each chain that this thread has compiled, by all that its graph depends on but the operands.
    /// The functions are leaked, since MLX's own cache may be gone when the thread drops them.
    static KNOWN: RefCell<Vec<(Box<dyn Any>, &'static mut Compiled)>> = RefCell::default();
}

impl dyn Kernels {
    /// Runs `chain`, which these kernels may compile.
    ///
    /// It is compiled without shapes, so no batch size or length adds a trace, and it must not read
    /// a shape. Each value of `settings` adds one, so those come from the model and not from a
    /// request. MLX fuses a path of at most 11 nodes, in which an operation on two operands is two.
    pub fn elementwise<S, const N: usize, const K: usize, const M: usize>(
        &self,
        settings: S,
        operands: [&Array; N],
        optional: [Option<&Array>; K],
        chain: Chain<S, N, K, M>,
    ) -> Result<[Array; M]>
    where
        S: Copy + PartialEq + 'static,
    {
        if !self.compiles() {
            return chain(settings, operands, optional);
        }
        let given = optional.map(|operand| operand.is_some());
        let traced = move |inputs: &[Array]| {
            let mut rest = inputs[N..].iter();
            let optional = given.map(|is_given| is_given.then(|| rest.next()).flatten());
            let results = chain(settings, from_fn(|index| &inputs[index]), optional);
            results.map(Vec::from).map_err(|error| Exception::custom(error.to_string()))
        };
        let key = (chain as usize, settings, given);
        let inputs = operands.into_iter().chain(optional.into_iter().flatten());
        let results = KNOWN.with_borrow_mut(|known| {
            let place = known.iter().position(|(other, _)| other.downcast_ref() == Some(&key));
            let place = place.unwrap_or_else(|| {
                let function = compile::<_, &[Array], _, Exception>(traced, true);
                known.push((Box::new(key), Box::leak(Box::new(function))));
                known.len() - 1
            });
            known[place].1(&Vec::from_iter(inputs.cloned()))
        })?;
        Ok(results.try_into().expect("a compiled chain has the results of its trace"))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::KernelChoice;
    use crate::backend::ops::scale;

    thread_local!(static TRACES: Cell<usize> = const { Cell::new(0) });

    /// `x · factor + y - z`.
    fn run(factor: f32, x: &Array, y: Option<&Array>, z: Option<&Array>) -> Array {
        let kernels = KernelChoice::Compiled.kernels();
        let results = kernels.elementwise(factor, [x], [y, z], |factor, [x], [y, z]| {
            TRACES.set(TRACES.get() + 1);
            let sum = y.into_iter().try_fold(scale(x, factor)?, |sum, y| sum.add(y))?;
            Ok([z.into_iter().try_fold(sum, |sum, z| sum.subtract(z))?])
        });
        let [result] = results.unwrap();
        result
    }

    #[test]
    fn a_chain_is_traced_once_for_all_shapes() {
        // MLX keeps traces by the thread's stream, which its first operation makes.
        let bias = Array::from_slice(&[1.0f32, 2.0], &[2]).abs().unwrap();
        for rows in 1..40 {
            let x = Array::from_iter((0..2 * rows).map(|at| at as f32), &[rows, 2]);
            let want = Vec::from_iter((0..2 * rows).map(|at| (3 * at + 1 + at % 2) as f32));
            assert_eq!(run(3.0, &x, Some(&bias), None).to_vec_exact::<f32>().unwrap(), want);
        }
        assert_eq!(TRACES.get(), 1);
    }

    #[test]
    fn settings_and_optional_operands_tell_chains_apart() {
        let [x, y] = [5.0, 1.0].map(Array::from_f32);
        let results = [
            run(2.0, &x, Some(&y), None),
            run(2.0, &x, None, Some(&y)),
            run(3.0, &x, Some(&y), None),
        ];
        assert_eq!(results.map(|result| result.item_exact::<f32>()), [11.0, 9.0, 16.0]);
    }
}
