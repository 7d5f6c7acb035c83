//! From the name in a request to a loaded model.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use mlxcel::Error;
use mlxcel::serving::{LoadedModel, ModelKind, SharedLoader, Status};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit, watch};
use tokio::task::spawn_blocking;

use super::adapters::LoadedAdapter;
use super::catalog::{Downloads, Entry, Listing};
use super::folder::UpdateRoot;
use super::gate::Gate;
use super::lease::{Handle, Lease, Ticket, lease_at_once, lease_of_slot, slot_of};
use super::pool::{Phase, Pool, PoolState, Role, Slot};
use super::settings::{ModelSource, PoolSettings};
use super::stay::Stay;
use crate::error::{ApiError, Result};
use crate::log;

/// The models of a server, each loaded when a request needs it.
pub struct Models {
    /// The models that there were at the start.
    pub(super) listing: Listing,
    /// Set if no model was given. The download cache is then listed afresh, in place of `listing`.
    downloads: Option<Arc<Downloads>>,
    pub(super) pool: Arc<Pool>,
    capacity: usize,
    /// A permit for each request that may wait for a model.
    waiting: Semaphore,
    gate: Gate,
    update_root: Option<UpdateRoot>,
    /// Held while weights or adapters change, which they do one at a time.
    pub(super) changes: Mutex<()>,
}

/// What `/v1/models` says of a model or an adapter.
pub(crate) struct ModelInfo {
    pub name: Arc<str>,
    /// The model itself, or the one that the adapter is on.
    pub entry: Entry,
    pub is_loaded: bool,
}

/// The figures of all models together, for `/metrics` and `/health`.
#[derive(Default)]
pub(crate) struct ModelStats {
    pub engines: Status,
    pub memory_bytes: u64,
    pub budget_bytes: u64,
    pub loaded_models: usize,
    pub loads: u64,
    pub waiting_requests: usize,
    pub has_stopped_engine: bool,
}

impl Models {
    /// Downloads `sources`. If there are several, each loads only when a request needs it, so their
    /// files and options are checked now.
    pub fn given(sources: &[ModelSource], settings: PoolSettings) -> mlxcel::Result<Self> {
        let common = SharedLoader::new(settings.common.loader.clone())?;
        let mut listing = Listing { is_given: true, ..Listing::default() };
        let mut batch_size = 0;
        for ModelSource { name, path, settings, origin } in sources {
            let loader = common.with_settings(settings.loader.clone());
            batch_size = loader.batch_size().max(batch_size);
            let model = loader.fetch(path);
            let model = match origin.as_ref().or((sources.len() > 1).then_some(name)) {
                Some(place) => model
                    .and_then(|model| model.check(&settings.options).map(|()| model))
                    .map_err(|error| Error::new(error.kind(), format!("{place}: {error}")))?,
                None => model?,
            };
            let (name, settings) = (name.as_str().into(), settings.clone());
            listing.entries.push(Entry { name, model, settings });
        }
        Ok(Self::new(listing, common, batch_size, settings))
    }

    /// Serves whatever the download cache holds, now or later.
    pub fn downloaded(settings: PoolSettings) -> mlxcel::Result<Self> {
        let loader = SharedLoader::new(settings.common.loader.clone())?;
        let downloads = Downloads::new(loader.clone(), settings.common.clone());
        let batch_size = loader.batch_size();
        let models = Self::new(downloads.list()?, loader, batch_size, settings);
        Ok(Self { downloads: Some(downloads.into()), ..models })
    }

    fn new(
        listing: Listing,
        loader: SharedLoader,
        batch_size: usize,
        settings: PoolSettings,
    ) -> Self {
        let PoolSettings { max_queue, update_root, is_split, .. } = settings;
        let capacity = batch_size.saturating_add(max_queue).min(u32::MAX as usize);
        let state = watch::Sender::new(PoolState { is_split, ..PoolState::default() });
        Self {
            listing,
            downloads: None,
            pool: Arc::new(Pool { loader, state, eviction_lock: Mutex::new(()) }),
            capacity,
            waiting: Semaphore::new(capacity),
            gate: Gate::default(),
            update_root,
            changes: Mutex::new(()),
        }
    }

    /// The downloads that could not be served at the start, each with the reason.
    pub fn left_out(&self) -> &[(String, Error)] {
        &self.listing.left_out
    }

    /// The kind of each model that there was at the start, in order.
    pub fn kinds(&self) -> impl Iterator<Item = ModelKind> {
        self.listing.entries.iter().map(|entry| entry.model.kind())
    }

