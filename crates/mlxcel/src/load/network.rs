//! Builds the network of a language model: text or vision, built in or an application's own.

use std::rc::Rc;

use mlx_rs::Dtype;
use mlxcel_core::{
    Adapters, Config, Error, ErrorKind, LanguageModel, Result, Streamer, Streaming, Weights,
};
use mlxcel_models::DrafterKind;
use mlxcel_vision::VisionLanguageModel;

use super::checkpoint::{Checkpoint, Resident, WeightSummary};
use super::options::{Depth, NetworkSettings};
use super::streaming::notice;

/// A language model's layers. They stay on the thread that built them.
pub(crate) struct Network {
    pub model: Rc<dyn LanguageModel>,
    /// `model` again, if it takes images or audio.
    pub vision: Option<Rc<VisionLanguageModel>>,
    /// Adapters apply to the text model only, since image features are cached by content alone.
    pub adapters: Adapters,
    pub dtype: Dtype,
    pub streamer: Rc<Streamer>,
}

impl Network {
    /// Loads all weights but those that `streaming` leaves on the disk.
    pub fn load(
        checkpoint: &Checkpoint,
        settings: &NetworkSettings,
        streaming: Streaming,
    ) -> Result<Resident<Self>> {
        Resident::load(settings, streaming, || {
            let weights = open_with_drafter(checkpoint, settings, Depth::Tensors)?;
            let network = Self::build(&checkpoint.config, &weights, settings, streaming)?;
            if settings.stage.hosts == 1 {
                checkpoint.check_unused(&weights, settings)?;
            } else if settings.stage.is_first() {
                // One host uses only some tensors, so the first checks the whole model's headers.
                let (_, whole) = Self::open(checkpoint, &settings.unsplit(), Depth::Headers)?;
                checkpoint.check_unused(&whole, settings)?;
            }
            if let Some((drafter, (_, weights))) =
                Checkpoint::of_drafter(settings).zip(weights.drafter())
            {
                drafter.check_unused(&weights, settings)?;
            }
            let towers = network.vision.as_ref().map_or("", |model| model.describe_towers());
            notice(&streaming, towers).inspect(|notice| tracing::warn!("{notice}"));
            let WeightSummary { bytes, streamable, .. } = WeightSummary::with_drafter(&weights);
            Ok((network, bytes - streamable.saved_by(&streaming)))
        })
    }

    /// Builds the network, and returns it with the weights, which record what it asked for.
    pub fn open(
        checkpoint: &Checkpoint,
        settings: &NetworkSettings,
        depth: Depth,
    ) -> Result<(Self, Weights)> {
        let weights = open_with_drafter(checkpoint, settings, depth)?;
        Ok((Self::build(&checkpoint.config, &weights, settings, Streaming::default())?, weights))
    }

    pub fn build(
        config: &Config,
        weights: &Weights,
        settings: &NetworkSettings,
        streaming: Streaming,
    ) -> Result<Self> {
        let streamer = Streamer::new(streaming);
        let weights = weights
            .with_streamer(&streamer)
            .for_stage(settings.stage.clone())
            .with_cache_bits(settings.kv_bits)
            .with_prediction_layers(settings.loads_prediction_layers);
        let model_type = config.model_type()?;
        if let Some(kind) = DrafterKind::of(config)
            && !settings.families.contains_key(&model_type)
        {
            return Err(Error::input(format!(
                "this is {}, which only drafts for the model that it was made for; pass it as that \
                 model's --draft-model",
                kind.describe()
            )));
        }
        let dtype = weights.dtype();
        let adapters = Adapters::default();
        let load_text = |config: &Config, weights: &Weights| {
            let weights = &weights.with_adapters(&adapters);
            match settings.families.get(&config.model_type()?) {
                Some(family) => family(config, weights),
                None => mlxcel_models::load(config, weights),
            }
        };
        let text_only = |model: Box<dyn LanguageModel>| Self {
            model: model.into(),
            vision: None,
            adapters: adapters.clone(),
            dtype,
            streamer: streamer.clone(),
        };
        if settings.families.contains_key(&model_type)
            || mlxcel_models::model_types().any(|known| known == model_type)
        {
            return Ok(text_only(load_text(config, &weights)?));
        }
        if mlxcel_models::is_assistant(&model_type) {
            let refusal = "this is an assistant, which only drafts for a Gemma 4 model; pass it \
                           as that model's --draft-model";
            let target = settings.target.as_ref().ok_or_else(|| Error::input(refusal))?;
            return mlxcel_models::load_assistant(config, &weights, target).map(text_only);
        }
        if mlxcel_vision::model_types().any(|known| known == model_type) {
            if !settings.stage.is_first() || !VisionLanguageModel::has_tower(config, &weights) {
                let text = VisionLanguageModel::load_text_model(config, &weights, load_text);
                return text.map(text_only);
            }
            let vision = Rc::new(VisionLanguageModel::load(config, &weights, load_text)?);
            let model = vision.clone();
            return Ok(Self { model, vision: Some(vision), adapters, dtype, streamer });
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

fn open_with_drafter(
    checkpoint: &Checkpoint,
    settings: &NetworkSettings,
    depth: Depth,
) -> Result<Weights> {
    let weights = checkpoint.open(settings, depth)?;
    let Some(drafter) = Checkpoint::of_drafter(settings) else { return Ok(weights) };
    Ok(weights.with_drafter(drafter.config.clone(), drafter.open(settings, depth)?))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::{Loader, Precision};

    #[test]
    fn a_network_asks_to_wire_its_weights_unless_told_not_to() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
        let folder = fixtures.join("checkpoints/llama");
        let wired_bytes = |loader: Loader| {
            let checkpoint = Checkpoint::read(folder.clone()).unwrap();
            let settings = loader.options.settings().unwrap();
            let network = Network::load(&checkpoint, &settings, Streaming::default());
            network.unwrap()._residency.wired_bytes
        };
        let loader = Loader::new(&folder).precision(Precision::Bf16);
        assert_eq!(wired_bytes(loader.clone()), loader.inspect().unwrap().weight_bytes);
        assert_eq!(wired_bytes(loader.no_wire()), 0);
    }
}
