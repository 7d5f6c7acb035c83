//! How much of a model has been loaded. The sums saturate, since a config can ask for any size.

use std::cell::{Cell, RefCell};

use mlx_rs::Array;

use crate::Streamable;
use crate::backend::Matrix;

#[derive(Default)]
pub(super) struct Tally {
    parameters: Cell<u64>,
    bytes: Cell<u64>,
    /// The part of those bytes that could stay on the disk.
    pub streamable: RefCell<Streamable>,
}

impl Tally {
    pub fn add(&self, shape: &[i32], bytes: u64) {
        self.parameters.update(|total| total.saturating_add(element_count(shape)));
        self.bytes.update(|total| total.saturating_add(bytes));
    }

    pub fn parameters(&self) -> u64 {
        self.parameters.get()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.get()
    }
}

pub(super) fn element_count(shape: &[i32]) -> u64 {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size as u64))
}

pub(super) fn byte_size(array: &Array) -> u64 {
    element_count(array.shape()).saturating_mul(array.item_size() as u64)
}

pub(super) fn plane_bytes(matrix: &Matrix) -> u64 {
    matrix.planes().map(byte_size).fold(0, u64::saturating_add)
}
