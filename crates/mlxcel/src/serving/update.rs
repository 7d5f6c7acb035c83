//! Checks that new weights can take the place of those that a model is served with.

use std::fmt::Display;
use std::fs;
use std::path::{self, Path, PathBuf};

use mlxcel_core::{Error, Result, Streamable};

use crate::load::{
    self, Checkpoint, Depth, Fetched, LanguageSpec, LoadOptions, MeasuredModel, ModelSpec, Network,
    Sources,
};
use crate::{Tokenizer, threads};

/// `original` with the weights in `folder`, unless they are another model's. Loads no weights.
pub(super) fn measure_update(
    original: &Fetched<LanguageSpec>,
    folder: &Path,
    tokenizer: &Tokenizer,
) -> Result<Fetched<LanguageSpec>> {
    if original.options.adapter.is_some() {
        return Err(Error::input(
            "the adapter of --adapter-path depends on the present weights; serve it with \
             --adapter, so that it can be unloaded",
        ));
    }
    // The models are compared without a drafter, or a prediction layer that a trainer may have dropped.
    let mut served = original.spec.target.clone();
    served.settings.loads_prediction_layers = original.options.mtp;
    served.settings.drafter = None;
    let checkpoint = if folder.join("config.json").exists() {
        Checkpoint::read(folder.into())?
    } else {
        Checkpoint { folder: folder.into(), ..served.checkpoint.clone() }
    };
    let model_type = checkpoint.config.model_type()?;
    expect_same("architecture", model_type, served.checkpoint.config.model_type()?)?;
    let mut target = MeasuredModel::new(checkpoint, served.settings.clone(), Depth::Config)?;
    target.weights.loadable.clone()?;
    expect_same("vocabulary size", target.layout.vocab_size(), served.layout.vocab_size())?;
    expect_same("number of parameters", target.weights.parameters, served.weights.parameters)?;
    check_vocabulary(folder, &served.checkpoint.folder, tokenizer)?;

    let contents = Contents::read(&target)?;
    // The served model's files may be gone, since trainers delete old checkpoints.
    contents.check_all_used(&Contents::read(&served).unwrap_or_default().unused_tensors)?;
    // The served model's config may state a quantisation that the new weights lack.
    target.weights.bytes = target.weights.bytes.max(contents.weight_bytes);
    let draft = original.spec.draft_checkpoint().as_ref().map(absolute_folder).transpose()?;
    let options = LoadOptions { draft, ..original.options.clone() };
    let mut spec = LanguageSpec::with_target(target, &mut Sources::new(&options), &options)?;
    spec.remeasure(&options, original.ledger.memory);
    // A trainer soon overwrites its files, so none of the new weights can stay in them.
    spec.target.weights.streamable = Streamable::default();
    let claim = load::claim(&spec, &options, original.ledger.memory)?;
    Ok(Fetched { spec, options, claim, ledger: original.ledger.clone() })
}

/// The options of `model`, naming the folders that it was fetched into.
pub(super) fn with_absolute_folders(model: &Fetched<LanguageSpec>) -> Result<LoadOptions> {
    Ok(LoadOptions {
        source: absolute_folder(&model.spec.target.checkpoint)?,
        draft: model.spec.draft_checkpoint().as_ref().map(absolute_folder).transpose()?,
        ..model.options.clone()
    })
}

/// The relative path of a folder that has been deleted could pass for a Hub id.
fn absolute_folder(Checkpoint { folder, .. }: &Checkpoint) -> Result<PathBuf> {
    let readable = folder.read_dir().and_then(|_| path::absolute(folder));
    readable.map_err(|error| Error::reading(folder, error))
}

/// What the headers of a checkpoint's files say.
#[derive(Default)]
struct Contents {
    weight_bytes: u64,
    unused_tensors: Vec<String>,
}

impl Contents {
    fn read(model: &MeasuredModel) -> Result<Self> {
        let MeasuredModel { checkpoint, settings, .. } = model.clone();
        threads::run(move || {
            let (_, weights) = Network::open(&checkpoint, &settings, Depth::Headers)?;
            Ok(Self { weight_bytes: weights.bytes(), unused_tensors: weights.unused_tensors() })
        })
    }

    /// Refuses parameters that the served model lacks, such as further layers, which its config would
    /// hide. Other unused tensors may be a trainer's buffers.
    fn check_all_used(&self, unused_by_served: &[String]) -> Result<()> {
        let mut parameters = (self.unused_tensors.iter())
            .filter(|name| name.ends_with(".weight") || name.ends_with(".bias"));
        match parameters.find(|name| !unused_by_served.contains(name)) {
            Some(name) => Err(Error::model(format!("the served model has no tensor `{name}`"))),
            None => Ok(()),
        }
    }
}

fn expect_same<T: PartialEq + Display>(what: &str, new: T, served: T) -> Result<()> {
    if new == served {
        return Ok(());
    }
    Err(Error::model(format!("the {what} is {new}, but the served model's is {served}")))
}

/// A tokenizer that comes with the weights says which tokens they were trained on.
fn check_vocabulary(folder: &Path, served_folder: &Path, served: &Tokenizer) -> Result<()> {
    let path = folder.join("tokenizer.json");
    if !path.exists() {
        return Ok(());
    }
    let bytes = fs::read(&path).map_err(|error| Error::reading(&path, error))?;
    // Comparing the bytes is far quicker than parsing them.
    if fs::read(served_folder.join("tokenizer.json")).is_ok_and(|served| served == bytes) {
        return Ok(());
    }
    let tokenizer = tokenizers::Tokenizer::from_bytes(bytes)
        .map_err(|error| Error::model(format!("{} is damaged: {error}", path.display())))?;
    let vocabulary = tokenizer.get_vocab(true);
    let differing =
        vocabulary.iter().filter(|(token, id)| served.vocabulary().token_id(token) != Some(**id));
    match differing.map(|(_, id)| id).min() {
        Some(id) => Err(Error::model(format!(
            "the vocabulary in {} differs from the served model's at token {id}",
            path.display()
        ))),
        None => Ok(()),
    }
}
