//! What a retrieval model reads.

/// The tokens of one text, or of a query and a document together. There is at least one.
#[derive(Clone, Debug, Default)]
pub struct Text {
    pub ids: Vec<u32>,
    /// The segment of each token. If this is empty, all are in the first.
    pub type_ids: Vec<u32>,
    /// The tokens at its start that belong to a prompt.
    pub prompt_tokens: usize,
}
