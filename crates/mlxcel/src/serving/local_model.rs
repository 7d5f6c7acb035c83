//! Models that are on this disk, and are loaded and dropped within one memory budget.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use mlx_rs::memory;
use mlxcel_core::{Error, Result};

use super::loaded_model::LoadedModel;
use super::summary::{Abilities, Summary};
use super::update::{measure_update, with_absolute_folders};
use crate::load::{
    self, Checkpoint, Fetched, LanguageSpec, LoadOptions, MeasuredModel, ModelKind, ModelSpec,
    RetrievalSpec, Sources, SpeechSpec, read_passage_tokenizer,
};
use crate::memory::{Claim, Ledger};
use crate::model::Retriever;
use crate::{
    Chat, Embedder, GenerateOptions, Loader, MediaKind, Model, Reranker, Tokenizer, Transcriber,
};

/// Loads models with the same settings. Its memory limit covers them all together.
#[derive(Clone)]
pub struct SharedLoader {
    options: LoadOptions,
    ledger: Arc<Ledger>,
}

impl SharedLoader {
    /// Takes the settings of `loader`, but not its source. The settings that only generation has
    /// apply to the language models alone.
    pub fn new(loader: Loader) -> Result<Self> {
        let options = LoadOptions { is_shared: true, ..loader.options };
        options.apply_threads()?;
        let ledger = options.memory_limit.map_or_else(Ledger::of_process, Ledger::with_limit);
        Ok(Self { options, ledger })
    }

    /// Takes the settings of `loader`, and shares this one's memory.
    pub fn with_settings(&self, loader: Loader) -> Self {
        let options = LoadOptions { is_shared: true, ..loader.options };
        Self { options, ledger: self.ledger.clone() }
    }

    /// Downloads what the cache lacks of a model of any kind, unless it could not load even alone.
    pub fn fetch(&self, source: &Path) -> Result<LocalModel> {
        self.find(source, Sources::new)
    }

    /// Like [`Self::fetch`], but a model that needs any download is refused.
    pub fn measure(&self, source: &Path) -> Result<LocalModel> {
        self.find(source, Sources::cached)
    }

    fn find(&self, source: &Path, sources: fn(&LoadOptions) -> Sources) -> Result<LocalModel> {
        let options = &LoadOptions { source: source.into(), ..self.options.clone() };
        let mut sources = sources(options);
        Ok(LocalModel::new(match ModelKind::of(&sources.checkpoint(source)?, options, None)? {
            ModelKind::Language => AnyModel::Language(load::fetch(sources, options, &self.ledger)?),
            ModelKind::Speech => AnyModel::Speech(load::fetch(sources, options, &self.ledger)?),
            _ => AnyModel::Retrieval(load::fetch(sources, options, &self.ledger)?),
        }))
    }

    /// Whether these models can be loaded at once, each with a KV cache for the given tokens.
    pub fn has_room(&self, models: &[(&LocalModel, usize)]) -> bool {
        let need = |(model, tokens): &(&LocalModel, usize)| {
            let (spec, claim) = model.spec_and_claim();
            (claim, spec.cache_bytes(*tokens))
        };
        self.ledger.has_room(&Vec::from_iter(models.iter().map(need)))
    }

    /// The most sequences that each model runs at once.
    pub fn batch_size(&self) -> usize {
        self.options.batch_size()
    }

    /// The memory that all the models may take together.
    pub fn budget_bytes(&self) -> u64 {
        self.ledger.memory.usable_bytes
    }

    /// The memory that MLX holds now, for all models.
    pub fn memory_bytes(&self) -> u64 {
        memory::active_memory().unwrap_or(0) as u64
    }
}

/// A model of any kind that is measured and wholly on this disk, so loading it downloads nothing.
#[derive(Clone)]
pub struct LocalModel {
    model: Arc<AnyModel>,
    media: Arc<OnceLock<Vec<MediaKind>>>,
    abilities: Arc<OnceLock<Result<Abilities>>>,
}

#[expect(clippy::large_enum_variant, reason = "it is only ever held in an `Arc`")]
enum AnyModel {
    Language(Fetched<LanguageSpec>),
    Retrieval(Fetched<RetrievalSpec>),
    Speech(Fetched<SpeechSpec>),
}

impl LocalModel {
    /// What the model is for.
    pub fn kind(&self) -> ModelKind {
        self.spec_and_claim().0.kind()
    }

    /// The most tokens that a sequence or a text can have.
    pub fn context_length(&self) -> usize {
        self.spec_and_claim().0.context_length()
    }

    /// The memory that the weights take when loaded, without any that stay on the disk.
    pub fn resident_bytes(&self) -> u64 {
        self.spec_and_claim().1.weight_bytes
    }

