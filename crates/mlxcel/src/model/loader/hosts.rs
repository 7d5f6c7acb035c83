//! Loading one model over several hosts.
//!
//! Four messages go round before the first step: the weights' digests, each host's memory, the
//! layers that the first host has dealt out, and word that all are loaded.

use std::ops::Range;
use std::sync::Arc;

use mlxcel_core::distributed::{Splitter, run_stage};
use mlxcel_core::{Error, ErrorKind, PipelineStage, Prediction, Result};
use serde::{Deserialize, Serialize};

use super::{Loader, Surveyed};
use crate::Model;
use crate::engine::machine::{Memory, describe_bytes};
use crate::engine::{
    self, CacheClaim, Claim, Description, Hosts, Ledger, Ring, Settings, cache_pool,
    no_adapters_over_hosts,
};
use crate::model::inspect::WORKING_CONTEXT;
use crate::model::source::Located;

/// One host's memory.
#[derive(Clone, Copy, Deserialize, Serialize)]
struct Room {
    total_bytes: u64,
    usable_bytes: u64,
    /// Whether it is a limit that was asked for, of which nothing is held back.
    is_limit: bool,
}

#[derive(Deserialize, Serialize)]
struct Loaded;

impl Loader {
    /// Splits the model by layers over the machines at these addresses, each a host and a port.
    /// The first is this one's, and each other one must be in [`run_worker`](Self::run_worker) within
    /// 30 seconds. Nothing between them is authenticated or encrypted.
    ///
    /// A process can do this once. It sets environment variables for MLX, so while it loads, no other
    /// thread may read the environment through C. Once a host has failed, every request is an
    /// [`ErrorKind::Host`].
    pub fn hosts(self, addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { hosts: Some(addresses.into_iter().map(Into::into).collect()), ..self }
    }

    /// Calls `observer`, from any thread, if a host fails.
    #[doc(hidden)]
    pub fn on_host_failure(self, observer: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        Self { host_observer: Some(Arc::new(observer)), ..self }
    }

    /// Runs the layers of the host at `rank`, from 1, among the [`hosts`](Self::hosts). It waits for
    /// the first host, and returns when that one drops its model.
    pub fn run_worker(&self, rank: usize) -> Result<()> {
        if rank == 0 {
            return Err(Error::input(
                "the rank is 0, which is the first host's: that one runs generate, chat or serve",
            ));
        }
        let hosts = self.resolve_hosts(rank)?;
        let memory = Memory::of_machine();
        let Surveyed { target, .. } = self.fetch(memory)?;
        let ring = Arc::new(self.open_ring(hosts, &target)?);
        self.work(&ring, target, memory).inspect_err(|error| ring.fail(error))
    }

    pub(super) fn load_as_first_host(
        &self,
        surveyed: &Surveyed,
        ledger: &Arc<Ledger>,
    ) -> Result<Model> {
        let ring = Arc::new(self.open_ring(self.resolve_hosts(0)?, &surveyed.target)?);
        if let Some(observer) = self.host_observer.clone() {
            ring.on_failure(move |error| observer(error));
        }
        self.lead(&ring, surveyed, ledger).inspect_err(|error| ring.fail(error))
    }

    /// Refuses what cannot work over several hosts.
    pub(super) fn check_split(&self, target: &Located, draft: Option<&Located>) -> Result<()> {
        self.resolve_hosts(0)?;
        if self.adapter.is_some() {
            return Err(no_adapters_over_hosts());
        }
        let guesses = draft.and_then(|draft| draft.layout.prediction());
        let obstacles = [
            (target.layout.diffusion().is_some(), "a diffusion model"),
            (self.mtp, "--mtp"),
            (guesses == Some(Prediction::Assistant), "an assistant as --draft-model"),
            (self.disk.folder.is_some(), "--prefix-cache-dir"),
            (!self.families.is_empty(), "a family of your own"),
        ];
        match obstacles.into_iter().find(|(is_there, _)| *is_there) {
            Some((_, name)) => Err(Error::new(
                ErrorKind::Unsupported,
                format!("{name} cannot be used with --hosts"),
            )),
            None => Ok(()),
        }
    }

    fn resolve_hosts(&self, rank: usize) -> Result<Hosts> {
        Hosts::resolve(self.hosts.as_deref().unwrap_or_default(), rank)
    }

    fn open_ring(&self, hosts: Hosts, target: &Located) -> Result<Ring> {
        let description = Description::new(&hosts, &target.checkpoint, &self.settings()?)?;
        let ring = Ring::open(hosts, &description)?;
        let weights = Description::of_weights(&target.checkpoint);
        ring.compare(&weights.inspect_err(|error| ring.fail(error))?)?;
        Ok(ring)
    }

    fn lead(&self, ring: &Arc<Ring>, surveyed: &Surveyed, ledger: &Arc<Ledger>) -> Result<Model> {
        ring.send_value(&[self.room(ledger.memory)])?;
        let rooms: Vec<Room> = ring.receive_value()?;
        let (stages, claim) = self.deal(surveyed, ring.hosts(), &rooms)?;
        ring.send_value(&Vec::from_iter(stages.iter().map(|stage| &stage.layers)))?;
        ring.send_value(&Loaded)?;

        let Surveyed { target, draft, .. } = surveyed;
        let mut config = self.engine_config(target, draft.as_ref(), claim, ledger)?;
        config.settings.stage = stages[0].clone();
        config.ring = Some(ring.clone());
        let model = self.start(config, surveyed, ledger)?;
        let Loaded = ring.receive_value()?;
        Ok(model)
    }

