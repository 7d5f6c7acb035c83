//! A language model and its draft model, as their configs describe them.

use std::path::Path;

use mlxcel_core::generate::check_draft;
use mlxcel_core::{Error, ErrorKind, Layout, Prediction, Result};
use mlxcel_media::{MediaKind, Processor};
use mlxcel_models::{DrafterKind, may_have_prediction_layer};
use mlxcel_vision::VisionLanguageModel;

use super::checkpoint::{Checkpoint, WeightSummary};
use super::disk_cache::{check_disk_cache, has_prefixes};
use super::kind::ModelKind;
use super::network::Network;
use super::options::{Depth, LoadOptions, NetworkSettings};
use super::source::Sources;
use super::spec::{MemoryNeed, ModelSpec, WORKING_CONTEXT};
use super::streaming::Footprint;
use super::tokenizers::read_tokenizer;
use crate::hosts::Hosts;
use crate::memory::{Memory, cache_pool};
use crate::{Tokenizer, threads};

/// Stands in for the KV cache of a working context, if a family does not state its cache's size.
const UNSTATED_CACHE_BYTES: u64 = 256 << 20;
/// The tokens that a model has room for in the least memory that it runs in.
const SHORT_CONTEXT: usize = 64;

#[derive(Clone)]
pub(crate) struct LanguageSpec {
    pub target: MeasuredModel,
    /// A drafter that is a network of its own. Any other is a part of `target`.
    pub draft: Option<MeasuredModel>,
}

/// One checkpoint of a language model, and its size with these settings.
#[derive(Clone)]
pub(crate) struct MeasuredModel {
    pub checkpoint: Checkpoint,
    pub settings: NetworkSettings,
    pub layout: Layout,
    pub weights: WeightSummary,
}

impl ModelSpec for LanguageSpec {
    fn measure(sources: &mut Sources, options: &LoadOptions) -> Result<Self> {
        let target = MeasuredModel::find(sources, &options.source, options, options.settings()?)?;
        Self::with_target(target, sources, options)
    }

    fn remeasure(&mut self, options: &LoadOptions, memory: Memory) {
        let whole = self.memory_need().footprint;
        let is_tight = whole.weight_bytes.saturating_add(whole.working_bytes) > memory.usable_bytes;
        if is_tight || options.memory_limit.is_some() {
            self.draft.iter_mut().chain([&mut self.target]).for_each(MeasuredModel::remeasure);
        }
        self.target.add_prediction_layer(options, memory);
    }

    fn kind(&self) -> ModelKind {
        ModelKind::Language
    }

    fn context_length(&self) -> usize {
        self.target.context_length()
    }

    fn memory_need(&self) -> MemoryNeed<'_> {
        let mut footprint = self.target.footprint();
        let draft_bytes = self.draft.as_ref().map_or(0, |draft| draft.weights.bytes);
        footprint.weight_bytes = footprint.weight_bytes.saturating_add(draft_bytes);
        MemoryNeed {
            folder: &self.target.checkpoint.folder,
            footprint,
            includes_activations: false,
        }
    }

    fn cache_bytes(&self, tokens: usize) -> u64 {
        self.target.cache_bytes(tokens)
    }
}

impl LanguageSpec {
    /// Measures the draft model that `options` name, and refuses options that `target` cannot take.
    pub fn with_target(
        mut target: MeasuredModel,
        sources: &mut Sources,
        options: &LoadOptions,
    ) -> Result<Self> {
        let mut draft = None;
        if let Some(name) = &options.draft {
            let drafter = sources.checkpoint(name)?;
            if DrafterKind::of(&drafter.config).is_some() {
                target = target.with_drafter(drafter)?;
            } else {
                let settings = target.settings.for_draft_of(&target.checkpoint.config);
                draft = Some(MeasuredModel::find(sources, name, options, settings)?);
            }
        }
        check_disk_cache(options, &target.layout)?;
        if let Some(draft) = &draft {
            check_draft(&target.layout, Some(&draft.layout))?;
        }
        let spec = Self { target, draft };
        if let Some(hosts) = &options.hosts {
            Hosts::resolve(hosts, 0)?;
            spec.check_splittable(options)?;
        }
        Ok(spec)
    }

    /// The checkpoint that `--draft-model` named.
    pub fn draft_checkpoint(&self) -> Option<Checkpoint> {
        let separate = self.draft.as_ref().map(|draft| draft.checkpoint.clone());
        separate.or_else(|| Checkpoint::of_drafter(&self.target.settings))
    }

