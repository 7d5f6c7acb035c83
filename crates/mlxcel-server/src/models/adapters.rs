//! The adapters that requests can name.

use std::path::PathBuf;
use std::sync::Arc;

use mlxcel::Adapter;
use tokio::sync::watch;

/// An adapter that the server is given.
#[derive(Clone)]
pub struct AdapterSource {
    /// What requests and replies call it.
    pub name: String,
    /// Where PEFT or mlx-lm saved it.
    pub folder: PathBuf,
}

/// An adapter that is loaded on the model in `slot`.
pub(super) struct LoadedAdapter {
    pub slot: u64,
    pub adapter: Adapter,
    /// Each request holds a receiver, so the channel is closed when no request uses the adapter.
    pub users: watch::Sender<()>,
}

/// One request's hold on an adapter.
#[derive(Clone)]
pub(super) struct AdapterLease {
    pub name: Arc<str>,
    pub adapter: Adapter,
    _user: watch::Receiver<()>,
}

impl LoadedAdapter {
    pub fn new(slot: u64, adapter: Adapter) -> Self {
        Self { slot, adapter, users: watch::Sender::default() }
    }

    pub fn choose(&self, name: &str) -> AdapterLease {
        AdapterLease {
            name: name.into(),
            adapter: self.adapter.clone(),
            _user: self.users.subscribe(),
        }
    }
}
