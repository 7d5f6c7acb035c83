//! A form with a file, which goes to the disk as it arrives.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use futures_util::stream;
use multer::Multipart;

use super::body::Incoming;
use super::fields::bad_body;
use super::{Query, Receipt};
use crate::error::{ApiError, Result};
use crate::state::Server;

const FILE_FIELD: &str = "file";
/// The most bytes of a form that may be in memory: all but the file, and what is not yet parsed.
const HELD_BYTES: usize = 8 << 20;
const MAX_FIELDS: usize = 1024;

/// An extractor for a `multipart/form-data` body with one `file`.
pub(crate) struct Upload {
    /// It has no name on the disk, so it vanishes however the server ends.
    pub file: File,
    /// What the client calls the file.
    pub name: String,
    /// The other fields.
    pub fields: Query,
    pub receipt: Receipt,
}

impl FromRequest<Arc<Server>> for Upload {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let log_line = request.extensions().get().cloned();
        let kind = request.headers().get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        let boundary = multer::parse_boundary(kind.unwrap_or_default());
        let limit = server.config.max_upload_bytes;
        let mut incoming = Incoming::new(request.into_body(), server, limit, &server.upload_bytes)?;
        let form = match boundary {
            Ok(boundary) => read_form(&mut incoming, boundary).await,
            Err(_) => Err(bad_body("must be multipart/form-data, with the recording as `file`")),
        };
        let (file, name, fields) = form.map_err(|error| incoming.refuse(error))?;
        Ok(Self { file, name, fields, receipt: Receipt { body_share: incoming.share, log_line } })
    }
}

async fn read_form(incoming: &mut Incoming<'_>, boundary: String) -> Result<(File, String, Query)> {
    let written = &AtomicUsize::new(0);
    let too_much = || bad_body("has too much beside its file").because("the form is too large");
    let pieces = stream::try_unfold(incoming, |incoming| async move {
        if incoming.received - written.load(Relaxed) > HELD_BYTES {
            return Err(too_much());
        }
        // The parser takes every piece that is ready before it hands any on.
        tokio::task::yield_now().await;
        Ok(incoming.next().await?.map(|piece| (piece, incoming)))
    });
    let mut form = Multipart::new(pieces, boundary);
    let (mut upload, mut fields) = (None, Vec::new());
    while let Some(mut field) = form.next_field().await.map_err(bad_form)? {
        let name = field.name().unwrap_or_default().to_owned();
        if fields.len() == MAX_FIELDS {
            return Err(too_much());
        } else if name != FILE_FIELD {
            fields.push((name, field.text().await.map_err(bad_form)?));
            continue;
        } else if upload.is_some() {
            return Err(ApiError::invalid(
                FILE_FIELD,
                "is given twice; send one recording in a request",
            ));
        }
        let name = field.file_name().filter(|name| !name.is_empty()).unwrap_or("the file");
        let (mut file, name) = (tempfile::tempfile().map_err(unwritten)?, format!("{name:.200}"));
        while let Some(piece) = field.chunk().await.map_err(bad_form)? {
            file.write_all(&piece).map_err(unwritten)?;
            written.fetch_add(piece.len(), Relaxed);
        }
        upload = Some((file, name));
    }
    let (file, name) = upload.ok_or_else(|| ApiError::invalid(FILE_FIELD, "is missing"))?;
    Ok((file, name, fields.into()))
}

fn bad_form(error: multer::Error) -> ApiError {
    if let multer::Error::StreamReadFailed(cause) = &error
        && let Some(refusal) = cause.downcast_ref::<ApiError>()
    {
        return refusal.clone();
    }
    bad_body(format_args!("is not a whole form: {error}")).because("the form is damaged")
}

fn unwritten(error: std::io::Error) -> ApiError {
    let message = format!("the upload cannot be kept in a temporary file: {error}");
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, &message).because(message)
}
