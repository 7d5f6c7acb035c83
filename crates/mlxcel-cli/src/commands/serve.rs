//! `mlxcel serve`.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ArgAction;
use clap::builder::NonEmptyStringValueParser;
use clap::parser::ValueSource;
use mlxcel::serving::MAX_RECORDING_BYTES;
use mlxcel::{Error, Model};
use mlxcel_server::{
    AdapterSource, ModelSettings, ModelSource, Models, ServerConfig, UpdateRoot,
    load_given_adapters,
};
use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};

use crate::args::{
    BatchingArgs, DecodingArgs, GenerationConfigArgs, LogprobsMode, SamplingArgs, TemplateArgs,
    TokenLimit, loader_for, parse_size,
};
use crate::terminal::signals::{self, SIGINT, SIGTERM};
use crate::terminal::{self, log, progress};

/// OpenAI's default.
const DEFAULT_TEMPERATURE: f32 = 1.0;
const MODEL_HELP: &str = "A folder, or a Hub id, which may end in @REVISION; may be repeated \
    [default: all that are downloaded]";
/// The flags that mean something to a server with no language model.
const RETRIEVAL_FLAGS: [&str; 16] = [
    "allow-origin",
    "api-key",
    "client-timeout",
    "context-length",
    "dtype",
    "host",
    "idle-timeout",
    "max-queue",
    "max-request-size",
    "memory-limit",
    "model",
    "no-wire",
    "port",
    "prefill-step-size",
    "served-model-name",
    "threads",
];

#[derive(clap::Args)]
#[group(skip)]
#[command(mut_arg("model", |model| model.action(ArgAction::Append).help(MODEL_HELP)))]
pub struct Args {
    /// The model, in place of --model
    #[arg(value_name = "MODEL")]
    named: Option<PathBuf>,

    /// What requests and replies call a model; one for each --model, in order
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    served_model_name: Vec<String>,

    /// Drop a model that has had no request for this long [default: only to make room]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    idle_timeout: Option<u32>,

    /// An adapter of the first model, which a request chooses by its `model`; may be repeated
    #[arg(long, value_name = "NAME=FOLDER", value_parser = parse_adapter)]
    adapter: Vec<AdapterSource>,

    /// Let requests load new weights and adapters from below this folder, and pause the server
    #[arg(long, value_name = "FOLDER")]
    allow_updates_from: Option<PathBuf>,

    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// The port; 0 takes any that is free
    #[arg(long, default_value_t = 8080)]
    port: u16,

    /// The key that every request but /health must bear
    #[arg(long, value_name = "KEY", env = "MLXCEL_API_KEY", hide_env_values = true,
        value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,

