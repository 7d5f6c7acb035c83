//! One linear layer of the experts that are in memory, as the model's layers see it.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, Dtype};

use crate::backend::{Chosen, Projection};
use crate::{Error, ErrorKind, Result};

/// A stack with a matrix for each slot. Clones share it, and see it replaced when the slots are resized.
#[derive(Clone, Default)]
pub(super) struct SlotStack {
    whole: Rc<RefCell<Option<Rc<dyn Projection>>>>,
    /// Set if this is a view of some outputs.
    outputs: Option<Range<i32>>,
}

impl SlotStack {
    pub fn replace(&self, whole: Option<Rc<dyn Projection>>) {
        self.whole.replace(whole);
    }
}

impl Projection for SlotStack {
    fn multiply_chosen(&self, x: &Array, chosen: Chosen) -> Result<Array> {
        let lost = || Error::new(ErrorKind::OutOfMemory, "there was no memory for the experts");
        let whole = self.whole.borrow().clone().ok_or_else(lost)?;
        match self.outputs.clone() {
            Some(outputs) => whole.outputs(outputs)?.multiply_chosen(x, chosen),
            None => whole.multiply_chosen(x, chosen),
        }
    }

    fn outputs(&self, range: Range<i32>) -> Result<Rc<dyn Projection>> {
        let first = self.outputs.as_ref().map_or(0, |outputs| outputs.start);
        Ok(Rc::new(Self { outputs: Some(first + range.start..first + range.end), ..self.clone() }))
    }

    fn multiply(&self, _: &Array, _: Option<&Array>) -> Result<Array> {
        Err(only_by_choice())
    }

    fn rows(&self, _: &Array, _: Dtype) -> Result<Array> {
        Err(only_by_choice())
    }

    fn arrays(&self) -> Vec<&Array> {
        Vec::new()
    }
}

fn only_by_choice() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "experts that are read from the disk cannot be used all at once",
    )
}
