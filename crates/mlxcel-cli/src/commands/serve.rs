//! `mlxcel serve`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use mlxcel::{Model, Prompt};
use mlxcel_server::Settings;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use crate::args::{BatchingArgs, DecodingArgs, TemplateArgs, TokenLimit, load, parse_size};
use crate::signals::{self, SIGINT, SIGTERM};
use crate::{log, terminal};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The model, in place of --model
    #[arg(value_name = "MODEL")]
    named: Option<PathBuf>,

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

    /// The largest request
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = parse_size)]
    max_request_size: u64,

    /// Drop a client that sends or reads nothing for this long, unless it waits for the model
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    client_timeout: u32,

    /// The most tokens to generate for a request that does not say
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    max_tokens: Option<TokenLimit>,

    #[command(flatten)]
    template: TemplateArgs,

    #[command(flatten)]
    decoding: DecodingArgs,

    #[command(flatten)]
    batching: BatchingArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    args.decoding.engine.model_mut().set(args.named.take())?;
    // Each client takes a file, and macOS starts with fewer than may run and wait. Should this
    // fail, idle connections make way for new ones.
    _ = rlimit::increase_nofile_limit(u64::MAX);
    let mut settings = Settings {
        name: args.decoding.engine.source()?.display().to_string(),
        api_key: args.api_key.clone(),
        allowed_origins: args.allow_origin.clone(),
        max_queue: args.max_queue,
        max_request_bytes: args.max_request_size as usize,
        client_timeout: Duration::from_secs(args.client_timeout.into()),
        chat: args.template.chat()?,
        defaults: args.decoding.options(),
    };
    let model = load(&args.batching.apply(args.decoding.loader()?))?;
    // Flags that the model would refuse with every request are refused now.
    settings.defaults.max_tokens = Some(0);
    model.generate(Prompt::Tokens(vec![0]), &settings.defaults)?.finish()?;
    settings.defaults.max_tokens = args.max_tokens.and_then(|limit| limit.0);
    tokio::runtime::Runtime::new()?.block_on(listen(&args, model, settings))
}

async fn listen(args: &Args, model: Model, settings: Settings) -> Result<()> {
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
    let shutdown = async move {
        _ = stopped.await;
        tracing::info!("finishing the running requests; Ctrl-C stops at once");
    };
    mlxcel_server::serve(listener, model, settings, shutdown).await;
    log::flush();
    Ok(())
}
