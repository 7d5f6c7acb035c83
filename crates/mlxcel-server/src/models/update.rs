//! New weights for a model. They load beside the old ones, which go when their last request ends.

use std::sync::Arc;

use axum::http::StatusCode;
use mlxcel::{ErrorKind, GenerateOptions, Model, Prompt};

use super::catalog::Entry;
use super::folder::CheckedFolder;
use super::lease::{Lease, Ticket};
use super::pool::{Pool, PoolState, Role};
use crate::error::{ApiError, Result};

/// `original` is the model as the server was given it, and `served` what now answers to its name.
pub(super) async fn replace_weights(
    pool: &Arc<Pool>,
    original: Entry,
    served: Lease,
    folder: Arc<CheckedFolder>,
) -> Result<()> {
    let Entry { name, model: original, settings } = original;
    let model = served.model().clone();
    let measure =
        move |folder: &CheckedFolder| original.with_weights(folder.path(), model.tokenizer());
    let updated = read(&folder, measure).await?;
    let entry = Entry { name, model: updated.clone(), settings };

    let model = served.model().clone();
    let load = move || updated.load_to_replace(&model).and_then(try_out);
    let ticket = Ticket::for_update(pool, entry, load);
    let new = ticket.slot();
    let loaded = ticket.into_lease::<Model>().await;
    let outcome = read(&folder, |_| loaded).await;

    let old = served.slot();
    pool.state.send_modify(|state| {
        if outcome.is_ok() {
            state.slots[&new].role = Role::Updated;
            state.slots[&old].role = Role::Retired;
        } else if let Some(slot) = state.slots.get_mut(&new) {
            slot.role = Role::Retired;
        }
    });
    outcome?;
    drop(served);
    // Reply once the old weights are unloaded, unless requests are still running on them.
    let is_settled =
        |state: &mut PoolState| state.slots.get(&old).is_none_or(|slot| slot.users > 0);
    pool.when(|state| is_settled(state).then_some(())).await;
    Ok(())
}

/// Generates one token, because the weights of a diverged training run load well but give NaN.
fn try_out(model: Model) -> mlxcel::Result<Model> {
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(1);
    let answer = model.generate(Prompt::Tokens(vec![0]), &options)?.finish();
    answer.map_err(|error| mlxcel::Error::new(ErrorKind::InvalidModel, error.to_string()))?;
    Ok(model)
}

/// Runs `reader` off the async threads. Its outcome counts only if the folder stayed as it was.
pub(super) async fn read<T: Send + 'static>(
    folder: &Arc<CheckedFolder>,
    reader: impl FnOnce(&CheckedFolder) -> mlxcel::Result<T> + Send + 'static,
) -> Result<T> {
    let folder = folder.clone();
    let task = tokio::task::spawn_blocking(move || {
        let outcome = reader(&folder);
        folder.check_unchanged()?;
        outcome.map_err(refusal)
    });
    task.await?
}

/// Trainers try again after a 404 or a 500, and give up after a 400.
fn refusal(error: mlxcel::Error) -> ApiError {
    let status = match error.kind() {
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Backend | ErrorKind::Io => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::BAD_REQUEST,
    };
    ApiError::new(status, format!("nothing was changed: {error}")).because("the update failed")
}
