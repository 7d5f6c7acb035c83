//! The flags of `mlxcel serve`, and the settings that they stand for.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ArgAction;
use clap::builder::NonEmptyStringValueParser;
use mlxcel::serving::MAX_RECORDING_BYTES;
use mlxcel::{Error, Model};
use mlxcel_server::{AdapterSource, ModelSettings, PoolSettings, ServerConfig, UpdateRoot};
use tokio::sync::watch;

use crate::args::{
    BatchingArgs, DecodingArgs, GenerationConfigArgs, LogprobsMode, SamplingArgs, TemplateArgs,
    TokenLimit, loader_for, parse_size,
};

/// OpenAI's default.
const DEFAULT_TEMPERATURE: f32 = 1.0;
const MODEL_HELP: &str = "A folder, or a Hub id, which may end in @REVISION; may be repeated \
    [default: all that are downloaded]";

/// Gets the error when one of `--hosts` fails.
pub type HostFailure = watch::Sender<Option<Error>>;

#[derive(clap::Args)]
#[group(skip)]
#[command(mut_arg("model", |model| model.action(ArgAction::Append).help(MODEL_HELP)))]
pub struct Args {
    /// The model, in place of --model
    #[arg(value_name = "MODEL")]
    named: Option<PathBuf>,

    /// A TOML file with any of these flags, and a table for each model that has its own
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,

    /// What requests and replies call a model; one for each --model, in order
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    served_model_name: Vec<String>,

    /// Drop a model that has had no request for this long [default: only to make room]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    idle_timeout: Option<u32>,

    /// An adapter of the first model, which a request chooses by its `model`; may be repeated
    #[arg(long, value_name = "NAME=FOLDER", value_parser = parse_adapter)]
    pub(super) adapter: Vec<AdapterSource>,

    /// Let requests load new weights and adapters from below this folder, and pause the server
    #[arg(long, value_name = "FOLDER")]
    allow_updates_from: Option<PathBuf>,

    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    pub(super) host: String,

    /// The port; 0 takes any that is free
    #[arg(long, default_value_t = 8080)]
    pub(super) port: u16,

    /// The key that every request to the API must bear
    #[arg(long, value_name = "KEY", env = "MLXCEL_API_KEY", hide_env_values = true,
        value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,

    /// Let web pages from this origin call the API, or from any for '*'; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,

    /// Another host name that the server and its page are reached by; may be repeated
    #[arg(long, value_name = "NAME", value_parser = parse_host_name)]
    allow_host: Vec<String>,

    /// Sequences that may wait, beyond those that run; more get a 429
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_queue: usize,

    /// The largest request [default: 64MiB, and 1GB for a recording to transcribe]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_request_size: Option<u64>,

    /// Drop a client that sends or reads nothing for this long, unless it waits for the model
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    client_timeout: u32,

    /// The most tokens to generate for a request that does not say
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    max_tokens: Option<TokenLimit>,

    /// What a generated token's log-probability is taken from
    #[arg(long, value_name = "MODE", value_enum, default_value_t)]
    logprobs_mode: LogprobsMode,

    #[command(flatten)]
    sampling: SamplingArgs,

    #[command(flatten)]
    generation_config: GenerationConfigArgs,

    #[command(flatten)]
    template: TemplateArgs,

    #[command(flatten)]
    decoding: DecodingArgs,

    #[command(flatten)]
    batching: BatchingArgs,
}

impl Args {
    /// Takes a model that was named without `--model`.
    pub(super) fn with_named_model(mut self) -> Result<Self> {
        self.decoding.engine.model_mut().set(self.named.take())?;
        Ok(self)
    }

    /// The name and the path of each `--model`.
    pub(super) fn models(&self) -> Result<Vec<(String, PathBuf)>> {
        let (paths, names) = (self.decoding.engine.sources(), &self.served_model_name);
        ensure!(
            names.is_empty() || names.len() == paths.len(),
            "pass one --served-model-name for each --model, or none; there are {} for {}",
            names.len(),
            paths.len()
        );
        let name = |(index, path): (usize, &PathBuf)| {
            (names.get(index).cloned().unwrap_or_else(|| path.display().to_string()), path.clone())
        };
        Ok(paths.iter().enumerate().map(name).collect())
    }

