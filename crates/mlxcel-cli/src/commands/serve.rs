//! `mlxcel serve`.

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use mlxcel::{Model, Prompt};
use mlxcel_server::Settings;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::args::{BatchingArgs, DecodingArgs, TemplateArgs, parse_size};
use crate::terminal;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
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

    /// The most tokens to generate for a request that does not say
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,

    #[command(flatten)]
    template: TemplateArgs,

    #[command(flatten)]
    decoding: DecodingArgs,

    #[command(flatten)]
    batching: BatchingArgs,
}

pub fn run(args: &Args) -> Result<()> {
    // Each client takes a file, and macOS starts with fewer than may run and wait. Should this
    // fail, the clients beyond the limit wait to connect.
    _ = rlimit::increase_nofile_limit(u64::MAX);
    let mut settings = Settings {
        name: args.decoding.engine.source()?.display().to_string(),
        api_key: args.api_key.clone(),
        allowed_origins: args.allow_origin.clone(),
        max_queue: args.max_queue,
        max_request_bytes: args.max_request_size as usize,
        client_timeout: std::time::Duration::from_secs(30),
        chat: args.template.chat()?,
        defaults: args.decoding.options(),
    };
    let model = args.batching.apply(args.decoding.loader()?).load()?;
    // Flags that the model would refuse with every request are refused now.
    settings.defaults.max_tokens = Some(0);
    model.generate(Prompt::Tokens(vec![0]), &settings.defaults)?.finish()?;
    settings.defaults.max_tokens = args.max_tokens;
    tokio::runtime::Runtime::new()?.block_on(listen(args, model, settings))
}

async fn listen(args: &Args, model: Model, settings: Settings) -> Result<()> {
    let host = args.host.as_str();
    let port = args.port;
    let listener = TcpListener::bind((host, port))
        .await
        .with_context(|| format!("cannot listen on {host}, port {port}"))?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && args.api_key.is_none() {
        terminal::note(
            "warning: anyone who can reach this address can use the model; set --api-key",
        );
    }
    terminal::note(format_args!("listening on http://{address}"));
    let shutdown = async move {
        tokio::select!(_ = terminate.recv() => {}, _ = interrupt.recv() => {});
        terminal::note("finishing the running requests; Ctrl-C stops at once");
        tokio::spawn(async move {
            interrupt.recv().await;
            std::process::exit(terminal::INTERRUPTED);
        });
    };
    mlxcel_server::serve(listener, model, settings, shutdown).await;
    Ok(())
}
