//! Shares the device among the models of a process.
//!
//! A long pass would stop every other model until it ends. MLX lets a process have ten tasks in flight,
//! and beyond those makes a thread wait after each operation that it queues. And the CPU kernels have
//! one pool of threads, where each of a short pass's kernels would wait for one of the long pass's.
//!
//! So where there are several models, a long pass runs in slices of about a layer, and gives way
//! between them. That also serves passes that cannot be cut into chunks, such as an image's.

use std::time::{Duration, Instant};

use mlx_rs::{Array, transforms};
use parking_lot::{Condvar, Mutex};

use super::kernels::merged;
use super::{Optimization, ffi};
use crate::Result;

/// A pass over no more rows than this is over soon, and is not worth the waits between slices.
const SHORT_PASS: usize = 128;
/// The operations in a slice. So few make fewer than ten tasks, on Metal and on a CPU.
const SLICE: usize = 20;

static TENANTS: Tenants = Tenants::new();

/// The models on the device.
struct Tenants {
    counts: Mutex<Counts>,
    changed: Condvar,
}

struct Counts {
    all: usize,
    /// Those that have no work, or are giving way.
    resting: usize,
}

impl Counts {
    fn busy(&self) -> usize {
        self.all.saturating_sub(self.resting)
    }
}

impl Tenants {
    const fn new() -> Self {
        Self { counts: Mutex::new(Counts { all: 0, resting: 0 }), changed: Condvar::new() }
    }

    fn change(&self, change: impl FnOnce(&mut Counts)) {
        change(&mut self.counts.lock());
        self.changed.notify_all();
    }

    fn slices(&self, rows: usize) -> bool {
        rows > SHORT_PASS && self.counts.lock().all > 1
    }

    /// The caller counts as one of the busy.
    fn is_another_busy(&self) -> bool {
        self.counts.lock().busy() > 1
    }

    fn rest<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.change(|counts| counts.resting += 1);
        let outcome = wait();
        self.change(|counts| counts.resting -= 1);
        outcome
    }

    /// Waits until no other model is busy, or for `longest`. With that bound, no model can hold up
    /// another, whatever it is waiting for itself.
    fn give_way(&self, longest: Duration) {
        let is_busy = |counts: &mut Counts| counts.busy() > 0;
        self.rest(|| self.changed.wait_while_for(&mut self.counts.lock(), is_busy, longest));
    }
}

/// One model's presence on the device, which ends when this is dropped. It is busy unless it rests.
pub struct Tenant(&'static Tenants);

impl Tenant {
    /// Announces a model.
    pub fn enter() -> Self {
        Self::among(&TENANTS)
    }

    fn among(tenants: &'static Tenants) -> Self {
        tenants.change(|counts| counts.all += 1);
        Self(tenants)
    }

    /// Calls `wait`, during which the model has no use for the device.
    pub fn rest<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.0.rest(wait)
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        self.0.change(|counts| counts.all -= 1);
    }
}

/// Evaluates the `outputs` of a pass over so many `rows`, and lets other models run meanwhile. Any
/// states of layers among them must be in the layers' order.
pub fn eval<'a>(outputs: impl IntoIterator<Item = &'a Array>, rows: usize) -> Result<()> {
    let outputs = Vec::from_iter(outputs);
    if TENANTS.slices(rows) && Optimization::TimeSlices.is_on() {
        run_slices(&outputs, || TENANTS.is_another_busy(), |time| TENANTS.give_way(time))?;
    }
    Ok(transforms::eval(merged(outputs))?)
}

/// Runs the graph of `outputs`, but for a rest.
///
/// While `is_another_busy`, each slice is waited for, and the others are then offered as much time as
/// it took. Otherwise the next slice is queued first, so that the device does not fall idle.
fn run_slices(
    outputs: &[&Array],
    mut is_another_busy: impl FnMut() -> bool,
    mut give_way: impl FnMut(Duration),
) -> Result<()> {
    let mut running: Option<Array> = None;
    for cut in ffi::graph_cuts(outputs, SLICE)? {
        let started = Instant::now();
        transforms::async_eval([&cut])?;
        transforms::eval(running.replace(cut).iter())?;
        if is_another_busy() {
            transforms::eval(running.take().iter())?;
            give_way(started.elapsed());
        }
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
        outputs.push(join(&tops, 0).unwrap());
        outputs
    }

    #[test]
    fn only_a_long_pass_beside_another_model_is_sliced_and_it_gives_way_only_to_work() {
        static TENANTS: Tenants = Tenants::new();
        let _long = Tenant::among(&TENANTS);
        assert!(!TENANTS.slices(2048));
        let mut other = Tenant::among(&TENANTS);
        assert!(TENANTS.slices(2048) && !TENANTS.slices(20));
        assert!(TENANTS.is_another_busy() && !other.rest(|| TENANTS.is_another_busy()));
        drop(other);
        assert!(!TENANTS.slices(2048) && !TENANTS.is_another_busy());
    }

    #[test]
    fn giving_way_ends_with_the_other_models_work_or_with_its_time() {
        static TENANTS: Tenants = Tenants::new();
        let [_long, mut other] = [(); 2].map(|()| Tenant::among(&TENANTS));
        TENANTS.give_way(Duration::ZERO);
        let waiting = std::thread::spawn(|| TENANTS.give_way(Duration::MAX));
        // The other model does not give way in turn, or neither would run.
        while TENANTS.is_another_busy() {
            std::thread::yield_now();
        }
        assert!(!waiting.is_finished());
        other.rest(|| waiting.join()).unwrap();
    }

    #[test]
    fn a_model_that_gets_work_has_the_device_to_itself_after_each_slice() {
        let (sliced, whole) = (towers(), towers());
        let outputs = Vec::from_iter(&sliced);
        let left = || ffi::pending_operations(&outputs[outputs.len() - 1..]).len();
        let cuts = ffi::graph_cuts(&outputs, SLICE).unwrap();
        let (mut marks, mut turns) = (vec![left()], 0);
        let is_another_busy = || {
            marks.push(left());
            // The other model gets work during the third slice, and keeps it.
            marks.len() > 3
        };
        run_slices(&outputs, is_another_busy, |_| {
            let (done, later) = cuts.split_at(3 + turns);
            assert!(done.iter().all(ffi::is_ready) && !later.iter().any(ffi::is_ready));
            turns += 1;
        })
        .unwrap();
        marks.push(0);
        let longest = marks.windows(2).map(|pair| pair[0] - pair[1]).max().unwrap();
        assert!(turns > 10 && turns == cuts.len() - 2 && longest <= 2 * SLICE, "{marks:?}");
        for (got, want) in sliced.iter().zip(&whole) {
            assert_eq!(got.to_vec_exact::<f32>().unwrap(), want.to_vec_exact::<f32>().unwrap());
        }
    }
}
