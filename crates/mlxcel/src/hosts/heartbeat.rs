//! A TCP connection to each neighbour, since MLX's own has no timeout and its errors name no host.
//!
//! The connection carries a line of JSON every second, and passes the first failure on to every host.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use mlxcel_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Description, Hosts};

pub(super) const MAX_SILENCE: Duration = Duration::from_secs(30);
const BEAT: Duration = Duration::from_secs(1);
const MAX_LINE_BYTES: u64 = 1 << 20;
/// More than a working neighbour ever sends ahead.
const QUEUED_SIGNALS: usize = 256;

#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Signal {
    /// The first line to the next host.
    Hello(Description),
    Beat,
    /// Every host has released its address, so MLX can now listen on it.
    Join,
    /// A message of this many bytes follows through MLX, which would poll if it had to wait for it.
    Message(usize),
    /// Nothing more will follow.
    Goodbye,
    Failure(String),
}

type Listener = Box<dyn FnOnce(&Error) + Send>;

pub(super) struct Heartbeat {
    pub hosts: Hosts,
    previous: Mutex<Option<TcpStream>>,
    next: Mutex<Option<TcpStream>>,
    has_said_goodbye: AtomicBool,
    health: Mutex<Health>,
}

enum Health {
    Well(Vec<Listener>),
    Failed(Error),
}

impl Heartbeat {
    /// Sends a beat to both neighbours every second, until the last reference is dropped.
    pub fn start(hosts: Hosts) -> Arc<Self> {
        let heartbeat = Arc::new(Self {
            hosts,
            previous: Mutex::default(),
            next: Mutex::default(),
            has_said_goodbye: AtomicBool::new(false),
            health: Mutex::new(Health::Well(Vec::new())),
        });
        let weak = Arc::downgrade(&heartbeat);
        thread::spawn(move || {
            while weak.upgrade().map(|heartbeat| heartbeat.tell_both(&Signal::Beat)).is_some() {
                thread::sleep(BEAT);
            }
        });
        heartbeat
    }

    /// Returns the signals of the previous host, up to its goodbye.
    pub fn watch_previous(
        self: &Arc<Self>,
        mut line: BufReader<TcpStream>,
    ) -> io::Result<flume::Receiver<Signal>> {
        *self.previous.lock() = Some(configure(line.get_ref())?);
        let (sender, signals) = flume::bounded(QUEUED_SIGNALS);
        let heartbeat = self.clone();
        thread::spawn(move || {
            loop {
                match heartbeat.listen(&mut line) {
                    Ok(Signal::Goodbye) => return,
                    Ok(signal) => _ = sender.send(signal),
                    Err(error) => return heartbeat.lose(heartbeat.hosts.previous(), &error),
                }
            }
        });
        Ok(signals)
    }

    pub fn watch_next(self: &Arc<Self>, line: TcpStream) -> io::Result<()> {
        *self.next.lock() = Some(configure(&line)?);
        let heartbeat = self.clone();
        thread::spawn(move || {
            let error = heartbeat.listen(&mut BufReader::new(line)).err();
            if !heartbeat.has_said_goodbye.load(Ordering::SeqCst) {
                let error = error.unwrap_or_else(|| io::ErrorKind::InvalidData.into());
                heartbeat.lose(heartbeat.hosts.next(), &error);
            }
        });
        Ok(())
    }

    pub fn tell_next(&self, signal: &Signal) {
        if matches!(signal, Signal::Goodbye) {
            self.has_said_goodbye.store(true, Ordering::SeqCst);
        }
        tell(&self.next, signal);
    }

    pub fn knows_next(&self) -> bool {
        self.next.lock().is_some()
    }

    pub fn check(&self) -> Result<()> {
        match &*self.health.lock() {
            Health::Well(_) => Ok(()),
            Health::Failed(error) => Err(error.clone()),
        }
    }

    /// Calls `listener` at the first failure, or at once if a host has failed already.
    pub fn on_failure(&self, listener: impl FnOnce(&Error) + Send + 'static) {
        match &mut *self.health.lock() {
            Health::Well(listeners) => listeners.push(Box::new(listener)),
            Health::Failed(error) => listener(error),
        }
    }

    /// Ends the work of every host. Returns the first failure, which may be an earlier one.
    pub fn fail(&self, cause: impl Display) -> Error {
        let mut health = self.health.lock();
        let listeners = match &mut *health {
            Health::Well(listeners) => std::mem::take(listeners),
            Health::Failed(earlier) => return earlier.clone(),
        };
        // Tell the neighbours first. If this process exited before that, they would blame it.
        self.tell_both(&Signal::Failure(cause.to_string()));
        let error = Error::new(ErrorKind::Host, cause);
        *health = Health::Failed(error.clone());
        drop(health);
        listeners.into_iter().for_each(|listener| listener(&error));
        error
    }

    /// Closes both connections, which ends their threads.
    pub fn stop(&self) {
        for line in [&self.previous, &self.next].into_iter().filter_map(|line| line.lock().take()) {
            _ = line.shutdown(Shutdown::Both);
        }
    }

    fn tell_both(&self, signal: &Signal) {
        tell(&self.previous, signal);
        tell(&self.next, signal);
    }

    /// The next signal that is neither a beat nor a failure.
    fn listen(&self, line: &mut BufReader<TcpStream>) -> io::Result<Signal> {
        loop {
            match read_signal(line)? {
                Signal::Beat => {}
                Signal::Failure(cause) => _ = self.fail(cause),
                signal => return Ok(signal),
            }
        }
    }

    fn lose(&self, rank: usize, error: &io::Error) {
        let host = self.hosts.describe(rank);
        self.fail(match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                format!("{host} has given no sign of life for {} seconds", MAX_SILENCE.as_secs())
            }
            io::ErrorKind::InvalidData => format!("{host} does not answer as mlxcel does"),
            _ => format!("{host} is gone"),
        });
    }
}

/// Sets the connection up, and returns a handle to write to.
fn configure(line: &TcpStream) -> io::Result<TcpStream> {
    line.set_nodelay(true)?;
    line.set_read_timeout(Some(MAX_SILENCE))?;
    line.set_write_timeout(Some(MAX_SILENCE))?;
    line.try_clone()
}

/// Ignores a failed write: the thread that reads the connection reports that it is broken.
fn tell(line: &Mutex<Option<TcpStream>>, signal: &Signal) {
    if let Some(line) = &*line.lock() {
        _ = write_signal(line, signal);
    }
}

pub(super) fn write_signal(mut line: &TcpStream, signal: &Signal) -> io::Result<()> {
    line.write_all((serde_json::to_string(signal)? + "\n").as_bytes())
}

pub(super) fn read_signal(line: &mut impl BufRead) -> io::Result<Signal> {
    let mut text = String::new();
    if line.take(MAX_LINE_BYTES).read_line(&mut text)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    serde_json::from_str(&text).map_err(|_| io::ErrorKind::InvalidData.into())
}
