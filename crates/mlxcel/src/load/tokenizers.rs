//! A checkpoint's tokenizer, joined to what the families of models know of it.

use std::num::NonZeroUsize;
use std::path::Path;

use mlxcel_core::{Error, Result};
use mlxcel_models::retrieval::Recipe;
use mlxcel_text::Tokenizer;
use mlxcel_text::tokenizer::PassageTokenizer;

/// The tokenizer of the language model in `folder`, with its processor of media. `lacks_audio_tower` is
/// asked only if the config provides for audio.
pub(crate) fn read_tokenizer(
    folder: &Path,
    max_image_tiles: Option<NonZeroUsize>,
    lacks_audio_tower: impl FnOnce() -> bool,
) -> Result<Tokenizer> {
    Tokenizer::read(folder, max_image_tiles, |config, vocabulary| {
        let mut processor =
            mlxcel_vision::processor(folder, config, &|id| vocabulary.token_name(id))?;
        // The tokenizer must know, so that a recording in an earlier turn becomes a note.
        if processor.audio.is_some() && lacks_audio_tower() {
            processor.audio = Some(Err(Error::input(
                "the prompt has a recording, but this checkpoint was saved without its audio tower",
            )));
        }
        Ok(processor)
    })
}

/// The tokenizer of an embedding or reranking model.
pub(crate) fn read_passage_tokenizer(recipe: &Recipe) -> Result<PassageTokenizer> {
    let Recipe { folder, config, lowercases, max_tokens, .. } = recipe;
    let tokenizer = PassageTokenizer::read(folder, config, *lowercases, *max_tokens)?;
    if recipe.judges() { tokenizer.for_judge(folder) } else { Ok(tokenizer) }
}
