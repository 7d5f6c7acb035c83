//! Makes the tests of every family over twice as fast on Linux.
//!
//! A tiny model's operations take less time than waking MLX's thread for each. On one core, and where a
//! thread that wakes does not interrupt another, MLX's thread gets them many at a time.

#![allow(unsafe_code)]

/// Applies to this thread, and to the threads that it starts from now on.
pub fn stay_on_this_core() {
    #[cfg(target_os = "linux")]
    // SAFETY: all zeros is a valid set and a valid priority, and both outlive their calls.
    unsafe {
        let Ok(core @ ..1024) = usize::try_from(libc::sched_getcpu()) else { return };
        let mut cores = std::mem::zeroed();
        libc::CPU_SET(core, &mut cores);
        libc::sched_setaffinity(0, size_of_val(&cores), &cores);
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
    }
}