    /// Loads the tokenizer and the chat template, and checks that a draft model has the same tokens.
    pub fn load_tokenizer(&self, options: &LoadOptions) -> Result<Tokenizer> {
        let folder = &self.target.checkpoint.folder;
        let tokenizer =
            read_tokenizer(folder, options.max_image_tiles, |media| self.target.towerless(media))?;
        // An assistant uses the model's own embeddings, and has no tokenizer.
        if let Some(draft) = self.draft.as_ref().filter(|draft| draft.layout.prediction().is_none())
        {
            let draft = read_tokenizer(&draft.checkpoint.folder, None, |_| Vec::new())?;
            tokenizer.vocabulary().check_draft(draft.vocabulary())?;
        }
        tokenizer.with_default_adapter(options.adapter.as_deref())
    }

    /// Refuses what cannot work over several hosts.
    fn check_splittable(&self, options: &LoadOptions) -> Result<()> {
        if options.adapter.is_some() {
            return Err(no_adapters_over_hosts());
        }
        let prediction = self.draft.as_ref().and_then(|draft| draft.layout.prediction());
        let obstacles = [
            (self.target.layout.diffusion().is_some(), "a diffusion model"),
            (options.mtp, "--mtp"),
            (prediction == Some(Prediction::Assistant), "an assistant as --draft-model"),
            (
                self.target.settings.drafter.is_some(),
                "a prediction layer or DFlash as --draft-model",
            ),
            (options.prefix_cache_dir.is_some(), "--prefix-cache-dir"),
            (!options.families.is_empty(), "a family of your own"),
        ];
        match obstacles.into_iter().find(|(is_there, _)| *is_there) {
            Some((_, name)) => Err(Error::new(
                ErrorKind::Unsupported,
                format!("{name} cannot be used with --hosts"),
            )),
            None => Ok(()),
        }
    }
}

pub(crate) fn no_adapters_over_hosts() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "an adapter cannot be used with --hosts; fuse it with `mlxcel convert --adapter-path`",
    )
}

impl MeasuredModel {
    /// Measures the model called `name`. Refuses one of another kind, or whose weights cannot load.
    pub fn find(
        sources: &mut Sources,
        name: &Path,
        options: &LoadOptions,
        settings: NetworkSettings,
    ) -> Result<Self> {
        let checkpoint = sources.checkpoint(name)?;
        ModelKind::of(&checkpoint, options, Some(ModelKind::Language))?
            .require(ModelKind::Language)?;
        let model = Self::new(checkpoint, settings, Depth::Config)?;
        model.weights.loadable.clone()?;
        Ok(model)
    }

    /// Builds the network at `depth`, and keeps only its size.
    pub fn new(checkpoint: Checkpoint, settings: NetworkSettings, depth: Depth) -> Result<Self> {
        // Even placeholders would leave one of MLX's streams behind on the caller's thread.
        let model = threads::run(move || {
            let (network, opened) = Network::open(&checkpoint, &settings, depth)?;
            let mut weights = WeightSummary::with_drafter(&opened);
            if settings.is_for_conversion && opened.is_convertible() {
                weights.loadable = Ok(());
            }
            Ok(Self { layout: network.model.layout().clone(), weights, checkpoint, settings })
        })?;
        model.check_settings()?;
        Ok(model)
    }

    /// Measures a drafter without the model that it would become a part of.
    pub fn of_drafter(
        kind: DrafterKind,
        checkpoint: Checkpoint,
        settings: NetworkSettings,
        depth: Depth,
    ) -> Result<Self> {
        threads::run(move || {
            let weights = checkpoint.open(&settings, depth)?.with_cache_bits(settings.kv_bits);
            let layout = kind.measure(&checkpoint.config, &weights)?;
            Ok(Self { layout, weights: WeightSummary::of(&weights, &[]), checkpoint, settings })
        })
    }

    /// This model with `drafter` as a part of it.
    fn with_drafter(self, drafter: Checkpoint) -> Result<Self> {
        check_draft(&self.layout, None)?;
        let drafter = Some((drafter.folder, drafter.config));
        let settings = NetworkSettings { drafter, ..self.settings };
        let mut model = Self::new(self.checkpoint, settings, Depth::Config)?;
        model.weights.loadable.clone()?;
        // New weights for a server were measured from their files, and may be larger than their config.
        model.weights.bytes = model.weights.bytes.max(self.weights.bytes);
        Ok(model)
    }