    fn work(&self, ring: &Arc<Ring>, target: Located, memory: Memory) -> Result<()> {
        let hosts = ring.hosts();
        let mut rooms: Vec<Room> = ring.receive_value()?;
        rooms.push(self.room(memory));
        ring.send_value(&rooms)?;
        let split: Vec<Range<usize>> = ring.receive_value()?;
        check_count(split.len(), hosts)?;
        let layers = split[hosts.rank].clone();
        let stage = PipelineStage { rank: hosts.rank, hosts: hosts.count(), layers };
        if !stage.is_last() {
            ring.send_value(&split)?;
        }

        let settings = Settings { stage, ..self.settings()? };
        let context_length = self.context_of(&target);
        let checkpoint = target.checkpoint;
        let ring = ring.clone();
        engine::run(move || {
            let network = checkpoint.load(&settings)?;
            ring.send_value(&ring.receive_value::<Loaded>()?)?;
            let host = ring.hosts().describe(settings.stage.rank);
            match settings.stage.layers {
                Range { start, end } if start < end => {
                    tracing::info!("{host} runs layers {start} to {}", end - 1);
                }
                _ => tracing::info!("{host} has no layers, and passes the work on"),
            }
            run_stage(network.model.as_ref(), &settings.stage, context_length, ring.as_ref())
        })
    }

    /// Each host's stage, and the first host's claim. Its caches count as the whole model's, and
    /// get as much as keeps every host within its memory.
    fn deal(
        &self,
        Surveyed { target, draft, .. }: &Surveyed,
        hosts: &Hosts,
        rooms: &[Room],
    ) -> Result<(Vec<PipelineStage>, Claim)> {
        check_count(rooms.len(), hosts)?;
        let layout = &target.layout;
        let tokens = self.context_of(target).min(WORKING_CONTEXT);
        let draft_bytes = draft.as_ref().map_or(0, |draft| draft.weight_bytes);
        let splitter = Splitter::new(layout, target.weight_bytes + draft_bytes, tokens)
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "this model cannot be split"))?;
        let split = splitter.split(&Vec::from_iter(rooms.iter().map(|room| room.usable_bytes)));
        let stage = |(rank, layers)| PipelineStage { rank, hosts: rooms.len(), layers };
        let stages = Vec::from_iter(split.into_iter().enumerate().map(stage));

        let mut cache_bytes = u64::MAX;
        for (stage, room) in stages.iter().zip(rooms) {
            // A draft's caches are all on the first host.
            let has_draft = stage.is_first() && draft.is_some();
            let share = if has_draft { 1.0 } else { splitter.cache_share(stage) };
            let own_cache = |tokens| (layout.cache_bytes(tokens) as f64 * share) as u64;
            let weights = splitter.weight_bytes(stage);
            let needed = weights.saturating_add(own_cache(1));
            if needed > room.total_bytes {
                return Err(too_small(&hosts.describe(stage.rank), needed, room));
            }
            if share > 0.0 {
                let own = room.cache_bytes(weights, own_cache(tokens));
                cache_bytes = cache_bytes.min((own as f64 / share) as u64);
            }
        }
        let weight_bytes = splitter.weight_bytes(&stages[0]);
        Ok((stages, Claim { weight_bytes, caches: CacheClaim::Fixed(cache_bytes) }))
    }

    fn room(&self, memory: Memory) -> Room {
        Room {
            total_bytes: self.memory_limit.unwrap_or(memory.total_bytes),
            usable_bytes: self.memory_limit.unwrap_or(memory.usable_bytes),
            is_limit: self.memory_limit.is_some(),
        }
    }
}

impl Room {
    /// What a model that is alone here gets for caches. It takes `working_bytes` even beyond Metal's
    /// working set.
    fn cache_bytes(self, weight_bytes: u64, working_bytes: u64) -> u64 {
        if self.is_limit {
            return self.total_bytes - weight_bytes;
        }
        let at_least = working_bytes.min(cache_pool(self.total_bytes, weight_bytes));
        cache_pool(self.usable_bytes, weight_bytes).max(at_least)
    }
}

fn check_count(count: usize, hosts: &Hosts) -> Result<()> {
    if count != hosts.count() {
        let message = format!("a message speaks of {count} hosts, not of {}", hosts.count());
        return Err(Error::new(ErrorKind::Host, message));
    }
    Ok(())
}

fn too_small(host: &str, needed: u64, room: &Room) -> Error {
    let message = format!(
        "the model does not fit these hosts: {host} needs {} for its part, but {} {}\n\
         `mlxcel inspect` says how many it takes",
        describe_bytes(needed),
        if room.is_limit { "its memory limit is" } else { "has" },
        describe_bytes(room.total_bytes),
    );
    Error::new(ErrorKind::OutOfMemory, message)
}
