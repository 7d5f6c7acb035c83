//! A host's two ends of the ring.

use crate::Result;

/// Messages arrive whole and in order.
pub trait Link {
    /// Queues a message for the next host. The last host's is the first.
    fn send(&self, message: Vec<u8>) -> Result<()>;

    /// Waits for one from the host before. `None` once the first host has finished.
    fn receive(&self) -> Result<Option<Vec<u8>>>;
}
