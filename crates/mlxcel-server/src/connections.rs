//! Accepts connections, and closes idle ones when the process runs out of file descriptors.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::{Mutex, MutexGuard};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_io_timeout::TimeoutWriter;

use crate::state::Server;

/// The pause after `accept` has failed, which gives a closed connection time to free its descriptor.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);
/// A connection that has been idle for less than this may be about to send its request.
const LEAST_IDLE_TIME: Duration = Duration::from_millis(250);
/// The time that a closing connection gets to send the end of its last reply.
const DRAIN_TIME: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The connections with no request under way. Each has the time when it became idle, and a signal
/// that closes it.
#[derive(Clone, Default)]
struct Idle(Arc<Mutex<IdleById>>);
type IdleById = HashMap<u64, (Instant, Arc<Notify>)>;

impl Idle {
    fn lock(&self) -> MutexGuard<'_, IdleById> {
        self.0.lock()
    }

    fn close_oldest(&self) {
        let mut idle = self.lock();
        let oldest = idle.values_mut().min_by_key(|(since, _)| *since);
        if let Some((since, close)) = oldest.filter(|(since, _)| since.elapsed() >= LEAST_IDLE_TIME)
        {
            close.notify_one();
            // Closing may take a moment. Meanwhile the next call should pick another connection.
            *since = Instant::now();
        }
    }
}

#[derive(Clone)]
struct Connection {
    id: u64,
    idle: Idle,
    close: Arc<Notify>,
}

/// Marks a connection as busy, from a request's arrival until its reply's body is sent.
struct Busy(Connection);

impl Connection {
    fn mark_idle(&self) {
        self.idle.lock().insert(self.id, (Instant::now(), self.close.clone()));
    }

    fn mark_busy(&self) -> Busy {
        self.idle.lock().remove(&self.id);
        Busy(self.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.mark_idle();
    }
}

/// Serves until the server is stopping, and then until the running requests have finished.
pub(crate) async fn accept_all(listener: TcpListener, routes: Router, server: Arc<Server>) {
    let idle = Idle::default();
    let mut connections = JoinSet::new();
    let mut last_warning: Option<Instant> = None;
    for id in 0.. {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = server.stopping.cancelled() => break,
        };
        match accepted {
            Ok((stream, _)) => {
                let connection = Connection { id, idle: idle.clone(), close: Arc::default() };
                connections.spawn(serve(stream, connection, routes.clone(), server.clone()));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // The process has run out of file descriptors.
            Err(error) => {
                if last_warning.is_none_or(|time| time.elapsed() > WARNING_INTERVAL) {
                    tracing::warn!("closing idle connections to accept new ones: {error}");
                    last_warning = Some(Instant::now());
                }
                idle.close_oldest();
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
        while connections.try_join_next().is_some() {}
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

async fn serve(stream: TcpStream, connection: Connection, routes: Router, server: Arc<Server>) {
    let timeout = server.config.client_timeout;
    // A token must not wait for the packet before it to be acknowledged.
    _ = stream.set_nodelay(true);
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(timeout));
    let routes = TowerToHyperService::new(routes);
    let served = connection.clone();
    let service = service_fn(move |request| {
        let busy = served.mark_busy();
        let reply = routes.call(request);
        async move {
            let until_sent = |body: Body| {
                body.map_err(move |error| {
                    let _ = &busy;
                    error
                })
            };
            Ok::<_, Infallible>(reply.await?.map(until_sent))
        }
    });
    connection.mark_idle();
    {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(timeout);
        let mut http = pin!(builder.serve_connection(TokioIo::new(Box::pin(stream)), service));
        let is_open = tokio::select! {
            _ = &mut http => false,
            () = connection.close.notified() => true,
            () = server.stopping.cancelled() => true,
        };
        if is_open {
            let is_idle = connection.idle.lock().contains_key(&connection.id);
            http.as_mut().graceful_shutdown();
            // hyper would wait for the rest of a request's head. A reply still gets to drain.
            tokio::select! {
                _ = http => {}
                () = tokio::time::sleep(DRAIN_TIME), if is_idle => {}
            }
        }
    }
    connection.idle.lock().remove(&connection.id);
}
