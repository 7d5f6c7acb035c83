//! Starts the server, and stops it.

use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result};
use mlxcel::Error;
use mlxcel_server::{Models, ServerConfig, load_given_adapters};
use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};

use super::args::Args;
use super::plan::{Plan, Planner};
use crate::terminal::signals::{self, SIGINT, SIGTERM};
use crate::terminal::{self, log, progress};

pub fn run(args: Args) -> Result<()> {
    // Each client takes a file descriptor, and macOS's default limit is below the queue's length.
    // If this fails, idle connections are closed to make way for new ones.
    _ = rlimit::increase_nofile_limit(u64::MAX);
    let (report_failure, host_failure) = watch::channel(None);
    let planner = Planner::new(&args, report_failure)?;
    let Plan { args, server, pool, sources, tables } = planner.plan()?;
    let models = progress::during("checking the models", || match &sources[..] {
        [] => Models::downloaded(pool),
        sources => Models::given(sources, pool),
    })?;
    planner.check_kinds(&tables, &models)?;
    let runtime = tokio::runtime::Runtime::new()?;
    progress::during("loading the model", || runtime.block_on(models.load_if_alone()))?;
    let load_adapters = || runtime.block_on(load_given_adapters(&models, &args.adapter));
    progress::during("loading the adapters", load_adapters)?;
    runtime.block_on(listen(&args, models, server, host_failure))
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
    if !address.ip().is_loopback() && config.api_key.is_none() {
        terminal::note(
            "warning: anyone who can reach this address can use the model; set --api-key",
        );
    }
    terminal::note(format_args!("listening on http://{address}"));
    if models.is_empty() {
        explain_emptiness(&models);
    } else if stderr().is_terminal() {
        terminal::note("open that address in a browser to chat");
    }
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

/// A service starts before its first model is downloaded, and finds that model with no restart.
fn explain_emptiness(models: &Models) {
    for (id, error) in models.left_out() {
        terminal::note(format_args!("warning: {id} is downloaded, but cannot be served: {error}"));
    }
    terminal::note(
        "there is no model yet; `mlxcel models pull HuggingFaceTB/SmolLM2-135M-Instruct` fetches one \
         (270 MB), with no restart",
    );
}
