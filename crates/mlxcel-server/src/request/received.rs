//! A request that has arrived over HTTP.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use serde_json::value::RawValue;
use tokio::sync::OwnedSemaphorePermit;

use super::body;
use super::fields::{Fields, bad_body};
use crate::error::{ApiError, Result};
use crate::log::LogLine;
use crate::state::Server;

/// An extractor for a request's JSON body. It dereferences to the body's parameters.
pub(crate) struct Received {
    model: Option<String>,
    fields: Fields,
    receipt: Receipt,
}

/// What a request holds on to once its parameters are read.
pub(crate) struct Receipt {
    pub body_share: OwnedSemaphorePermit,
    pub log_line: Option<Arc<LogLine>>,
}

impl FromRequest<Arc<Server>> for Received {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let log_line = request.extensions().get().cloned();
        let (body, body_share) = body::receive(request.into_body(), server).await?;
        let text = mlxcel_base::decode_text(&body).ok_or_else(|| {
            bad_body("is not a JSON object: it is not UTF-8").because("the body is not UTF-8")
        })?;
        drop(body);
        let mut fields = Fields::strict(&text)?;
        // A server with one model accepts any `model`, even one that is not a string.
        let name = |json: &str| serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
        let model = fields.take::<Box<RawValue>>("model")?.map(|value| name(value.get()));
        Ok(Self { model, fields, receipt: Receipt { body_share, log_line } })
    }
}

impl Received {
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// Refuses any parameter that is left.
    pub fn finish(self) -> Result<Receipt> {
        self.fields.finish()?;
        Ok(self.receipt)
    }
}

impl Deref for Received {
    type Target = Fields;

    fn deref(&self) -> &Fields {
        &self.fields
    }
}

impl DerefMut for Received {
    fn deref_mut(&mut self) -> &mut Fields {
        &mut self.fields
    }
}
