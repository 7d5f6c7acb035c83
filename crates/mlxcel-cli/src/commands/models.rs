//! `mlxcel models`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Subcommand;
use indicatif::DecimalBytes;
use mlxcel_hub::{list_downloads, remove_download};

use crate::args::loader_for;
use crate::terminal::{self, progress};

#[derive(Subcommand)]
pub enum Command {
    /// Show the models in the download cache
    #[command(visible_alias = "ls")]
    List {
        /// Print a JSON list
        #[arg(long)]
        json: bool,
    },
    /// Download a model, or update it to its newest commit, and print its folder
    Pull {
        /// A Hub id, which may end in @REVISION
        id: PathBuf,
    },
    /// Delete models from the download cache, which Python's tools share
    #[command(alias = "remove")]
    Rm {
        /// Hub ids
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

pub fn run(command: &Command) -> Result<()> {
    match command {
        Command::List { json: true } => terminal::print_json(&list_downloads()?),
        Command::List { json: false } => list(),
        Command::Pull { id } => {
            ensure!(
                !id.exists(),
                "{} is on this disk already; `pull` takes a Hub id",
                id.display()
            );
            let folder = progress::during("downloading", || loader_for(id).download())?;
            terminal::print_line(folder.display())
        }
        Command::Rm { ids } => remove(ids),
    }
}

/// Removes every model that it can, and then reports the failures.
fn remove(ids: &[String]) -> Result<()> {
    let mut failures = Vec::new();
    for id in ids {
        match remove_download(id) {
            Ok(bytes) => {
                terminal::note(format_args!("removed {id}, which freed {}", DecimalBytes(bytes)))
            }
            Err(error) => failures.push(error.to_string()),
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn list() -> Result<()> {
    let models = list_downloads()?;
    if models.is_empty() {
        terminal::note("no model is downloaded; `mlxcel models pull` fetches one");
    }
    let width = models.iter().map(|model| model.id.len()).max().unwrap_or(0);
    models.iter().try_for_each(|model| {
        let size = DecimalBytes(model.bytes).to_string();
        let remark = if model.has_weights { "" } else { "  no weights" };
        terminal::print_line(format_args!("{:<width$}  {size:>10}{remark}", model.id))
    })
}
