//! Builds the graph of a forward pass.

use mlx_rs::Array;

use super::guarded;
use crate::backend::ops::token_row;
use crate::cache::Input;
use crate::model::{last_logits, wanted_hidden_states};
use crate::{Cache, Error, LanguageModel, Layout, Result, SequenceId};

/// The logits of the wanted rows, `[R, V]`. Those of one row go through an entry point.
pub(super) fn logits(
    model: &dyn LanguageModel,
    cache: &mut Cache,
    inputs: Vec<(SequenceId, Input)>,
    ids: &Array,
) -> Result<Array> {
    if let [(id, Input { wanted, .. })] = &inputs[..]
        && wanted.len() == 1
    {
        return Ok(last_logits(model, ids, None, cache, *id)?.squeeze_axes(&[0])?);
    }
    head(model, &hidden_states(model, cache, inputs, ids, None)?)
}

/// The hidden states of the wanted rows, `[1, R, D]`.
pub(super) fn hidden_states(
    model: &dyn LanguageModel,
    cache: &mut Cache,
    inputs: Vec<(SequenceId, Input)>,
    ids: &Array,
    embeddings: Option<Array>,
) -> Result<Array> {
    let embeddings = embeddings.map_or_else(|| model.embed(ids), Ok)?;
    wanted_hidden_states(model, &embeddings, &mut cache.packed_step(inputs, Some(ids))?)
}

/// `[1, R, D]` to `[R, V]`.
pub(super) fn head(model: &dyn LanguageModel, hidden: &Array) -> Result<Array> {
    let logits = model.head(hidden)?;
    let expected = [1, hidden.dim(1), model.layout().vocab_size() as i32];
    if logits.shape() != expected {
        let shape = logits.shape();
        return Err(Error::model(format!(
            "the model returned logits of shape {shape:?}, not {expected:?}"
        )));
    }
    Ok(logits.squeeze_axes(&[0])?)
}

/// The model's layout. If that does not say what its cache takes, as an embedder's own family's does
/// not, the graph of one token is built, and never run, to see what it leaves.
pub(crate) fn measured_layout(model: &dyn LanguageModel, uses_slabs: bool) -> Layout {
    let layout = model.layout().clone();
    if layout.knows_its_states() {
        return layout;
    }
    let id = SequenceId::default();
    let mut cache = Cache::new();
    let inputs = vec![(id, Input::last_of(1))];
    match guarded(|| hidden_states(model, &mut cache, inputs, &token_row(&[0]), None)) {
        Ok(_) => layout.with_states(cache.sequence(id).state_sizes(uses_slabs)),
        // The first request meets the same failure, and reports it.
        Err(_) => layout,
    }
}
