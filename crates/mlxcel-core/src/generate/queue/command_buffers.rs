//! How much work Metal gets in one command buffer.
//!
//! MLX commits a command buffer after about 50 operations or 50 million values, and counts a whole
//! stack of experts for each use of it. That lets the GPU start early, which a pass that is queued
//! behind another does not need.

use std::ffi::CStr;

use crate::backend::Optimization;
use crate::backend::device::{self, Override};

const LIMITS: [&CStr; 2] = [c"MLX_MAX_OPS_PER_BUFFER", c"MLX_MAX_MB_PER_BUFFER"];
const LARGE: i32 = 1000;

/// The size of the command buffers of a pass that is queued behind another.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(in crate::generate) enum CommandBuffers {
    Usual,
    Large,
}

impl CommandBuffers {
    pub fn for_this_process(has_memory_limit: bool) -> Self {
        let is_decided = LIMITS.into_iter().any(device::is_set_by_user)
            || !Optimization::LargeCommandBuffers.is_on();
        Self::choose(is_decided, device::has_neural_accelerators(), has_memory_limit)
    }

    /// An M5 gains nothing from large ones. A command buffer holds the temporary arrays of all its
    /// layers until it ends, and a memory limit has room for one layer's.
    fn choose(is_decided: bool, is_m5: bool, has_memory_limit: bool) -> Self {
        if is_decided || is_m5 || has_memory_limit { Self::Usual } else { Self::Large }
    }

    /// Applies the size to what `launch` queues, and to no other thread.
    pub fn during<T>(self, launch: impl FnOnce() -> T) -> T {
        let _raised = (self == Self::Large).then(|| LIMITS.map(|name| Override::new(name, LARGE)));
        launch()
    }
}

#[cfg(test)]
mod tests {
    use super::CommandBuffers::{Large, Usual};
    use super::*;

    #[test]
    fn they_are_large_unless_the_user_the_chip_or_a_memory_limit_says_otherwise() {
        let cases = [[false; 3], [true, false, false], [false, true, false], [false, false, true]];
        let sizes = cases.map(|[user, chip, limit]| CommandBuffers::choose(user, chip, limit));
        assert_eq!(sizes, [Large, Usual, Usual, Usual]);
    }

    #[test]
    fn the_limits_rise_for_one_launch_on_one_thread() {
        let limits = || LIMITS.map(|name| device::setting(name, 50));
        let usual = limits();
        let elsewhere = || std::thread::spawn(limits).join().unwrap();
        assert_eq!(Large.during(|| [limits(), elsewhere()]), [[LARGE; 2], usual]);
        assert_eq!([limits(), Usual.during(limits)], [usual; 2]);
    }
}
