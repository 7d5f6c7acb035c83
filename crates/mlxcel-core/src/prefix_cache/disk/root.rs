//! The digest that the names of a sequence's files are made from.

use super::entry::to_json;
use super::file::VERSION;
use super::owner::Owner;
use crate::Digest;
use crate::cache::Content;

/// All that a sequence's state depends on but its tokens and images. `key` names the model.
pub(crate) fn root(key: &Digest, content: &Content, long_rope: bool) -> Digest {
    let Content { adapter, salt, .. } = *content;
    let mut root = blake3::keyed_hash(key, &to_json(&(VERSION, adapter, salt, long_rope))).into();
    Owner::policy(key, adapter).mark(&mut root);
    root
}
