//! `mlxcel ps` and `mlxcel stop`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{DecimalBytes, HumanDuration};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::ServerArgs;
use crate::terminal;

#[derive(clap::Args)]
pub struct PsArgs {
    /// Print the server's status as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Args)]
pub struct StopArgs {
    /// The model, as `mlxcel ps` names it
    model: String,

    #[command(flatten)]
    server: ServerArgs,
}

/// The part of `GET /status` that is shown.
#[derive(Deserialize)]
struct Status {
    memory: Memory,
    models: Vec<LoadedModel>,
}

#[derive(Deserialize)]
struct Memory {
    used_bytes: u64,
    budget_bytes: u64,
}

#[derive(Deserialize)]
struct LoadedModel {
    id: String,
    state: String,
    weights_bytes: u64,
    context_length: usize,
    requests: usize,
    adapters: Vec<String>,
    pinned: bool,
    unloads_in_seconds: Option<f64>,
}

impl Status {
    fn read(status: Value) -> Result<Self> {
        serde_json::from_value(status).context("the server's status cannot be read")
    }
}

impl LoadedModel {
    fn row(&self) -> [String; 6] {
        let stay = match self.unloads_in_seconds.map(Duration::try_from_secs_f64) {
            _ if self.pinned => "always".into(),
            Some(Ok(left)) => format!("for {}", HumanDuration(left)),
            _ => "until room is needed".into(),
        };
        let adapters = self.adapters.iter().map(|name| format!(" +{name}"));
        [
            self.id.clone() + &String::from_iter(adapters),
            DecimalBytes(self.weights_bytes).to_string(),
            self.context_length.to_string(),
            self.state.clone(),
            self.requests.to_string(),
            stay,
        ]
    }
}

pub fn ps(args: &PsArgs) -> Result<()> {
    let status = args.server.client().get("/status")?;
    if args.json {
        return terminal::print_json(&status);
    }
    let Status { memory, models } = Status::read(status)?;
    let heading = ["MODEL", "WEIGHTS", "CONTEXT", "STATE", "REQUESTS", "STAYS"].map(String::from);
    let rows = Vec::from_iter([heading].into_iter().chain(models.iter().map(LoadedModel::row)));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    for row in &rows {
        let pad = |(column, cell)| format!("{cell:<0$}  ", width(column).unwrap_or(0));
        terminal::print_line(String::from_iter(row.iter().enumerate().map(pad)).trim_end())?;
    }
    let (used, budget) = (DecimalBytes(memory.used_bytes), DecimalBytes(memory.budget_bytes));
    terminal::note(format_args!("{used} of {budget} is in use"));
    Ok(())
}

pub fn stop(args: &StopArgs) -> Result<()> {
    let client = args.server.client();
    let name = &args.model;
    let is_named = |model: &LoadedModel| model.id == *name || model.adapters.contains(name);
    // A server with one model takes any name for it, so a mistyped name is caught here.
    let Status { models, .. } = Status::read(client.get("/status")?)?;
    let loaded = Vec::from_iter(models.iter().map(|model| model.id.as_str()));
    ensure!(!loaded.is_empty(), "`{name}` is not loaded, and no other model is");
    ensure!(
        models.iter().any(is_named),
        "`{name}` is not loaded; these are: {}",
        loaded.join(", ")
    );
    client.post("/api/generate", &json!({"model": name, "keep_alive": 0}))?;
    if Status::read(client.get("/status")?)?.models.iter().any(is_named) {
        terminal::note(format_args!("{name} will be dropped when its requests have ended"));
    } else {
        terminal::note(format_args!("dropped {name}"));
    }
    Ok(())
}
