//! Whose a file is, by the start of its name, so that a model's or an adapter's can all be removed.

use crate::Digest;

/// For the model, and as many for the adapter. A collision would only remove another's cache.
const TAG_BYTES: usize = 4;

/// The first bytes of some roots.
pub(super) struct Owner(Vec<u8>);

impl Owner {
    /// With any adapter, or none.
    pub fn model(key: &Digest) -> Self {
        Self(blake3::hash(key).as_bytes()[..TAG_BYTES].to_vec())
    }

    pub fn policy(key: &Digest, adapter: Option<Digest>) -> Self {
        let tag = blake3::keyed_hash(key, adapter.as_slice().as_flattened());
        Self([&Self::model(key).0, &tag.as_bytes()[..TAG_BYTES]].concat())
    }

    pub fn of(root: &Digest) -> Self {
        Self(root[..2 * TAG_BYTES].to_vec())
    }

    pub fn owns(&self, root: &Digest) -> bool {
        root.starts_with(&self.0)
    }

    pub fn mark(&self, root: &mut Digest) {
        root[..self.0.len()].copy_from_slice(&self.0);
    }

    pub fn name_start(&self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
