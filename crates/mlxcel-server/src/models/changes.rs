//! What a trainer changes on a running server.

use std::sync::Arc;

use axum::http::StatusCode;
use mlxcel::serving::{ModelKind, forget_prefixes_of};
use mlxcel::{Adapter, Error};
use tokio::sync::MutexGuard;
use tokio::task::{block_in_place, spawn_blocking};

use super::adapters::{AdapterSource, LoadedAdapter};
use super::folder::CheckedFolder;
use super::lease::{Lease, Ticket, lease_of_slot};
use super::pool::Pool;
use super::registry::Models;
use super::update::{read, replace_weights};
use crate::error::{ApiError, Result};

/// The right to change a model's weights or adapters. Changes happen one at a time.
pub(crate) struct Change<'a> {
    models: &'a Models,
    _turn: MutexGuard<'a, ()>,
}

impl<'a> Change<'a> {
    /// Waits until no other change is under way.
    pub async fn begin(models: &'a Models) -> Self {
        Self { models, _turn: models.changes.lock().await }
    }

    /// Every request that arrives after this returns gets the weights in `folder`.
    pub async fn update_weights(self, model: Option<&str>, folder: CheckedFolder) -> Result<()> {
        let entry = self.models.entry(model).await?;
        let served = self.models.load(&entry).await?;
        self.pin(&served);
        let adapters = self.models.pool.state.borrow().adapters_of(served.slot()).join(", ");
        if !adapters.is_empty() {
            let message =
                format!("adapters depend on the present weights; first unload {adapters}");
            return Err(ApiError::new(StatusCode::CONFLICT, message));
        }
        replace_weights(&self.models.pool, entry, served, Arc::new(folder)).await
    }

    /// With no `model`, the adapter goes on the model of the adapter that it replaces, or else on the
    /// default model.
    pub async fn load_adapter(
        self,
        model: Option<&str>,
        name: &str,
        folder: CheckedFolder,
        may_replace: bool,
    ) -> Result<()> {
        let listing = self.models.listing().await?;
        let earlier = self.models.adapters().into_iter().find(|adapter| *adapter.name == *name);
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
        let parent = earlier.map(|adapter| adapter.entry.name);
        let base: Lease = self
            .models
            .load(&listing.find(model.or(parent.as_deref()), ModelKind::Language)?)
            .await?;
        self.pin(&base);
        let model = base.model().clone();
        let adapter =
            read(&Arc::new(folder), move |folder| model.load_adapter(folder.path())).await?;
        set_adapter(&self.models.pool, name, Some((&base, adapter))).await;
        Ok(())
    }

    pub async fn unload_adapter(self, name: &str) -> Result<()> {
        if !self.models.pool.state.borrow().adapters.contains_key(name) {
            let error =
                ApiError::fixed(StatusCode::NOT_FOUND, "`lora_name` names no loaded adapter");
            return Err(error.with_code("model_not_found"));
        }
        set_adapter(&self.models.pool, name, None).await;
        Ok(())
    }

    /// Keeps the model in memory until the change ends. Otherwise a model that needs its memory would
    /// wait for the change, while the change waited for that model.
    fn pin(&self, lease: &Lease) {
        self.models.pool.state.send_modify(|state| {
            state.changing = Some(lease.slot());
            state.slots[&lease.slot()].is_draining = false;
        });
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        self.models.pool.state.send_modify(|state| state.changing = None);
    }
}

/// Loads adapters on the first language model. Call it on the runtime that will serve.
pub async fn load_given_adapters(models: &Models, sources: &[AdapterSource]) -> mlxcel::Result<()> {
    let Some(first) = models.first_language_model().filter(|_| !sources.is_empty()) else {
        return Ok(());
    };
    let base: Lease = Ticket::take(&models.pool, first, false).await.into_lease().await?;
    for AdapterSource { name, folder } in sources {
        let adapter = block_in_place(|| base.model().load_adapter(folder));
        let adapter = adapter
            .map_err(|error| Error::new(error.kind(), format!("--adapter {name}: {error}")))?;
        set_adapter(&models.pool, name, Some((&base, adapter))).await;
    }
    Ok(())
}

/// Points `name` at a new adapter, or at none, in one atomic step.
async fn set_adapter(pool: &Arc<Pool>, name: &str, new: Option<(&Lease, Adapter)>) {
    let replaced = pool.attempt(|state| {
        state.has_had_adapters = true;
        let old = match new {
            Some((base, adapter)) => {
                state.adapters.insert(name.into(), LoadedAdapter::new(base.slot(), adapter))
            }
            None => state.adapters.shift_remove(name),
        };
        Some(old.and_then(|old| Some((lease_of_slot(pool, state, old.slot)?, old))))
    });
    if let Some((base, old)) = replaced.flatten() {
        let is_unused = old.users.is_closed();
        let retirement = tokio::spawn(retire(pool.clone(), base, old));
        if is_unused {
            _ = retirement.await;
        }
    }
}

/// Removes an adapter's prefixes once its last request has ended.
async fn retire(pool: Arc<Pool>, base: Lease, old: LoadedAdapter) {
    old.users.closed().await;
    let is_same = |other: &LoadedAdapter| {
        other.slot == old.slot && other.adapter.digest() == old.adapter.digest()
    };
    let still_serves = pool.state.borrow().adapters.values().any(is_same);
    if !still_serves {
        // This fails if the engine has stopped, which is harmless: no other adapter matches the prefixes.
        _ = spawn_blocking(move || forget_prefixes_of(base.model(), &old.adapter)).await;
    }
}
