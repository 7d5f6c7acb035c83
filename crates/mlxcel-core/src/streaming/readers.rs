//! The threads that read experts.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use parking_lot::{Condvar, Mutex};

use crate::backend::device;
use crate::{Error, ErrorKind, Result};

/// An SSD reaches its full rate only with several reads under way.
pub(super) const THREADS: usize = 8;
/// Waking a thread costs about as much as a part of one task, so each is woken for several.
const TASKS_PER_THREAD: usize = 8;

/// The threads end when this is dropped.
pub(super) struct Readers(flume::Sender<Arc<Job>>);

struct Job {
    work: Box<dyn Fn(usize) -> Result<()> + Send + Sync>,
    tasks: usize,
    /// The first task that no thread has taken.
    next: AtomicUsize,
    progress: Mutex<Progress>,
    has_ended: Condvar,
}

struct Progress {
    tasks_left: usize,
    outcome: Result<()>,
}

/// Work that is under way. Dropping this gives it up, and waits until no thread is in it.
pub(super) struct Read(Arc<Job>);

impl Readers {
    pub fn new() -> Result<Self> {
        let (sender, jobs) = flume::unbounded::<Arc<Job>>();
        for jobs in std::iter::repeat_n(jobs, THREADS) {
            let serve = move || {
                device::run_in_background();
                jobs.iter().for_each(|job| job.take_tasks());
            };
            let spawned = thread::Builder::new().name("mlxcel-reader".into()).spawn(serve);
            spawned.map_err(|error| Error::new(ErrorKind::Backend, error))?;
        }
        Ok(Self(sender))
    }

    /// Has `work` called with each number below `tasks`, after the work that was started earlier.
    pub fn start(
        &self,
        tasks: usize,
        work: impl Fn(usize) -> Result<()> + Send + Sync + 'static,
    ) -> Read {
        let job = Arc::new(Job {
            work: Box::new(work),
            tasks,
            next: AtomicUsize::new(0),
            progress: Mutex::new(Progress { tasks_left: tasks, outcome: Ok(()) }),
            has_ended: Condvar::new(),
        });
        for _ in 0..tasks.div_ceil(TASKS_PER_THREAD).min(THREADS) {
            // If no thread gets it, whoever waits for it does the work.
            _ = self.0.send(job.clone());
        }
        Read(job)
    }
}

impl Job {
    fn take_tasks(&self) {
        while let task = self.next.fetch_add(1, Relaxed)
            && task < self.tasks
        {
            let outcome = catch_unwind(AssertUnwindSafe(|| (self.work)(task)));
            let panicked = |_| Err(Error::new(ErrorKind::Backend, "reading an expert panicked"));
            self.end(1, outcome.unwrap_or_else(panicked));
        }
    }

    fn end(&self, tasks: usize, outcome: Result<()>) {
        let mut progress = self.progress.lock();
        progress.tasks_left -= tasks;
        if progress.outcome.is_ok() {
            progress.outcome = outcome;
        }
        if progress.tasks_left == 0 {
            self.has_ended.notify_all();
        }
    }

    fn wait(&self) -> Result<()> {
        let mut progress = self.progress.lock();
        self.has_ended.wait_while(&mut progress, |progress| progress.tasks_left > 0);
        progress.outcome.clone()
    }
}

impl Read {
    pub fn has_ended(&self) -> bool {
        self.0.progress.lock().tasks_left == 0
    }

    /// Does what no thread has begun.
    pub fn help(&self) {
        self.0.take_tasks();
    }

    pub fn finish(self) -> Result<()> {
        self.help();
        self.0.wait()
    }
}

impl Drop for Read {
    fn drop(&mut self) {
        let job = &self.0;
        job.end(job.tasks.saturating_sub(job.next.fetch_add(job.tasks, Relaxed)), Ok(()));
        _ = job.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finished_read_has_run_each_task_once_and_a_dropped_one_runs_no_more() {
        let readers = Readers::new().unwrap();
        for tasks in (1..40).cycle().take(2000) {
            let start = || {
                let runs = Arc::new(AtomicUsize::new(0));
                let counted = runs.clone();
                let work = move |task: usize| {
                    counted.fetch_add(1_usize << task, Relaxed);
                    Ok(())
                };
                (readers.start(tasks, work), runs)
            };
            let ((dropped, some), (finished, all)) = (start(), start());
            drop(dropped);
            let when_dropped = some.load(Relaxed);
            finished.finish().unwrap();
            assert_eq!([some.load(Relaxed), all.load(Relaxed)], [when_dropped, (1 << tasks) - 1]);
        }
    }

    #[test]
    fn one_tasks_failure_is_the_reads() {
        let work = |task| if task == 5 { Err(Error::model("five")) } else { Ok(()) };
        assert_eq!(
            Readers::new().unwrap().start(20, work).finish().unwrap_err().to_string(),
            "five"
        );
    }
}
