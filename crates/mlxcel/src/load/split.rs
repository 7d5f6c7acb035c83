//! Loading one model over several hosts, each of which runs some of its layers.
//!
//! Four messages go round the ring before the first step: the digests of the weights, each host's
//! memory, the layers that the first host has assigned, and the news that all have loaded.

use std::ops::Range;
use std::sync::Arc;

use mlxcel_base::describe_bytes;
use mlxcel_base::shards::weight_files;
use mlxcel_core::distributed::{Group, Splitter, run_stage};
use mlxcel_core::{Error, ErrorKind, PipelineStage, Result, Streaming};
use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use super::file_digest::file_digest;
use super::language::{LanguageSpec, MeasuredModel};
use super::network::Network;
use super::options::LoadOptions;
use super::revision::revision;
use super::source::Sources;
use super::spec::{Fetched, ModelSpec, WORKING_CONTEXT, fetch};
use crate::hosts::{Description, Hosts, Ring};
use crate::memory::{CacheClaim, Claim, Ledger, cache_pool};
use crate::threads;

/// Raise this whenever the messages between hosts change.
const PROTOCOL_VERSION: u32 = 2;
/// A longer value in `config.json` is compared by its digest.
const MAX_VALUE_BYTES: usize = 200;

#[derive(Clone, Copy, Deserialize, Serialize)]
struct HostMemory {
    total_bytes: u64,
    usable_bytes: u64,
    /// Whether the user set this memory as a limit. No quarter of such a limit is held back.
    is_limit: bool,
}

#[derive(Deserialize, Serialize)]
struct Loaded;

/// Connects to the workers and assigns the layers. Then `start` loads this host's part, while the
/// workers load theirs.
pub(crate) fn load_as_first_host<T>(
    mut model: Fetched<LanguageSpec>,
    start: impl FnOnce(&Fetched<LanguageSpec>, Arc<Ring>) -> Result<T>,
) -> Result<T> {
    let ring = open_ring(resolve_hosts(&model.options, 0)?, &model.spec.target)?;
    if let Some(observer) = model.options.on_host_failure.clone() {
        ring.on_failure(move |error| observer(error));
    }
    let lead = || {
        ring.send_value(&[HostMemory::of(&model)])?;
        let memories: Vec<HostMemory> = ring.receive_value()?;
        let (stages, claim) = assign_layers(&model.spec, ring.hosts(), &memories)?;
        ring.send_value(&Vec::from_iter(stages.iter().map(|stage| &stage.layers)))?;
        ring.send_value(&Loaded)?;

        model.spec.target.settings.stage = stages[0].clone();
        model.claim = claim;
        let started = start(&model, ring.clone())?;
        let Loaded = ring.receive_value()?;
        Ok(started)
    };
    lead().inspect_err(|error| ring.fail(error))
}

/// Loads the layers that the first host assigns to the host at `rank`, and runs them until the first
/// host drops its model.
pub(crate) fn run_worker(options: &LoadOptions, rank: usize) -> Result<()> {
    if rank == 0 {
        return Err(Error::input(
            "the rank is 0, which is the first host's: that one runs generate, chat or serve",
        ));
    }
    let hosts = resolve_hosts(options, rank)?;
    let model = fetch::<LanguageSpec>(Sources::new(options), options, &Ledger::of_process())?;
    let ring = open_ring(hosts, &model.spec.target)?;
    follow(&ring, model).inspect_err(|error| ring.fail(error))
}

