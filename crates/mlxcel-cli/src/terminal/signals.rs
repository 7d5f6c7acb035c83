//! Signals, such as Ctrl-C's.

use std::ffi::c_int;
use std::thread;

use anyhow::Result;
pub use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// What a shell reports for a program that Ctrl-C ended.
const INTERRUPTED: c_int = 130;

/// From now on, each of `signals` calls `handle` on a thread of its own.
pub fn on(signals: &[c_int], handle: impl FnMut(c_int) + Send + 'static) -> Result<()> {
    let mut signals = Signals::new(signals)?;
    thread::spawn(move || signals.forever().for_each(handle));
    Ok(())
}

/// Exits without running destructors. A normal exit would destroy MLX's statics while its threads run.
pub fn exit_at_once(status: c_int) -> ! {
    signal_hook::low_level::exit(status)
}

pub fn exit_interrupted() -> ! {
    exit_at_once(INTERRUPTED)
}
