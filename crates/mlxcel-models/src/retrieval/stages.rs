//! How a model's hidden states are pooled, and what follows that, by its `modules.json` or without one.

use std::path::{Path, PathBuf};

use mlxcel_base::retrieval::{MODULES_FILE, Module, has_usual_modules};
use mlxcel_core::{Config, Error, ErrorKind, Result};
use serde_json::{Map, Value};

use super::dense::Function;
use super::pooling::{Mode, Pooling};

/// One step that follows pooling.
#[derive(Clone)]
pub(super) enum Stage {
    Dense {
        folder: PathBuf,
        config: Config,
    },
    /// EmbeddingGemma's first or second `Dense` module, which MLX's converters move into the main weights.
    MergedDense(usize),
    Normalize,
    /// The checkpoint's classification head, with the activation for its score.
    Classifier(Function),
    /// A language model's logit of "yes" less that of "no", with the activation for that score.
    Margin(Function),
}

pub(super) fn for_embedding(
    folder: &Path,
    config: &Config,
    modules: Option<&[Module]>,
) -> Result<(Pooling, Vec<Stage>)> {
    let model_type = config.model_type()?;
    let classes: Vec<String> = config.optional("architectures")?.unwrap_or_default();
    // sentence-transformers goes by the class only where there is no list of modules.
    let is_causal = modules.is_some() || classes.iter().any(|class| class.ends_with("ForCausalLM"));
    let usual = if model_type == "qwen3" && is_causal { Mode::LastToken } else { Mode::Mean };
    let has_merged_dense = model_type == "gemma3_text";
    let Some(modules) = modules else {
        let stages = [Stage::MergedDense(0), Stage::MergedDense(1), Stage::Normalize];
        let stages = if has_merged_dense { stages.into() } else { Vec::new() };
        return Ok((Pooling::by(usual), stages));
    };
    let mut pooling = None;
    let mut stages = Vec::new();
    for (index, module) in modules.iter().enumerate() {
        let own_folder = folder.join(&module.path);
        let config = || Config::read(own_folder.join("config.json"));
        let was_dropped = has_usual_modules(&model_type) && !own_folder.exists();
        match (index, module.class.as_str()) {
            (0, "Transformer") if module.path.is_empty() => {}
            (1, "Pooling") if was_dropped => pooling = Some(Pooling::by(usual)),
            (1, "Pooling") => pooling = Some(Pooling::read(&config()?)?),
            (2 | 3, "Dense") if was_dropped && has_merged_dense => {
                stages.push(Stage::MergedDense(index - 2))
            }
            (2.., "Dense") => stages.push(Stage::Dense { config: config()?, folder: own_folder }),
            (2.., "Normalize") => stages.push(Stage::Normalize),
            _ => return Err(unsupported(folder, module)),
        }
    }
    let file = folder.join(MODULES_FILE);
    let missing = || Error::model(format!("{} lists no Pooling module", file.display()));
    Ok((pooling.ok_or_else(missing)?, stages))
}

/// For a `…ForSequenceClassification`. `settings` are sentence-transformers'.
pub(super) fn for_classifier(
    folder: &Path,
    config: &Config,
    settings: &Config,
    modules: &[Module],
) -> Result<(Pooling, Vec<Stage>)> {
    if let Some(module) = modules.get(1) {
        return Err(unsupported(folder, module));
    }
    let labels = match config.optional::<Map<String, Value>>("id2label")? {
        Some(labels) => labels.len(),
        None => config.optional("num_labels")?.unwrap_or(2),
    };
    if labels != 1 {
        let message = format!("this is a classifier with {labels} labels, and a reranker has one");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let mode = match config.optional::<String>("classifier_pooling")?.as_deref() {
        None | Some("cls") => Mode::Cls,
        Some("mean") => Mode::Mean,
        Some(_) => return Err(config.unsupported("classifier_pooling")),
    };
    Ok((Pooling::by(mode), vec![Stage::Classifier(score_function(config, settings)?)]))
}

/// For a language model that answers "yes" or "no".
pub(super) fn for_judge(
    folder: &Path,
    config: &Config,
    settings: &Config,
    modules: &[Module],
) -> Result<(Pooling, Vec<Stage>)> {
    if let Some(module) = modules.iter().skip(1).find(|module| module.class != "LogitScore") {
        return Err(unsupported(folder, module));
    }
    Ok((Pooling::by(Mode::LastToken), vec![Stage::Margin(score_function(config, settings)?)]))
}

/// The tokens for "yes" and "no" that a `LogitScore` module names, if its folder is there.
pub(super) fn answer_tokens(folder: &Path, modules: &[Module]) -> Result<Option<[u32; 2]>> {
    let module = modules.iter().find(|module| module.class == "LogitScore");
    let Some(folder) =
        module.map(|module| folder.join(&module.path)).filter(|folder| folder.exists())
    else {
        return Ok(None);
    };
    let config = Config::read(folder.join("config.json"))?;
    Ok(Some([config.get("true_token_id")?, config.get("false_token_id")?]))
}

fn unsupported(folder: &Path, module: &Module) -> Error {
    let message = format!(
        "the module `{}` in {} is not supported there\nsupported: a Transformer in the model's own \
         folder, then Pooling, then any of Dense and Normalize; or for Qwen3, then LogitScore",
        module.class,
        folder.join(MODULES_FILE).display()
    );
    Error::new(ErrorKind::Unsupported, message)
}

/// The activation on a reranker's score. Three versions of sentence-transformers store it in three
/// places.
fn score_function(config: &Config, settings: &Config) -> Result<Function> {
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
