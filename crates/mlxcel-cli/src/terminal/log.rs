//! Puts what the library and the server report through `tracing` on stderr, a line for each event.

use std::fmt::{Debug, Write};
use std::sync::OnceLock;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use super::escape::escape_controls;
use super::print;

const QUEUED_LINES: usize = 4096;
const FLUSH_TIME: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<SyncSender<Queued>> = OnceLock::new();

enum Queued {
    Line(String),
    /// The sender is dropped once the lines before it are written, which wakes [`flush`].
    Flush(mpsc::Sender<()>),
}

pub fn start() {
    _ = tracing::subscriber::set_global_default(Stderr);
}

/// Moves the writing to a thread, so that logging never blocks. Lines are lost if nobody reads stderr.
pub fn never_block() {
    let (sender, queue) = mpsc::sync_channel(QUEUED_LINES);
    thread::spawn(move || {
        for queued in queue {
            match queued {
                Queued::Line(line) => print::note(line),
                Queued::Flush(waiter) => drop(waiter),
            }
        }
    });
    _ = QUEUE.set(sender);
}

/// Waits a moment for the queued lines to be written.
pub fn flush() {
    let (waiter, flushed) = mpsc::channel();
    if QUEUE.get().is_some_and(|queue| queue.try_send(Queued::Flush(waiter)).is_ok()) {
        _ = flushed.recv_timeout(FLUSH_TIME);
    }
}

struct Stderr;

impl Subscriber for Stderr {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && metadata.target().starts_with("mlxcel")
    }

    fn event(&self, event: &Event) {
        let mut line = match *event.metadata().level() {
            Level::WARN => "warning: ".to_owned(),
            _ => chrono::Local::now().format("%Y-%m-%dT%H:%M:%S%:z ").to_string(),
        };
        event.record(&mut |_: &Field, message: &dyn Debug| _ = write!(line, "{message:?}"));
        let line = escape_controls(&line).replace('\n', "; ");
        match QUEUE.get() {
            Some(queue) => _ = queue.try_send(Queued::Line(line)),
            None => print::note(line),
        }
    }

    // No span is enabled.
    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
