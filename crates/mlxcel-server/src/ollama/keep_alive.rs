//! `keep_alive`: how long a model stays in memory after a request.

use std::time::Duration;

use serde::Deserialize;

use crate::error::{ApiError, Result};
use crate::models::Lease;
use crate::request::Fields;
use crate::state::Server;

const NAME: &str = "keep_alive";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum KeepAlive {
    Unstated,
    For(Duration),
    UntilRoomIsNeeded,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = r#"expected seconds, or a duration such as "5m""#)]
enum Stated {
    Seconds(f64),
    Text(String),
}

impl KeepAlive {
    pub fn take(fields: &mut Fields) -> Result<Self> {
        let complaint = r#"must be seconds, or a duration such as "5m" or "1h30m"; -1 is no limit"#;
        match fields.take(NAME)? {
            None => Ok(Self::Unstated),
            Some(Stated::Seconds(seconds)) => Ok(Self::of_seconds(seconds)),
            Some(Stated::Text(text)) => {
                Self::parse(text.trim()).ok_or_else(|| ApiError::invalid(NAME, complaint))
            }
        }
    }

    fn parse(text: &str) -> Option<Self> {
        if let Some(seconds) = text.parse().ok().filter(|seconds: &f64| seconds.is_finite()) {
            return Some(Self::of_seconds(seconds));
        }
        let unsigned = text.strip_prefix('-');
        let duration = humantime::parse_duration(unsigned.unwrap_or(text)).ok()?;
        let is_negative = unsigned.is_some() && !duration.is_zero();
        Some(if is_negative { Self::UntilRoomIsNeeded } else { Self::For(duration) })
    }

    /// A time that is negative, or too long to count, is no limit.
    fn of_seconds(seconds: f64) -> Self {
        Duration::try_from_secs_f64(seconds).map_or(Self::UntilRoomIsNeeded, Self::For)
    }

    pub fn apply<M>(self, lease: &Lease<M>) {
        match self {
            Self::Unstated => {}
            Self::For(duration) => lease.set_idle_timeout(Some(duration)),
            Self::UntilRoomIsNeeded => lease.set_idle_timeout(None),
        }
    }

    /// Serves a request with no input, which only loads a model of any kind, or drops it. Returns the
    /// model's name and the `done_reason`.
    pub async fn load_or_unload(
        self,
        server: &Server,
        name: Option<&str>,
    ) -> Result<(String, &'static str)> {
        let model = server.models.find(name).await?;
        if self == Self::For(Duration::ZERO) {
            server.models.unload(&model.entry.name).await?;
            return Ok((model.name.to_string(), "unload"));
        }
        self.apply(&server.models.acquire_any(&model.entry).await?);
        Ok((model.name.to_string(), "load"))
    }
}