    /// Whether there was no model at the start.
    pub fn is_empty(&self) -> bool {
        self.listing.entries.is_empty()
    }

    pub(super) fn first_language_model(&self) -> Option<&Entry> {
        self.listing.entries.iter().find(|entry| entry.model.kind() == ModelKind::Language)
    }

    /// The name of the model, if the server was given exactly one.
    pub(crate) fn only_given(&self) -> Option<&Arc<str>> {
        match &self.listing.entries[..] {
            [only] if self.listing.is_given => Some(&only.name),
            _ => None,
        }
    }

    /// Whether the user gave a model or an adapter this name. The download cache is not listed.
    pub(crate) fn was_given(&self, name: &str) -> bool {
        self.listing.is_given && self.listing.entries.iter().any(|entry| *entry.name == *name)
            || self.pool.state.borrow().adapters.contains_key(name)
    }

    /// Loads the model now, if there is only one. Call it on the runtime that will serve.
    pub async fn load_if_alone(&self) -> mlxcel::Result<()> {
        if let [only] = &self.listing.entries[..] {
            Ticket::take(&self.pool, only, false).await.resident().await?;
        }
        Ok(())
    }

    /// The model that a request's `model` means. This may wait for the end of a pause, for room and
    /// for a load.
    pub(crate) async fn acquire(&self, name: Option<&str>) -> Result<Lease> {
        let pass = match self.gate.try_pass() {
            Some(pass) => pass,
            None => {
                let _permit = self.wait_permit()?;
                self.gate.pass().await
            }
        };
        Ok(self.acquire_despite_pause(name).await?.with_pass(pass))
    }

    /// Like [`Self::acquire`], for a request that runs no weights and so need not wait out a pause.
    pub(crate) async fn acquire_despite_pause(&self, name: Option<&str>) -> Result<Lease> {
        let at_once = |name: &str| {
            lease_at_once(&self.pool, name).inspect(|lease| log::note_model(lease.base_name()))
        };
        // With the download cache the listing comes first: a model in memory may have been deleted.
        let needs_no_listing = |name: &&str| {
            self.listing.is_given || self.pool.state.borrow().adapters.contains_key(*name)
        };
        if let Some(lease) = name.filter(needs_no_listing).and_then(at_once) {
            return Ok(lease);
        }
        let entry = self.entry(name).await?;
        if let Some(lease) = at_once(&entry.name) {
            return Ok(lease);
        }
        let _permit = self.wait_permit()?;
        self.load(&entry).await
    }

    /// The embedder or the reranker that `name` means. A pause holds back only generation.
    pub(crate) async fn acquire_of_kind<M: Handle>(
        &self,
        name: Option<&str>,
        kind: ModelKind,
    ) -> Result<Lease<M>> {
        let entry = self.listing().await?.find(name, kind)?;
        let _permit = self.wait_permit()?;
        self.load(&entry).await
    }

    /// A model of any kind, for a request that only wants it loaded.
    pub(crate) async fn acquire_any(&self, entry: &Entry) -> Result<Lease<LoadedModel>> {
        let _permit = self.wait_permit()?;
        self.load(entry).await
    }

    /// Drops the model called `name` once it is idle, and waits for that unless it is busy.
    pub(crate) async fn unload(&self, name: &str) -> Result<()> {
        let mark = |state: &mut PoolState| {
            let id = slot_of(state, name)?;
            Some(state.check_unpinned(id).map(|()| {
                state.slots[&id].idle_timeout = Some(Duration::ZERO);
                id
            }))
        };
        let Some(id) = self.pool.attempt(mark).transpose()? else {
            return Ok(());
        };
        // Another request may use the model meanwhile, and give it a new time.
        let is_leaving = |slot: &Slot| slot.users == 0 && slot.idle_timeout == Some(Duration::ZERO);
        let is_settled = |state: &mut PoolState| {
            !state.slots.get(&id).is_some_and(is_leaving) || state.is_pinned(id)
        };
        self.pool.when(|state| is_settled(state).then_some(())).await;
        Ok(())
    }

