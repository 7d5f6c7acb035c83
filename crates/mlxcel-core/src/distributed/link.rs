//! A host's two ends of the ring.

use crate::Result;

/// Carries messages round the ring, whole and in order.
pub trait Link {
    /// Queues a message for the next host. The first host comes after the last.
    fn send(&self, message: Vec<u8>) -> Result<()>;

    /// Waits for a message from the host before. `None` once the first host has finished.
    fn receive(&self) -> Result<Option<Vec<u8>>>;
}
