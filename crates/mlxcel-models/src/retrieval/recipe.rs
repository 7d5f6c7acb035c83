//! A retrieval model's configuration, from `config.json` and sentence-transformers' files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use mlxcel_base::retrieval::{MODULES_FILE, Module, is_encoder, list_modules, may_retrieve};
use mlxcel_core::{Config, Error, ErrorKind, Result};
use serde_json::{Map, Value};

use super::dense::Function;
use super::pooling::{Mode, Pooling};
use super::{bert, decoders};

/// What a retrieval model computes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Purpose {
    /// A vector for a text.
    Embedding,
    /// A score for a query and a document.
    Reranking,
}

/// One step that follows pooling.
#[derive(Clone)]
pub(super) enum Stage {
    Dense {
        folder: PathBuf,
        config: Config,
    },
    Normalize,
    /// The checkpoint's classification head, with the activation for its score.
    Classifier(Function),
}

/// Everything about a retrieval model except its weights and its tokenizer.
#[derive(Clone)]
pub struct Recipe {
    /// Whether the model embeds or reranks.
    pub purpose: Purpose,
    /// The model's folder.
    pub folder: PathBuf,
    /// `config.json`, with the family's defaults filled in.
    pub config: Config,
    /// The length to which texts are truncated.
    pub max_tokens: usize,
    /// The most tokens that the model has positions for.
    pub context_length: usize,
    /// Whether texts are lowercased before they are tokenized.
    pub lowercases: bool,
    /// The prefixes that can be put before a text, by name.
    pub prompts: BTreeMap<String, String>,
    /// The prompt for a request that names none.
    pub default_prompt_name: Option<String>,
    pub(super) pooling: Pooling,
    pub(super) stages: Vec<Stage>,
}

impl Purpose {
    /// What the model in `folder` computes. `None` for a language model or an unknown family.
    pub fn of(folder: &Path, config: &Config) -> Result<Option<Self>> {
        let model_type = config.model_type()?;
        if !may_retrieve(&model_type) {
            return Ok(None);
        }
        let modules = list_modules(folder)?.unwrap_or_default();
        if modules.iter().any(|module| module.class == "Pooling") {
            return Ok(Some(Self::Embedding));
        }
        let classes: Vec<String> = config.optional("architectures")?.unwrap_or_default();
        let classifies = classes.iter().any(|class| class.ends_with("ForSequenceClassification"));
        let purpose = if classifies { Self::Reranking } else { Self::Embedding };
        Ok(is_encoder(&model_type).then_some(purpose))
    }
}

impl Recipe {
    /// Reads the configuration in `folder`. `None` if that holds no retrieval model.
    pub fn read(folder: &Path, config: &Config) -> Result<Option<Self>> {
        let Some(purpose) = Purpose::of(folder, config)? else {
            return Ok(None);
        };
        let (config, context_length) = if is_encoder(&config.model_type()?) {
            let config = bert::with_defaults(config)?;
            (config.clone(), bert::context_length(&config)? as usize)
        } else {
            let config = decoders::with_defaults(config)?;
            (config.clone(), config.length("max_position_embeddings")? as usize)
        };
        let read = |name: &str| Config::read_if_present(&folder.join(name));
        let settings = read("config_sentence_transformers.json")?;
        let transformer = read("sentence_bert_config.json")?;
        refuse_unimplemented(&settings, &transformer)?;
        let modules = list_modules(folder)?;
        let (pooling, stages) = match (purpose, modules) {
            (Purpose::Embedding, Some(modules)) => read_modules(folder, &modules)?,
            (Purpose::Embedding, None) => (Pooling::by(Mode::Mean), Vec::new()),
            (Purpose::Reranking, modules) => {
                if let Some(module) = modules.iter().flatten().nth(1) {
                    return Err(unsupported(folder, module));
                }
                let classifier = Stage::Classifier(score_function(&config, &settings)?);
                (Pooling::by(Mode::Cls), vec![classifier])
            }
        };

        let max_tokens = match transformer.maybe("max_seq_length", Config::length)? {
            Some(tokens) => tokens as usize,
            // A tokenizer with no limit states 10³⁰.
            None => (read("tokenizer_config.json")?.optional::<f64>("model_max_length")?)
                .map_or(context_length, |tokens| tokens as usize),
        };
        let mut prompts: BTreeMap<String, Option<String>> =
            settings.optional("prompts")?.unwrap_or_default();
        // In sentence-transformers every embedding model has these two prompts, empty by default.
        for name in ["query", "document"] {
            prompts.entry(name.into()).or_default();
        }
        let default_prompt_name: Option<String> = settings.optional("default_prompt_name")?;
        if default_prompt_name.as_ref().is_some_and(|name| !prompts.contains_key(name)) {
            return Err(settings.invalid("default_prompt_name", "is not one of the `prompts`"));
        }
        let prompts = prompts.into_iter().map(|(name, text)| (name, text.unwrap_or_default()));
        Ok(Some(Self {
            purpose,
            folder: folder.into(),
            config,
            max_tokens: max_tokens.min(context_length),
            context_length,
            lowercases: transformer.flag("do_lower_case")?,
            prompts: prompts.collect(),
            default_prompt_name,
            pooling,
            stages,
        }))
    }

