//! What an agent must know of a server, and how a server is asked for it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::client::Client;

/// How long an agent waits for a reply to start. Its first prompt can take many minutes on a CPU.
pub const PATIENCE_MS: u64 = 3_600_000;
pub const OWN_SERVER_ADVICE: &str = "pass --port 0 to start a server for this agent alone";
/// An agent that has no key falls back on the user's own account.
const PLACEHOLDER_KEY: &str = "none";
/// What Claude Code and opencode ask for by default.
const MOST_OUTPUT_TOKENS: usize = 32_000;

pub struct Endpoint {
    /// The server's address, with no path.
    pub url: String,
    pub key: String,
    pub model: String,
    pub context_length: usize,
    pub takes_images: bool,
}

/// An entry of `GET /v1/models`.
#[derive(Deserialize)]
struct Listed {
    id: String,
    purpose: String,
    context_length: usize,
    capabilities: Value,
}

impl Endpoint {
    /// The server's language model that is `wanted`, or else its only one.
    pub fn find(client: &Client, wanted: Option<&Path>) -> Result<Self> {
        let url = client.url();
        let mut models: Vec<Listed> = serde_json::from_value(
            client.get("/v1/models")?["data"].take(),
        )
        .with_context(|| format!("the server at {url} lists its models in an unknown way"))?;
        models.retain(|model| model.purpose == "generation");
        ensure!(
            !models.is_empty(),
            "the server at {url} has no language model; {OWN_SERVER_ADVICE}"
        );
        let names = Vec::from_iter(models.iter().map(|model| model.id.as_str())).join(", ");
        let model = match (wanted, &models[..]) {
            (None, [only]) => only,
            (None, _) => bail!("the server at {url} has {names}; choose one with --model"),
            (Some(wanted), _) => choose(&models, wanted).with_context(|| {
                format!(
                    "the server at {url} has {names}, but not {}\nname a model that it has, or \
                     {OWN_SERVER_ADVICE}",
                    wanted.display()
                )
            })?,
        };
        Ok(Self {
            url: url.into(),
            key: client.api_key().unwrap_or(PLACEHOLDER_KEY).into(),
            model: model.id.clone(),
            context_length: model.context_length,
            takes_images: model.capabilities["image_input"]["supported"] == true,
        })
    }

    /// Agents hold this much of the context back for the answer, so it must leave room for a prompt.
    pub fn output_tokens(&self) -> usize {
        self.context_length.div_ceil(4).min(MOST_OUTPUT_TOKENS)
    }
}

/// The model of this name, or else the same folder, or else the one Hub id that ends in the name.
fn choose<'a>(models: &'a [Listed], wanted: &Path) -> Option<&'a Listed> {
    if let Some(model) = models.iter().find(|model| Path::new(&model.id) == wanted) {
        return Some(model);
    }
    if let Ok(folder) = fs::canonicalize(wanted) {
        return models
            .iter()
            .find(|model| fs::canonicalize(&model.id).is_ok_and(|its| its == folder));
    }
    let mut namesakes = models.iter().filter(|model| {
        model
            .id
            .split_once('/')
            .is_some_and(|(_, name)| wanted.as_os_str().eq_ignore_ascii_case(name))
    });
    namesakes.next().filter(|_| namesakes.next().is_none())
}