    /// Refuses the flags that need exactly one model, if there are more or fewer.
    pub(super) fn check_count(&self, models: usize) -> Result<()> {
        ensure!(
            models == 1 || !self.decoding.has_draft_model(),
            "--draft-model drafts for one model, so it needs exactly one --model"
        );
        if !self.decoding.has_hosts() {
            return Ok(());
        }
        ensure!(models == 1, "--hosts splits one model, so it needs exactly one --model");
        let obstacles = [
            (!self.adapter.is_empty(), "--adapter"),
            (self.allow_updates_from.is_some(), "--allow-updates-from"),
        ];
        for (is_given, flag) in obstacles {
            ensure!(!is_given, "{flag} cannot be used with --hosts");
        }
        Ok(())
    }

    pub(super) fn server_config(&self) -> ServerConfig {
        let mut host_names = [&self.allow_host[..], std::slice::from_ref(&self.host)].concat();
        if let Ok(machine) = sysinfo::System::host_name() {
            let short = machine.split('.').next().unwrap_or_default().to_owned();
            host_names.extend([format!("{short}.local"), short, machine]);
        }
        let max_upload_bytes = self.max_request_size.unwrap_or(1_000_000_000);
        ServerConfig {
            api_key: self.api_key.clone(),
            allowed_origins: self.allow_origin.clone(),
            host_names,
            max_request_bytes: self.max_request_size.unwrap_or(64 << 20) as usize,
            max_upload_bytes: max_upload_bytes.min(MAX_RECORDING_BYTES) as usize,
            client_timeout: Duration::from_secs(self.client_timeout.into()),
        }
    }

    pub(super) fn pool_settings(&self, common: Arc<ModelSettings>) -> Result<PoolSettings> {
        let update_root = self.allow_updates_from.as_deref().map(|folder| {
            UpdateRoot::new(folder).with_context(|| {
                format!("--allow-updates-from needs a folder: {}", folder.display())
            })
        });
        Ok(PoolSettings {
            common,
            max_queue: self.max_queue,
            update_root: update_root.transpose()?,
            is_split: self.decoding.has_hosts(),
        })
    }

    pub(super) fn model_settings(&self, host_failure: HostFailure) -> Result<ModelSettings> {
        ensure!(
            self.idle_timeout.is_none() || !self.decoding.has_hosts(),
            "--idle-timeout cannot be used with --hosts"
        );
        let mut options = self.decoding.options();
        options.max_tokens = self.max_tokens.and_then(|limit| limit.0);
        options.sampling.temperature = DEFAULT_TEMPERATURE;
        options.sampling.logprobs_mode = self.logprobs_mode.into();
        let flags = self.sampling.overrides();
        // A flag that is out of range is refused before any model loads.
        flags.clone().resolve(options.sampling.clone())?;
        let generation_config = self.generation_config;
        let common = options.clone();
        let defaults = move |model: &Model| {
            let mut options = common.clone();
            let checkpoint = generation_config.overrides(model);
            options.sampling = flags.clone().or(checkpoint).apply_to(options.sampling);
            options
        };
        let mut loader = self.batching.apply(self.decoding.apply(loader_for(Path::new(""))));
        if let Some(tokens) = self.decoding.engine.prefill_step_size().and_then(NonZeroUsize::new) {
            loader = loader.pass_tokens(tokens);
        }
        Ok(ModelSettings {
            loader: loader.on_host_failure(move |error| _ = host_failure.send(Some(error.clone()))),
            options,
            defaults: Arc::new(defaults),
            chat: self.template.chat()?,
            idle_timeout: self.idle_timeout.map(|seconds| Duration::from_secs(seconds.into())),
        })
    }
}

fn parse_adapter(text: &str) -> Result<AdapterSource, &'static str> {
    let parts =
        text.split_once('=').filter(|(name, folder)| !name.is_empty() && !folder.is_empty());
    let (name, folder) = parts.ok_or("expected a name and a folder, as in terse=runs/terse")?;
    Ok(AdapterSource { name: name.into(), folder: folder.into() })
}

fn parse_host_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim_end_matches('.');
    let is_name =
        name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter));
    let complaint = "expected a host's name with no scheme and no port, such as chat.example.com";
    (is_name && !name.is_empty()).then(|| name.into()).ok_or(complaint)
}
