//! The one error type of the workspace.

use std::fmt::Display;
use std::io;
use std::path::Path;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a message that names its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A model or a file does not exist.
    NotFound,
    /// A file could not be read or written.
    Io,
    /// A download failed or was not allowed.
    Download,
    /// A model's files are damaged or contradict each other.
    InvalidModel,
    /// A model needs something that is not implemented.
    Unsupported,
    /// A prompt or an option is not valid.
    InvalidInput,
    /// A prompt leaves no room in the model's context.
    ContextExceeded,
    /// A model or a request does not fit within the memory limit.
    OutOfMemory,
    /// A chat template is broken, or refused the conversation.
    Template,
    /// MLX or the engine failed.
    Backend,
    /// Another host of a model that is split over several failed, differs, or is out of reach.
    Host,
}

impl Error {
    /// An error of `kind` that displays as `message`.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// An [`ErrorKind::InvalidInput`] error.
    pub fn input(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// An [`ErrorKind::InvalidModel`] error.
    pub fn model(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidModel, message)
    }

    /// The error for a failure to read `path`: [`ErrorKind::NotFound`] or [`ErrorKind::Io`].
    pub fn reading(path: &Path, error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => {
                Self::new(ErrorKind::NotFound, format!("{} is missing", path.display()))
            }
            _ => Self::new(ErrorKind::Io, format!("cannot read {}: {error}", path.display())),
        }
    }

    /// The error for a failure to write `path`.
    pub fn writing(path: &Path, error: io::Error) -> Self {
        Self::new(ErrorKind::Io, format!("cannot write {}: {error}", path.display()))
    }
}

#[cfg(feature = "mlx")]
mod mlx {
    use mlx_rs::error::{ConversionError, Exception, IoError};

    use super::{Error, ErrorKind};

    fn backend_error(message: &str) -> Error {
        // MLX ends its messages with a source path on the machine that built it.
        let message = message.rsplit_once(" at /").map_or(message, |(text, _)| text);
        Error::new(ErrorKind::Backend, format!("MLX failed: {message}"))
    }

    impl From<Exception> for Error {
        fn from(error: Exception) -> Self {
            backend_error(error.what())
        }
    }

    impl From<ConversionError> for Error {
        fn from(error: ConversionError) -> Self {
            match error {
                ConversionError::Exception(exception) => exception.into(),
                other => backend_error(&other.to_string()),
            }
        }
    }

    impl From<IoError> for Error {
        fn from(error: IoError) -> Self {
            match error {
                IoError::Exception(exception) => exception.into(),
                other => backend_error(&other.to_string()),
            }
        }
    }
}