    /// Whether the embeddings are normalised to length 1.
    pub fn normalizes(&self) -> bool {
        matches!(self.stages.last(), Some(Stage::Normalize))
    }
}

/// Refuses the newer settings that would change the tokens or the vectors.
fn refuse_unimplemented(settings: &Config, transformer: &Config) -> Result<()> {
    settings.only("truncate_dim", ())?;
    for key in ["query_length", "document_length", "query_expansion"] {
        transformer.only(key, ())?;
    }
    transformer.only("processing_kwargs", Map::new())?;
    match transformer.raw("modality_config") {
        // Texts would go through the chat template.
        Some(inputs) if inputs.get("message").is_some() => {
            Err(transformer.unsupported("modality_config"))
        }
        _ => Ok(()),
    }
}

fn read_modules(folder: &Path, modules: &[Module]) -> Result<(Pooling, Vec<Stage>)> {
    let config_of = |module: &Module| Config::read(folder.join(&module.path).join("config.json"));
    let mut pooling = None;
    let mut stages = Vec::new();
    for (index, module) in modules.iter().enumerate() {
        match (index, module.class.as_str()) {
            (0, "Transformer") if module.path.is_empty() => {}
            (1, "Pooling") => pooling = Some(Pooling::read(&config_of(module)?)?),
            (2.., "Dense") => {
                let config = config_of(module)?;
                stages.push(Stage::Dense { folder: folder.join(&module.path), config });
            }
            (2.., "Normalize") => stages.push(Stage::Normalize),
            _ => return Err(unsupported(folder, module)),
        }
    }
    let file = folder.join(MODULES_FILE);
    let missing = || Error::model(format!("{} lists no Pooling module", file.display()));
    Ok((pooling.ok_or_else(missing)?, stages))
}

fn unsupported(folder: &Path, module: &Module) -> Error {
    let message = format!(
        "the module `{}` in {} is not supported there\nsupported: a Transformer in the model's own \
         folder, then Pooling, then any of Dense and Normalize",
        module.class,
        folder.join(MODULES_FILE).display()
    );
    Error::new(ErrorKind::Unsupported, message)
}

/// The activation on a reranker's score. Three versions of sentence-transformers store it in three
/// places.
fn score_function(config: &Config, settings: &Config) -> Result<Function> {
    let labels = match config.optional::<Map<String, Value>>("id2label")? {
        Some(labels) => labels.len(),
        None => config.optional("num_labels")?.unwrap_or(2),
    };
    if labels != 1 {
        let message = format!("this is a classifier with {labels} labels, and a reranker has one");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let section = config.maybe("sentence_transformers", Config::section)?;
    let places = [
        (Some(settings), "activation_fn"),
        (section.as_ref(), "activation_fn"),
        (Some(config), "sbert_ce_default_activation_function"),
    ];
    for (config, key) in places {
        if let Some(config) = config
            && let Some(function) = Function::read(config, key)?
        {
            return Ok(function);
        }
    }
    Ok(Function::Sigmoid)
}
