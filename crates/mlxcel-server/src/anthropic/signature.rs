//! A thinking block's signature. Nothing is signed, but clients expect one and send it back, so it can
//! carry reasoning that they asked not to be shown.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// Marks a signature as mlxcel's, and gives the version of its format.
const PREFIX: &str = "mlxcel.1.";

pub(super) fn sign(hidden_reasoning: &str) -> String {
    format!("{PREFIX}{}", STANDARD.encode(hidden_reasoning))
}

pub(super) fn reasoning_in(signature: &str) -> Option<String> {
    String::from_utf8(STANDARD.decode(signature.strip_prefix(PREFIX)?).ok()?).ok()
}
