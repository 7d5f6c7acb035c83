//! One memory budget for all the models of a process.
//!
//! The models' KV caches share a pool: three quarters of the memory that all the weights leave, or
//! all of that memory under a common limit. Each model can count on a share of the pool, and a busy
//! model borrows what the others are not using.

use std::sync::{Arc, LazyLock};

use mlxcel_core::Streaming;
use parking_lot::Mutex;

use super::machine::Memory;

/// The memory that a model asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    /// The weights that are in memory, with those of any draft model.
    pub weight_bytes: u64,
    pub caches: CacheClaim,
    /// The weights that stay on the disk.
    pub streaming: Streaming,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum CacheClaim {
    /// What the model's own memory limit leaves for caches, regardless of other models.
    Fixed(u64),
    /// A part of the pool. A busy model gets `at_least` even if the weights leave no pool.
    Shared { at_least: u64 },
}

impl Claim {
    /// The claim of a model whose weights are all in memory.
    pub fn resident(weight_bytes: u64, caches: CacheClaim) -> Self {
        Self { weight_bytes, caches, streaming: Streaming::default() }
    }

    /// The bytes of the pool that are set aside for this model before the rest is divided.
    fn minimum(&self) -> u64 {
        match self.caches {
            CacheClaim::Fixed(_) => 0,
            CacheClaim::Shared { at_least } => at_least,
        }
    }
}

/// The pool for caches, divided among some models.
struct Division {
    pool: u64,
    /// What is left once each model has its minimum. `None` if the minimums do not fit.
    spare: Option<u64>,
    models: u64,
}

impl Division {
    fn share(&self, claim: &Claim) -> u64 {
        match self.spare {
            Some(spare) => claim.minimum() + spare / self.models,
            None => self.pool / self.models,
        }
    }
}

/// What each model of a process holds.
pub(crate) struct Ledger {
    pub memory: Memory,
    /// Whether `memory` is a limit that the user set. No quarter of such a limit is held back.
    is_limit: bool,
    entries: Mutex<Vec<Entry>>,
}

struct Entry {
    id: u64,
    claim: Claim,
    held_bytes: u64,
    is_busy: bool,
    /// Wakes the model's engine, so that it sees its smaller budget even while idle.
    wake: Box<dyn Fn() + Send>,
}

/// One model's entry, which is removed when this is dropped.
pub(crate) struct Account {
    ledger: Arc<Ledger>,
    id: u64,
}

/// One model's place among the others, at one moment.
struct Standing {
    caches: CacheClaim,
    is_busy: bool,
    share: u64,
    /// The pool, less what the others hold.
    unheld: u64,
    /// `unheld`, less what the other busy models may yet take of their shares.
    unreserved: u64,
}

impl Ledger {
    pub fn new(memory: Memory) -> Arc<Self> {
        Arc::new(Self { memory, is_limit: false, entries: Mutex::default() })
    }

    /// A ledger for models whose weights and caches get `bytes` together.
    pub fn with_limit(bytes: u64) -> Arc<Self> {
        let memory = Memory { total_bytes: bytes, usable_bytes: bytes };
        Arc::new(Self { memory, is_limit: true, entries: Mutex::default() })
    }

    pub fn of_process() -> Arc<Self> {
        static LEDGER: LazyLock<Arc<Ledger>> = LazyLock::new(|| Ledger::new(Memory::of_machine()));
        LEDGER.clone()
    }

    /// What the caches of a model would get if it were the only one.
    pub fn budget_alone(&self, claim: Claim) -> u64 {
        match claim.caches {
            CacheClaim::Fixed(bytes) => bytes,
            CacheClaim::Shared { at_least } => self.divide(&[claim]).pool.max(at_least),
        }
    }

    /// Whether these models fit together, each with its minimum and with a cache of the given bytes.
    pub fn has_room(&self, needs: &[(Claim, u64)]) -> bool {
        let division = self.divide(&Vec::from_iter(needs.iter().map(|(claim, _)| *claim)));
        division.spare.is_some()
            && needs.iter().all(|(claim, bytes)| *bytes <= division.share(claim))
    }

    fn divide(&self, claims: &[Claim]) -> Division {
        let weight_bytes = total(claims.iter().map(|claim| claim.weight_bytes));
        let usable_bytes = self.memory.usable_bytes;
        let pool = if self.is_limit {
            usable_bytes.saturating_sub(weight_bytes)
        } else {
            cache_pool(usable_bytes, weight_bytes)
        };
        let spare = pool.checked_sub(total(claims.iter().map(Claim::minimum)));
        Division {
            pool,
            spare: spare.filter(|_| weight_bytes <= usable_bytes),
            models: claims.len() as u64,
        }
    }

    /// Enters a model before its weights are loaded, so that the others make room meanwhile.
    pub fn open(self: &Arc<Self>, claim: Claim, wake: impl Fn() + Send + 'static) -> Account {
        let mut entries = self.entries.lock();
        for entry in entries.iter() {
            (entry.wake)();
        }
        let id = entries.last().map_or(0, |last| last.id + 1);
        entries.push(Entry { id, claim, held_bytes: 0, is_busy: false, wake: Box::new(wake) });
        Account { ledger: self.clone(), id }
    }
}

/// What caches get of `memory_bytes`. The rest is for activations and for other programs.
pub(crate) fn cache_pool(memory_bytes: u64, weight_bytes: u64) -> u64 {
    memory_bytes.saturating_sub(weight_bytes) / 4 * 3
}

