//! Errors, in the shapes that OpenAI's and Anthropic's clients expect.

use std::fmt::Display;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use mlxcel::ErrorKind;
use serde_json::{Value, json};

pub(crate) type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone)]
pub(crate) struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), param: None, code: None }
    }

    /// A 400 about one parameter, whose name opens the message.
    pub fn invalid(param: &str, complaint: impl Display) -> Self {
        Self {
            param: Some(param.into()),
            ..Self::new(StatusCode::BAD_REQUEST, format!("`{param}` {complaint}"))
        }
    }

    /// A 429.
    pub fn busy(reason: &str) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format!("{reason}; try again shortly"))
            .with_code("rate_limit_exceeded")
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }

    pub fn anthropic_body(&self) -> Value {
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
}

impl From<mlxcel::Error> for ApiError {
    fn from(error: mlxcel::Error) -> Self {
        match error.kind() {
            ErrorKind::ContextExceeded => {
                Self::new(StatusCode::BAD_REQUEST, error).with_code("context_length_exceeded")
            }
            ErrorKind::InvalidInput
            | ErrorKind::Template
            | ErrorKind::Unsupported
            | ErrorKind::OutOfMemory => Self::new(StatusCode::BAD_REQUEST, error),
            ErrorKind::Host => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

/// The error goes along, for a route that has another shape for it.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry =
            (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
        (self.status, retry, Extension(self.clone()), Json(self.body())).into_response()
    }
}
