//! Names that are derived from content.

/// A BLAKE3 hash that names an image, an adapter or a file by its content, the same in every process.
pub type Digest = [u8; 32];