fn follow(ring: &Arc<Ring>, model: Fetched<LanguageSpec>) -> Result<()> {
    let hosts = ring.hosts();
    let mut memories: Vec<HostMemory> = ring.receive_value()?;
    memories.push(HostMemory::of(&model));
    ring.send_value(&memories)?;
    let split: Vec<Range<usize>> = ring.receive_value()?;
    check_count(split.len(), hosts)?;
    let layers = split[hosts.rank].clone();
    let stage = PipelineStage { rank: hosts.rank, hosts: hosts.count(), layers };
    if !stage.is_last() {
        ring.send_value(&split)?;
    }

    let context_length = model.spec.context_length();
    let MeasuredModel { checkpoint, mut settings, .. } = model.spec.target;
    settings.stage = stage;
    let ring = ring.clone();
    threads::run(move || {
        let network = Network::load(&checkpoint, &settings, Streaming::default())?;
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

fn resolve_hosts(options: &LoadOptions, rank: usize) -> Result<Hosts> {
    Hosts::resolve(options.hosts.as_deref().unwrap_or_default(), rank)
}

/// Connects the hosts, and checks that all have the same model and settings.
fn open_ring(hosts: Hosts, model: &MeasuredModel) -> Result<Arc<Ring>> {
    let description = describe_settings(&hosts, model)?;
    let ring = Ring::open(hosts, &description)?;
    // Hashing the weights may take longer than hosts wait for each other, so it comes second.
    let weights = describe_weights(&model.checkpoint).inspect_err(|error| ring.fail(error))?;
    ring.compare(&weights)?;
    Ok(ring.into())
}

fn describe_settings(hosts: &Hosts, model: &MeasuredModel) -> Result<Description> {
    let MeasuredModel { checkpoint, settings, .. } = model;
    let number = |value: Option<usize>| value.map_or("none".into(), |value| value.to_string());
    // The CPU kernels give the same results on every processor, so their variant does not matter.
    let kernels = settings.kernels.threads().map_or("MLX's", |_| "mlxcel's own");
    let flags = [
        ("mlxcel's version", env!("CARGO_PKG_VERSION").into()),
        ("the version of mlxcel's protocol", PROTOCOL_VERSION.to_string()),
        ("--hosts", hosts.names.join(",")),
        ("MLX's back end", Group::backend()?.to_string_lossy().into()),
        ("their kernels", kernels.into()),
        ("--dtype", format!("{:?}", settings.precision).to_lowercase()),
        ("--kv-bits", number(settings.kv_bits.map(|bits| bits as usize))),
        ("--context-length", number(settings.context_length)),
    ];
    let mut subjects = Vec::from_iter(flags.map(|(subject, value)| (subject.into(), value)));
    for (key, value) in checkpoint.config.fields() {
        let mut value = value.clone();
        value.sort_all_objects();
        let mut text = value.to_string();
        if text.len() > MAX_VALUE_BYTES {
            text = describe_digest(blake3::hash(text.as_bytes()));
        }
        subjects.push((format!("`{key}` in the checkpoint's config.json"), text));
    }
    subjects.push(("the revision of the family's arithmetic".into(), revision(&checkpoint.config)));
    Ok(Description(subjects))
}

fn describe_weights(checkpoint: &Checkpoint) -> Result<Description> {
    let describe = |name: String| {
        let digest = file_digest(&checkpoint.folder.join(&name))?;
        Ok((format!("the checkpoint's weights in {name}"), describe_digest(digest.into())))
    };
    let files = weight_files(&checkpoint.folder)?;
    files.into_iter().map(describe).collect::<Result<_>>().map(Description)
}

fn describe_digest(digest: blake3::Hash) -> String {
    format!("the digest {}", &digest.to_hex()[..16])
}

/// Returns each host's stage, and the first host's claim. The first host plans memory for the whole
/// model, so its cache budget is the largest that keeps every host within its memory.
fn assign_layers(
    LanguageSpec { target, draft }: &LanguageSpec,
    hosts: &Hosts,
    memories: &[HostMemory],
) -> Result<(Vec<PipelineStage>, Claim)> {
    check_count(memories.len(), hosts)?;
    let layout = &target.layout;
    let tokens = target.context_length().min(WORKING_CONTEXT);
    let draft_bytes = draft.as_ref().map_or(0, |draft| draft.weights.bytes);
    let splitter = Splitter::new(layout, target.weights.bytes + draft_bytes, tokens)
        .ok_or_else(|| Error::new(ErrorKind::Unsupported, "this model cannot be split"))?;
    let split = splitter.split(&Vec::from_iter(memories.iter().map(|host| host.usable_bytes)));
    let stage = |(rank, layers)| PipelineStage { rank, hosts: memories.len(), layers };
    let stages = Vec::from_iter(split.into_iter().enumerate().map(stage));

    let mut cache_bytes = u64::MAX;
    for (stage, memory) in stages.iter().zip(memories) {
        // A draft model's caches are all on the first host.
        let has_draft = stage.is_first() && draft.is_some();
        let share = if has_draft { 1.0 } else { splitter.cache_share(stage) };
        let stage_cache = |tokens| (layout.cache_bytes(tokens) as f64 * share) as u64;
        let weights = splitter.weight_bytes(stage);
        let needed = weights.saturating_add(stage_cache(1));
        if needed > memory.total_bytes {
            return Err(too_small(&hosts.describe(stage.rank), needed, memory));
        }
        if share > 0.0 {
            let available = memory.cache_bytes(weights, stage_cache(tokens));
            cache_bytes = cache_bytes.min((available as f64 / share) as u64);
        }
    }
    let weight_bytes = splitter.weight_bytes(&stages[0]);
    Ok((stages, Claim::resident(weight_bytes, CacheClaim::Fixed(cache_bytes))))
}

impl HostMemory {
    fn of(model: &Fetched<LanguageSpec>) -> Self {
        let (limit, machine) = (model.options.memory_limit, model.ledger.memory);
        Self {
            total_bytes: limit.unwrap_or(machine.total_bytes),
            usable_bytes: limit.unwrap_or(machine.usable_bytes),
            is_limit: limit.is_some(),
        }
    }

    /// The memory for the caches of a model that is alone on this host. The model gets
    /// `working_bytes` even beyond Metal's working set.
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

fn too_small(host: &str, needed: u64, memory: &HostMemory) -> Error {
    let message = format!(
        "the model does not fit these hosts: {host} needs {} for its part, but {} {}\n\
         `mlxcel inspect` says how many it takes",
        describe_bytes(needed),
        if memory.is_limit { "its memory limit is" } else { "has" },
        describe_bytes(memory.total_bytes),
    );
    Error::new(ErrorKind::OutOfMemory, message)
}
