//! The parameters in a request's address. Each is taken once, and whatever is left over is refused.

use axum::extract::{self, FromRequestParts};
use axum::http::StatusCode;
use axum::http::request::Parts;
use indexmap::IndexMap;

use crate::error::{ApiError, Result};

pub(super) struct Query(IndexMap<String, String>);

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let pairs = extract::Query::<Vec<(String, String)>>::try_from_uri(&parts.uri);
        let pairs = pairs.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
        Ok(Self(pairs.0.into_iter().collect()))
    }
}

impl Query {
    pub fn take(&mut self, name: &str) -> Option<String> {
        self.0.shift_remove(name)
    }

    /// Python's clients may write `True`.
    pub fn flag(&mut self, name: &str) -> Result<bool> {
        match self.take(name).map(|value| value.to_lowercase()).as_deref() {
            Some("true" | "1") => Ok(true),
            Some("false" | "0") | None => Ok(false),
            Some(_) => Err(ApiError::invalid(name, "must be true or false")),
        }
    }

    pub fn finish(self) -> Result<()> {
        match self.0.keys().next() {
            Some(unknown) => Err(ApiError::unknown(unknown, None)),
            None => Ok(()),
        }
    }
}
