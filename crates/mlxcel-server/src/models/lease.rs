//! A request's hold on a model.

use std::sync::Arc;
use std::time::Duration;

use mlxcel::serving::LoadedModel;
use mlxcel::{Chat, Embedder, GenerateOptions, Model, Reranker, Transcriber};
use tokio::time::Instant;

use super::adapters::AdapterLease;
use super::catalog::Entry;
use super::gate::Pass;
use super::lifecycle;
use super::pool::{Phase, Pool, PoolState, Resident, Role, Slot};
use crate::error::{ApiError, Result};

/// Other models are unloaded to make room for at most this many tokens of an answer. Few answers are
/// longer, although `max_tokens` often is.
const EXPECTED_ANSWER_TOKENS: usize = 2048;

/// The handle to one kind of model.
pub(crate) trait Handle: Clone {
    /// `None` if `model` is of another kind.
    fn of(model: &LoadedModel) -> Option<&Self>;
}

impl Handle for LoadedModel {
    fn of(model: &LoadedModel) -> Option<&Self> {
        Some(model)
    }
}

impl Handle for Model {
    fn of(model: &LoadedModel) -> Option<&Self> {
        if let LoadedModel::Language(model) = model { Some(model) } else { None }
    }
}

impl Handle for Embedder {
    fn of(model: &LoadedModel) -> Option<&Self> {
        if let LoadedModel::Embedding(model) = model { Some(model) } else { None }
    }
}

impl Handle for Reranker {
    fn of(model: &LoadedModel) -> Option<&Self> {
        if let LoadedModel::Reranking(model) = model { Some(model) } else { None }
    }
}

impl Handle for Transcriber {
    fn of(model: &LoadedModel) -> Option<&Self> {
        if let LoadedModel::Speech(model) = model { Some(model) } else { None }
    }
}

/// Keeps a model in memory until the last clone is dropped.
///
/// Keep a lease beside every clone of the model and every running answer. Without one the model could
/// be chosen for unloading, which would then wait for that clone or answer.
#[derive(Clone)]
pub(crate) struct Lease<M = Model> {
    model: M,
    resident: Arc<Resident>,
    adapter: Option<AdapterLease>,
    ticket: Arc<Ticket>,
    _pass: Option<Arc<Pass>>,
}

impl<M> Lease<M> {
    fn new(model: M, resident: Arc<Resident>, ticket: Ticket) -> Self {
        Self { model, resident, adapter: None, ticket: ticket.into(), _pass: None }
    }

    pub(super) fn with_pass(self, pass: Pass) -> Self {
        Self { _pass: Some(pass.into()), ..self }
    }

    pub(super) fn slot(&self) -> u64 {
        self.ticket.id
    }

    pub fn model(&self) -> &M {
        &self.model
    }

    /// What replies call the model, or its adapter.
    pub fn name(&self) -> &str {
        self.adapter.as_ref().map_or(&self.resident.name, |chosen| &chosen.name)
    }

    /// Sets how long the model stays once it is idle, for this stay. A pinned model is not affected.
    pub fn set_idle_timeout(&self, timeout: Option<Duration>) {
        let Ticket { pool, id } = &*self.ticket;
        pool.attempt(|state| {
            (!state.is_pinned(*id)).then(|| state.slots[id].idle_timeout = timeout)
        });
    }

    /// The model's own name, even if the lease is for an adapter.
    pub(super) fn base_name(&self) -> &Arc<str> {
        &self.resident.name
    }
}

impl Lease {
    /// The options that a request starts from.
    pub fn defaults(&self) -> GenerateOptions {
        let mut options = self.resident.defaults.clone();
        options.adapter = self.adapter.as_ref().map(|chosen| chosen.adapter.clone());
        options
    }

    /// The template and its variables, and a system message for chats that have none.
    pub fn chat(&self) -> &Chat {
        &self.resident.settings.chat
    }

    /// Drops other models, if they leave this one no cache for a prompt and its answer.
    pub async fn make_room(&self, prompt_tokens: usize, max_tokens: Option<usize>) -> Result<()> {
        let Ticket { pool, id } = &*self.ticket;
        let model = pool.state.borrow().slots[id].entry.model.clone();
        // The engine will refuse this prompt anyway, so no other model is unloaded for it.
        if !pool.loader.has_room(&[(&model, prompt_tokens)]) {
            return Ok(());
        }
        let tokens = prompt_tokens + max_tokens.unwrap_or(usize::MAX).min(EXPECTED_ANSWER_TOKENS);
        // If pinned models are in the way, the request runs with what memory the engine can borrow.
        if pool.attempt(|state| pool.take_room(state, *id, tokens)).is_none()
            && pool.check_room_beside_pinned(*id, tokens).is_ok()
        {
            // Waiting for the lock could deadlock: its holder may be waiting for this lease to end.
            let busy = |_| ApiError::busy("other models hold the memory that this prompt needs");
            _ = pool.make_room(pool.eviction_lock.try_lock().map_err(busy)?, *id, tokens).await;
        }
        Ok(())
    }
}

/// Counts as one user of a slot.
pub(super) struct Ticket {
    pool: Arc<Pool>,
    id: u64,
}

