//! A checkpoint's tokenizer, joined to what the families of models know of it.

use std::num::NonZeroUsize;
use std::path::Path;

use mlxcel_core::Result;
use mlxcel_media::{MediaKind, Processor};
use mlxcel_models::retrieval::Recipe;
use mlxcel_text::Tokenizer;
use mlxcel_text::tokenizer::PassageTokenizer;

/// The tokenizer of the language model in `folder`, with its processor of media. `towerless`
/// gives the kinds of media whose tower the weights lack.
pub(crate) fn read_tokenizer(
    folder: &Path,
    max_image_tiles: Option<NonZeroUsize>,
    towerless: impl FnOnce(&Processor) -> Vec<MediaKind>,
) -> Result<Tokenizer> {
    Tokenizer::read(folder, max_image_tiles, |config, vocabulary| {
        let processor = mlxcel_vision::processor(folder, config, &|id| vocabulary.token_name(id))?;
        // The tokenizer must know, so that what an earlier turn holds becomes a note.
        Ok(Processor { towerless: towerless(&processor), ..processor })
    })
}

/// The tokenizer of an embedding or reranking model.
pub(crate) fn read_passage_tokenizer(recipe: &Recipe) -> Result<PassageTokenizer> {
    let Recipe { folder, config, lowercases, max_tokens, .. } = recipe;
    let tokenizer = PassageTokenizer::read(folder, config, *lowercases, *max_tokens)?;
    if recipe.judges() { tokenizer.for_judge(folder) } else { Ok(tokenizer) }
}
