//! From the name in a request to a loaded model.

use std::sync::Arc;

use axum::http::StatusCode;
use mlxcel::serving::{LocalModel, ModelKind, SharedLoader, Status};
use mlxcel::{Error, ErrorKind, GenerateOptions};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit, watch};

use super::adapters::Attached;
use super::catalog::{Downloads, Entry, Listing, Source};
use super::folder::UpdateRoot;
use super::gate::Gate;
use super::lease::{Handle, Lease, Ticket, lease_at_once};
use super::pool::{ModelSettings, Phase, Pool, Slot};
use crate::error::{ApiError, Result};
use crate::log;

/// The models of a server, each loaded when a request needs it.
pub struct Models {
    /// What there was at the start.
    pub(super) listing: Listing,
    /// Replaces that listing, if no model was given.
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

/// What `/v1/models` says of one.
pub(crate) struct Listed {
    pub name: Arc<str>,
    pub model: LocalModel,
    pub is_loaded: bool,
    /// The model of an adapter.
    pub parent: Option<Arc<str>>,
}

/// All the models together.
#[derive(Default)]
pub(crate) struct Usage {
    pub engines: Status,
    pub memory_bytes: u64,
    pub loaded_models: usize,
    pub loads: u64,
    pub waiting_requests: usize,
    pub has_stopped_engine: bool,
}

impl Models {
    /// Downloads `sources`. Several are also checked, with `options`, since they load only later.
    pub fn given(
        sources: &[Source],
        options: &GenerateOptions,
        settings: ModelSettings,
    ) -> mlxcel::Result<Self> {
        let mut models = Self::new(settings)?;
        models.listing.is_given = true;
        for Source { name, path } in sources {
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

    /// Whatever the download cache holds, now or later.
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
        let pool = Arc::new(Pool { loader, defaults, idle_timeout, state, turn: Mutex::new(()) });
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
                let _place = self.take_place()?;
                self.gate.pass().await
            }
        };
        Ok(self.acquire_despite_pause(name).await?.with_pass(pass))
    }

    /// The same, for a request that runs no weights.
    pub(crate) async fn acquire_despite_pause(&self, name: Option<&str>) -> Result<Lease> {
        let at_once = |name: &str| {
            lease_at_once(&self.pool, name).inspect(|lease| log::note_model(lease.base_name()))
        };
        // A model that is still in memory may have been removed from the download cache.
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
        let _place = self.take_place()?;
        self.load(&entry).await
    }

    /// The embedder or the reranker that `name` means. A pause is for a policy, and does not hold it.
    pub(crate) async fn acquire_retriever<M: Handle>(
        &self,
        name: Option<&str>,
        kind: ModelKind,
    ) -> Result<Lease<M>> {
        let entry = self.listing().await?.find(name, kind)?;
        let _place = self.take_place()?;
        self.load(&entry).await
    }

    fn take_place(&self) -> Result<SemaphorePermit<'_>> {
        self.waiting.try_acquire().map_err(|_| ApiError::busy("the queue is full"))
    }

    pub(super) async fn entry(&self, name: Option<&str>) -> Result<Entry> {
        self.listing().await?.find(name, ModelKind::Language)
    }

    pub(super) async fn load<M: Handle>(&self, entry: &Entry) -> Result<Lease<M>> {
        let ticket = Ticket::take(&self.pool, entry, true).await;
        ticket.into_lease().await.map_err(|error| failed_load(entry, &error))
    }

    pub(crate) fn gate(&self) -> &Gate {
        &self.gate
    }

    pub(crate) fn update_root(&self) -> Option<&UpdateRoot> {
        self.update_root.as_ref()
    }

    /// Loads nothing.
    pub(crate) async fn list(&self) -> Result<Vec<Listed>> {
        let entries = self.listing().await?.entries;
        Ok(entries.iter().map(|entry| self.describe(entry)).chain(self.adapters()).collect())
    }

    /// Loads nothing.
    pub(crate) async fn find(&self, name: &str) -> Result<Listed> {
        match self.adapters().into_iter().find(|adapter| *adapter.name == *name) {
            Some(adapter) => Ok(adapter),
            None => Ok(self.describe(&self.listing().await?.find_any(name)?)),
        }
    }

    /// The sequences that may run or wait, over all models.
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn usage(&self) -> Usage {
        let mut usage = Usage { memory_bytes: self.pool.loader.memory_bytes(), ..Usage::default() };
        usage.waiting_requests = self.capacity - self.waiting.available_permits();
        let state = self.pool.state.borrow();
        usage.loads = state.loads;
        for slot in state.slots.values() {
            usage.loaded_models += usize::from(is_in_memory(slot));
            let Phase::Ready(resident) = &slot.phase else { continue };
            let Some(status) = resident.model.status() else {
                usage.has_stopped_engine = true;
                continue;
            };
            usage.engines.running += status.running;
            usage.engines.waiting += status.waiting;
            usage.engines.prefix_cache_bytes += status.prefix_cache_bytes;
        }
        usage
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
        let listed = tokio::task::spawn_blocking(move || downloads.list()).await;
        let listed =
            listed.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
        listed.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))
    }

    fn describe(&self, entry: &Entry) -> Listed {
        let is_own = |slot: &Slot| slot.entry.name == entry.name && is_in_memory(slot);
        Listed {
            name: entry.name.clone(),
            model: entry.model.clone(),
            is_loaded: self.pool.state.borrow().slots.values().any(is_own),
            parent: None,
        }
    }

    pub(super) fn adapters(&self) -> Vec<Listed> {
        let state = self.pool.state.borrow();
        let describe = |(name, attached): (&Arc<str>, &Attached)| {
            let base = &state.slots[&attached.slot].entry;
            Listed {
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
