//! The model that answers, and the change to another.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use mlxcel::serving::{LoadedModel, ModelKind, SharedLoader};
use mlxcel::{ErrorKind, GenerateOptions, Loader, Model, Tokenizer};

use crate::args::{DecodingArgs, GenerationArgs, GenerationConfigArgs, load, loader_for};
use crate::terminal::{self, progress};

/// The flags, which hold for every model of a chat.
pub struct Flags {
    pub decoding: DecodingArgs,
    pub generation: GenerationArgs,
    pub generation_config: GenerationConfigArgs,
    /// What those flags say, before any model is known.
    pub options: GenerateOptions,
    pub has_template: bool,
}

pub struct Speaker {
    flags: Flags,
    pub name: PathBuf,
    /// `None` if a change failed, and the earlier model would not load again.
    loaded: Option<(Model, GenerateOptions)>,
}

impl Speaker {
    pub fn load(flags: Flags) -> Result<Self> {
        let name = flags.decoding.engine.source()?.to_owned();
        let (model, options) = flags.load(&name)?;
        flags.generation.warn_if_unused(&options.sampling);
        Ok(Self { flags, name, loaded: Some((model, options)) })
    }

    /// The model, and the options that it and the flags ask for.
    pub fn get(&self) -> Result<&(Model, GenerateOptions)> {
        self.loaded.as_ref().context("no model is loaded; name one with /model")
    }

    /// Only one model is ever in memory. So the new one is checked as far as can be without its
    /// weights, and the old one comes back if those fail.
    pub fn change_to(&mut self, name: &Path) -> Result<()> {
        if name == self.name && self.loaded.is_some() {
            return Ok(());
        }
        ensure!(!self.flags.decoding.has_hosts(), "a model on several --hosts cannot be changed");
        self.flags.fetch_and_check(name)?;
        if let Some((model, _)) = self.loaded.take() {
            LoadedModel::Language(model).unload();
        }
        match self.flags.load(name) {
            Ok(loaded) => (self.name, self.loaded) = (name.into(), Some(loaded)),
            Err(error) => {
                let warn = |error: &anyhow::Error| {
                    let name = self.name.display();
                    terminal::note(format_args!("warning: {name} does not load again: {error:#}"));
                };
                self.loaded = self.flags.load(&self.name).inspect_err(warn).ok();
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Flags {
    fn loader(&self, name: &Path) -> Loader {
        self.decoding.apply(loader_for(name))
    }

    fn load(&self, name: &Path) -> Result<(Model, GenerateOptions)> {
        let model = load(&self.loader(name))?;
        let mut options = self.options_for(model.tokenizer())?;
        let checkpoint = self.generation_config.overrides(&model);
        options.sampling = self.generation.overrides().or(checkpoint).resolve(options.sampling)?;
        Ok((model, options))
    }

    fn options_for(&self, tokenizer: &Tokenizer) -> Result<GenerateOptions> {
        ensure!(
            self.has_template || tokenizer.has_chat_template(),
            "this model has no chat template; pass --chat-template, or use `mlxcel generate`"
        );
        let mut options = self.options.clone();
        options.stop_tokens = self.generation.stop_tokens(tokenizer)?;
        Ok(options)
    }

    fn fetch_and_check(&self, name: &Path) -> Result<()> {
        let loader = self.loader(name);
        let shared = SharedLoader::new(loader.clone())?;
        let measure = || progress::during("checking the model", || shared.measure(name));
        let model = match measure() {
            Err(error) if error.kind() == ErrorKind::Download => {
                download(name)?;
                measure()?
            }
            measured => measured?,
        };
        ensure!(model.kind() == ModelKind::Language, "it is not a language model");
        self.options_for(&loader.load_tokenizer()?).map(drop)
    }
}

/// Downloads in another process, which Ctrl-C can end without ending the chat.
fn download(name: &Path) -> Result<()> {
    let mut pull = Command::new(std::env::current_exe()?);
    pull.args(["models", "pull", "--"]).arg(name).stdin(Stdio::null()).stdout(Stdio::null());
    ensure!(pull.status()?.success(), "it was not downloaded");
    Ok(())
}