    /// The model's family and size.
    pub fn summary(&self) -> Summary {
        match &*self.model {
            AnyModel::Language(Fetched { spec, .. }) => {
                Summary::new(&spec.target.checkpoint, &spec.target.weights)
            }
            AnyModel::Speech(Fetched { spec, .. }) => Summary::new(&spec.checkpoint, &spec.weights),
            AnyModel::Retrieval(Fetched { spec, .. }) => {
                let (folder, config) = (spec.recipe.folder.clone(), spec.recipe.config.clone());
                let dimensions = (self.kind() == ModelKind::Embedding).then_some(spec.dimensions);
                Summary {
                    dimensions,
                    ..Summary::new(&Checkpoint { folder, config }, &spec.weights)
                }
            }
        }
    }

    /// Whether a chat may hold this kind of media. The first call blocks to read the headers of the
    /// model's files, because a conversion may keep a tower's config and drop the tower.
    pub fn takes(&self, kind: MediaKind) -> bool {
        let find = || self.language().and_then(|model| media_of(&model.spec.target));
        self.media.get_or_init(|| find().unwrap_or_default()).contains(&kind)
    }

    /// What a language model can do with the template of `chat`. The first call blocks to load the
    /// tokenizer, and later calls give the same answer.
    pub fn abilities(&self, chat: &Chat) -> Result<Abilities> {
        let find = || {
            let model = self.language()?;
            let tokenizer = model.spec.load_tokenizer(&model.options)?;
            Ok(Abilities {
                template: tokenizer.describe(chat)["chat_template"].as_str().map(String::from),
                reasons: tokenizer.reasons(chat),
                fills_gaps: tokenizer.infill_ends().is_ok(),
            })
        };
        self.abilities.get_or_init(find).clone()
    }

    /// Finds what is wrong with the files, or with `options` for a language model. Loads no weights.
    pub fn check(&self, options: &GenerateOptions) -> Result<()> {
        match &*self.model {
            AnyModel::Language(model) => {
                options.resolve(
                    &model.spec.load_tokenizer(&model.options)?,
                    1,
                    !model.options.no_speculation,
                )?;
                model.spec.target.verify().map(drop)
            }
            AnyModel::Retrieval(model) => {
                read_passage_tokenizer(&model.spec.recipe)?;
                model.spec.verify()
            }
            AnyModel::Speech(model) => {
                model.spec.load_vocabulary()?;
                model.spec.verify().map(drop)
            }
        }
    }

    /// Loads the model beside the others, whether or not there is room. This blocks.
    pub fn load(&self) -> Result<LoadedModel> {
        Ok(match &*self.model {
            // The model is measured afresh, since its files may have changed while the server ran.
            AnyModel::Language(model) => LoadedModel::Language(Model::load_within(
                &with_absolute_folders(model)?,
                &model.ledger,
            )?),
            AnyModel::Speech(model) => LoadedModel::Speech(Transcriber::load(model)?),
            AnyModel::Retrieval(model) if self.kind() == ModelKind::Embedding => {
                LoadedModel::Embedding(Embedder { model: Retriever::start(model)? })
            }
            AnyModel::Retrieval(model) => {
                LoadedModel::Reranking(Reranker { model: Retriever::start(model)? })
            }
        })
    }

    /// This language model with the weights in `folder`, unless they are another model's. Loads none
    /// of them. If the folder has no config, as a trainer's may not, this model's is used.
    pub fn with_weights(&self, folder: &Path, tokenizer: &Tokenizer) -> Result<Self> {
        Ok(Self::new(AnyModel::Language(measure_update(self.language()?, folder, tokenizer)?)))
    }

    /// Loads the weights, and takes the tokenizer, the context length and the sampling settings from
    /// `served`, which stays as it is. This blocks until the files are no longer needed.
    pub fn load_to_replace(&self, served: &Model) -> Result<Model> {
        served.with_weights(self.language()?.clone())
    }

    fn new(model: AnyModel) -> Self {
        Self { model: model.into(), media: Arc::default(), abilities: Arc::default() }
    }

    fn spec_and_claim(&self) -> (&dyn ModelSpec, Claim) {
        match &*self.model {
            AnyModel::Language(model) => (&model.spec, model.claim),
            AnyModel::Retrieval(model) => (&model.spec, model.claim),
            AnyModel::Speech(model) => (&model.spec, model.claim),
        }
    }

    fn language(&self) -> Result<&Fetched<LanguageSpec>> {
        match &*self.model {
            AnyModel::Language(model) => Ok(model),
            _ => Err(Error::input("this is not a language model")),
        }
    }
}

fn media_of(model: &MeasuredModel) -> Result<Vec<MediaKind>> {
    let Checkpoint { folder, config } = &model.checkpoint;
    // Which media a family takes does not depend on the names of its tokens.
    let mut processor = mlxcel_vision::processor(folder, config, &|id| Some(id.to_string()))?;
    processor.towerless = model.towerless(&processor);
    Ok(MediaKind::ALL.into_iter().filter(|&kind| processor.takes(kind)).collect())
}
