//! A model's files, and the handling of weights that is the same for every kind of model.

use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};

use mlx_rs::Dtype;
use mlxcel_base::shards::MODELOPT_FILE;
use mlxcel_base::speech;
use mlxcel_core::backend::device;
use mlxcel_core::{Config, Error, ErrorKind, Precision, Result, Streamable, Streaming, Weights};
use serde_json::json;

use super::options::{Depth, NetworkSettings};
use crate::memory::{Residency, free_spare_buffers};

/// A folder, and the `config.json` that describes the weights in it.
#[derive(Clone)]
pub(crate) struct Checkpoint {
    pub folder: PathBuf,
    pub config: Config,
}

impl Checkpoint {
    pub fn read(folder: PathBuf) -> Result<Self> {
        let config =
            Config::read(folder.join("config.json")).map_err(|error| match error.kind() {
                ErrorKind::NotFound => Error::new(
                    error.kind(),
                    format!("{error}{}", mlxcel_base::shards::foreign_weights_hint(&folder)),
                ),
                _ => error,
            })?;
        let config = speech::with_model_type(config);
        Ok(Self { config: with_modelopt_format(config, &folder)?, folder })
    }

    /// The checkpoint of the drafter that becomes a part of a network with these `settings`.
    pub fn of_drafter(settings: &NetworkSettings) -> Option<Self> {
        settings.drafter.clone().map(|(folder, config)| Self { folder, config })
    }

    pub fn open(&self, settings: &NetworkSettings, depth: Depth) -> Result<Weights> {
        settings.open_weights(&self.folder, &self.config, depth)
    }

    /// Refuses tensors that the network did not load: they may be a part of the model that mlxcel
    /// does not implement.
    pub fn check_unused(&self, weights: &Weights, settings: &NetworkSettings) -> Result<()> {
        let describe = |names: Vec<String>, what: &str| {
            let first = names[..names.len().min(3)].join(", ");
            let more = if names.len() > 3 { ", …" } else { "" };
            let folder = self.folder.display();
            (!names.is_empty()).then(|| {
                format!("{} of the tensors in {folder} {what}: {first}{more}", names.len())
            })
        };
        let within = weights.unused_within_model();
        match describe(within, "have no place in the model that config.json describes") {
            // An application's own family decides for itself what it loads.
            Some(message) if !settings.families.is_empty() => tracing::warn!("{message}"),
            Some(message) => {
                let advice =
                    "answers without them could be wrong; correct the config, or remove them";
                return Err(Error::new(ErrorKind::Unsupported, format!("{message}\n{advice}")));
            }
            None => {}
        }
        let beside = weights.unused_beside_model();
        if let Some(message) = describe(beside, "are no part of the model, and stay unread") {
            tracing::warn!("{message}");
        }
        Ok(())
    }
}

/// Adds the format that NVIDIA's exports state in a file of its own. Their conversions may keep that file.
fn with_modelopt_format(config: Config, folder: &Path) -> Result<Config> {
    if ["quantization", "quantization_config"].iter().any(|key| config.raw(key).is_some()) {
        return Ok(config);
    }
    let stated = Config::read_if_present(&folder.join(MODELOPT_FILE))?;
    let settings = stated.maybe("quantization", Config::section)?.unwrap_or(stated);
    Ok(match settings.optional::<String>("quant_algo")? {
        Some(_) => {
            let settings = settings.with_fields(json!({"quant_method": "modelopt"}));
            config.with_fields(json!({"quantization_config": settings.fields()}))
        }
        None => config,
    })
}

/// The size and the type of the weights that a network was built from.
#[derive(Clone)]
pub(crate) struct WeightSummary {
    pub parameters: u64,
    pub bytes: u64,
    /// The part of those bytes that could stay on the disk.
    pub streamable: Streamable,
    pub quantization: Option<String>,
    pub dtype: Dtype,
    /// An error if the weights are stored in a format that mlxcel cannot run.
    pub loadable: Result<()>,
}

impl WeightSummary {
    /// Adds up `main` and any `modules` that have files of their own. The type is that of `main`.
    pub fn of(main: &Weights, modules: &[Weights]) -> Self {
        let total = |count: fn(&Weights) -> u64| {
            modules.iter().map(count).fold(count(main), u64::saturating_add)
        };
        Self {
            parameters: total(Weights::parameters),
            bytes: total(Weights::bytes),
            streamable: main.streamable(),
            quantization: main.describe_quantization(),
            dtype: main.dtype(),
            loadable: main.check_loadable(),
        }
    }

    /// The summary of a language model, whose bytes include those of a drafter that is a part of it.
    pub fn with_drafter(model: &Weights) -> Self {
        let mut summary = Self::of(model, &[]);
        if let Some((_, drafter)) = model.drafter() {
            summary.bytes = summary.bytes.saturating_add(drafter.bytes());
            summary.loadable = summary.loadable.and(drafter.check_loadable());
        }
        summary
    }
}

pub(crate) fn dtype_name(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::Bfloat16 => "bf16",
        Dtype::Float16 => "f16",
        _ => "f32",
    }
}

/// A network whose weights are in memory, and counted in the limits of MLX's allocator.
pub(crate) struct Resident<N> {
    network: N,
    /// The last field, so that it is dropped after the weights.
    pub(super) _residency: Residency,
}

impl<N> Resident<N> {
    /// `load` returns the network, and the bytes of its weights.
    pub fn load(
        settings: &NetworkSettings,
        streaming: Streaming,
        load: impl FnOnce() -> Result<(N, u64)>,
    ) -> Result<Self> {
        if settings.precision == Precision::F32 {
            device::forbid_tf32();
        }
        let mut residency =
            Residency::new(settings.memory_limit, streaming != Streaming::default())?;
        let (network, weight_bytes) = load()?;
        // Joining and converting weights leaves buffers of sizes that nothing will ask for again.
        free_spare_buffers()?;
        if settings.wires_weights {
            residency.wire(weight_bytes)?;
        }
        Ok(Self { network, _residency: residency })
    }
}

impl<N> Deref for Resident<N> {
    type Target = N;

    fn deref(&self) -> &N {
        &self.network
    }
}

impl<N> DerefMut for Resident<N> {
    fn deref_mut(&mut self) -> &mut N {
        &mut self.network
    }
}
