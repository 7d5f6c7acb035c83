//! The `mlxcel` command line: arguments and printing.

mod args;
mod client;
mod commands;
mod cut_off;
mod files;
mod record;
mod terminal;

use std::io;
use std::process::ExitCode;

use args::is_host_failure;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use commands::{
    bench, chat, convert, generate, inspect, launch, models, perplexity, retrieval, running, serve,
    tokenize, transcribe, worker,
};
use terminal::{log, signals};

/// Language, vision and speech model inference on MLX.
#[derive(Parser)]
#[command(name = "mlxcel", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Stream one answer, or answer a file of requests
    Generate(generate::Args),
    /// Hold a conversation in the terminal
    Chat(chat::Args),
    /// Turn texts into vectors
    Embed(retrieval::EmbedArgs),
    /// Score documents by how well they answer a query
    Rerank(retrieval::RerankArgs),
    /// Write down what is said in recordings
    Transcribe(transcribe::Args),
    /// Show a prompt as the model would see it; needs no weights
    Tokenize(tokenize::Args),
    /// Show a model's family, size and memory need; needs only config.json
    Inspect(inspect::Args),
    /// Measure prefill and decode speed
    Bench(bench::Args),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Args),
    /// Serve a chat page, and OpenAI's, Anthropic's and Ollama's APIs
    Serve(serve::Args),
    /// Show the models that a running server has loaded
    Ps(running::PsArgs),
    /// Have a running server drop a model from memory
    Stop(running::StopArgs),
    /// Start Claude Code, Codex CLI or opencode on a local model
    Launch(launch::Args),
    /// Run some of a model's layers for the first of several machines
    Worker(worker::Args),
    /// Quantise, dequantise or change the type of a model
    Convert(convert::Args),
    /// List, download and delete models
    #[command(subcommand)]
    Models(models::Command),
    /// Print the completion script for a shell
    Completions { shell: Shell },
}

fn print_completions(shell: Shell) -> anyhow::Result<()> {
    // Writing straight to stdout, `generate` would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "mlxcel", &mut script);
    terminal::print_line(String::from_utf8_lossy(&script).trim_end())
}

/// What to type for a command that ollama or mlx-lm has under another name.
fn equivalent_of(command: &str) -> Option<&'static str> {
    Some(match command {
        "run" => "`mlxcel chat MODEL`, or `mlxcel generate MODEL TEXT` for one answer",
        "pull" | "download" => "`mlxcel models pull MODEL`",
        "list" | "ls" | "manage" => "`mlxcel models list`",
        "rm" | "remove" | "delete" => "`mlxcel models rm MODEL`",
        "show" | "info" => "`mlxcel inspect MODEL`",
        "server" | "start" => "`mlxcel serve MODEL`",
        "quantize" => "`mlxcel convert --quantize --model MODEL`",
        "benchmark" => "`mlxcel bench MODEL`",
        _ => return None,
    })
}

fn parse() -> Cli {
    let word = std::env::args_os().nth(1).unwrap_or_default();
    if let Some(equivalent) = word.to_str().and_then(equivalent_of) {
        let message = format!("there is no command `{}`; use {equivalent}", word.display());
        Cli::command().error(ErrorKind::InvalidSubcommand, message).exit();
    }
    Cli::parse()
}

fn main() -> ExitCode {
    log::start();
    let outcome = match parse().command {
        Command::Generate(args) => generate::run(args),
        Command::Chat(args) => chat::run(args),
        Command::Embed(args) => retrieval::embed(args),
        Command::Rerank(args) => retrieval::rerank(args),
        Command::Transcribe(args) => transcribe::run(args),
        Command::Tokenize(args) => tokenize::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Perplexity(args) => perplexity::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Ps(args) => running::ps(&args),
        Command::Stop(args) => running::stop(&args),
        Command::Launch(args) => launch::run(args),
        Command::Worker(args) => worker::run(args),
        Command::Convert(args) => convert::run(args),
        Command::Models(command) => models::run(&command),
        Command::Completions { shell } => print_completions(shell),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    // Whoever closed the pipe has read all that they wanted.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    terminal::note(format_args!("error: {error:#}"));
    // A normal exit could wait for ever on a transfer to the host that failed.
    if is_host_failure(&error) {
        signals::exit_at_once(1);
    }
    ExitCode::FAILURE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs clap's debug assertions, which .ci/run switches on"]
    fn the_flags_are_consistent() {
        let requires_nothing_known = clap::Arg::new("flag").long("flag").requires("missing");
        let check = || clap::Command::new("wrong").arg(requires_nothing_known).debug_assert();
        let caught = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
        assert!(caught.is_err(), "clap's debug assertions are off");
        Cli::command().debug_assert();
    }
}
