//! How hosts find each other: the first calls the second, which calls the third, and so round.
//!
//! Each listens on its own address alone, and frees that again for MLX.

use std::io::{self, BufReader};
use std::net::{SocketAddrV4, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use mlxcel_core::{Error, ErrorKind, Result};

use super::Description;
use super::heartbeat::{Heartbeat, MAX_SILENCE, Signal, read_signal, write_signal};

const PAUSE: Duration = Duration::from_millis(10);
/// For one call to be put through, and for a caller to say who it is.
const CALL_TIME: Duration = Duration::from_secs(2);

/// Returns once every host has met its neighbours, with the signals of the host before.
pub(super) fn meet(
    heartbeat: &Arc<Heartbeat>,
    description: &Description,
) -> Result<flume::Receiver<Signal>> {
    let hosts = &heartbeat.hosts;
    let own = hosts.describe(hosts.rank);
    let listener = listen(hosts.addresses[hosts.rank]).map_err(|error| {
        Error::new(ErrorKind::Io, format!("cannot listen on the address of {own}: {error}"))
    })?;
    let meet_neighbours = || {
        if hosts.rank == 0 {
            call_next(heartbeat, description)?;
            return await_previous(listener, heartbeat, description);
        }
        tracing::info!("{own} is waiting for the first host");
        let signals = await_previous(listener, heartbeat, description)?;
        call_next(heartbeat, description)?;
        Ok(signals)
    };
    let signals = meet_neighbours().inspect_err(|error| dismiss_the_rest(heartbeat, error))?;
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

fn call_next(heartbeat: &Arc<Heartbeat>, description: &Description) -> Result<()> {
    let next = heartbeat.hosts.next();
    let hello = Signal::Hello(description.clone());
    let started = Instant::now();
    loop {
        heartbeat.check()?;
        let called = call(heartbeat.hosts.addresses[next], &hello);
        match called.and_then(|line| heartbeat.watch_next(line)) {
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

fn call(address: SocketAddrV4, signal: &Signal) -> io::Result<TcpStream> {
    let line = TcpStream::connect_timeout(&address.into(), CALL_TIME)?;
    // A call to a free port of one's own machine is now and then put through to itself.
    if line.local_addr()? == address.into() {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    write_signal(&line, signal)?;
    Ok(line)
}

fn await_previous(
    listener: TcpListener,
    heartbeat: &Arc<Heartbeat>,
    own: &Description,
) -> Result<flume::Receiver<Signal>> {
    let hosts = &heartbeat.hosts;
    let (line, theirs) = loop {
        heartbeat.check()?;
        match answer(&listener) {
            Ok((line, Signal::Hello(description))) => break (line, description),
            Ok((_, Signal::Failure(cause))) => return Err(heartbeat.fail(cause)),
            // Nobody has called, or a stranger has.
            _ => thread::sleep(PAUSE),
        }
    };
    let previous = hosts.describe(hosts.previous());
    let signals = heartbeat.watch_previous(line);
    let signals =
        signals.map_err(|error| heartbeat.fail(format!("{previous} is gone: {error}")))?;
    match own.complaint(&theirs, hosts) {
        Some(complaint) => Err(heartbeat.fail(complaint)),
        None => Ok(signals),
    }
}

fn answer(listener: &TcpListener) -> io::Result<(BufReader<TcpStream>, Signal)> {
    let (line, _) = listener.accept()?;
    // On macOS it takes after the listener.
    line.set_nonblocking(false)?;
    line.set_read_timeout(Some(CALL_TIME))?;
    let mut line = BufReader::new(line);
    let signal = read_signal(&mut line)?;
    Ok((line, signal))
}

/// The workers that no call has reached would wait for ever.
fn dismiss_the_rest(heartbeat: &Heartbeat, error: &Error) {
    if !heartbeat.knows_next() {
        for &address in &heartbeat.hosts.addresses[heartbeat.hosts.rank + 1..] {
            _ = call(address, &Signal::Failure(error.to_string()));
        }
    }
}
