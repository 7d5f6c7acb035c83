//! A retrieval model's input.

/// The tokens of one text, or of a query and a document together. It is never empty.
#[derive(Clone, Debug, Default)]
pub struct Text {
    /// The token ids.
    pub ids: Vec<u32>,
    /// The segment of each token. If this is empty, all are in the first.
    pub type_ids: Vec<u32>,
    /// How many of the first tokens belong to the prompt.
    pub prompt_tokens: usize,
}
