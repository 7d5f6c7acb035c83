//! The models that are in memory or on their way there, and the room that they share.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use indexmap::IndexMap;
use mlxcel::serving::{LoadedModel, SharedLoader};
use mlxcel::{Error, ErrorKind, GenerateOptions};
use tokio::sync::{Mutex, MutexGuard, watch};
use tokio::time::Instant;

use super::adapters::LoadedAdapter;
use super::catalog::Entry;
use super::eviction::{Candidate, choose_victims};
use super::settings::ModelSettings;
use crate::error::{ApiError, Result};

/// A model in memory.
pub(super) struct Resident {
    pub name: Arc<str>,
    pub model: LoadedModel,
    /// The options that a request to a language model starts from.
    pub defaults: GenerateOptions,
    pub settings: Arc<ModelSettings>,
}

pub(super) enum Phase {
    /// The model waits for memory.
    Queued,
    Loading,
    Ready(Arc<Resident>),
    /// The slot stays until every request that waited for it has seen the error.
    Failed(mlxcel::Error),
    Unloading,
}

/// Which of a model's sets of weights a slot holds.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Role {
    /// The weights that the server was given, and can load again.
    Original,
    /// An update that takes no request yet.
    Arriving,
    /// An update that serves.
    Updated,
    /// Replaced weights. They take no more requests, and are unloaded when the present ones end.
    Retired,
}

/// One stay of a model in memory.
pub(super) struct Slot {
    pub entry: Entry,
    pub role: Role,
    pub phase: Phase,
    /// The requests that use it or wait for it.
    pub users: usize,
    pub last_used: Instant,
    /// How long it stays with no request: by the model's settings, until a request says otherwise.
    pub idle_timeout: Option<Duration>,
    /// Whether the slot takes no new request, so that it can be unloaded when the present ones end.
    pub is_draining: bool,
    /// The longest sequence that its present users have been promised a cache for.
    pub promised_tokens: usize,
}

impl Slot {
    fn holds_memory(&self) -> bool {
        !matches!(self.phase, Phase::Queued | Phase::Failed(_))
    }
}

#[derive(Default)]
pub(super) struct PoolState {
    pub slots: IndexMap<u64, Slot>,
    pub next_id: u64,
    /// How many loads have succeeded.
    pub loads: u64,
    /// The slot whose weights or adapters are being changed.
    pub changing: Option<u64>,
    pub adapters: IndexMap<Arc<str>, LoadedAdapter>,
    /// Stays set, so that the name of an unloaded adapter never falls back to the base model.
    pub has_had_adapters: bool,
    /// Set if the model is split over hosts.
    pub is_split: bool,
}

impl PoolState {
    /// Whether a slot must stay, since what it holds could not be loaded again: its files may be gone.
    pub fn is_pinned(&self, id: u64) -> bool {
        match self.slots[&id].role {
            Role::Original => {
                self.is_split || self.changing == Some(id) || !self.adapters_of(id).is_empty()
            }
            Role::Arriving | Role::Updated => true,
            Role::Retired => false,
        }
    }

    /// Refuses a request to drop a pinned model, and says why it must stay.
    pub fn check_unpinned(&self, id: u64) -> Result<()> {
        let adapters = self.adapters_of(id).join(", ");
        let reason = match self.slots[&id].role {
            _ if !self.is_pinned(id) => return Ok(()),
            _ if self.is_split => "it is split over several hosts".into(),
            Role::Original if adapters.is_empty() => {
                "its weights or adapters are being changed".into()
            }
            Role::Original => {
                format!("the files of its adapters may be gone; first unload {adapters}")
            }
            _ => "it has new weights, whose files may be gone".into(),
        };
        let message = format!("{} stays loaded, because {reason}", self.slots[&id].entry.name);
        Err(ApiError::new(StatusCode::CONFLICT, message).because("the model must stay loaded"))
    }

    /// The names of the adapters on a slot's model.
    pub fn adapters_of(&self, id: u64) -> Vec<&str> {
        let of_slot = self.adapters.iter().filter(|(_, attached)| attached.slot == id);
        of_slot.map(|(name, _)| &**name).collect()
    }

    fn pinned_besides(&self, id: u64) -> Vec<u64> {
        let others = self.slots.iter().filter(|(other, slot)| **other != id && slot.holds_memory());
        others.map(|(other, _)| *other).filter(|other| self.is_pinned(*other)).collect()
    }
}

pub(super) struct Pool {
    pub loader: SharedLoader,
    pub state: watch::Sender<PoolState>,
    /// Held while models are unloaded to make room. The lock is fair, so no request starves.
    pub eviction_lock: Mutex<()>,
}

