//! Counts on Linux the dispatches and barriers that Metal would run. Only tests link this crate.
//!
//! `counter.cpp` does the work, and `scripts/count_dispatches.py` preloads the same file.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

use mlx_sys as _;

unsafe extern "C" {
    safe fn mlxcel_dispatches_start();
    safe fn mlxcel_dispatches_stop() -> *const c_char;
}

/// What Metal would run for some work.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Count {
    /// The name of each dispatch, in order. A copy of an operand of `Name` is `copy>Name`.
    pub dispatches: Vec<String>,
    /// How often a dispatch waits for those before it.
    pub barriers: usize,
}

/// Counts what `work` evaluates on this thread. It must evaluate all the fused operations that it
/// builds.
pub fn count(work: impl FnOnce()) -> Count {
    mlxcel_dispatches_start();
    work();
    // SAFETY: the result is a C string, which lives until this thread's next call.
    let lines = unsafe { CStr::from_ptr(mlxcel_dispatches_stop()) }.to_string_lossy();
    let (barriers, dispatches): (Vec<_>, _) =
        lines.split_whitespace().map(String::from).partition(|word| word == "|");
    Count { dispatches, barriers: barriers.len() }
}

#[cfg(test)]
mod tests {
    use mlx_rs::{Array, fast, transforms};

    use super::*;

    fn ramp(shape: &[i32]) -> Array {
        Array::from_iter((0..shape.iter().product()).map(|at: i32| (at as f32).sin()), shape)
    }

    #[track_caller]
    fn assert_runs(build: impl FnOnce() -> Array, dispatches: &[&str], barriers: usize) {
        let count = count(|| transforms::eval([&build()]).unwrap());
        assert_eq!(count.dispatches, dispatches);
        assert_eq!(count.barriers, barriers);
    }

    #[test]
    fn only_a_dispatch_that_reads_a_new_result_waits() {
        let x = ramp(&[4]);
        let sum = |a: Array, b: Array| a.add(b).unwrap();
        assert_runs(|| sum(x.exp().unwrap(), x.abs().unwrap()), &["Abs", "Exp", "Add"], 1);
        assert_runs(|| sum(x.exp().unwrap().abs().unwrap(), x.clone()), &["Exp", "Abs", "Add"], 2);
    }

    #[test]
    fn a_reshape_costs_only_if_it_copies() {
        let x = ramp(&[2, 3]);
        assert_runs(|| x.reshape(&[6]).unwrap(), &[], 0);
        assert_runs(|| x.t().reshape(&[6]).unwrap(), &["Reshape"], 0);
    }

    #[test]
    fn a_norm_copies_a_slice_of_several_rows_and_keeps_its_values() {
        let norm = |rows| {
            let half = ramp(&[rows, 8]).split_at_indices(&[4], 1).unwrap().remove(1);
            fast::rms_norm(half, None, 1e-5).unwrap()
        };
        let uncounted = norm(3).to_vec_exact::<f32>().unwrap();
        assert_runs(|| norm(1), &["RMSNorm"], 0);
        assert_runs(|| norm(3), &["copy>RMSNorm", "RMSNorm"], 1);
        count(|| assert_eq!(norm(3).to_vec_exact::<f32>().unwrap(), uncounted));
    }
}