    /// Let web pages from this origin call the API, or from any for '*'; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,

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

pub fn run(mut args: Args) -> Result<()> {
    args.decoding.engine.model_mut().set(args.named.take())?;
    // Each client takes a file descriptor, and macOS's default limit is below the queue's length.
    // If this fails, idle connections are closed to make way for new ones.
    _ = rlimit::increase_nofile_limit(u64::MAX);
    let config = ServerConfig {
        api_key: args.api_key.clone(),
        allowed_origins: args.allow_origin.clone(),
        host_names: vec![args.host.clone()],
        max_request_bytes: args.max_request_size.unwrap_or(64 << 20) as usize,
        max_upload_bytes: args.max_request_size.unwrap_or(1_000_000_000).min(MAX_RECORDING_BYTES)
            as usize,
        client_timeout: Duration::from_secs(args.client_timeout.into()),
        chat: args.template.chat()?,
    };
    let sources = name_models(args.decoding.engine.model_mut().sources(), &args.served_model_name)?;
    check_adapters(&args.adapter, &sources)?;
    check_hosts(&args, &sources)?;
    let (report_failure, host_failure) = watch::channel(None);
    let models = find_models(&args, &sources, report_failure)?;
    if !sources.is_empty() && !models.generates() {
        refuse_generation_flags()?;
    }
    let runtime = tokio::runtime::Runtime::new()?;
    progress::during("loading the model", || runtime.block_on(models.load_if_alone()))?;
    let load_adapters = || runtime.block_on(load_given_adapters(&models, &args.adapter));
    progress::during("loading the adapters", load_adapters)?;
    runtime.block_on(listen(&args, models, config, host_failure))
}

/// Parses the arguments again, since only the parser can tell a flag that was given from its default.
fn refuse_generation_flags() -> Result<()> {
    let command = <Args as clap::Args>::augment_args(clap::Command::new("serve"));
    let matches = command.clone().try_get_matches_from(std::env::args_os().skip(1))?;
    let is_given = |arg: &&clap::Arg| {
        matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    for flag in command.get_arguments().filter(is_given).filter_map(clap::Arg::get_long) {
        ensure!(
            RETRIEVAL_FLAGS.contains(&flag),
            "--{flag} applies to generation only, and no --model is a language model"
        );
    }
    Ok(())
}

fn parse_adapter(text: &str) -> Result<AdapterSource, &'static str> {
    let parts =
        text.split_once('=').filter(|(name, folder)| !name.is_empty() && !folder.is_empty());
    let (name, folder) = parts.ok_or("expected a name and a folder, as in terse=runs/terse")?;
    Ok(AdapterSource { name: name.into(), folder: folder.into() })
}

fn check_adapters(adapters: &[AdapterSource], models: &[ModelSource]) -> Result<()> {
    ensure!(
        adapters.is_empty() || !models.is_empty(),
        "--adapter needs the --model that it adapts"
    );
    let mut names = HashSet::<&str>::from_iter(models.iter().map(|model| model.name.as_str()));
    for AdapterSource { name, .. } in adapters {
        ensure!(names.insert(name), "two models or adapters are called `{name}`");
    }
    Ok(())
}

fn check_hosts(args: &Args, models: &[ModelSource]) -> Result<()> {
    if !args.decoding.has_hosts() {
        return Ok(());
    }
    ensure!(models.len() == 1, "--hosts splits one model, so it needs exactly one --model");
    let obstacles = [
        (!args.adapter.is_empty(), "--adapter"),
        (args.allow_updates_from.is_some(), "--allow-updates-from"),
        (args.idle_timeout.is_some(), "--idle-timeout"),
    ];
    for (is_given, flag) in obstacles {
        ensure!(!is_given, "{flag} cannot be used with --hosts");
    }
    Ok(())
}

fn name_models(paths: &[PathBuf], names: &[String]) -> Result<Vec<ModelSource>> {
    ensure!(
        names.is_empty() || names.len() == paths.len(),
        "pass one --served-model-name for each --model, or none; there are {} for {}",
        names.len(),
        paths.len()
    );
    let mut sources = Vec::<ModelSource>::new();
    for (index, path) in paths.iter().enumerate() {
        let name = names.get(index).cloned().unwrap_or_else(|| path.display().to_string());
        ensure!(
            sources.iter().all(|earlier| earlier.name != name),
            "two models are called `{name}`; give each its own --served-model-name"
        );
        sources.push(ModelSource { name, path: path.clone() });
    }
    Ok(sources)
}

fn find_models(
    args: &Args,
    sources: &[ModelSource],
    host_failure: watch::Sender<Option<Error>>,
) -> Result<Models> {
    ensure!(
        sources.len() == 1 || !args.decoding.has_draft_model(),
        "--draft-model drafts for one model, so it needs exactly one --model"
    );
    let mut options = args.decoding.options();
    options.max_tokens = args.max_tokens.and_then(|limit| limit.0);
    options.sampling.temperature = DEFAULT_TEMPERATURE;
    options.sampling.logprobs_mode = args.logprobs_mode.into();
    let flags = args.sampling.overrides();
    // A flag that is out of range is refused before any model loads.
    flags.clone().resolve(options.sampling.clone())?;
    let generation_config = args.generation_config;
    let common = options.clone();
    let defaults = move |model: &Model| {
        let mut options = common.clone();
        let checkpoint = generation_config.overrides(model);
        options.sampling = flags.clone().or(checkpoint).apply_to(options.sampling);
        options
    };
    let update_root = args.allow_updates_from.as_deref().map(|folder| {
        UpdateRoot::new(folder)
            .with_context(|| format!("--allow-updates-from needs a folder: {}", folder.display()))
    });
    let mut loader = args.batching.apply(args.decoding.apply(loader_for(Path::new(""))));
    if let Some(tokens) = args.decoding.engine.prefill_step_size().and_then(NonZeroUsize::new) {
        loader = loader.pass_tokens(tokens);
    }
    let settings = ModelSettings {
        loader: loader.on_host_failure(move |error| _ = host_failure.send(Some(error.clone()))),
        defaults: Arc::new(defaults),
        idle_timeout: args.idle_timeout.map(|seconds| Duration::from_secs(seconds.into())),
        max_queue: args.max_queue,
        update_root: update_root.transpose()?,
    };
    let models = progress::during("checking the models", || match sources {
        [] => Models::downloaded(settings),
        _ => Models::given(sources, &options, settings),
    })?;
    ensure!(
        !models.is_empty(),
        "no model was named, and none is downloaded: pass --model, or set MLXCEL_MODEL, to a folder \
         or a Hub id\ntry HuggingFaceTB/SmolLM2-135M-Instruct (270 MB)"
    );
    Ok(models)
}

async fn listen(
    args: &Args,
    models: Models,
    config: ServerConfig,
    mut host_failure: watch::Receiver<Option<Error>>,
) -> Result<()> {
    let host = args.host.as_str();
    let port = args.port;
    let listener = TcpListener::bind((host, port))
        .await
        .with_context(|| format!("cannot listen on {host}, port {port}"))?;
    let (stop, stopped) = oneshot::channel();
    let mut stop = Some(stop);
    signals::on(&[SIGINT, SIGTERM], move |signal| match stop.take() {
        Some(stop) => _ = stop.send(()),
        None if signal == SIGINT => signals::exit_interrupted(),
        None => {}
    })?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && args.api_key.is_none() {
        terminal::note(
            "warning: anyone who can reach this address can use the model; set --api-key",
        );
    }
    terminal::note(format_args!("listening on http://{address}"));
    log::never_block();
    let mut failure = None;
    let shutdown = async {
        tokio::select! {
            _ = stopped => tracing::info!("finishing the running requests; Ctrl-C stops at once"),
            Ok(error) = host_failure.wait_for(Option::is_some) => failure.clone_from(&error),
        }
    };
    mlxcel_server::serve(listener, models, config, shutdown).await;
    log::flush();
    failure.map_or(Ok(()), |error| Err(error.into()))
}
