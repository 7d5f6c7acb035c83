//! Finds or starts a server, and runs an agent on it.

use std::ffi::OsString;
use std::net::IpAddr;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;

use anyhow::{Context, Result, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args as _};
use mlxcel::serving::{ModelKind, SharedLoader};
use signal_hook::consts::SIGQUIT;

use super::agent::Agent;
use super::endpoint::{Endpoint, OWN_SERVER_ADVICE};
use super::leash::Leash;
use super::own_server::OwnServer;
use crate::args::{BatchingArgs, DecodingArgs, GenerationConfigArgs, SamplingArgs, TemplateArgs};
use crate::client::{Client, ClientError, ServerArgs};
use crate::terminal::signals::{self, SIGINT, SIGTERM};
use crate::terminal::{note, progress};

const EXAMPLE_MODEL: &str = "mlx-community/Qwen3-4B-Instruct-2507-4bit";
const PORT_HELP: &str =
    "The port of a server to use if it runs; 0 always starts one for this agent";

#[derive(clap::Args)]
#[group(skip)]
#[command(mut_arg("port", |port| port.help(PORT_HELP)))]
pub struct Args {
    /// The coding agent, which must be installed
    agent: Agent,

    /// The model, in place of --model
    #[arg(value_name = "MODEL")]
    named: Option<PathBuf>,

    /// Arguments for the agent
    #[arg(last = true)]
    arguments: Vec<OsString>,

    #[command(flatten)]
    server: ServerArgs,

    #[command(flatten)]
    serve: ServeFlags,
}

/// The flags that are passed on to a server that is started here.
#[derive(clap::Args)]
#[group(skip)]
struct ServeFlags {
    #[command(flatten)]
    _sampling: SamplingArgs,
    #[command(flatten)]
    _generation_config: GenerationConfigArgs,
    #[command(flatten)]
    _template: TemplateArgs,
    #[command(flatten)]
    decoding: DecodingArgs,
    #[command(flatten)]
    _batching: BatchingArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    args.serve.decoding.engine.model_mut().set(args.named.take())?;
    let (agent, name) = (args.agent, args.agent.name());
    let mut command = Command::new(agent.find_program()?);
    let (endpoint, own_server) = connect(&mut args)?;
    agent.configure(&mut command, &endpoint)?;
    let Endpoint { model, url, context_length, .. } = &endpoint;
    if *context_length < agent.least_context() {
        note(format_args!(
            "warning: the context has {context_length} tokens, and {name} needs about {}",
            agent.least_context()
        ));
    }
    let whose = if own_server.is_some() { "a server of its own" } else { "the server" };
    note(format_args!("starting {name} with {model}, on {whose} at {url}"));
    let status = run_agent(command.args(&args.arguments));
    drop(own_server);
    signals::exit_at_once(status.with_context(|| format!("cannot run {name}"))?)
}

fn connect(args: &mut Args) -> Result<(Endpoint, Option<OwnServer>)> {
    // Only the parser can tell a flag that was given from its default.
    let parser = Args::augment_args(clap::Command::new("launch"));
    let matches = parser.try_get_matches_from(std::env::args_os().skip(1))?;
    let flags = flags_for_serve(&matches);
    let models = args.serve.decoding.engine.model_mut();
    if let Some(client) = find_running(&args.server, &matches)? {
        if let Some(flag) = flags.first() {
            let (flag, url) = (flag.display(), client.url());
            bail!(
                "{flag} cannot change the server that runs at {url}; drop it, or {OWN_SERVER_ADVICE}"
            );
        }
        let wanted = models.sources().first().map(PathBuf::as_path);
        return Ok((Endpoint::find(&client, wanted)?, None));
    }
    let model = models.source_or_suggest(EXAMPLE_MODEL)?.to_owned();
    download(&args.serve.decoding, &model)?;
    let (server, client) = OwnServer::start(&model, &flags, args.server.api_key.clone())?;
    Ok((Endpoint::find(&client, None)?, Some(server)))
}

fn is_given(matches: &ArgMatches, id: &str) -> bool {
    matches.value_source(id) == Some(ValueSource::CommandLine)
}

fn flags_for_serve(matches: &ArgMatches) -> Vec<OsString> {
    let known = ServeFlags::augment_args(clap::Command::new("serve"));
    let mut flags = Vec::new();
    for flag in known.get_arguments() {
        let (id, long) = (flag.get_id().as_str(), flag.get_long().unwrap_or_default());
        if id == "model" || !is_given(matches, id) {
            continue;
        }
        if !flag.get_action().takes_values() {
            flags.push(format!("--{long}").into());
            continue;
        }
        for value in matches.get_raw(id).into_iter().flatten() {
            flags.push(OsString::from_iter([format!("--{long}=").as_ref(), value]));
        }
    }
    flags
}

/// The server that runs where `server` says. `None` if one is to be started.
fn find_running(server: &ServerArgs, matches: &ArgMatches) -> Result<Option<Client>> {
    let host = &server.host;
    let is_local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    if server.port == 0 {
        ensure!(is_local, "--port 0 starts a server on this machine, not on {host}");
        return Ok(None);
    }
    let client = server.client();
    let url = client.url();
    // The key is sent only once the program there is known to be mlxcel.
    let status = match Client::new(url.into(), None).get("/status") {
        Err(ClientError::Refused { status: 401, .. }) => client.get("/status"),
        status => status,
    };
    match status {
        Ok(_) => Ok(Some(client)),
        Err(ClientError::NoServer(_)) if is_local => Ok(None),
        // Many programs like the default port.
        Err(ClientError::NotMlxcel(_))
            if !is_given(matches, "host") && !is_given(matches, "port") =>
        {
            note(format_args!("the program at {url} is not mlxcel, so it is left alone"));
            Ok(None)
        }
        Err(error @ ClientError::Refused { .. }) => {
            bail!("the server at {url} refuses: {error}\nor {OWN_SERVER_ADVICE}")
        }
        Err(error) if is_local => bail!("{error}\nor {OWN_SERVER_ADVICE}"),
        Err(error) => Err(error.into()),
    }
}

/// Downloads here, since the server has no terminal to show the progress on.
fn download(decoding: &DecodingArgs, model: &Path) -> Result<()> {
    let loader = SharedLoader::new(decoding.loader()?)?;
    let fetched = progress::during("checking the model", || loader.fetch(model))?;
    ensure!(fetched.kind() == ModelKind::Language, "{} is not a language model", model.display());
    Ok(())
}

/// Returns the agent's exit status, as a shell reports it.
fn run_agent(command: &mut Command) -> Result<i32> {
    // The terminal sends these to the agent too, and it decides what they mean.
    signals::on(&[SIGINT, SIGQUIT], |_| {})?;
    // A request to end can come as soon as the agent runs, and then waits for the leash's pipe.
    let (sender, receiver) = mpsc::channel();
    signals::on(&[SIGTERM], move |_| drop(receiver.recv()))?;
    let mut agent = command.spawn()?;
    let (_leash, pipe) = Leash::attach(&mut agent)?;
    _ = sender.send(pipe);
    let status = agent.wait()?;
    Ok(status.code().unwrap_or(128 + status.signal().unwrap_or(0)))
}
