//! Other weights for a model that is being served.

use std::fmt::Display;
use std::fs;
use std::path::Path;

use mlxcel_core::{Error, Result};

use super::{LocalModel, absolute_folder};
use crate::engine::{self, Checkpoint, Engine, Settings};
use crate::model::loader::Loader;
use crate::model::source::Located;
use crate::{Model, Tokenizer};

/// What the headers of a checkpoint's files say.
#[derive(Default)]
struct Contents {
    weight_bytes: u64,
    unused_tensors: Vec<String>,
}

impl LocalModel {
    /// This model with the weights in `folder`, unless they are another model's. Reads none of them.
    ///
    /// A trainer may write nothing but weights. Those are then read by this model's config.
    pub fn with_weights(&self, folder: &Path, tokenizer: &Tokenizer) -> Result<Self> {
        let loader = &self.shared.loader;
        if loader.adapter.is_some() {
            return Err(Error::input(
                "the adapter of --adapter-path depends on the present weights; serve it with \
                 --adapter, so that it can be unloaded",
            ));
        }
        let settings = loader.settings()?;
        let checkpoint = if folder.join("config.json").exists() {
            Checkpoint::read(folder.into())?
        } else {
            Checkpoint { folder: folder.into(), ..self.target.checkpoint.clone() }
        };
        let own = &self.target.checkpoint;
        expect_same("architecture", checkpoint.config.model_type()?, own.config.model_type()?)?;
        let mut target = Located::in_folder(checkpoint, &settings)?;
        expect_same("vocabulary size", target.layout.vocab_size(), self.layout().vocab_size())?;
        let parameters = |model: &Checkpoint| model.measure(&settings).map(|size| size.parameters);
        expect_same("number of parameters", parameters(&target.checkpoint)?, parameters(own)?)?;
        check_vocabulary(folder, &own.folder, tokenizer)?;

        let contents = Contents::read(&target.checkpoint, &settings)?;
        // The trainer may have deleted the first weights too.
        contents
            .check_all_used(&Contents::read(own, &settings).unwrap_or_default().unused_tensors)?;
        // A borrowed config may state a quantisation that these weights lack.
        target.weight_bytes = target.weight_bytes.max(contents.weight_bytes);
        let of_draft = settings.for_draft_of(&target.checkpoint);
        let survey_draft = |draft| loader.survey(&absolute_folder(draft)?, &of_draft);
        let draft = self.draft.as_ref().map(survey_draft).transpose()?;
        let claim = loader.claim_with_draft(&target, draft.as_ref(), self.shared.ledger.memory)?;
        Ok(Self {
            shared: self.shared.clone(),
            target,
            draft,
            claim,
            takes_images: Default::default(),
        })
    }

    /// Loads the weights, and takes the tokenizer, the context length and the sampling settings from
    /// `served`, which stays as it is. This blocks until the files are no longer needed.
    pub fn load_to_replace(&self, served: &Model) -> Result<Model> {
        let ledger = &self.shared.ledger;
        let context_length = served.context_length().try_into().ok();
        let loader = Loader { context_length, ..self.shared.loader.clone() };
        let config = loader.engine_config(&self.target, self.draft.as_ref(), self.claim, ledger)?;
        Ok(served.with_engine(Engine::start(config, ledger)?.wait()?))
    }
}

impl Contents {
    fn read(checkpoint: &Checkpoint, settings: &Settings) -> Result<Self> {
        let checkpoint = checkpoint.clone();
        let settings = settings.clone();
        engine::run(move || {
            let weights = checkpoint.verify(&settings)?;
            Ok(Self { weight_bytes: weights.bytes(), unused_tensors: weights.unused_tensors() })
        })
    }

    /// A borrowed config does not tell of further layers. Other tensors may be a trainer's buffers.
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
    // Parsing takes far longer.
    if fs::read(served_folder.join("tokenizer.json")).is_ok_and(|own| own == bytes) {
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
