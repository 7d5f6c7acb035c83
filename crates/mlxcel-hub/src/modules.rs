//! The files that sentence-transformers adds to a checkpoint.

use std::path::Path;

use mlxcel_base::Config;
use mlxcel_base::retrieval::{Module, has_usual_modules, is_encoder, list_modules, may_retrieve};

/// Optional files of an embedding or reranking model. `tokenizer_config.json` has the token limit
/// of a model that states no other.
pub(crate) const RETRIEVAL_CONFIGS: [&str; 3] =
    ["config_sentence_transformers.json", "sentence_bert_config.json", "tokenizer_config.json"];

/// Whether `modules.json` is worth asking for. A damaged config is left for the loader to report.
pub(crate) fn may_have_modules(folder: &Path) -> bool {
    model_type(folder).is_some_and(|model_type| may_retrieve(&model_type))
}

/// Whether the model in `folder` needs the [`RETRIEVAL_CONFIGS`].
pub(crate) fn is_for_retrieval(folder: &Path) -> bool {
    model_type(folder).is_some_and(|model_type| is_encoder(&model_type))
        || !modules(folder).is_empty()
}

/// Whether the loader can do without the modules' folders, which converters drop.
pub(crate) fn may_lack_module_folders(folder: &Path) -> bool {
    model_type(folder).is_some_and(|model_type| has_usual_modules(&model_type))
}

pub(crate) fn module_configs(folder: &Path) -> Vec<String> {
    files_of(folder, &["Pooling", "Dense", "LogitScore"], "config.json")
}

/// A conversion may have dropped a module's folder, and moved its weights to the model's.
pub(crate) fn module_weights(folder: &Path) -> Vec<String> {
    let mut files = files_of(folder, &["Dense"], "model.safetensors");
    files.retain(|file| folder.join(file).with_file_name("config.json").exists());
    files
}

fn files_of(folder: &Path, classes: &[&str], file: &str) -> Vec<String> {
    let has_file =
        |module: &Module| classes.contains(&module.class.as_str()) && !module.path.is_empty();
    let modules = modules(folder).into_iter().filter(has_file);
    modules.map(|module| format!("{}/{file}", module.path)).collect()
}

fn modules(folder: &Path) -> Vec<Module> {
    if !may_have_modules(folder) {
        return Vec::new();
    }
    list_modules(folder).ok().flatten().unwrap_or_default()
}

fn model_type(folder: &Path) -> Option<String> {
    Config::read(folder.join("config.json")).and_then(|config| config.model_type()).ok()
}
