//! From the name in a request to a loaded model.

use std::sync::Arc;

use axum::http::StatusCode;
use mlxcel::serving::{LocalModel, ModelKind, SharedLoader, Status};
use mlxcel::{Error, ErrorKind, GenerateOptions};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit, watch};
use tokio::task::spawn_blocking;

use super::adapters::LoadedAdapter;
use super::catalog::{Downloads, Entry, Listing, ModelSource};
use super::folder::UpdateRoot;
use super::gate::Gate;
use super::lease::{Handle, Lease, Ticket, lease_at_once, lease_of_slot};
use super::pool::{ModelSettings, Phase, Pool, Role, Slot};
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
    pub model: LocalModel,
    pub is_loaded: bool,
    /// For an adapter, the name of its model.
    pub parent: Option<Arc<str>>,
}

/// The figures of all models together, for `/metrics` and `/health`.
#[derive(Default)]
pub(crate) struct ModelStats {
    pub engines: Status,
    pub memory_bytes: u64,
    pub loaded_models: usize,
    pub loads: u64,
    pub waiting_requests: usize,
    pub has_stopped_engine: bool,
}

impl Models {
    /// Downloads `sources`. If there are several, each loads only when a request needs it, so their
    /// files and `options` are checked now.
    pub fn given(
        sources: &[ModelSource],
        options: &GenerateOptions,
        settings: ModelSettings,
    ) -> mlxcel::Result<Self> {
        let mut models = Self::new(settings)?;
        models.listing.is_given = true;
        for ModelSource { name, path } in sources {
            let model = models.pool.loader.fetch(path);
            let model = if sources.len() > 1 {
                model
                    .and_then(|model| model.check(options).map(|()| model))
                    .map_err(|error| Error::new(error.kind(), format!("{name}: {error}")))?
            } else {
                model?
            };
            models.listing.entries.push(Entry { name: name.as_str().into(), model });
        }
        Ok(models)
    }

    /// Serves whatever the download cache holds, now or later.
    pub fn downloaded(settings: ModelSettings) -> mlxcel::Result<Self> {
        let mut models = Self::new(settings)?;
        let downloads = Downloads::new(models.pool.loader.clone());
        models.listing = downloads.list()?;
        models.downloads = Some(downloads.into());
        match models.listing.left_out.first() {
            Some((id, error)) if models.is_empty() => {
                let message = format!("no downloaded model can be served; {id}: {error}");
                Err(Error::new(ErrorKind::NotFound, message))
            }
            _ => Ok(models),
        }
    }

    fn new(settings: ModelSettings) -> mlxcel::Result<Self> {
        let ModelSettings { loader, defaults, idle_timeout, max_queue, update_root } = settings;
        let loader = SharedLoader::new(loader)?;
        let capacity = loader.batch_size().saturating_add(max_queue).min(u32::MAX as usize);
        let state = watch::Sender::default();
        let pool =
            Arc::new(Pool { loader, defaults, idle_timeout, state, eviction_lock: Mutex::new(()) });
        Ok(Self {
            listing: Listing::default(),
            downloads: None,
            pool,
            capacity,
            waiting: Semaphore::new(capacity),
            gate: Gate::default(),
            update_root,
            changes: Mutex::new(()),
        })
    }

    /// Whether there was no model at the start.
    pub fn is_empty(&self) -> bool {
        self.listing.entries.is_empty()
    }

    /// Whether any of the models that there were at the start generates text.
    pub fn generates(&self) -> bool {
        self.first_language_model().is_some()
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
        let outcome = spawn_blocking(reset).await;
        Ok(outcome.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))??)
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
    pub(crate) async fn find(&self, name: &str) -> Result<ModelInfo> {
        match self.adapters().into_iter().find(|adapter| *adapter.name == *name) {
            Some(adapter) => Ok(adapter),
            None => Ok(self.describe(&self.listing().await?.find_any(name)?)),
        }
    }

    /// The sequences that may run or wait, over all models.
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn stats(&self) -> ModelStats {
        let mut stats =
            ModelStats { memory_bytes: self.pool.loader.memory_bytes(), ..ModelStats::default() };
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
        let listed = spawn_blocking(move || downloads.list()).await;
        let listed =
            listed.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
        listed.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))
    }

    fn describe(&self, entry: &Entry) -> ModelInfo {
        let holds_it = |slot: &Slot| slot.entry.name == entry.name && is_in_memory(slot);
        ModelInfo {
            name: entry.name.clone(),
            model: entry.model.clone(),
            is_loaded: self.pool.state.borrow().slots.values().any(holds_it),
            parent: None,
        }
    }

    pub(super) fn adapters(&self) -> Vec<ModelInfo> {
        let state = self.pool.state.borrow();
        let describe = |(name, attached): (&Arc<str>, &LoadedAdapter)| {
            let base = &state.slots[&attached.slot].entry;
            ModelInfo {
                name: name.clone(),
                model: base.model.clone(),
                is_loaded: true,
                parent: Some(base.name.clone()),
            }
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