    fn wait_permit(&self) -> Result<SemaphorePermit<'_>> {
        self.waiting.try_acquire().map_err(|_| ApiError::busy("the queue is full"))
    }

    pub(super) async fn entry(&self, name: Option<&str>) -> Result<Entry> {
        self.listing().await?.find(name, ModelKind::Language)
    }

    pub(super) async fn load<M: Handle>(&self, entry: &Entry) -> Result<Lease<M>> {
        let ticket = Ticket::take(&self.pool, entry, true).await;
        ticket.into_lease().await.map_err(|error| failed_load(entry, &error))
    }

    /// Resets the prefix cache of every model that is in memory.
    pub(crate) async fn reset_prefix_caches(&self) -> Result<()> {
        let leases = self.pool.attempt(|state| {
            let ids = Vec::from_iter(state.slots.keys().copied());
            Some(Vec::from_iter(
                ids.into_iter().filter_map(|id| lease_of_slot(&self.pool, state, id)),
            ))
        });
        let reset = move || {
            leases.iter().flatten().try_for_each(|lease| lease.model().reset_prefix_cache())
        };
        Ok(spawn_blocking(reset).await??)
    }

    /// Waits until replaced weights and adapters are unloaded, and their prefixes are off the disk.
    pub(crate) async fn settle(&self) {
        let _no_change = self.changes.lock().await;
        let is_settled = |slot: &Slot| slot.users == 0 && slot.role != Role::Retired;
        self.pool.when(|state| state.slots.values().all(is_settled).then_some(())).await;
    }

    pub(crate) fn gate(&self) -> &Gate {
        &self.gate
    }

    pub(crate) fn update_root(&self) -> Option<&UpdateRoot> {
        self.update_root.as_ref()
    }

    /// Every model and adapter. Loads nothing.
    pub(crate) async fn list(&self) -> Result<Vec<ModelInfo>> {
        let entries = self.listing().await?.entries;
        Ok(entries.iter().map(|entry| self.describe(entry)).chain(self.adapters()).collect())
    }

    /// The model or adapter called `name`. Loads nothing.
    pub(crate) async fn find(&self, name: Option<&str>) -> Result<ModelInfo> {
        match self.adapters().into_iter().find(|adapter| Some(&*adapter.name) == name) {
            Some(adapter) => Ok(adapter),
            None => Ok(self.describe(&self.listing().await?.find_any(name)?)),
        }
    }

    /// The models that are in memory, or on their way in or out.
    pub(crate) fn stays(&self) -> Vec<Stay> {
        let state = self.pool.state.borrow();
        state.slots.keys().filter_map(|&id| Stay::of(&state, id)).collect()
    }

    /// The sequences that may run or wait, over all models.
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn stats(&self) -> ModelStats {
        let mut stats =
            ModelStats { memory_bytes: self.pool.loader.memory_bytes(), ..ModelStats::default() };
        stats.budget_bytes = self.pool.loader.budget_bytes();
        stats.waiting_requests = self.capacity - self.waiting.available_permits();
        let state = self.pool.state.borrow();
        stats.loads = state.loads;
        for slot in state.slots.values() {
            stats.loaded_models += usize::from(is_in_memory(slot));
            let Phase::Ready(resident) = &slot.phase else { continue };
            let Some(status) = resident.model.status() else {
                stats.has_stopped_engine = true;
                continue;
            };
            stats.engines.running += status.running;
            stats.engines.waiting += status.waiting;
            stats.engines.prefix_cache_bytes += status.prefix_cache_bytes;
        }
        stats
    }

    pub(super) async fn listing(&self) -> Result<Listing> {
        let listing = self.base_models().await?;
        let state = self.pool.state.borrow();
        let adapters = state.has_had_adapters.then(|| state.adapters.keys().cloned().collect());
        Ok(Listing { adapters, ..listing })
    }

    async fn base_models(&self) -> Result<Listing> {
        let Some(downloads) = self.downloads.clone() else {
            return Ok(self.listing.clone());
        };
        let listed = spawn_blocking(move || downloads.list()).await?;
        listed.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))
    }

    fn describe(&self, entry: &Entry) -> ModelInfo {
        let holds_it = |slot: &Slot| slot.entry.name == entry.name && is_in_memory(slot);
        ModelInfo {
            name: entry.name.clone(),
            entry: entry.clone(),
            is_loaded: self.pool.state.borrow().slots.values().any(holds_it),
        }
    }

    pub(super) fn adapters(&self) -> Vec<ModelInfo> {
        let state = self.pool.state.borrow();
        let describe = |(name, attached): (&Arc<str>, &LoadedAdapter)| {
            let entry = state.slots[&attached.slot].entry.clone();
            ModelInfo { name: name.clone(), entry, is_loaded: true }
        };
        state.adapters.iter().map(describe).collect()
    }
}

fn failed_load(entry: &Entry, error: &Error) -> ApiError {
    let message = format!("cannot load {}: {error}", entry.name);
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message)
        .with_code("model_load_failed")
        .because("the model failed to load")
}

fn is_in_memory(slot: &Slot) -> bool {
    matches!(slot.phase, Phase::Ready(_) | Phase::Unloading)
}
