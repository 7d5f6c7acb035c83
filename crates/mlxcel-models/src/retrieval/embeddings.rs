//! From a pass's token ids to the input of an encoder.

use mlx_rs::Array;
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::layers::{Embedding, NO_LORA, Norm};
use mlxcel_core::{Error, Result};

use super::Text;

/// The norm of the sum of the word, position and token type embeddings, as far as a family has those.
pub(super) struct Embeddings {
    pub words: Embedding,
    pub positions: Option<Array>,
    pub segments: Option<Array>,
    pub norm: Option<Norm>,
    /// RoBERTa's padding id. Positions start just after it, and a padding token takes none.
    pub padding: Option<u32>,
}

impl Embeddings {
    pub fn of_words(words: Embedding) -> Self {
        Self { words, positions: None, segments: None, norm: None, padding: None }
    }

    /// `[1, T, D]`, with the texts end to end.
    pub fn forward(&self, texts: &[Text]) -> Result<Array> {
        let ids = Vec::from_iter(texts.iter().flat_map(|text| &text.ids).copied());
        let mut sum = self.words.forward(&token_row(&ids), NO_LORA)?;
        if let Some(table) = &self.segments {
            let mut segments = Vec::new();
            for text in texts {
                let end = segments.len() + text.ids.len();
                segments.extend(&text.type_ids);
                segments.resize(end, 0);
            }
            if segments.iter().any(|&segment| segment >= table.dim(0) as u32) {
                return Err(Error::model("the tokenizer marks a segment beyond `type_vocab_size`"));
            }
            sum = sum.add(table.take_axis(token_row(&segments), 0)?)?;
        }
        if let Some(table) = &self.positions {
            sum = sum.add(table.take_axis(token_row(&self.positions_of(texts)), 0)?)?;
        }
        self.norm.as_ref().map_or(Ok(sum.clone()), |norm| norm.forward(&sum))
    }

    fn positions_of(&self, texts: &[Text]) -> Vec<u32> {
        let mut positions = Vec::new();
        for text in texts {
            let mut next = self.padding.map_or(0, |padding| padding + 1);
            for &id in &text.ids {
                let is_padding = Some(id) == self.padding;
                positions.push(if is_padding { id } else { next });
                next += u32::from(!is_padding);
            }
        }
        positions
    }
}
