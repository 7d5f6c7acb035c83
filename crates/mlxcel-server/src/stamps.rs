//! The times and ids in replies.

use std::time::UNIX_EPOCH;

pub(crate) fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Letters and digits. Mistral's templates insist on nine of them in a call's id.
pub(crate) fn random_id(length: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(length).collect()
}