impl Account {
    /// Records what the model's caches hold, and whether it has work.
    pub fn record(&self, held_bytes: u64, is_busy: bool) {
        let mut entries = self.ledger.entries.lock();
        if let Some(entry) = entries.iter_mut().find(|entry| entry.id == self.id) {
            entry.held_bytes = held_bytes;
            entry.is_busy = is_busy;
        }
    }

    /// What the model's caches may hold after the next step.
    pub fn step_budget(&self) -> u64 {
        let Standing { caches, is_busy, share, unreserved, .. } = self.standing();
        match caches {
            CacheClaim::Fixed(bytes) => bytes,
            CacheClaim::Shared { at_least } if is_busy => unreserved.max(at_least),
            // An idle engine sleeps and cannot give memory back, so it borrows none.
            CacheClaim::Shared { .. } => unreserved.min(share),
        }
    }

    /// The largest cache that a new request may grow to. This counts the model's whole share,
    /// because other models give back what they borrowed before the request needs it.
    pub fn request_budget(&self) -> u64 {
        let Standing { caches, share, unheld, .. } = self.standing();
        match caches {
            CacheClaim::Fixed(bytes) => bytes,
            CacheClaim::Shared { at_least } => unheld.max(share).max(at_least),
        }
    }

    fn standing(&self) -> Standing {
        let entries = self.ledger.entries.lock();
        let division = self.ledger.divide(&Vec::from_iter(entries.iter().map(|entry| entry.claim)));
        let pool = division.pool;
        let this = entries.iter().find(|entry| entry.id == self.id).expect("the account is open");
        let others = || entries.iter().filter(|entry| entry.id != self.id);
        Standing {
            caches: this.claim.caches,
            is_busy: this.is_busy,
            share: division.share(&this.claim),
            unheld: pool.saturating_sub(total(others().map(|other| other.held_bytes))),
            unreserved: pool.saturating_sub(total(others().map(|other| other.reserved(&division)))),
        }
    }
}

impl Entry {
    /// What the other models must leave to this one.
    fn reserved(&self, division: &Division) -> u64 {
        let share = division.share(&self.claim);
        let promised = match self.claim.caches {
            _ if !self.is_busy => 0,
            CacheClaim::Fixed(bytes) => bytes.min(share),
            CacheClaim::Shared { .. } => share,
        };
        promised.max(self.held_bytes)
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.ledger.entries.lock().retain(|entry| entry.id != self.id);
    }
}

fn total(bytes: impl Iterator<Item = u64>) -> u64 {
    bytes.fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARED: CacheClaim = CacheClaim::Shared { at_least: 10 };

    fn ledger() -> Arc<Ledger> {
        Ledger::new(Memory { total_bytes: 1500, usable_bytes: 1000 })
    }

    fn busy(ledger: &Arc<Ledger>, weight_bytes: u64, caches: CacheClaim) -> Account {
        let account = ledger.open(Claim::resident(weight_bytes, caches), || ());
        account.record(0, true);
        account
    }

    #[test]
    fn a_model_borrows_what_another_leaves_and_gives_it_back() {
        let ledger = ledger();
        let first = busy(&ledger, 100, SHARED);
        assert_eq!(first.step_budget(), 675);
        let second = busy(&ledger, 100, SHARED);
        assert_eq!([first.step_budget(), second.step_budget()], [300, 300]);

        second.record(50, false);
        assert_eq!(first.step_budget(), 550);
        first.record(550, true);
        second.record(50, true);
        assert_eq!([first.step_budget(), second.step_budget()], [300, 50]);
        assert_eq!(second.request_budget(), 300);
        first.record(300, true);
        assert_eq!(second.step_budget(), 300);

        drop(first);
        assert_eq!(second.step_budget(), 675);
    }

    #[test]
    fn a_model_with_its_own_limit_keeps_it_and_counts_against_the_rest() {
        let ledger = ledger();
        let shared = busy(&ledger, 100, SHARED);
        let limited = busy(&ledger, 100, CacheClaim::Fixed(5000));
        shared.record(300, true);
        assert_eq!([limited.step_budget(), limited.request_budget()], [5000, 5000]);
        limited.record(500, true);
        assert_eq!(shared.step_budget(), 100);
    }

    #[test]
    fn a_common_limit_gives_each_model_its_minimum_and_is_not_exceeded() {
        let ledger = Ledger::with_limit(1000);
        let hungry = CacheClaim::Shared { at_least: 500 };
        let first = busy(&ledger, 100, hungry);
        assert_eq!(first.step_budget(), 900);
        let second = busy(&ledger, 290, SHARED);
        assert_eq!([first.step_budget(), second.step_budget()], [550, 60]);

        let has_room = |weight_bytes, cache_bytes| {
            ledger.has_room(&[
                (Claim::resident(100, hungry), 0),
                (Claim::resident(weight_bytes, SHARED), cache_bytes),
            ])
        };
        assert!(has_room(390, 0) && !has_room(391, 0));
        assert!(has_room(290, 60) && !has_room(290, 61));
    }

    #[test]
    fn models_whose_weights_leave_no_room_still_answer_but_keep_nothing() {
        let ledger = ledger();
        let _first = busy(&ledger, 700, SHARED);
        let second = busy(&ledger, 700, SHARED);
        assert_eq!([second.step_budget(), second.request_budget()], [10, 10]);
        second.record(10, false);
        assert_eq!(second.step_budget(), 0);
    }
}
