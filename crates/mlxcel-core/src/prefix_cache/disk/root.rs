//! The root that the names of a sequence's files derive from, and the owner that it starts with.

use super::file::{VERSION, to_json};
use crate::Digest;
use crate::cache::Content;

/// The length of the model's tag, and of the adapter's. A collision would only remove another
/// owner's files too.
const TAG_BYTES: usize = 4;

/// A model, or a model with one adapter. Its tag starts the names of all of its files, so that they
/// can be removed together.
pub(super) struct Owner(Vec<u8>);

impl Owner {
    /// The model with any adapter, or none.
    pub fn model(key: &Digest) -> Self {
        Self(blake3::hash(key).as_bytes()[..TAG_BYTES].to_vec())
    }

    /// The model with this adapter, or the base model alone for `None`.
    pub fn with_adapter(key: &Digest, adapter: Option<Digest>) -> Self {
        let tag = blake3::keyed_hash(key, adapter.as_slice().as_flattened());
        Self([&Self::model(key).0, &tag.as_bytes()[..TAG_BYTES]].concat())
    }

    pub fn of(root: &Digest) -> Self {
        Self(root[..2 * TAG_BYTES].to_vec())
    }

    pub fn owns(&self, root: &Digest) -> bool {
        root.starts_with(&self.0)
    }

    fn mark(&self, root: &mut Digest) {
        root[..self.0.len()].copy_from_slice(&self.0);
    }

    /// The tag as it appears in file names.
    pub fn name_start(&self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// A digest of everything that a sequence's state depends on, except its tokens and images. `key`
/// names the model.
pub(crate) fn root(key: &Digest, content: &Content, long_rope: bool) -> Digest {
    let Content { adapter, salt, .. } = *content;
    let mut root = blake3::keyed_hash(key, &to_json(&(VERSION, adapter, salt, long_rope))).into();
    Owner::with_adapter(key, adapter).mark(&mut root);
    root
}
