//! Shares the device among the models of a process.
//!
//! MLX lets a process have ten tasks in flight, and beyond those makes a thread wait after each
//! operation that it queues. A long pass keeps all ten, so another model would stand still until that
//! pass ends. So where there are several models, a long pass runs in slices of less than a layer.
//! That also serves passes that cannot be cut into chunks, such as an image's or an encoder's.

use std::sync::atomic::{AtomicUsize, Ordering};

use mlx_rs::{Array, transforms};

use super::{Optimization, ffi};
use crate::Result;

/// A pass over no more rows than this is over soon, and is not worth the waits between slices.
const SHORT_PASS: usize = 128;
/// The operations in a slice. So few make fewer than ten tasks, on Metal and on a CPU.
const SLICE: usize = 20;

static TENANTS: AtomicUsize = AtomicUsize::new(0);
static BUSY_TENANTS: AtomicUsize = AtomicUsize::new(0);

/// One model's presence on the device. It is busy at first, and leaves when it is dropped.
pub struct Tenant {
    is_busy: bool,
}

impl Tenant {
    /// Announces a model.
    pub fn enter() -> Self {
        TENANTS.fetch_add(1, Ordering::Relaxed);
        BUSY_TENANTS.fetch_add(1, Ordering::Relaxed);
        Self { is_busy: true }
    }

    /// Calls `wait`, during which the model has no use for the device.
    pub fn idle<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        BUSY_TENANTS.fetch_sub(1, Ordering::Relaxed);
        self.is_busy = false;
        let outcome = wait();
        BUSY_TENANTS.fetch_add(1, Ordering::Relaxed);
        self.is_busy = true;
        outcome
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        BUSY_TENANTS.fetch_sub(self.is_busy.into(), Ordering::Relaxed);
        TENANTS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Evaluates the `outputs` of a pass over so many `rows`, and lets other models run meanwhile.
pub fn eval<'a>(outputs: impl IntoIterator<Item = &'a Array>, rows: usize) -> Result<()> {
    let outputs = Vec::from_iter(outputs);
    if is_sliced(rows, TENANTS.load(Ordering::Relaxed)) && Optimization::TimeSlices.is_on() {
        run_slices(&outputs, || BUSY_TENANTS.load(Ordering::Relaxed) > 1)?;
    }
    Ok(transforms::eval(outputs)?)
}

fn is_sliced(rows: usize, tenants: usize) -> bool {
    rows > SHORT_PASS && tenants > 1
}

/// Runs the graph of `outputs`, but for a rest. While `is_another_busy`, each slice ends before the
/// next is queued. Otherwise the next is queued first, so that the device does not fall idle.
fn run_slices(outputs: &[&Array], mut is_another_busy: impl FnMut() -> bool) -> Result<()> {
    let mut running: Option<Array> = None;
    for cut in ffi::graph_cuts(outputs, SLICE)? {
        if is_another_busy() {
            transforms::eval(running.take().iter())?;
        }
        transforms::async_eval([&cut])?;
        transforms::eval(running.replace(cut).iter())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use mlx_rs::ops;

    use super::*;
    use crate::backend::ops::{join, split};

    /// Two towers of residual layers, as of two images. Each layer's state is an output too.
    fn towers() -> Vec<Array> {
        let mut outputs = Vec::new();
        let tops = [0.5, 2.0].map(|seed| {
            let mut x = ops::full::<f32>(&[64, 64], Array::from_f32(seed)).unwrap();
            for _ in 0..30 {
                let [gate, up] = split(&x.matmul(&x).unwrap().sin().unwrap(), 1, [32; 2]).unwrap();
                outputs.push(gate.cos().unwrap());
                x = x.add(join(&[gate.multiply(&up).unwrap(), up], 1).unwrap()).unwrap();
            }
            x
        });
        outputs.insert(0, join(&tops, 0).unwrap());
        outputs
    }

    #[test]
    fn only_a_long_pass_beside_another_model_is_sliced() {
        let cases = [(2048, 2), (2048, 1), (2048, 0), (20, 2)];
        assert_eq!(cases.map(|(rows, all)| is_sliced(rows, all)), [true, false, false, false]);
    }

    #[test]
    fn a_model_that_gets_work_waits_for_two_slices_at_most() {
        let (sliced, whole) = (towers(), towers());
        let outputs = Vec::from_iter(&sliced);
        let (top, mut left) = (&outputs[..1], Vec::new());
        let cuts = ffi::graph_cuts(&outputs, SLICE).unwrap();
        run_slices(&outputs, || {
            // Another model gets work as the fourth slice is due, and keeps it.
            let slice = left.len();
            left.push(ffi::pending_operations(top).len());
            let in_flight = cuts[..slice].iter().filter(|cut| !ffi::is_ready(cut)).count();
            assert!(in_flight <= 1, "{in_flight} slices are in flight");
            slice >= 3
        })
        .unwrap();
        left.extend([ffi::pending_operations(top).len(), 0]);
        let longest = left.windows(2).map(|pair| pair[0] - pair[1]).max().unwrap();
        assert!(left[0] > 15 * SLICE && longest <= 2 * SLICE, "{left:?}");
        for (got, want) in sliced.iter().zip(&whole) {
            assert_eq!(got.to_vec_exact::<f32>().unwrap(), want.to_vec_exact::<f32>().unwrap());
        }
    }
}
