//! Sends Ctrl-C to the running answer. At the prompt, the line editor takes the key itself.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use mlxcel::Canceller;
use parking_lot::Mutex;

use crate::terminal::signals::{self, SIGINT};

#[derive(Default)]
pub struct Interrupts {
    answer: Arc<Mutex<Option<Canceller>>>,
    /// For work that comes before an answer, such as the decoding of a video.
    is_pressed: Arc<AtomicBool>,
}

impl Interrupts {
    pub fn catch() -> Result<Self> {
        let interrupts = Self::default();
        // The key also ends ffmpeg, and a thread might set the flag only after that has been noticed.
        signal_hook::flag::register(SIGINT, interrupts.is_pressed.clone())?;
        let answer = interrupts.answer.clone();
        signals::on(&[SIGINT], move |_| match &*answer.lock() {
            Some(answer) => answer.cancel(),
            None if io::stdin().is_terminal() => {}
            None => signals::exit_interrupted(),
        })?;
        Ok(interrupts)
    }

    pub fn forget(&self) {
        self.is_pressed.store(false, SeqCst);
    }

    pub fn is_pressed(&self) -> bool {
        self.is_pressed.load(SeqCst)
    }

    /// Lets Ctrl-C cancel `answer` while `show` runs, also if it came a moment too early.
    pub fn cancelling<T>(&self, answer: Canceller, show: impl FnOnce() -> T) -> T {
        let mut current = self.answer.lock();
        if self.is_pressed() {
            answer.cancel();
        }
        *current = Some(answer);
        drop(current);
        let shown = show();
        *self.answer.lock() = None;
        shown
    }
}
