//! The handle to a loaded adapter.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};

use mlxcel_core::Digest;
use mlxcel_text::template::Templates;

/// A LoRA adapter, from [`Model::load_adapter`](crate::Model::load_adapter). Clones share it.
///
/// A request holds its adapter until it ends. When the last clone goes, the adapter's memory and
/// its cached prefixes are freed.
#[derive(Clone)]
pub struct Adapter {
    loaded: Arc<Loaded>,
    /// The chat templates of the adapter's requests. Two folders with the same weights may differ here.
    pub(crate) templates: Option<Arc<Templates>>,
}

/// The engine's reference to an adapter, which tells whether any handle is left.
pub(crate) struct WeakAdapter(Weak<Loaded>);

struct Loaded {
    digest: Digest,
    /// Has the engine look for adapters to free.
    on_drop: AssertUnwindSafe<Box<dyn Fn() + Send + Sync>>,
}

impl Adapter {
    pub(crate) fn new(digest: Digest, on_drop: Box<dyn Fn() + Send + Sync>) -> Self {
        let loaded = Arc::new(Loaded { digest, on_drop: AssertUnwindSafe(on_drop) });
        Self { loaded, templates: None }
    }

    /// A digest of the adapter's tensors and settings. Adapters with equal digests compute the same.
    pub fn digest(&self) -> Digest {
        self.loaded.digest
    }

    pub(crate) fn downgrade(&self) -> WeakAdapter {
        WeakAdapter(Arc::downgrade(&self.loaded))
    }
}

impl AsRef<Option<Arc<Templates>>> for Adapter {
    fn as_ref(&self) -> &Option<Arc<Templates>> {
        &self.templates
    }
}

impl WeakAdapter {
    pub fn upgrade(&self) -> Option<Adapter> {
        self.0.upgrade().map(|loaded| Adapter { loaded, templates: None })
    }

    pub fn is_held(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn is(&self, adapter: &Adapter) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&adapter.loaded)
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let start: String =
            self.loaded.digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        write!(formatter, "Adapter({start})")
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        (self.on_drop.0)();
    }
}