impl Ticket {
    /// Joins the model's slot, or makes one and has the model loaded.
    pub async fn take(pool: &Arc<Pool>, entry: &Entry, is_logged: bool) -> Self {
        let join = |state: &mut PoolState| match slot_of(state, &entry.name) {
            Some(id) => enter(state, id).map(|()| (id, false)),
            None => Some((add_slot(state, entry.clone(), Role::Original), true)),
        };
        let (id, is_new) = pool.when(join).await;
        if is_new {
            let model = entry.model.clone();
            let load = move || model.load();
            tokio::spawn(lifecycle::run(pool.clone(), id, entry.clone(), is_logged, load));
        }
        Self { pool: pool.clone(), id }
    }

    /// Makes a slot that no request can join yet, and has `load` fill it.
    pub fn for_update(
        pool: &Arc<Pool>,
        entry: Entry,
        load: impl FnOnce() -> mlxcel::Result<Model> + Send + 'static,
    ) -> Self {
        let mut id = 0;
        pool.state.send_modify(|state| id = add_slot(state, entry.clone(), Role::Arriving));
        let load = || load().map(LoadedModel::Language);
        // An update's errors hold a path that the client wrote, so they are not logged.
        tokio::spawn(lifecycle::run(pool.clone(), id, entry, false, load));
        Self { pool: pool.clone(), id }
    }

    pub fn slot(&self) -> u64 {
        self.id
    }

    /// Waits for the model to be loaded.
    pub async fn into_lease<M: Handle>(self) -> mlxcel::Result<Lease<M>> {
        let resident = self.resident().await?;
        let model = M::of(&resident.model).ok_or_else(changed_kind)?.clone();
        Ok(Lease::new(model, resident, self))
    }

    /// Waits for a model of any kind to be loaded. Drop the result before the ticket.
    pub async fn resident(&self) -> mlxcel::Result<Arc<Resident>> {
        let outcome = |state: &mut PoolState| match &state.slots[&self.id].phase {
            Phase::Ready(resident) => Some(Ok(resident.clone())),
            Phase::Failed(error) => Some(Err(error.clone())),
            _ => None,
        };
        self.pool.when(outcome).await
    }
}

/// The error when a new commit in the download cache is of another kind than the loaded one.
fn changed_kind() -> mlxcel::Error {
    let message = "a model of another kind is loaded under this name; restart the server";
    mlxcel::Error::new(mlxcel::ErrorKind::InvalidModel, message)
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.pool.state.send_modify(|state| {
            let slot = &mut state.slots[&self.id];
            slot.users -= 1;
            slot.last_used = Instant::now();
            if slot.users == 0 {
                slot.promised_tokens = 0;
                if matches!(slot.phase, Phase::Queued) {
                    state.slots.shift_remove(&self.id);
                }
            }
        });
    }
}

/// A lease on the model or adapter with exactly this name, if it is ready now.
pub(super) fn lease_at_once(pool: &Arc<Pool>, name: &str) -> Option<Lease> {
    pool.attempt(|state| {
        let Some(attached) = state.adapters.get(name) else {
            let id = slot_of(state, name).filter(|id| !state.slots[id].is_draining)?;
            return lease_of_slot(pool, state, id);
        };
        let adapter = Some(attached.choose(name));
        let id = attached.slot;
        Some(Lease { adapter, ..lease_of_slot(pool, state, id)? })
    })
}

/// A lease on a language model that is ready, even if it takes no more requests.
pub(super) fn lease_of_slot(pool: &Arc<Pool>, state: &mut PoolState, id: u64) -> Option<Lease> {
    let slot = &mut state.slots[&id];
    let Phase::Ready(resident) = &slot.phase else {
        return None;
    };
    let model = Model::of(&resident.model)?.clone();
    slot.users += 1;
    Some(Lease::new(model, resident.clone(), Ticket { pool: pool.clone(), id }))
}

/// The slot that serves `name`. A failed slot does not count, so the next request tries again.
pub(super) fn slot_of(state: &PoolState, name: &str) -> Option<u64> {
    let serves = |slot: &Slot| {
        *slot.entry.name == *name
            && matches!(slot.role, Role::Original | Role::Updated)
            && !matches!(slot.phase, Phase::Failed(_))
    };
    state.slots.iter().find(|(_, slot)| serves(slot)).map(|(id, _)| *id)
}

/// Adds a user to the slot, unless it is draining or unloading.
fn enter(state: &mut PoolState, id: u64) -> Option<()> {
    let slot = &mut state.slots[&id];
    let is_open = !slot.is_draining && !matches!(slot.phase, Phase::Unloading);
    is_open.then(|| slot.users += 1)
}

fn add_slot(state: &mut PoolState, entry: Entry, role: Role) -> u64 {
    let slot = Slot {
        idle_timeout: entry.settings.idle_timeout,
        entry,
        role,
        phase: Phase::Queued,
        users: 1,
        last_used: Instant::now(),
        is_draining: false,
        promised_tokens: 0,
    };
    state.next_id += 1;
    state.slots.insert(state.next_id, slot);
    state.next_id
}
