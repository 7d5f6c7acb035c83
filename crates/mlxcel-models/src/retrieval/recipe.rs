//! A retrieval model's configuration, from `config.json` and sentence-transformers' files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use mlxcel_base::retrieval::{is_encoder, list_modules, may_retrieve};
use mlxcel_core::{Config, Error, ErrorKind, Result};
use serde_json::Map;

use super::families::Family;
use super::pooling::{Mode, Pooling};
use super::stages::{self, Stage};

/// What a retrieval model computes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Purpose {
    /// A vector for a text.
    Embedding,
    /// A score for a query and a document.
    Reranking,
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
    /// For a model that [judges](Self::judges), the tokens of "yes" and "no". If its files do not name
    /// them, set them from its tokenizer before it is loaded.
    pub answer_tokens: Option<[u32; 2]>,
    pub(super) pooling: Pooling,
    pub(super) stages: Vec<Stage>,
}

impl Purpose {
    /// What the files of the model in `folder` say that it computes. `None` for a language model or an
    /// unknown family.
    pub fn of(folder: &Path, config: &Config) -> Result<Option<Self>> {
        let model_type = config.model_type()?;
        if !may_retrieve(&model_type) {
            return Ok(None);
        }
        let modules = list_modules(folder)?.unwrap_or_default();
        let has = |class: &str| modules.iter().any(|module| module.class == class);
        Ok(match is_encoder(&model_type) {
            _ if has("Pooling") => Some(Self::Embedding),
            true if classifies(config)? => Some(Self::Reranking),
            true => Some(Self::Embedding),
            false if model_type == "qwen3" => has("LogitScore").then_some(Self::Reranking),
            false => config.flag("use_bidirectional_attention")?.then_some(Self::Embedding),
        })
    }

    /// Whether a model of this config may serve any purpose. A conversion of Qwen3-Embedding or
    /// Qwen3-Reranker shows no sign of being one.
    pub fn may_be_unmarked(config: &Config) -> bool {
        config.model_type().is_ok_and(|model_type| model_type == "qwen3")
    }
}

fn classifies(config: &Config) -> Result<bool> {
    let classes: Vec<String> = config.optional("architectures")?.unwrap_or_default();
    Ok(classes.iter().any(|class| class.ends_with("ForSequenceClassification")))
}

impl Recipe {
    /// Reads the configuration in `folder`, whose model serves `purpose`.
    pub fn read(folder: &Path, config: &Config, purpose: Purpose) -> Result<Self> {
        let family = Family::of(config)?;
        let config = (family.with_defaults)(config)?;
        let context_length = (family.context_length)(&config)? as usize;
        let read = |name: &str| Config::read_if_present(&folder.join(name));
        let settings = read("config_sentence_transformers.json")?;
        let transformer = read("sentence_bert_config.json")?;
        let listed = list_modules(folder)?;
        let modules = listed.as_deref().unwrap_or_default();
        let judges = purpose == Purpose::Reranking
            && Purpose::may_be_unmarked(&config)
            && !classifies(&config)?;
        refuse_unimplemented(&config, &settings, &transformer, judges)?;
        let (pooling, stages) = match purpose {
            Purpose::Embedding => stages::for_embedding(folder, &config, listed.as_deref())?,
            Purpose::Reranking if judges => stages::for_judge(folder, &config, &settings, modules)?,
            Purpose::Reranking => stages::for_classifier(folder, &config, &settings, modules)?,
        };
        if family.projection.is_some() && pooling.modes.contains(&Mode::Max) {
            let message = format!("`max` pooling is not supported for {}", config.model_type()?);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }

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
        Ok(Self {
            purpose,
            folder: folder.into(),
            config,
            max_tokens: max_tokens.min(context_length),
            context_length,
            lowercases: transformer.flag("do_lower_case")?,
            prompts: prompts.collect(),
            default_prompt_name,
            answer_tokens: stages::answer_tokens(folder, modules)?,
            pooling,
            stages,
        })
    }

    /// Whether this is a language model that reranks by being asked, as Qwen3-Reranker is.
    pub fn judges(&self) -> bool {
        matches!(self.stages[..], [Stage::Margin(_)])
    }

    /// How a text's hidden states become its vector, in words, for a model without a `modules.json`.
    pub fn describe_default(&self) -> Option<&'static str> {
        match (&self.pooling.modes[..], &self.stages[..]) {
            ([Mode::Mean], []) => Some("the mean over the tokens, not normalised"),
            ([Mode::LastToken], []) => Some("the last token's state, not normalised"),
            _ => None,
        }
    }

    /// Whether the embeddings are normalised to length 1.
    pub fn normalizes(&self) -> bool {
        matches!(self.stages.last(), Some(Stage::Normalize))
    }
}

/// Refuses the newer settings that would change the tokens or the vectors.
fn refuse_unimplemented(
    config: &Config,
    settings: &Config,
    transformer: &Config,
    judges: bool,
) -> Result<()> {
    settings.only("truncate_dim", ())?;
    for key in ["query_length", "document_length", "query_expansion"] {
        transformer.only(key, ())?;
    }
    if judges {
        // Its tokenizer checks the chat template that these concern.
        return Ok(());
    }
    transformer.only("processing_kwargs", Map::new())?;
    match transformer.raw("modality_config") {
        // Texts would go through the chat template. EmbeddingGemma 2's only puts the prompt before the text.
        Some(inputs)
            if inputs.get("message").is_some() && config.model_type()? != "embedding_gemma2" =>
        {
            Err(transformer.unsupported("modality_config"))
        }
        _ => Ok(()),
    }
}
