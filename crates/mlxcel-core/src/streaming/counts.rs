//! How often streamed experts were in memory when they were needed.

use parking_lot::Mutex;

static OF_PROCESS: Mutex<ExpertCounts> = Mutex::new(ExpertCounts { hits: 0, misses: 0 });

/// Uses of streamed experts. Each expert that a pass needs counts once in each layer.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct ExpertCounts {
    /// The uses of an expert that was in memory, or had been read ahead.
    pub hits: u64,
    /// The uses that waited for the disk.
    pub misses: u64,
}

impl ExpertCounts {
    /// The uses by all models that this process has run.
    pub fn of_process() -> Self {
        *OF_PROCESS.lock()
    }

    /// The uses that have been added to `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        Self { hits: self.hits - earlier.hits, misses: self.misses - earlier.misses }
    }

    /// Adds `more` to a model's counts, and to those of the process.
    pub(super) fn record(self, more: Self) -> Self {
        let add = |to: Self| Self { hits: to.hits + more.hits, misses: to.misses + more.misses };
        let mut of_process = OF_PROCESS.lock();
        *of_process = add(*of_process);
        add(self)
    }
}
