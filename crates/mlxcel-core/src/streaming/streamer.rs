//! What one model's streamed layers have in common.

use std::cell::{OnceCell, RefCell};
use std::rc::{Rc, Weak};

use mlx_rs::Array;

use super::cache::{ExpertCache, Shared};
use super::readers::Readers;
use super::{ExpertCounts, Mixture, Streaming};
use crate::backend::Kernels;
use crate::{Result, Step};

/// Streams the weights of one model. [`Weights::with_streamer`](crate::Weights::with_streamer) takes it.
#[derive(Default)]
pub struct Streamer {
    pub(crate) streaming: Streaming,
    /// Set once a layer streams its experts.
    shared: OnceCell<Rc<Shared>>,
    /// The cache of each such layer, in order.
    caches: RefCell<Vec<Weak<ExpertCache>>>,
}

impl Streamer {
    /// A streamer that leaves on the disk what `streaming` says.
    pub fn new(streaming: Streaming) -> Rc<Self> {
        Rc::new(Self { streaming, ..Self::default() })
    }

    /// Whether any weights stay on the disk.
    pub fn is_active(&self) -> bool {
        self.streaming != Streaming::default()
    }

    /// The uses of experts so far, or `None` if all are in memory.
    pub fn expert_counts(&self) -> Option<ExpertCounts> {
        Some(self.shared.get()?.counts.get())
    }

    /// The temporary arrays of one token in a layer that streams its experts, if any does.
    pub(crate) fn row_bytes(&self) -> Option<u64> {
        self.caches
            .borrow()
            .iter()
            .filter_map(Weak::upgrade)
            .map(|cache| cache.mixture.row_bytes)
            .max()
    }

    /// Gives each layer that streams its experts the slots that `streaming` says. They start empty.
    pub fn resize(&self, streaming: &Streaming) -> Result<()> {
        for cache in self.caches.borrow().iter().filter_map(Weak::upgrade) {
            cache.resize(streaming)?;
            // Nothing will ask for buffers of the old size again.
            mlx_rs::memory::clear_cache()?;
        }
        Ok(())
    }

    /// The cache of the next layer with experts, whose router is `route`. `None` if the layer holds them all.
    pub(crate) fn cache_for(
        &self,
        mixture: Mixture,
        kernels: &'static dyn Kernels,
        route: impl Fn(&Array, &Step) -> Result<Array> + 'static,
    ) -> Result<Option<Rc<ExpertCache>>> {
        let slots = self.streaming.slots(mixture);
        if slots >= mixture.experts {
            return Ok(None);
        }
        let shared = match self.shared.get() {
            Some(shared) => shared,
            None => {
                let readers = Readers::new()?;
                let shared =
                    Shared { readers, counts: Default::default(), unfinished: None.into() };
                self.shared.get_or_init(|| shared.into())
            }
        };
        let cache = Rc::new(ExpertCache::new(
            shared.clone(),
            Box::new(route),
            mixture,
            slots as usize,
            kernels,
        ));
        let mut caches = self.caches.borrow_mut();
        if let Some(last) = caches.last().and_then(Weak::upgrade) {
            _ = last.next.set(Rc::downgrade(&cache));
        }
        caches.push(Rc::downgrade(&cache));
        Ok(Some(cache))
    }
}
