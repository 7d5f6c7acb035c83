//! Messages to the next host and from the one before, through MLX.
//!
//! Each direction has a thread. So a transfer overlaps the computing, and the engine never waits
//! inside MLX, where nothing could tell it that a host has stalled.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use mlxcel_core::distributed::{Group, Link};
use mlxcel_core::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handshake::handshake;
use super::heartbeat::{Heartbeat, Signal};
use super::{Description, Hosts};
use crate::memory::during_transfer;
use crate::threads::{Running, spawn};

const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// How long to wait for news of another host's failure, before a broken transfer is blamed on the
/// neighbour.
const GRACE: Duration = Duration::from_secs(1);
/// Gives the first host time to listen. MLX sleeps for a second if its first attempt to connect fails.
const HEAD_START: Duration = Duration::from_millis(20);

/// This host's place in the ring. Dropping it on the first host lets the workers finish, and waits for that.
pub(crate) struct Ring {
    heartbeat: Arc<Heartbeat>,
    /// Taken on drop.
    outbox: Option<flume::Sender<Vec<u8>>>,
    inbox: flume::Receiver<Vec<u8>>,
    threads: [Running<()>; 2],
}

impl Ring {
    /// Waits for all hosts, and checks that each has the same `description`.
    pub fn open(hosts: Hosts, description: &Description) -> Result<Self> {
        let heartbeat = Heartbeat::start(hosts);
        Self::connect(heartbeat.clone(), description).inspect_err(|_| heartbeat.stop())
    }

    fn connect(heartbeat: Arc<Heartbeat>, description: &Description) -> Result<Self> {
        let signals = handshake(&heartbeat, description)?;
        let hosts = heartbeat.hosts.clone();
        if hosts.next() == 0 {
            thread::sleep(HEAD_START);
        }
        let (outbox, outgoing) = flume::unbounded();
        let (incoming, inbox) = flume::bounded(hosts.count() + 1);
        let joining = spawn(move || Group::join(&hosts.addresses, hosts.rank))?;
        await_thread(&heartbeat, &joining)?;
        let group = joining.join().flatten().map_err(|error| blame(&heartbeat, &error))?;

        let waker = incoming.downgrade();
        heartbeat.on_failure(move |_| _ = waker.upgrade().map(|inbox| inbox.try_send(Vec::new())));
        let sender = Arc::new(Transfers { group, heartbeat: heartbeat.clone() });
        let receiver = sender.clone();
        let threads = [
            spawn(move || sender.send_all(&outgoing))?,
            spawn(move || receiver.receive_all(&signals, &incoming))?,
        ];
        Ok(Self { heartbeat, outbox: Some(outbox), inbox, threads })
    }

    /// Checks that all hosts agree on a further description.
    pub fn compare(&self, ours: &Description) -> Result<()> {
        // Like every message, this one starts at the first host and goes once round the ring.
        if self.hosts().rank == 0 {
            self.send_value(ours)?;
        }
        if let Some(mismatch) = ours.mismatch(&self.receive_value()?, self.hosts()) {
            return Err(self.heartbeat.fail(mismatch));
        }
        if self.hosts().rank == 0 { Ok(()) } else { self.send_value(ours) }
    }

    pub fn hosts(&self) -> &Hosts {
        &self.heartbeat.hosts
    }

    /// Returns the first failure of any host as an error.
    pub fn check(&self) -> Result<()> {
        self.heartbeat.check()
    }

    pub fn on_failure(&self, listener: impl FnOnce(&Error) + Send + 'static) {
        self.heartbeat.on_failure(listener);
    }

    /// Tells the other hosts that this one cannot go on.
    pub fn fail(&self, error: &Error) {
        blame(&self.heartbeat, error);
    }

    pub fn send_value(&self, value: &impl Serialize) -> Result<()> {
        self.send(serde_json::to_vec(value).map_err(|error| Error::new(ErrorKind::Backend, error))?)
    }

    pub fn receive_value<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.receive()?.unwrap_or_default()).map_err(|error| {
            let previous = self.hosts().describe(self.hosts().previous());
            self.heartbeat.fail(format!("{previous} sent a malformed message: {error}"))
        })
    }
}

impl Link for Ring {
    fn send(&self, message: Vec<u8>) -> Result<()> {
        if let Err(error) = check_len(message.len()) {
            self.fail(&error);
        }
        self.check()?;
        _ = self.outbox.as_ref().map(|outbox| outbox.send(message));
        Ok(())
    }

    fn receive(&self) -> Result<Option<Vec<u8>>> {
        self.check()?;
        let message = self.inbox.recv().ok();
        self.check().map(|()| message)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.outbox = None;
        while let Ok(Some(_)) = self.receive() {}
        // After a failure the threads may never return from MLX.
        _ = self.threads.iter().try_for_each(|thread| await_thread(&self.heartbeat, thread));
        self.heartbeat.stop();
    }
}

/// What the two threads share.
struct Transfers {
    group: Group,
    heartbeat: Arc<Heartbeat>,
}

impl Transfers {
    fn send_all(&self, messages: &flume::Receiver<Vec<u8>>) {
        let next = self.heartbeat.hosts.next();
        for message in messages {
            self.heartbeat.tell_next(&Signal::Message(message.len()));
            if let Err(error) = during_transfer(|| self.group.send(&message, next)) {
                return self.lose(next, &error);
            }
        }
        self.heartbeat.tell_next(&Signal::Goodbye);
    }

    fn receive_all(&self, signals: &flume::Receiver<Signal>, inbox: &flume::Sender<Vec<u8>>) {
        let previous = self.heartbeat.hosts.previous();
        for signal in signals {
            let Signal::Message(len) = signal else { continue };
            match check_len(len)
                .and_then(|()| during_transfer(|| self.group.receive(len, previous)))
            {
                Ok(message) => _ = inbox.send(message),
                Err(error) => return self.lose(previous, &error),
            }
        }
    }

    fn lose(&self, rank: usize, error: &Error) {
        thread::sleep(GRACE);
        let host = self.heartbeat.hosts.describe(rank);
        self.heartbeat.fail(format!("the link to {host} is broken: {error}"));
    }
}

fn check_len(bytes: usize) -> Result<()> {
    if !(1..=MAX_MESSAGE_BYTES).contains(&bytes) {
        let message =
            format!("a message has {bytes} bytes, and must have 1 to {MAX_MESSAGE_BYTES}");
        return Err(Error::input(message));
    }
    Ok(())
}

fn blame(heartbeat: &Heartbeat, error: &Error) -> Error {
    heartbeat.fail(format!("{} failed: {error}", heartbeat.hosts.describe(heartbeat.hosts.rank)))
}

/// Waits until `thread` has finished, or a host has failed.
fn await_thread<T>(heartbeat: &Heartbeat, thread: &Running<T>) -> Result<()> {
    while !thread.is_finished() {
        heartbeat.check()?;
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
