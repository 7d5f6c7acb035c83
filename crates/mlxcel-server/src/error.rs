//! Errors, in the shapes that OpenAI's, Anthropic's and Ollama's clients expect.

use std::fmt::{self, Display};

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use mlxcel::ErrorKind;
use serde_json::{Value, json};
use tokio::task::JoinError;

pub(crate) type Result<T> = std::result::Result<T, ApiError>;

/// Why a request was refused or failed, with its HTTP status.
#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
    /// The cause as the log gives it. Unlike the message, it holds nothing that the client wrote.
    cause: Option<Box<str>>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), param: None, code: None, cause: None }
    }

    /// A 400 about one parameter, whose name opens the message. The name is logged, so it must not be
    /// the client's own text.
    pub(crate) fn invalid(param: &str, complaint: impl Display) -> Self {
        let error = Self::new(StatusCode::BAD_REQUEST, format!("`{param}` {complaint}"));
        Self { param: Some(param.into()), ..error }.because(format!("`{param}` is invalid"))
    }

    /// A 400 about an unknown parameter, which may be a typo for the one that is `meant`.
    pub(crate) fn unknown(param: &str, meant: Option<&str>) -> Self {
        let hint = meant.map(|meant| format!("; is `{meant}` meant?")).unwrap_or_default();
        Self::invalid(param, format!("is not a supported parameter{hint}"))
            .because("a parameter is not supported")
    }

    /// A 429.
    pub(crate) fn busy(reason: &'static str) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format!("{reason}; try again shortly"))
            .with_code("rate_limit_exceeded")
            .because(reason)
    }

    /// An error whose message holds nothing that the client wrote, and so is also logged.
    pub(crate) fn fixed(status: StatusCode, message: &'static str) -> Self {
        Self::new(status, message).because(message)
    }

    pub(crate) fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// Sets the cause for the log. It must hold nothing that the client wrote.
    pub(crate) fn because(self, cause: impl Into<Box<str>>) -> Self {
        Self { cause: Some(cause.into()), ..self }
    }

    pub(crate) fn cause(&self) -> String {
        let of_status = || self.status.canonical_reason().unwrap_or("error").to_lowercase();
        self.cause.as_deref().map_or_else(of_status, String::from)
    }

    pub(crate) fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }

    pub(crate) fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::REQUEST_TIMEOUT => "timeout_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": self.message}})
    }

    pub(crate) fn ollama_body(&self) -> Value {
        json!({"error": self.message})
    }
}

impl Display for ApiError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

impl From<mlxcel::Error> for ApiError {
    fn from(error: mlxcel::Error) -> Self {
        let kind = error.kind();
        let (status, cause) = match kind {
            ErrorKind::ContextExceeded => (StatusCode::BAD_REQUEST, "the prompt is too long"),
            ErrorKind::InvalidInput => (StatusCode::BAD_REQUEST, "the input is invalid"),
            ErrorKind::Template => (StatusCode::BAD_REQUEST, "the chat template failed"),
            ErrorKind::Unsupported => (StatusCode::BAD_REQUEST, "the model does not support it"),
            ErrorKind::OutOfMemory => (StatusCode::BAD_REQUEST, "it does not fit in memory"),
            ErrorKind::Host => (StatusCode::SERVICE_UNAVAILABLE, "another host failed"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "the engine failed"),
        };
        let code = (kind == ErrorKind::ContextExceeded).then_some("context_length_exceeded");
        Self { code, ..Self::new(status, error).because(cause) }
    }
}

/// A task or a blocking thread has panicked.
impl From<JoinError> for ApiError {
    fn from(error: JoinError) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

/// The response carries the error as an extension, for the log and for the other APIs' shapes of errors.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry =
            (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
        (self.status, retry, Extension(self.clone()), Json(self.body())).into_response()
    }
}
