//! One stay of a model in memory: the wait for room, the load, the idle time and the drop.
//!
//! Each stay is a task of its own, so a client that hangs up leaves nothing half done.

use std::sync::Arc;
use std::time::Duration;

use mlxcel::serving::LoadedModel;
use mlxcel::{Error, ErrorKind, GenerateOptions, Prompt};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use super::catalog::Entry;
use super::pool::{Phase, Pool, PoolState, Resident, Role};

pub(super) async fn run(
    pool: Arc<Pool>,
    id: u64,
    entry: Entry,
    is_logged: bool,
    load: impl FnOnce() -> mlxcel::Result<LoadedModel> + Send + 'static,
) {
    let room = tokio::select! {
        biased;
        // Every client that waited for the model has hung up.
        () = pool.when(|state| (!state.slots.contains_key(&id)).then_some(())) => return,
        room = async { pool.make_room(pool.eviction_lock.lock().await, id, 0).await } => room,
    };
    let started = Instant::now();
    let name = entry.name.clone();
    let outcome = spawn_blocking(move || {
        room?;
        make_resident(entry, load()?)
    });
    let outcome = outcome.await;
    match outcome.unwrap_or_else(|panic| Err(Error::new(ErrorKind::Backend, panic.to_string()))) {
        Ok(resident) => {
            if is_logged {
                tracing::info!("loaded {name} in {:.1} s", started.elapsed().as_secs_f64());
            }
            // The slot gets a clone. This task keeps the last handle, to drop it off the async threads.
            pool.state.send_modify(|state| {
                state.slots[&id].phase = Phase::Ready(resident.clone());
                state.slots[&id].last_used = Instant::now();
                state.loads += 1;
            });
            let reason = await_end(&pool, id).await;
            let is_retired = pool.state.borrow().slots[&id].role == Role::Retired;
            _ = spawn_blocking(move || unload(resident, is_retired)).await;
            if is_retired {
                tracing::info!("dropped the weights of {name} that no longer serve");
            } else {
                tracing::info!("dropped {name} {reason}");
            }
        }
        Err(error) => {
            if is_logged {
                tracing::warn!("cannot load {name}: {error}");
            }
            // A slot that found no room was still queued, so its last user may have removed it.
            pool.attempt(|state| {
                state.slots.get_mut(&id).map(|slot| slot.phase = Phase::Failed(error))
            });
            let is_unused =
                |state: &PoolState| state.slots.get(&id).is_none_or(|slot| slot.users == 0);
            pool.when(|state| is_unused(state).then_some(())).await;
        }
    }
    pool.state.send_modify(|state| drop(state.slots.shift_remove(&id)));
}

fn make_resident(entry: Entry, model: LoadedModel) -> mlxcel::Result<Arc<Resident>> {
    let Entry { name, settings, .. } = entry;
    let mut defaults = GenerateOptions::default();
    if let LoadedModel::Language(model) = &model {
        defaults = (settings.defaults)(model);
        // An empty request finds flags that the model would refuse with every request.
        let mut probe = defaults.clone();
        probe.max_tokens = Some(0);
        model.generate(Prompt::Tokens(vec![0]), &probe)?.finish()?;
    }
    Ok(Arc::new(Resident { name, model, defaults, settings }))
}

fn unload(resident: Arc<Resident>, is_retired: bool) {
    let model = resident.model.clone();
    drop(resident);
    if is_retired && let LoadedModel::Language(model) = &model {
        // This fails if the engine has stopped, which is harmless: no other weights match its prefixes.
        _ = model.reset_prefix_cache();
    }
    model.unload();
}

/// Waits until the slot is unloading, and says why it is.
async fn await_end(pool: &Pool, id: u64) -> &'static str {
    let mut changes = pool.state.subscribe();
    let idle_until = |state: &PoolState| {
        let slot = &state.slots[&id];
        let timeout =
            if slot.role == Role::Retired { Some(Duration::ZERO) } else { slot.idle_timeout };
        let can_go = slot.users == 0 && !state.is_pinned(id);
        slot.last_used.checked_add(timeout.filter(|_| can_go)?)
    };
    loop {
        let has_expired = pool.attempt(|state| {
            (idle_until(state)? <= Instant::now()).then(|| {
                state.slots[&id].phase = Phase::Unloading;
                state.slots[&id].idle_timeout
            })
        });
        match has_expired {
            Some(Some(Duration::ZERO)) => return "as a request asked",
            Some(_) => return "after its idle time",
            None => {}
        }
        let deadline = {
            let state = changes.borrow_and_update();
            if matches!(state.slots[&id].phase, Phase::Unloading) {
                return "to make room";
            }
            idle_until(&state)
        };
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
        }
    }
}
