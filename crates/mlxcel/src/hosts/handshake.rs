//! How hosts find each other: the first connects to the second, that one to the third, and so on
//! round the ring.
//!
//! Each host listens only on its own address, and releases it afterwards for MLX to use.

use std::io::{self, BufReader};
use std::net::{SocketAddrV4, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use mlxcel_core::{Error, ErrorKind, Result};

use super::Description;
use super::heartbeat::{Heartbeat, MAX_SILENCE, Signal, read_signal, write_signal};

const PAUSE: Duration = Duration::from_millis(10);
/// The timeout for connecting, and for the first line of an accepted connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns once every host has met its neighbours, with the signals of the previous host.
pub(super) fn handshake(
    heartbeat: &Arc<Heartbeat>,
    description: &Description,
) -> Result<flume::Receiver<Signal>> {
    let hosts = &heartbeat.hosts;
    let this_host = hosts.describe(hosts.rank);
    let listener = listen(hosts.addresses[hosts.rank]).map_err(|error| {
        Error::new(ErrorKind::Io, format!("cannot listen on the address of {this_host}: {error}"))
    })?;
    let connect_neighbours = || {
        if hosts.rank == 0 {
            connect_to_next(heartbeat, description)?;
            return accept_previous(listener, heartbeat, description);
        }
        tracing::info!("{this_host} is waiting for the first host");
        let signals = accept_previous(listener, heartbeat, description)?;
        connect_to_next(heartbeat, description)?;
        Ok(signals)
    };
    let signals = connect_neighbours().inspect_err(|error| notify_later_hosts(heartbeat, error))?;
    if hosts.rank > 0 && !matches!(signals.recv(), Ok(Signal::Join)) {
        return Err(heartbeat.fail(format!("{} left", hosts.describe(hosts.previous()))));
    }
    if hosts.next() > 0 {
        heartbeat.tell_next(&Signal::Join);
    }
    Ok(signals)
}

fn listen(address: SocketAddrV4) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn connect_to_next(heartbeat: &Arc<Heartbeat>, description: &Description) -> Result<()> {
    let next = heartbeat.hosts.next();
    let hello = Signal::Hello(description.clone());
    let started = Instant::now();
    loop {
        heartbeat.check()?;
        let connected = connect(heartbeat.hosts.addresses[next], &hello);
        match connected.and_then(|line| heartbeat.watch_next(line)) {
            Ok(()) => return Ok(()),
            Err(error) if started.elapsed() > MAX_SILENCE => {
                return Err(heartbeat.fail(format!(
                    "{} did not come within {} seconds: {error}\n\
                     start `mlxcel worker` on each other host before the first, with the same --hosts",
                    heartbeat.hosts.describe(next),
                    MAX_SILENCE.as_secs()
                )));
            }
            Err(_) => thread::sleep(PAUSE),
        }
    }
}

fn connect(address: SocketAddrV4, signal: &Signal) -> io::Result<TcpStream> {
    let line = TcpStream::connect_timeout(&address.into(), CONNECT_TIMEOUT)?;
    // TCP can connect a socket to itself, when the port is on this machine and nobody listens.
    if line.local_addr()? == address.into() {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    write_signal(&line, signal)?;
    Ok(line)
}

fn accept_previous(
    listener: TcpListener,
    heartbeat: &Arc<Heartbeat>,
    ours: &Description,
) -> Result<flume::Receiver<Signal>> {
    let hosts = &heartbeat.hosts;
    let (line, theirs) = loop {
        heartbeat.check()?;
        match accept(&listener) {
            Ok((line, Signal::Hello(description))) => break (line, description),
            Ok((_, Signal::Failure(cause))) => return Err(heartbeat.fail(cause)),
            // There was no connection, or one that is not from mlxcel.
            _ => thread::sleep(PAUSE),
        }
    };
    let previous = hosts.describe(hosts.previous());
    let signals = heartbeat.watch_previous(line);
    let signals =
        signals.map_err(|error| heartbeat.fail(format!("{previous} is gone: {error}")))?;
    match ours.mismatch(&theirs, hosts) {
        Some(mismatch) => Err(heartbeat.fail(mismatch)),
        None => Ok(signals),
    }
}

fn accept(listener: &TcpListener) -> io::Result<(BufReader<TcpStream>, Signal)> {
    let (line, _) = listener.accept()?;
    // On macOS an accepted socket inherits the listener's non-blocking mode.
    line.set_nonblocking(false)?;
    line.set_read_timeout(Some(CONNECT_TIMEOUT))?;
    let mut line = BufReader::new(line);
    let signal = read_signal(&mut line)?;
    Ok((line, signal))
}

/// Tells the later workers of the failure, since they would otherwise wait for ever.
fn notify_later_hosts(heartbeat: &Heartbeat, error: &Error) {
    if !heartbeat.knows_next() {
        for &address in &heartbeat.hosts.addresses[heartbeat.hosts.rank + 1..] {
            _ = connect(address, &Signal::Failure(error.to_string()));
        }
    }
}
