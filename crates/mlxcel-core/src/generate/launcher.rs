//! Starts the device on work that the host will not wait for yet.

use mlx_rs::{Array, transforms};

use crate::Result;
use crate::backend::device;

#[derive(Default)]
pub(super) struct Launcher {
    /// While this is `Some`, it counts the operations that are launched.
    pub operations: Option<usize>,
}

impl Launcher {
    pub fn launch<'a>(&mut self, arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
        let outputs = Vec::from_iter(arrays);
        if let Some(operations) = &mut self.operations {
            *operations += device::pending_operations(&outputs).len();
        }
        Ok(transforms::async_eval(outputs)?)
    }
}
