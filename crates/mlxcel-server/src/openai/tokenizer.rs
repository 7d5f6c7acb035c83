//! vLLM's `POST /tokenize`, `POST /detokenize` and `GET /tokenizer_info`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use mlxcel::{GenerateOptions, Model, Prompt};
use serde::Serialize;
use serde_json::{Value, json};

use super::chat::take_conversation;
use crate::error::{ApiError, Result};
use crate::reply::{RawJson, prepare, to_raw_json};
use crate::request::{Received, take_template_settings, take_tools};
use crate::state::Server;

#[derive(Serialize)]
struct Tokens<'a> {
    count: usize,
    max_model_len: usize,
    tokens: &'a [u32],
    token_strs: Option<Vec<String>>,
}

pub(crate) async fn tokenize(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Json<RawJson>> {
    let lease = server.models.acquire_despite_pause(fields.model()).await?;
    let mut add_special_tokens = true;
    let prompt = match fields.take("prompt")? {
        Some(text) => {
            add_special_tokens = fields.take("add_special_tokens")?.unwrap_or(true);
            Prompt::Text(text)
        }
        None if fields.has("messages") => {
            let mut chat = take_conversation(&lease, &mut fields)?;
            take_template_settings(&mut fields, &mut chat)?;
            take_tools(&mut fields, &mut chat, &mut GenerateOptions::default())?;
            chat.into()
        }
        None => return Err(ApiError::invalid("prompt", "is missing, and so is `messages`")),
    };
    let has_spellings = fields.flag("return_token_strs")?;
    let work = move |model: &Model, prompt: &Prompt, is_abandoned: &dyn Fn() -> bool| {
        let tokens = &mlxcel::serving::tokenize(model, prompt, add_special_tokens, is_abandoned)?;
        let spell = |&id: &u32| model.tokenizer().vocabulary().token_name(id).unwrap_or_default();
        let token_strs = has_spellings.then(|| tokens.iter().map(spell).collect());
        Ok(to_raw_json(&Tokens {
            count: tokens.len(),
            max_model_len: model.context_length(),
            tokens,
            token_strs,
        }))
    };
    Ok(Json(prepare(&server, lease, prompt, fields.finish()?, work).await?))
}

pub(crate) async fn detokenize(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Json<Value>> {
    let lease = server.models.acquire_despite_pause(fields.model()).await?;
    let ids: Vec<u32> = fields.require("tokens")?;
    // Decoding takes far more memory than the ids do.
    let most = lease.model().context_length().max(1 << 20);
    if ids.len() > most {
        return Err(ApiError::invalid("tokens", format!("has more than {most} ids")));
    }
    let work = |model: &Model, prompt: &Prompt, _: &dyn Fn() -> bool| {
        Ok(model.tokenizer().encode(prompt)?.text)
    };
    let text = prepare(&server, lease, Prompt::Tokens(ids), fields.finish()?, work).await?;
    Ok(Json(json!({"prompt": text})))
}

/// lm-evaluation-harness uses the other two routes only if this one answers.
pub(crate) async fn tokenizer_info(State(server): State<Arc<Server>>) -> Result<Json<Value>> {
    let lease = server.models.acquire_despite_pause(None).await?;
    let mut info = lease.model().tokenizer().describe(lease.chat());
    info.insert("model_max_length".into(), lease.model().context_length().into());
    Ok(Json(info.into()))
}