    /// Adds the checkpoint's own prediction layer, if `options` allow it, its files hold all of one,
    /// and `memory` has room for it beside a working context. The count of parameters stays the model's.
    pub fn add_prediction_layer(&mut self, options: &LoadOptions, memory: Memory) {
        if !options.welcomes_prediction_layer()
            || !may_have_prediction_layer(&self.checkpoint.config)
        {
            return;
        }
        let settings = NetworkSettings { loads_prediction_layers: true, ..self.settings.clone() };
        // Prefixes that were stored without the layer are of no use with it, and must not be lost.
        let is_stored = |settings| has_prefixes(options, &self.checkpoint, settings);
        if is_stored(&self.settings) && !is_stored(&settings) {
            return;
        }
        let (checkpoint, trial) = (self.checkpoint.clone(), settings.clone());
        let measured = threads::run(move || {
            let (network, weights) = Network::open(&checkpoint, &trial, Depth::Headers)?;
            let is_whole = weights.unused_within_model().is_empty();
            Ok(is_whole.then(|| (network.model.layout().clone(), WeightSummary::of(&weights, &[]))))
        });
        // Whatever is wrong with the layer, the model loads as it would without one.
        let Ok(Some((layout, WeightSummary { bytes, streamable, .. }))) = measured else { return };
        let room = match options.memory_limit {
            Some(limit) => limit.saturating_sub(bytes),
            None => cache_pool(memory.usable_bytes, bytes),
        };
        if layout.cache_bytes(self.context_length().min(WORKING_CONTEXT)) <= room {
            (self.settings, self.layout) = (settings, layout);
            (self.weights.bytes, self.weights.streamable) = (bytes, streamable);
        }
    }

    /// The kinds of media that `processor` takes, and that the files' headers show no tower for. Other
    /// faults are left for the load to report.
    pub fn towerless(&self, processor: &Processor) -> Vec<MediaKind> {
        let mut kinds =
            Vec::from_iter(MediaKind::ALL.into_iter().filter(|&kind| processor.takes(kind)));
        if kinds.is_empty() {
            return kinds;
        }
        let (checkpoint, settings) = (self.checkpoint.clone(), self.settings.unsplit());
        let towerless = threads::run(move || {
            let weights = checkpoint.open(&settings, Depth::Headers)?;
            kinds.retain(|&kind| {
                !VisionLanguageModel::has_tower_for(kind, &checkpoint.config, &weights)
            });
            Ok(kinds)
        });
        towerless.unwrap_or_default()
    }

    /// Measures this model again from the headers of its files, which checks each tensor's shape.
    pub fn verify(&self) -> Result<Self> {
        Self::new(self.checkpoint.clone(), self.settings.clone(), Depth::Headers)
    }

    pub fn context_length(&self) -> usize {
        self.settings.context_length.unwrap_or(self.layout.context_length())
    }

    pub fn footprint(&self) -> Footprint<'_> {
        let working_bytes = self.cache_bytes(WORKING_CONTEXT);
        Footprint {
            weight_bytes: self.weights.bytes,
            streamable: Some(&self.weights.streamable),
            short_bytes: self.cache_bytes(SHORT_CONTEXT),
            working_bytes: if working_bytes == 0 { UNSTATED_CACHE_BYTES } else { working_bytes },
        }
    }

    fn cache_bytes(&self, tokens: usize) -> u64 {
        self.layout.cache_bytes(tokens.min(self.context_length()))
    }

    /// Takes the sizes from the headers of the files, which may have other types than the config names,
    /// or lack its tower. Files that fail here are left for the load to report.
    pub fn remeasure(&mut self) {
        if let Ok(MeasuredModel { layout, weights, .. }) = self.verify() {
            self.layout = layout;
            (self.weights.bytes, self.weights.streamable) = (weights.bytes, weights.streamable);
        }
    }

    fn check_settings(&self) -> Result<()> {
        let Self { settings, layout, .. } = self;
        if settings.loads_prediction_layers && layout.prediction().is_none() {
            let message = format!(
                "`{}` has no prediction layers that mlxcel can use; Qwen3.5 and Qwen3-Next do",
                self.checkpoint.config.model_type()?
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if settings.drafter.is_some() && layout.prediction().is_none() {
            let message =
                "a family of your own cannot take a prediction layer or DFlash as its drafter";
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
        Ok(())
    }
}
