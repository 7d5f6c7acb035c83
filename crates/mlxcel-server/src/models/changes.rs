//! What a trainer changes on a running server.

use std::sync::Arc;

use axum::http::StatusCode;
use mlxcel::serving::{ModelKind, forget_prefixes_of};
use mlxcel::{Adapter, Error};
use tokio::sync::MutexGuard;
use tokio::task::{block_in_place, spawn_blocking};

use super::adapters::{AdapterSource, Attached};
use super::folder::Folder;
use super::lease::{Lease, Ticket, lease_of_slot};
use super::pool::{Pool, Role, Slot};
use super::registry::Models;
use super::update::{read, replace_weights};
use crate::error::{ApiError, Result};

/// The right to change a model, which meanwhile stays in memory.
struct Change<'a> {
    pool: &'a Pool,
    _turn: MutexGuard<'a, ()>,
}

impl Change<'_> {
    /// Otherwise a model that wants its room would wait for the change, and the change for that model.
    fn pin(&self, lease: &Lease) {
        self.pool.state.send_modify(|state| {
            state.changing = Some(lease.slot());
            state.slots[&lease.slot()].is_draining = false;
        });
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        self.pool.state.send_modify(|state| state.changing = None);
    }
}

impl Models {
    /// Every request that arrives after this returns gets the weights in `folder`.
    pub(crate) async fn update_weights(&self, model: Option<&str>, folder: Folder) -> Result<()> {
        let change = self.begin_change().await;
        let entry = self.entry(model).await?;
        let served = self.load(&entry).await?;
        change.pin(&served);
        let adapters = self.pool.state.borrow().adapters_of(served.slot()).join(", ");
        if !adapters.is_empty() {
            let message =
                format!("adapters depend on the present weights; first unload {adapters}");
            return Err(ApiError::new(StatusCode::CONFLICT, message));
        }
        replace_weights(&self.pool, entry, served, Arc::new(folder)).await
    }

    /// Loads adapters on the first language model. Call it on the runtime that will serve.
    pub async fn load_given_adapters(&self, sources: &[AdapterSource]) -> mlxcel::Result<()> {
        let Some(first) = self.first_language_model().filter(|_| !sources.is_empty()) else {
            return Ok(());
        };
        let base: Lease = Ticket::take(&self.pool, first, false).await.into_lease().await?;
        for AdapterSource { name, folder } in sources {
            let adapter = block_in_place(|| base.model().load_adapter(folder));
            let adapter = adapter
                .map_err(|error| Error::new(error.kind(), format!("--adapter {name}: {error}")))?;
            self.set_adapter(name, Some((&base, adapter))).await;
        }
        Ok(())
    }

    /// With no `model`, the base is that of the adapter that is replaced, or else the default one.
    pub(crate) async fn load_adapter(
        &self,
        model: Option<&str>,
        name: &str,
        folder: Folder,
        may_replace: bool,
    ) -> Result<()> {
        let change = self.begin_change().await;
        let listing = self.listing().await?;
        let earlier = self.adapters().into_iter().find(|adapter| *adapter.name == *name);
        if listing.entries.iter().any(|entry| *entry.name == *name) {
            return Err(ApiError::fixed(
                StatusCode::CONFLICT,
                "`lora_name` is the name of a model",
            ));
        }
        if earlier.is_some() && !may_replace {
            let message = "an adapter has this `lora_name`, and `load_inplace` is false";
            return Err(ApiError::new(StatusCode::CONFLICT, message));
        }
        let parent = earlier.and_then(|adapter| adapter.parent);
        let base: Lease =
            self.load(&listing.find(model.or(parent.as_deref()), ModelKind::Language)?).await?;
        change.pin(&base);
        let model = base.model().clone();
        let adapter =
            read(&Arc::new(folder), move |folder| model.load_adapter(folder.path())).await?;
        self.set_adapter(name, Some((&base, adapter))).await;
        Ok(())
    }

    pub(crate) async fn unload_adapter(&self, name: &str) -> Result<()> {
        let _change = self.begin_change().await;
        if !self.pool.state.borrow().adapters.contains_key(name) {
            let error =
                ApiError::fixed(StatusCode::NOT_FOUND, "`lora_name` names no loaded adapter");
            return Err(error.with_code("model_not_found"));
        }
        self.set_adapter(name, None).await;
        Ok(())
    }

    /// Has `name` mean another adapter, or none, from one moment to the next.
    async fn set_adapter(&self, name: &str, new: Option<(&Lease, Adapter)>) {
        let replaced = self.pool.attempt(|state| {
            state.has_had_adapters = true;
            let old = match new {
                Some((base, adapter)) => {
                    state.adapters.insert(name.into(), Attached::new(base.slot(), adapter))
                }
                None => state.adapters.shift_remove(name),
            };
            Some(old.and_then(|old| Some((lease_of_slot(&self.pool, state, old.slot)?, old))))
        });
        if let Some((base, old)) = replaced.flatten() {
            let is_unused = old.users.is_closed();
            let retirement = tokio::spawn(retire(self.pool.clone(), base, old));
            if is_unused {
                _ = retirement.await;
            }
        }
    }

    /// Of every model that is in memory.
    pub(crate) async fn reset_prefix_caches(&self) -> Result<()> {
        let leases = self.pool.attempt(|state| {
            let ids = Vec::from_iter(state.slots.keys().copied());
            Some(Vec::from_iter(
                ids.into_iter().filter_map(|id| lease_of_slot(&self.pool, state, id)),
            ))
        });
        let reset =
            move || leases.iter().flatten().try_for_each(|own| own.model().reset_prefix_cache());
        let outcome = spawn_blocking(reset).await;
        Ok(outcome.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))??)
    }

    /// Waits until what no longer serves has gone, and its prefixes on disk with it.
    pub(crate) async fn settle(&self) {
        let _change = self.begin_change().await;
        let is_settled = |slot: &Slot| slot.users == 0 && slot.role != Role::Retired;
        self.pool.when(|state| state.slots.values().all(is_settled).then_some(())).await;
    }

    async fn begin_change(&self) -> Change<'_> {
        Change { pool: &self.pool, _turn: self.changes.lock().await }
    }
}

/// Removes an adapter's prefixes once its last request has ended.
async fn retire(pool: Arc<Pool>, base: Lease, old: Attached) {
    old.users.closed().await;
    let is_same =
        |other: &Attached| other.slot == old.slot && other.adapter.digest() == old.adapter.digest();
    let still_serves = pool.state.borrow().adapters.values().any(is_same);
    if !still_serves {
        // A stopped engine cannot, but no other adapter would match its prefixes.
        _ = spawn_blocking(move || forget_prefixes_of(base.model(), &old.adapter)).await;
    }
}
