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

    #[doc(hidden)]
    pub fn input(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    #[doc(hidden)]
    pub fn model(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidModel, message)
    }

    #[doc(hidden)]
    pub fn reading(path: &Path, error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => {
                Self::new(ErrorKind::NotFound, format!("{} is missing", path.display()))
            }
            _ => Self::new(ErrorKind::Io, format!("cannot read {}: {error}", path.display())),
        }
    }

    #[doc(hidden)]
    pub fn writing(path: &Path, error: io::Error) -> Self {
        Self::new(ErrorKind::Io, format!("cannot write {}: {error}", path.display()))
    }

    fn mlx(message: &str) -> Self {
        // MLX ends its messages with a source path on the machine that built it.
        let message = message.rsplit_once(" at /").map_or(message, |(text, _)| text);
        Self::new(ErrorKind::Backend, format!("MLX failed: {message}"))
    }
}

impl From<mlx_rs::error::Exception> for Error {
    fn from(error: mlx_rs::error::Exception) -> Self {
        Self::mlx(error.what())
    }
}

impl From<mlx_rs::error::ConversionError> for Error {
    fn from(error: mlx_rs::error::ConversionError) -> Self {
        match error {
            mlx_rs::error::ConversionError::Exception(exception) => exception.into(),
            other => Self::mlx(&other.to_string()),
        }
    }
}

impl From<mlx_rs::error::IoError> for Error {
    fn from(error: mlx_rs::error::IoError) -> Self {
        match error {
            mlx_rs::error::IoError::Exception(exception) => exception.into(),
            other => Self::mlx(&other.to_string()),
        }
    }
}
