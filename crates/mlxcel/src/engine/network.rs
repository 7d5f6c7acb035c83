//! From a checkpoint to a network: text or vision, built in or an embedder's.

use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::{Dtype, memory};
use mlxcel_core::backend::device;
use mlxcel_core::{
    Adapters, Config, Error, ErrorKind, KernelChoice, LanguageModel, Layout, Origins,
    PipelineStage, Precision, Prediction, Result, Weights,
};
use mlxcel_vision::VisionLanguageModel;

use super::allocator::Residency;
use super::threads;

pub(crate) type Family =
    Arc<dyn Fn(&Config, &Weights) -> Result<Box<dyn LanguageModel>> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Settings {
    pub precision: Precision,
    pub kernels: KernelChoice,
    pub context_length: Option<usize>,
    pub kv_bits: Option<i32>,
    pub memory_limit: Option<u64>,
    pub wires_weights: bool,
    /// Whether the files are wanted for a conversion, which takes FP8 too.
    pub accepts_fp8: bool,
    pub loads_prediction_layers: bool,
    /// The config of the model that the checkpoint drafts for.
    pub target: Option<Config>,
    pub families: HashMap<String, Family>,
    pub stage: PipelineStage,
}

impl Settings {
    /// The settings of the draft model of `target`.
    pub fn for_draft_of(&self, target: &Checkpoint) -> Self {
        Self { loads_prediction_layers: false, target: Some(target.config.clone()), ..self.whole() }
    }

    fn whole(&self) -> Self {
        Self { stage: PipelineStage::WHOLE, ..self.clone() }
    }
}

#[derive(Clone)]
pub(crate) struct Checkpoint {
    pub folder: PathBuf,
    pub config: Config,
}

pub(crate) struct Network {
    pub model: Rc<dyn LanguageModel>,
    /// The same model, if it can see.
    pub vision: Option<Rc<VisionLanguageModel>>,
    /// For the text model only: features of images are cached by their content alone.
    pub adapters: Adapters,
    pub dtype: Dtype,
    /// `None` for placeholders. Last, so that it is dropped after the weights.
    _residency: Option<Residency>,
}

