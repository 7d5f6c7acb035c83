//! Which adapter each row of the running pass uses.
//!
//! A model's embedding and head are called without a step, and through wrappers that know nothing of
//! adapters. So the scheduler leaves this where the model's products find it, for the length of a pass.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::Array;

use crate::{Digest, Error, Result};

/// Shared by all the products of one model.
#[derive(Clone, Default)]
pub(crate) struct Selection(Rc<RefCell<Option<Rc<Batch>>>>);

/// One sequence's rows of a pass.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub adapter: Option<Digest>,
    pub rows: usize,
    /// Those that are left after the last layer that writes state.
    pub wanted: usize,
}

/// Puts the selection before it back when it is dropped.
#[must_use]
#[doc(hidden)]
pub struct Selected {
    selection: Selection,
    before: Option<Rc<Batch>>,
}

pub(super) struct Batch {
    /// Those in use.
    pub adapters: Vec<Digest>,
    /// For all rows, and for the wanted ones. `None` if every row has the one adapter.
    rows: Option<[Rows; 2]>,
}

pub(super) struct Rows {
    /// The index of each row's adapter.
    pub owners: Arc<[Option<usize>]>,
    /// For each adapter, `[rows, 1]` booleans.
    pub masks: Vec<Array>,
}

impl Share {
    /// Rows that are all wanted.
    pub fn whole(adapter: Option<Digest>, rows: usize) -> Self {
        Self { adapter, rows, wanted: rows }
    }
}

impl Selection {
    pub fn select(&self, shares: impl Iterator<Item = Share> + Clone) -> Selected {
        let before = self.0.replace(Batch::new(shares).map(Rc::new));
        Selected { selection: self.clone(), before }
    }

    /// Narrows the selection to some of its rows, if those could differ from the others.
    pub fn select_part(&self, shares: impl Iterator<Item = Share> + Clone) -> Option<Selected> {
        self.batch().is_some_and(|batch| batch.rows.is_some()).then(|| self.select(shares))
    }

    pub(super) fn batch(&self) -> Option<Rc<Batch>> {
        self.0.borrow().clone()
    }
}

impl Drop for Selected {
    fn drop(&mut self) {
        self.selection.0.replace(self.before.take());
    }
}

impl Batch {
    fn new(shares: impl Iterator<Item = Share> + Clone) -> Option<Self> {
        let mut adapters = Vec::from_iter(shares.clone().filter_map(|share| share.adapter));
        adapters.sort_unstable();
        adapters.dedup();
        let first = *adapters.first()?;
        let is_mixed = shares.clone().any(|share| share.adapter != Some(first));
        let rows = |count: fn(&Share) -> usize| {
            let owners = shares.clone().flat_map(|share| {
                let owner = adapters.iter().position(|own| Some(*own) == share.adapter);
                std::iter::repeat_n(owner, count(&share))
            });
            Rows::new(owners.collect(), adapters.len())
        };
        let rows = is_mixed.then(|| [rows(|share| share.rows), rows(|share| share.wanted)]);
        Some(Self { adapters, rows })
    }

    /// The owners of an operand with `count` rows. If as many are wanted, they are the same rows.
    pub fn rows(&self, count: usize) -> Result<Option<&Rows>> {
        let Some(both) = &self.rows else {
            return Ok(None);
        };
        let own = both.iter().find(|rows| rows.owners.len() == count);
        own.map(Some).ok_or_else(|| {
            Error::model("this model cannot tell the rows of a batch apart, as adapters need")
        })
    }
}

impl Rows {
    fn new(owners: Arc<[Option<usize>]>, adapters: usize) -> Self {
        let mask = |adapter: usize| {
            let is_own = owners.iter().map(|owner| *owner == Some(adapter));
            Array::from_iter(is_own, &[owners.len() as i32, 1])
        };
        Self { masks: (0..adapters).map(mask).collect(), owners }
    }
}
