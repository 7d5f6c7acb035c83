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
    pub folder: PathBuf,
}

/// An adapter that is loaded on the model in `slot`.
pub(super) struct Attached {
    pub slot: u64,
    pub adapter: Adapter,
    /// Each request has a receiver, so this is closed when none is left.
    pub users: watch::Sender<()>,
}

/// One request's hold on an adapter.
#[derive(Clone)]
pub(super) struct Chosen {
    pub name: Arc<str>,
    pub adapter: Adapter,
    _user: watch::Receiver<()>,
}

impl Attached {
    pub fn new(slot: u64, adapter: Adapter) -> Self {
        Self { slot, adapter, users: watch::Sender::default() }
    }

    pub fn choose(&self, name: &str) -> Chosen {
        Chosen { name: name.into(), adapter: self.adapter.clone(), _user: self.users.subscribe() }
    }
}
