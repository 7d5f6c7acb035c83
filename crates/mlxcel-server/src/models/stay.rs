//! What a client is told of a model's stay in memory.

use std::time::Duration;

use mlxcel::serving::Status;

use super::catalog::Entry;
use super::pool::{Phase, PoolState, Role};

/// A model that is in memory, or on its way in or out.
pub(crate) struct Stay {
    pub entry: Entry,
    /// `queued`, `loading`, `ready` or `unloading`.
    pub state: &'static str,
    /// The requests that use it or wait for it.
    pub requests: usize,
    pub engine: Status,
    pub adapters: Vec<String>,
    pub is_pinned: bool,
    /// How long it stays if no request comes. `None` if it stays until room is needed.
    pub time_left: Option<Duration>,
}

impl Stay {
    /// `None` if the slot's load has failed.
    pub(super) fn of(state: &PoolState, id: u64) -> Option<Self> {
        let slot = &state.slots[&id];
        let mut engine = None;
        let phase = match &slot.phase {
            Phase::Failed(_) => return None,
            Phase::Queued => "queued",
            Phase::Loading => "loading",
            Phase::Ready(_) if slot.role == Role::Retired => "unloading",
            Phase::Ready(resident) => {
                engine = resident.model.status();
                "ready"
            }
            Phase::Unloading => "unloading",
        };
        let is_pinned = state.is_pinned(id);
        let idle_time = if slot.users == 0 { slot.last_used.elapsed() } else { Duration::ZERO };
        let timeout = slot.idle_timeout.filter(|_| !is_pinned);
        Some(Self {
            entry: slot.entry.clone(),
            state: phase,
            requests: slot.users,
            engine: engine.unwrap_or_default(),
            adapters: state.adapters_of(id).into_iter().map(String::from).collect(),
            is_pinned,
            time_left: timeout.map(|timeout| timeout.saturating_sub(idle_time)),
        })
    }
}
