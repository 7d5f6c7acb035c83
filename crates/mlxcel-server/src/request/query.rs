//! The parameters in a request's query string or form. Each is taken once, and whatever is left over is refused.

use axum::extract::{self, FromRequestParts};
use axum::http::StatusCode;
use axum::http::request::Parts;

use crate::error::{ApiError, Result};

pub(crate) struct Query(Vec<(String, String)>);

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let pairs = extract::Query::<Vec<(String, String)>>::try_from_uri(&parts.uri);
        let pairs = pairs.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
        Ok(Self(pairs.0))
    }
}

impl From<Vec<(String, String)>> for Query {
    fn from(pairs: Vec<(String, String)>) -> Self {
        Self(pairs)
    }
}

impl Query {
    pub fn take(&mut self, name: &str) -> Option<String> {
        self.take_all(name).pop()
    }

    /// Takes a list, which clients write as `name=a&name=b` or with `name[]`.
    pub fn take_all(&mut self, name: &str) -> Vec<String> {
        let has_name = |(key, _): &mut (String, String)| key.trim_end_matches("[]") == name;
        self.0.extract_if(.., has_name).map(|(_, value)| value).collect()
    }

    /// Takes a boolean. Python's clients may write `True`.
    pub fn flag(&mut self, name: &str) -> Result<bool> {
        match self.take(name).map(|value| value.to_lowercase()).as_deref() {
            Some("true" | "1") => Ok(true),
            Some("false" | "0") | None => Ok(false),
            Some(_) => Err(ApiError::invalid(name, "must be true or false")),
        }
    }

    pub fn finish(self) -> Result<()> {
        match self.0.first() {
            Some((unknown, _)) => Err(ApiError::unknown(unknown, None)),
            None => Ok(()),
        }
    }
}
