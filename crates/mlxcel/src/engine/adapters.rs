//! The LoRA adapters of an engine: installed between steps, and freed when nobody holds them.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use mlxcel_base::describe_bytes;
use mlxcel_core::{Adapters, Digest, Error, ErrorKind, FittedAdapter, Result};

use super::handle::Waker;
use crate::request::{Adapter, WeakAdapter};

/// How long installing may delay the next decode step. The linear layer under way is finished first.
const TIME_SLICE: Duration = Duration::from_millis(20);

/// An adapter on its way into the model.
pub(super) struct Installation {
    pub fitted: FittedAdapter,
    /// Whether requests that name no adapter get this one.
    pub is_default: bool,
    pub reply: flume::Sender<Result<Adapter>>,
}

pub(super) struct LoadedAdapters {
    model: Adapters,
    /// The installed adapters, each with the bytes that it takes.
    loaded: HashMap<Digest, (WeakAdapter, u64)>,
    waiting: VecDeque<Installation>,
    default: Option<Adapter>,
    /// Called when an adapter's last handle is dropped, so that even an idle engine frees it.
    wake: Waker,
}

impl LoadedAdapters {
    pub fn new(model: Adapters, wake: Waker) -> Self {
        Self { model, loaded: HashMap::new(), waiting: VecDeque::new(), default: None, wake }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        let waiting = self.waiting.iter().map(|installation| installation.fitted.bytes);
        self.loaded.values().map(|(_, bytes)| *bytes).chain(waiting).sum()
    }

    /// `room` is what the memory limit leaves beside the weights and the other adapters.
    pub fn accept(&mut self, installation: Installation, room: u64) {
        let FittedAdapter { digest, bytes, .. } = installation.fitted;
        if self.loaded.contains_key(&digest) {
            self.finish(installation);
        } else if bytes < room {
            self.waiting.push_back(installation);
        } else {
            let [needed, left] = [bytes, room].map(describe_bytes);
            let message =
                format!("the adapter needs {needed} of memory, but the memory limit leaves {left}");
            _ = installation.reply.send(Err(Error::new(ErrorKind::OutOfMemory, message)));
        }
    }

    pub fn continue_installing(&mut self) {
        let started = Instant::now();
        while started.elapsed() < TIME_SLICE
            && let Some(mut installation) = self.waiting.pop_front()
        {
            let digest = installation.fitted.digest;
            // An adapter with the same content may have been installed while this one waited.
            if self.loaded.contains_key(&digest) {
                self.finish(installation);
                continue;
            }
            match self.model.install_next(&mut installation.fitted) {
                Ok(true) => self.finish(installation),
                Ok(false) => self.waiting.push_front(installation),
                Err(error) => {
                    self.model.remove(digest);
                    _ = installation.reply.send(Err(error));
                }
            }
        }
    }

    fn finish(&mut self, Installation { fitted, is_default, reply }: Installation) {
        let held = self.loaded.get(&fitted.digest).and_then(|(adapter, _)| adapter.upgrade());
        let wake = self.wake.clone();
        let adapter = held.unwrap_or_else(|| Adapter::new(fitted.digest, Box::new(move || wake())));
        self.loaded.insert(fitted.digest, (adapter.downgrade(), fitted.bytes));
        if is_default {
            self.default = Some(adapter.clone());
        }
        _ = reply.send(Ok(adapter));
    }

    /// The adapter for a request: the one that it `named`, or else the default one.
    pub fn resolve(&self, named: Option<&Adapter>) -> Result<Option<Adapter>> {
        match named {
            None => Ok(self.default.clone()),
            Some(adapter) if self.loaded.values().any(|(loaded, _)| loaded.is(adapter)) => {
                Ok(Some(adapter.clone()))
            }
            Some(_) => Err(Error::input(
                "the adapter was loaded by another model; load it again with this one",
            )),
        }
    }

    /// Frees the adapters that have no handle left, and returns their digests.
    pub fn free_unheld(&mut self) -> Vec<Digest> {
        let unheld = self.loaded.extract_if(|_, (adapter, _)| !adapter.is_held());
        let digests = Vec::from_iter(unheld.map(|(digest, _)| digest));
        digests.iter().for_each(|&digest| self.model.remove(digest));
        digests
    }
}
