//! The table of routes, and the handlers that need no model.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::error::ApiError;
use crate::models::Models;
use crate::state::{Server, ServerConfig};
use crate::{
    anthropic, audio, connections, guard, infill, log, model_list, ollama, openai, page, policy,
    responses, retrieval, status,
};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = anthropic::ROUTE;
const COUNT_TOKENS: &str = "/v1/messages/count_tokens";
const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";
const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";
const TRANSLATIONS: &str = "/v1/audio/translations";
const MODELS: &str = "/v1/models";

/// Serves until `shutdown` resolves, and then until the running requests have finished.
pub async fn serve(
    listener: TcpListener,
    models: Models,
    config: ServerConfig,
    shutdown: impl Future<Output = ()>,
) {
    let server = Arc::new(Server::new(models, config));
    let routes = Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route("/status", get(status::status))
        .route(MODELS, get(model_list::list))
        .route("/v1/models/{*id}", get(model_list::retrieve))
        .route(CHAT, post(openai::complete_chat))
        .route(COMPLETIONS, post(openai::complete_text))
        .route("/infill", post(infill::infill))
        .route("/inference/v1/generate", post(openai::generate_tokens))
        .route("/tokenize", post(openai::tokenize))
        .route("/detokenize", post(openai::detokenize))
        .route("/tokenizer_info", get(openai::tokenizer_info))
        .route(RESPONSES, post(responses::create))
        .route("/v1/responses/input_tokens", post(responses::count_tokens))
        .route(MESSAGES, post(anthropic::create))
        .route(COUNT_TOKENS, post(anthropic::count_tokens))
        .route(EMBEDDINGS, post(retrieval::embed))
        .route(RERANK, post(retrieval::rerank))
        // As vLLM and Cohere spell it.
        .route("/rerank", post(retrieval::rerank))
        .route("/v2/rerank", post(retrieval::rerank))
        .route(TRANSCRIPTIONS, post(audio::transcribe))
        .route(TRANSLATIONS, post(audio::translate))
        .merge(ollama::routes())
        .merge(policy::routes())
        .merge(page::routes())
        .fallback(unknown_route)
        .method_not_allowed_fallback(async || {
            ApiError::fixed(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .layer(middleware::from_fn_with_state(server.clone(), guard::check))
        .layer(middleware::from_fn(reshape_errors))
        .layer(guard::cors(&server.config.allowed_origins))
        .layer(middleware::from_fn_with_state(server.clone(), count))
        .layer(middleware::from_fn_with_state(server.models.only_given().cloned(), log::record))
        .with_state(server.clone());
    let stop = async {
        shutdown.await;
        server.stopping.cancel();
        server.models.gate().open_for_good();
    };
    tokio::join!(stop, connections::accept_all(listener, routes, server.clone()));
    server.models.settle().await;
}

async fn count(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let route = log::route_of(&request);
    let response = next.run(request).await;
    server.metrics.count_request(route, response.status());
    response
}

/// Gives an error the shape of the API that its client speaks, if that is not OpenAI's.
async fn reshape_errors(request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_openais = path.ends_with("/completions") || path.ends_with("/responses");
    let speaks_anthropic = request.headers().contains_key("anthropic-version") && !is_openais;
    let shape = if path.starts_with(MESSAGES) || speaks_anthropic {
        ApiError::anthropic_body
    } else if path.contains(ollama::PREFIX) && !path.contains("/v1/") {
        ApiError::ollama_body
    } else {
        return next.run(request).await;
    };
    let mut response = next.run(request).await;
    if let Some(body) = response.extensions().get().map(shape) {
        *response.body_mut() = Body::from(body.to_string());
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}

async fn health(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    if server.models.stats().has_stopped_engine {
        return Err(ApiError::fixed(StatusCode::SERVICE_UNAVAILABLE, "the engine has stopped"));
    }
    Ok(Json(json!({"status": "ok"})))
}

async fn metrics(State(server): State<Arc<Server>>) -> Response {
    let text = server.metrics.report(&server.models.stats());
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response()
}

/// A 404 that suggests the right route to a client with a wrong base URL.
async fn unknown_route(uri: Uri) -> ApiError {
    let path = uri.path().trim_end_matches('/');
    let endings = [
        ("/chat/completions", CHAT),
        ("/chat", CHAT),
        ("/completions", COMPLETIONS),
        ("/completion", COMPLETIONS),
        ("/generate", COMPLETIONS),
        ("/responses", RESPONSES),
        ("/messages", MESSAGES),
        ("/count_tokens", COUNT_TOKENS),
        ("/embeddings", EMBEDDINGS),
        ("/embedding", EMBEDDINGS),
        ("/embed", EMBEDDINGS),
        ("/rerank", RERANK),
        ("/reranking", RERANK),
        ("/transcriptions", TRANSCRIPTIONS),
        ("/inference", TRANSCRIPTIONS),
        ("/translations", TRANSLATIONS),
        ("/models", MODELS),
        ("/tags", MODELS),
    ];
    let hint = match endings.into_iter().find(|(ending, _)| path.ends_with(ending)) {
        _ if path.starts_with("/v1/api/") => "Ollama's API has no /v1 in its base URL".into(),
        Some((_, route @ (MESSAGES | COUNT_TOKENS))) => {
            format!("try {route}, which follows Anthropic's API")
        }
        Some((_, RERANK)) => format!("try {RERANK}"),
        Some((_, route)) => format!("try {route}, which follows OpenAI's API"),
        None if path.starts_with(RESPONSES) => "no response is stored".into(),
        None => format!(
            "there are {CHAT}, {COMPLETIONS}, {RESPONSES}, {MESSAGES}, {EMBEDDINGS}, {RERANK}, \
             {TRANSCRIPTIONS}, {MODELS}, /infill, Ollama's routes under /api, /health and /metrics"
        ),
    };
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no such route; {hint}"))
        .because("there is no such route")
}
