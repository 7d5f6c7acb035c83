//! The prompt in which Qwen3-Reranker is asked whether a document answers a query.
//!
//! Each part ends where the tokenizer would cut the whole prompt into words, so the parts can be tokenized
//! apart and still give the whole prompt's tokens.

use std::path::Path;

use mlxcel_base::{Config, Error, ErrorKind, Result};
use serde_json::Map;

use crate::template::Templates;

const TASK: &str = "Judge whether the Document meets the requirements based on the Query and the Instruct \
                    provided. Note that the answer can only be \"yes\" or \"no\".";
const USUAL_INSTRUCTION: &str =
    "Given a web search query, retrieve relevant passages that answer the query";
const CLOSING: &str = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

/// The tokens of the prompt's fixed parts.
pub(super) struct JudgePrompt {
    /// Up to the instruction.
    pub opening: Vec<u32>,
    /// What ends a query that was cut. A whole query is tokenized with its line's end.
    pub line_end: Vec<u32>,
    /// Between the query's line and the document.
    pub middle: Vec<u32>,
    pub closing: Vec<u32>,
    /// The tokens of "yes" and "no".
    pub answers: Option<[u32; 2]>,
}

impl JudgePrompt {
    /// Refuses a model whose chat template puts a query and a document into another prompt.
    pub fn new(
        folder: &Path,
        tokenizer_config: &Config,
        tokenizer: &tokenizers::Tokenizer,
    ) -> Result<Self> {
        let template =
            Templates::read(folder, tokenizer_config, Map::new())?.default.unwrap_or_default();
        let takes_pairs = ["\"document\"", "'document'"].iter().any(|role| template.contains(role));
        let parts =
            [&TASK[..TASK.find(" Note").unwrap_or(0)], "<Instruct>: ", "<Query>: ", "<Document>: "];
        if takes_pairs && !parts.iter().all(|part| template.contains(part)) {
            let message = format!(
                "the chat template in {} has another prompt than Qwen3-Reranker's, which is the only one supported",
                folder.display()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let ids = |text: &str| -> Result<Vec<u32>> {
            Ok(tokenizer.encode_fast(text, false).map_err(Error::model)?.get_ids().into())
        };
        Ok(Self {
            opening: ids(&format!("<|im_start|>system\n{TASK}<|im_end|>\n<|im_start|>user\n"))?,
            line_end: ids("\n")?,
            middle: ids("<Document>:")?,
            closing: ids(CLOSING)?,
            answers: tokenizer.token_to_id("yes").zip(tokenizer.token_to_id("no")).map(Into::into),
        })
    }

    /// What comes between the opening and the query.
    pub fn before_query(instruction: &str) -> String {
        let instruction = if instruction.is_empty() { USUAL_INSTRUCTION } else { instruction };
        format!("<Instruct>: {instruction}\n<Query>: ")
    }

    /// The number of tokens in the fixed parts.
    pub fn token_count(&self) -> usize {
        self.opening.len() + self.line_end.len() + self.middle.len() + self.closing.len()
    }
}
