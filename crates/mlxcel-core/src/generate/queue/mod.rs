//! How a decode pass is queued on the device behind one that is still running.

mod command_buffers;
mod in_place;
#[cfg(test)]
mod tests;

pub(super) use command_buffers::CommandBuffers;
pub(super) use in_place::launch_over;
