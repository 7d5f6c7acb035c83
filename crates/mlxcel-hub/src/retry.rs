//! When to ask the Hub again, and when to give up.

use std::thread;
use std::time::{Duration, Instant};

use mlxcel_base::{Error, ErrorKind, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// Retries end after this many timeouts' worth of time without progress.
const TIMEOUTS: u32 = 3;
/// How often a rate limit is waited out, and for how long at most. The Hub's limits last five
/// minutes.
const RATE_LIMITS: u32 = 5;
const LONGEST_RATE_LIMIT: Duration = Duration::from_secs(600);

/// Why one attempt failed.
pub(crate) enum Failure {
    /// Asking again would change nothing.
    Final(Error),
    /// No answer came, or only a part of one.
    Network(String),
    /// The Hub answered that it cannot serve the request now.
    Busy { status: u16, retry_after: Option<Duration> },
    /// What arrived is not the file.
    Corrupt(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl Failure {
    /// `subject` is what could not be downloaded.
    pub fn into_error(self, subject: &str) -> Error {
        let reason = match self {
            Self::Final(error) => return error,
            Self::Network(cause) => format!("{cause}; check the network and try again"),
            Self::Busy { status, retry_after: Some(pause) } => {
                format!("the Hub answers with status {status}; try again in {} s", pause.as_secs())
            }
            Self::Busy { status, retry_after: None } => {
                format!("the Hub answers with status {status}; try again later")
            }
            Self::Corrupt(problem) => format!("{problem}; try again"),
        };
        Error::new(ErrorKind::Download, format!("cannot download {subject}: {reason}"))
    }
}

/// The retries of one request. They end when too much time has passed without progress.
pub(crate) struct Retries {
    timeout: Duration,
    last_progress: Instant,
    pause: Duration,
    network_failures_left: u32,
    rate_limits_left: u32,
}

impl Retries {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            last_progress: Instant::now(),
            pause: FIRST_PAUSE,
            network_failures_left: u32::MAX,
            rate_limits_left: RATE_LIMITS,
        }
    }

    /// Gives up sooner on network failures. Until the Hub has answered once, they most likely mean
    /// that the machine is offline.
    pub fn for_first_request(timeout: Duration) -> Self {
        Self { network_failures_left: 2, ..Self::new(timeout) }
    }

    pub fn note_progress(&mut self) {
        self.last_progress = Instant::now();
        self.pause = FIRST_PAUSE;
        self.rate_limits_left = RATE_LIMITS;
    }

    /// How long the next attempt may wait for a byte.
    pub fn timeout(&self) -> Duration {
        self.time_left().clamp(FIRST_PAUSE, self.timeout)
    }

    fn time_left(&self) -> Duration {
        (self.timeout * TIMEOUTS).saturating_sub(self.last_progress.elapsed())
    }

    /// Calls `attempt` until it succeeds, or another call is not worth the wait.
    pub fn run<T>(
        mut self,
        subject: &str,
        mut attempt: impl FnMut(&mut Self) -> Result<T, Failure>,
    ) -> Result<T> {
        loop {
            let failure = match attempt(&mut self) {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            match self.pause_after(&failure) {
                Some(pause) => thread::sleep(pause),
                None => return Err(failure.into_error(subject)),
            }
        }
    }

    fn pause_after(&mut self, failure: &Failure) -> Option<Duration> {
        let pause = match failure {
            Failure::Final(_) => return None,
            Failure::Network(_) => {
                self.network_failures_left = self.network_failures_left.checked_sub(1)?;
                self.pause
            }
            Failure::Busy { status: 429, retry_after: Some(asked) } => {
                return self.wait_out(*asked);
            }
            Failure::Busy { retry_after: Some(asked), .. } => self.pause.max(*asked),
            Failure::Busy { .. } | Failure::Corrupt(_) => self.pause,
        };
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        (pause < self.time_left()).then_some(pause)
    }

    /// The pause for a rate limit. Such a wait is no stall, so the time without progress starts
    /// again after it.
    fn wait_out(&mut self, asked: Duration) -> Option<Duration> {
        self.rate_limits_left = self.rate_limits_left.checked_sub(1)?;
        let pause = Some(asked.max(FIRST_PAUSE)).filter(|pause| *pause <= LONGEST_RATE_LIMIT)?;
        tracing::warn!("the Hub limits the rate of requests; waiting {} s", pause.as_secs());
        self.last_progress = Instant::now() + pause;
        Some(pause)
    }
}
