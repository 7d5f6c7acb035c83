//! The environment variables of `huggingface_hub`, with the meanings that it gives them.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use mlxcel_base::{Error, Result, read_text};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) fn cache_folder() -> PathBuf {
    path("HF_HUB_CACHE")
        .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
        .unwrap_or_else(|| home().join("hub"))
}

pub(crate) fn endpoint() -> String {
    text("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').into()
}

/// The variable that forbids requests, if one does.
pub(crate) fn offline_variable() -> Option<&'static str> {
    let first_set =
        ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| text(name).is_some());
    first_set.filter(|name| is_true(name))
}

pub(crate) fn token() -> Result<Option<String>> {
    if is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
    let (token, origin) = match text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")) {
        Some(token) => (token, "HF_TOKEN".into()),
        None if file.exists() => (read_text(&file)?, file.display().to_string()),
        None => return Ok(None),
    };
    let token = token.trim();
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::input(format!("{origin} holds characters that no token has")));
    }
    Ok((!token.is_empty()).then(|| token.into()))
}

/// How long the Hub may take to describe a file.
pub(crate) fn metadata_timeout() -> Result<Duration> {
    timeout("HF_HUB_ETAG_TIMEOUT")
}

/// How long a download may go without a byte before its connection is replaced.
pub(crate) fn download_timeout() -> Result<Duration> {
    timeout("HF_HUB_DOWNLOAD_TIMEOUT")
}

fn timeout(name: &str) -> Result<Duration> {
    match text(name).map(|seconds| seconds.trim().parse::<u32>()) {
        None | Some(Ok(0)) => Ok(DEFAULT_TIMEOUT),
        Some(Ok(seconds)) => Ok(Duration::from_secs(seconds.into())),
        Some(Err(error)) => {
            Err(Error::input(format!("{name} is not a whole number of seconds: {error}")))
        }
    }
}

fn home() -> PathBuf {
    let user_cache = || env::home_dir().unwrap_or_default().join(".cache");
    path("HF_HOME")
        .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(user_cache).join("huggingface"))
}

fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_true(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

/// The path in the variable `name`. `~` and `$VARIABLE` are expanded here, since `.env` files and
/// launchd do not expand them.
fn path(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(value) = value.to_str() else {
        return Some(value.into());
    };
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let expanded =
        shellexpand::full_with_context_no_errors(value, home, |name| env::var(name).ok());
    Some(expanded.as_ref().into())
}