/// What a checkpoint's config implies, before any weight is read.
pub(crate) struct Measurement {
    pub layout: Layout,
    pub parameters: u64,
    pub weight_bytes: u64,
    pub quantization: Option<String>,
    pub dtype: Dtype,
    pub loadable: Result<()>,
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
        Ok(Self { folder, config })
    }

    pub fn load(&self, settings: &Settings) -> Result<Network> {
        if settings.precision == Precision::F32 {
            device::forbid_tf32();
        }
        let mut residency = Residency::new(settings.memory_limit)?;
        let weights =
            Weights::open(&self.folder, &self.config, settings.precision, settings.kernels)?;
        let network = self.build(&weights, settings)?;
        if settings.stage.hosts == 1 {
            self.check_unused(&weights, settings)?;
        } else if settings.stage.is_first() {
            self.check_unused(&self.verify(&settings.whole())?, settings)?;
        }
        // Joining and converting weights leaves buffers of sizes that nothing will ask for again.
        memory::clear_cache()?;
        if settings.wires_weights {
            residency.wire(weights.bytes())?;
        }
        Ok(Network { _residency: Some(residency), ..network })
    }

    /// A tensor that nothing read may be a part of the model that is not implemented.
    pub fn check_unused(&self, weights: &Weights, settings: &Settings) -> Result<()> {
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
            // A program's own family decides for itself what it reads.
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

    /// Checks that every tensor is there with its shape, and reads none.
    pub fn verify(&self, settings: &Settings) -> Result<Weights> {
        let weights =
            Weights::to_verify(&self.folder, &self.config, settings.precision, settings.kernels)?;
        self.build(&weights, settings)?;
        Ok(weights)
    }

    /// Whether it is of a vision family, and has the weights for images. No tensor is read.
    pub fn has_tower(&self, settings: &Settings) -> Result<bool> {
        let model_type = self.config.model_type()?;
        if mlxcel_vision::model_types().all(|known| known != model_type) {
            return Ok(false);
        }
        let weights =
            Weights::to_verify(&self.folder, &self.config, settings.precision, settings.kernels)?;
        Ok(VisionLanguageModel::has_tower(&self.config, &weights))
    }

    /// What an adapter can change in it. No tensor is read.
    pub fn origins(&self, settings: &Settings) -> Result<Origins> {
        let weights =
            Weights::to_verify(&self.folder, &self.config, settings.precision, settings.kernels)?;
        Ok(self.build(&weights, settings)?.adapters.origins())
    }

    /// The layout and the bytes of the weights as their files have them. No tensor is read.
    pub fn weigh(&self, settings: &Settings) -> Result<(Layout, u64)> {
        let (checkpoint, settings) = (self.clone(), settings.clone());
        threads::run(move || {
            let Self { folder, config } = &checkpoint;
            let weights = Weights::to_verify(folder, config, settings.precision, settings.kernels)?;
            Ok((checkpoint.build(&weights, &settings)?.model.layout().clone(), weights.bytes()))
        })
    }

    /// Runs the code that loads the model on placeholders, which count what it asks for.
    pub fn measure(&self, settings: &Settings) -> Result<Measurement> {
        let checkpoint = self.clone();
        let settings = settings.clone();
        // Even placeholders would leave a stream behind on the caller's thread.
        threads::run(move || checkpoint.measure_here(&settings))
    }

    fn measure_here(&self, settings: &Settings) -> Result<Measurement> {
        let weights = Weights::blueprint(&self.config, settings.precision, settings.kernels)?;
        let layout = self.build(&weights, settings)?.model.layout().clone();
        if settings.loads_prediction_layers && layout.prediction().is_none() {
            let message = format!(
                "`{}` has no prediction layers that mlxcel can use; Qwen3.5 and Qwen3-Next do",
                self.config.model_type()?
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if settings.kv_bits.is_some()
            && layout.prediction() != Some(Prediction::Assistant)
            && (layout.diffusion().is_some() || layout.cache_bytes(1) == layout.cache_bytes(0))
        {
            return Err(Error::input(
                "kv-bits is set, but this model keeps no cache that could be quantised",
            ));
        }
        Ok(Measurement {
            layout,
            parameters: weights.parameters(),
            weight_bytes: weights.bytes(),
            quantization: weights.describe_quantization(),
            dtype: weights.dtype(),
            loadable: if settings.accepts_fp8 && weights.is_fp8() {
                Ok(())
            } else {
                weights.check_loadable()
            },
        })
    }

    fn build(&self, weights: &Weights, settings: &Settings) -> Result<Network> {
        let weights = weights
            .for_stage(settings.stage.clone())
            .with_cache_bits(settings.kv_bits)
            .with_prediction_layers(settings.loads_prediction_layers);
        let model_type = self.config.model_type()?;
        let dtype = weights.dtype();
        let adapters = Adapters::default();
        let load_text = |config: &Config, weights: &Weights| {
            let weights = &weights.with_adapters(&adapters);
            match settings.families.get(&config.model_type()?) {
                Some(family) => family(config, weights),
                None => mlxcel_models::load(config, weights),
            }
        };
        let text_only = |model: Box<dyn LanguageModel>| Network {
            model: model.into(),
            vision: None,
            adapters: adapters.clone(),
            dtype,
            _residency: None,
        };
        if settings.families.contains_key(&model_type)
            || mlxcel_models::model_types().any(|known| known == model_type)
        {
            return Ok(text_only(load_text(&self.config, &weights)?));
        }
        if mlxcel_models::is_assistant(&model_type) {
            let target = settings.target.as_ref().ok_or_else(|| Error::input("this is an assistant, which only guesses for a Gemma 4 model; pass it as that model's --draft-model"))?;
            return mlxcel_models::load_assistant(&self.config, &weights, target).map(text_only);
        }
        if mlxcel_vision::model_types().any(|known| known == model_type) {
            if !settings.stage.is_first() || !VisionLanguageModel::has_tower(&self.config, &weights)
            {
                let text = VisionLanguageModel::load_text_model(&self.config, &weights, load_text);
                return text.map(text_only);
            }
            let vision = Rc::new(VisionLanguageModel::load(&self.config, &weights, load_text)?);
            let model = vision.clone();
            return Ok(Network { model, vision: Some(vision), adapters, dtype, _residency: None });
        }
        let known = mlxcel_models::model_types()
            .chain(mlxcel_vision::model_types())
            .collect::<Vec<_>>()
            .join(", ");
        let message = format!(
            "the architecture `{model_type}` (model_type in config.json) is not \
             supported\nsupported: {known}"
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::Loader;

    #[test]
    fn a_network_asks_to_wire_its_weights_unless_told_not_to() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
        let folder = fixtures.join("checkpoints/llama");
        let wired_bytes = |loader: Loader| {
            let network =
                Checkpoint::read(folder.clone()).unwrap().load(&loader.settings().unwrap());
            network.unwrap()._residency.unwrap().wired_bytes
        };
        let loader = Loader::new(&folder).precision(Precision::Bf16);
        assert_eq!(wired_bytes(loader.clone()), loader.inspect().unwrap().weight_bytes);
        assert_eq!(wired_bytes(loader.no_wire()), 0);
    }
}
