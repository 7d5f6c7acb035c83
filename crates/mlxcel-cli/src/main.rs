//! The `mlxcel` command line: arguments and printing.

mod args;
mod commands;
mod terminal;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use commands::{bench, chat, generate, inspect, tokenize};

/// Language model inference on MLX.
#[derive(Parser)]
#[command(name = "mlxcel", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Stream one answer
    Generate(generate::Args),
    /// Hold a conversation in the terminal
    Chat(chat::Args),
    /// Show a prompt as the model would see it; needs no weights
    Tokenize(tokenize::Args),
    /// Show a model's family, size and memory need; needs only config.json
    Inspect(inspect::Args),
    /// Measure prefill and decode speed
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Generate(args) => generate::run(&args),
        Command::Chat(args) => chat::run(&args),
        Command::Tokenize(args) => tokenize::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Bench(args) => bench::run(&args),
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
    ExitCode::FAILURE
}
