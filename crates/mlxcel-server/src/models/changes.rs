//! What a trainer changes on a running server.

use std::sync::Arc;

use tokio::sync::MutexGuard;

use super::folder::Folder;
use super::lease::Lease;
use super::pool::{Pool, Role, State};
use super::registry::Models;
use super::update::replace_weights;
use crate::error::Result;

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
        replace_weights(&self.pool, entry, served, Arc::new(folder)).await
    }

    /// Waits until what no longer serves has gone, and its prefixes on disk with it.
    pub(crate) async fn settle(&self) {
        let _change = self.begin_change().await;
        let is_settled =
            |state: &State| state.slots.values().all(|slot| slot.role != Role::Retired);
        self.pool.when(|state| is_settled(state).then_some(())).await;
    }

    async fn begin_change(&self) -> Change<'_> {
        Change { pool: &self.pool, _turn: self.changes.lock().await }
    }
}
