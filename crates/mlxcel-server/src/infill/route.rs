//! The parameters of `/infill`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use mlxcel::{Answer, Infill, Prompt};
use serde::Deserialize;
use serde_json::json;

use super::fills::{Fill, Fills};
use super::limits::LineLimits;
use crate::error::{ApiError, Result};
use crate::reply;
use crate::request::{Fields, GenerationParams, Received, take_limit};
use crate::state::Server;

/// Stands in for llama.cpp's `infill` sampler, which keeps only the few likeliest tokens.
const INFILL_MIN_P: f32 = 0.5;
/// More than a result has members.
const MAX_RESPONSE_FIELDS: usize = 64;

/// A piece of another file.
#[derive(Deserialize)]
struct Extra {
    filename: Option<String>,
    text: String,
}

pub(crate) async fn infill(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    // Editors send an empty name unless the user has chosen a model.
    let lease = server.models.acquire(fields.model().filter(|name| !name.is_empty())).await?;
    let prompt = Prompt::Infill(take_gap(&mut fields)?);
    let mut options = lease.defaults();
    take_limit(&mut fields, &["n_predict"], &mut options)?;
    if fields.take::<Vec<String>>("samplers")?.is_some_and(|all| all.contains(&"infill".into())) {
        options.sampling.min_p = INFILL_MIN_P;
    }
    let samples = fields.take_any(&["n_cmpl", "n"])?.unwrap_or(1);
    let mut request = GenerationParams::take(&mut fields, options, samples)?;
    // An editor sends what it has at hand, and leaves it to the server to make that fit.
    let (options, context) = (&mut request.options, lease.model().context_length());
    options.max_tokens = options.max_tokens.map(|most| most.min(context / 2));
    let room = options.max_tokens.unwrap_or(context / 4);
    options.truncate_prompt_tokens.get_or_insert(context - room);

    let time_limit = fields.take::<f64>("t_max_predict_ms")?.filter(|&limit| limit > 0.0);
    let time_limit = time_limit.and_then(|limit| Duration::try_from_secs_f64(limit / 1e3).ok());
    let limits = LineLimits::new(fields.take("n_indent")?.unwrap_or(0), time_limit);
    let response_fields: Vec<String> = fields.take("response_fields")?.unwrap_or_default();
    if response_fields.len() > MAX_RESPONSE_FIELDS {
        let complaint = format!("can have at most {MAX_RESPONSE_FIELDS} names");
        return Err(ApiError::invalid("response_fields", complaint));
    }
    fields.accept_only("lora", &[json!([])])?;
    fields.ignore(&["id_slot", "n_cache_reuse", "n_keep", "t_max_prompt_ms"]);
    let receipt = fields.finish()?;

    let (model, is_streamed) = (lease.name().into(), request.stream);
    let fills = |answers: &[Answer]| {
        let all = answers.iter().map(|answer| Fill::new(answer, limits.clone())).collect();
        Fills { model, context_length: context, is_streamed, response_fields, all }
    };
    reply::respond(server, lease, vec![prompt], request, receipt, fills).await
}

fn take_gap(fields: &mut Fields) -> Result<Infill> {
    let prefix: String = fields.require("input_prefix")?;
    // `prompt` is the cursor's line, up to the cursor.
    let line: String = fields.take("prompt")?.unwrap_or_default();
    let mut infill = Infill::new(prefix + &line, fields.require::<String>("input_suffix")?);
    let file = |Extra { filename, text }| (filename.unwrap_or("untitled".into()), text);
    let extras: Vec<Extra> = fields.take("input_extra")?.unwrap_or_default();
    infill.files = extras.into_iter().map(file).collect();
    Ok(infill)
}