impl Pool {
    /// Runs `step` now and after every change of the state, until it returns `Some`.
    pub async fn when<T>(&self, mut step: impl FnMut(&mut PoolState) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(outcome) = self.attempt(&mut step) {
                return outcome;
            }
            _ = changes.changed().await;
        }
    }

    /// Runs `step` once. Other tasks are notified of its changes only if it returns `Some`.
    pub fn attempt<T>(&self, step: impl FnOnce(&mut PoolState) -> Option<T>) -> Option<T> {
        let mut outcome = None;
        self.state.send_if_modified(|state| {
            outcome = step(state);
            outcome.is_some()
        });
        outcome
    }

    /// Reserves memory for slot `id` and a KV cache of `tokens`, if no other model has to be unloaded.
    pub fn take_room(&self, state: &mut PoolState, id: u64, tokens: usize) -> Option<()> {
        let others =
            state.slots.iter().filter(|(other, slot)| **other != id && slot.holds_memory());
        let others = Vec::from_iter(others.map(|(other, _)| *other));
        if !self.has_room(state, id, tokens, &others) {
            return None;
        }
        let slot = state.slots.get_mut(&id)?;
        slot.promised_tokens = slot.promised_tokens.max(tokens);
        if matches!(slot.phase, Phase::Queued) {
            slot.phase = Phase::Loading;
        }
        Some(())
    }

    /// Like [`Self::take_room`], but unloads other models if need be, once their requests have ended.
    pub async fn make_room(
        &self,
        lock: MutexGuard<'_, ()>,
        id: u64,
        tokens: usize,
    ) -> mlxcel::Result<()> {
        let _guard = EvictionGuard { pool: self, _lock: lock };
        let mut changes = self.state.subscribe();
        while self.attempt(|state| self.take_room(state, id, tokens)).is_none() {
            self.check_room_beside_pinned(id, tokens)?;
            self.state.send_if_modified(|state| self.evict(state, id, tokens));
            _ = changes.changed().await;
        }
        Ok(())
    }

    /// Fails if dropping every model that can go would not be enough.
    pub fn check_room_beside_pinned(&self, id: u64, tokens: usize) -> mlxcel::Result<()> {
        let state = self.state.borrow();
        let pinned = state.pinned_besides(id);
        if self.has_room(&state, id, tokens, &pinned) {
            return Ok(());
        }
        let names = Vec::from_iter(pinned.iter().map(|id| &*state.slots[id].entry.name));
        let message = format!(
            "there is no memory for these weights beside those of {}, which must stay loaded; \
             raise --memory-limit, or choose a smaller model",
            names.join(" and ")
        );
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    /// A model that is alone always has room: the engine refuses what could never fit.
    fn has_room(&self, state: &PoolState, id: u64, tokens: usize, others: &[u64]) -> bool {
        let need = |id: &u64, tokens: usize| {
            let slot = state.slots.get(id)?;
            Some((&slot.entry.model, tokens.max(slot.promised_tokens)))
        };
        let needs = others.iter().filter_map(|other| need(other, 0)).chain(need(&id, tokens));
        others.is_empty() || self.loader.has_room(&Vec::from_iter(needs))
    }

    /// Has the idle victims unloaded and the busy ones drained. Says whether anything changed.
    fn evict(&self, state: &mut PoolState, id: u64, tokens: usize) -> bool {
        let pinned = state.pinned_besides(id);
        let can_go = |other: u64, slot: &Slot| {
            other != id
                && !pinned.contains(&other)
                && matches!(slot.phase, Phase::Loading | Phase::Ready(_))
        };
        let candidates = state.slots.iter().filter(|(other, slot)| can_go(**other, slot));
        let candidates = candidates.map(|(&id, slot)| Candidate {
            id,
            is_busy: slot.users > 0,
            is_draining: slot.is_draining,
            last_used: slot.last_used,
        });
        let leaves_room =
            |kept: &[u64]| self.has_room(state, id, tokens, &[kept, &pinned].concat());
        let victims = choose_victims(candidates.collect(), leaves_room);
        let mut has_changed = false;
        for (other, slot) in &mut state.slots {
            let is_victim = victims.contains(other);
            has_changed |= slot.is_draining != is_victim;
            slot.is_draining = is_victim;
            if is_victim && slot.users == 0 && matches!(slot.phase, Phase::Ready(_)) {
                slot.phase = Phase::Unloading;
                has_changed = true;
            }
        }
        has_changed
    }
}

/// Lets draining models take requests again when eviction ends, by success or by a hang-up.
struct EvictionGuard<'a> {
    pool: &'a Pool,
    _lock: MutexGuard<'a, ()>,
}

impl Drop for EvictionGuard<'_> {
    fn drop(&mut self) {
        self.pool.state.send_modify(|state| {
            state.slots.values_mut().for_each(|slot| slot.is_draining = false);
        });
    }
}
