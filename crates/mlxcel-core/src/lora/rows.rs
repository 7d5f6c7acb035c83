//! Which adapter each row of a forward pass uses.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::Array;

use crate::{Digest, Error, Result};

/// The adapter of each row of a forward pass. The default runs every row on the base model.
///
/// A decoder's layers get it from [`Step::lora`](crate::Step::lora). A clone is cheap.
#[derive(Clone, Default)]
pub struct LoraRows(Assignment);

/// The [`LoraRows`] for networks that take no adapters: vision towers, encoders and assistants.
///
/// A layer that adapters can change panics if it is given this, as it would otherwise answer with
/// the base model in the adapter's place.
pub const NO_LORA: &LoraRows = &LoraRows(Assignment::NotAdaptable);

/// The consecutive rows that one sequence has in a pass.
#[derive(Clone, Copy)]
pub(crate) struct LoraRun {
    /// The sequence's adapter, or `None` for the base model.
    pub adapter: Option<Digest>,
    /// How many rows the sequence has.
    pub rows: usize,
    /// How many of the rows are left after the last layer that writes state.
    pub wanted: usize,
}

#[derive(Clone, Default)]
enum Assignment {
    #[default]
    BaseModel,
    Adapted(Rc<AdaptedRows>),
    NotAdaptable,
}

/// The rows of a pass in which at least one row has an adapter.
pub(super) struct AdaptedRows {
    /// The distinct adapters of the pass.
    pub adapters: Vec<Digest>,
    /// For all rows, and for the wanted rows. `None` if every row has the same adapter.
    mixed: Option<[MixedRows; 2]>,
}

/// Tells apart rows whose adapters differ.
pub(super) struct MixedRows {
    /// For each row, the index of its adapter in [`AdaptedRows::adapters`].
    pub indices: Arc<[Option<usize>]>,
    /// For each adapter, `[rows, 1]` booleans that mark its rows.
    pub masks: Vec<Array>,
}

impl LoraRows {
    /// The rows of `runs`, one run after another. If no run has an adapter, nothing is allocated.
    pub(crate) fn new(runs: impl Iterator<Item = LoraRun> + Clone) -> Self {
        let mut adapters = Vec::from_iter(runs.clone().filter_map(|run| run.adapter));
        adapters.sort_unstable();
        adapters.dedup();
        let Some(&first) = adapters.first() else {
            return Self::default();
        };
        let is_mixed = runs.clone().any(|run| run.adapter != Some(first));
        let mixed_rows = |count: fn(&LoraRun) -> usize| {
            let indices = runs.clone().flat_map(|run| {
                let index = adapters.iter().position(|&adapter| Some(adapter) == run.adapter);
                std::iter::repeat_n(index, count(&run))
            });
            MixedRows::new(indices.collect(), adapters.len())
        };
        let mixed = is_mixed.then(|| [mixed_rows(|run| run.rows), mixed_rows(|run| run.wanted)]);
        Self(Assignment::Adapted(Rc::new(AdaptedRows { adapters, mixed })))
    }

    /// What a LoRA target has to apply. `None` if every row runs on the base model.
    pub(super) fn adapted(&self) -> Option<&AdaptedRows> {
        match &self.0 {
            Assignment::BaseModel => None,
            Assignment::Adapted(rows) => Some(rows),
            Assignment::NotAdaptable => {
                panic!("a layer that adapters can change was given NO_LORA, not `step.lora()`")
            }
        }
    }
}

impl AdaptedRows {
    /// The adapters of an input with `count` rows, or `None` if all rows have the same adapter.
    ///
    /// The count tells whether the input has all rows or only the wanted rows. If the two counts are
    /// equal, so are the rows.
    pub fn mixed(&self, count: usize) -> Result<Option<&MixedRows>> {
        let Some(all_and_wanted) = &self.mixed else {
            return Ok(None);
        };
        let rows = all_and_wanted.iter().find(|rows| rows.indices.len() == count);
        rows.map(Some).ok_or_else(|| {
            Error::model("this model cannot tell the rows of a batch apart, as adapters need")
        })
    }
}

impl MixedRows {
    fn new(indices: Arc<[Option<usize>]>, adapters: usize) -> Self {
        let mask = |adapter: usize| {
            let uses_adapter = indices.iter().map(|index| *index == Some(adapter));
            Array::from_iter(uses_adapter, &[indices.len() as i32, 1])
        };
        Self { masks: (0..adapters).map(mask).collect(), indices }
    }
}

thread_local! {
    static SCOPED_ROWS: RefCell<LoraRows> = RefCell::default();
}

/// Runs `work` with `rows` as the adapters of a decoder's `embed` and `head`. Only
/// [`forward`](crate::forward()) calls this.
///
/// Those two methods of [`LanguageModel`](crate::LanguageModel) take no `Step`, and are called
/// through wrappers that know nothing of adapters. Every other layer gets its adapters as an argument.
pub(crate) fn with_rows<T>(rows: &LoraRows, work: impl FnOnce() -> T) -> T {
    /// Restores the outer scope's rows, even if `work` panics.
    struct Restore(LoraRows);

    impl Drop for Restore {
        fn drop(&mut self) {
            SCOPED_ROWS.set(std::mem::take(&mut self.0));
        }
    }

    let _restore = Restore(SCOPED_ROWS.replace(rows.clone()));
    work()
}

/// The rows of the innermost [`with_rows`]. Only a decoder's `embed` and `head` may ask.
pub(crate) fn scoped_rows() -> LoraRows {
    SCOPED_ROWS.with_borrow(LoraRows::clone)
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    fn row_with(adapter: Digest) -> LoraRows {
        LoraRows::new([LoraRun { adapter: Some(adapter), rows: 1, wanted: 1 }].into_iter())
    }

    fn scoped_adapters() -> Vec<Digest> {
        scoped_rows().adapted().map_or_else(Vec::new, |rows| rows.adapters.clone())
    }

    #[test]
    fn a_scope_ends_with_its_work_even_if_that_panics() {
        with_rows(&row_with([1; 32]), || {
            let inner = || with_rows(&row_with([2; 32]), || panic!("in a layer"));
            assert!(catch_unwind(inner).is_err());
            assert_eq!(scoped_adapters(), [[1; 32]]);
        });
        assert!(scoped_adapters().is_empty());
    }
}
