//! One stay of a model in memory: the wait for room, the load, the idle time and the drop.
//!
//! It is a task of its own, so a client that hangs up leaves nothing half done.

use std::sync::Arc;

use mlxcel::{Error, ErrorKind, Prompt};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use super::catalog::Entry;
use super::pool::{Loaded, Phase, Pool, State};

pub(super) async fn run(pool: Arc<Pool>, id: u64, entry: Entry, is_logged: bool) {
    tokio::select! {
        biased;
        // Everyone who waited for it has hung up.
        () = pool.when(|state| (!state.slots.contains_key(&id)).then_some(())) => return,
        () = async { pool.make_room(pool.turn.lock().await, id, 0).await } => {}
    }
    let name = entry.name.clone();
    let started = Instant::now();
    let own_pool = pool.clone();
    let outcome = spawn_blocking(move || load(&own_pool, &entry)).await;
    match outcome.unwrap_or_else(|panic| Err(Error::new(ErrorKind::Backend, panic.to_string()))) {
        Ok(loaded) => {
            if is_logged {
                tracing::info!("loaded {name} in {:.1} s", started.elapsed().as_secs_f64());
            }
            // The last handle must not be dropped on an async thread, where the slot's is.
            let model = loaded.model.clone();
            pool.state.send_modify(|state| {
                state.slots[&id].phase = Phase::Ready(loaded.into());
                state.slots[&id].last_used = Instant::now();
                state.loads += 1;
            });
            let reason = await_end(&pool, id).await;
            _ = spawn_blocking(move || model.unload()).await;
            tracing::info!("dropped {name} {reason}");
        }
        Err(error) => {
            if is_logged {
                tracing::warn!("cannot load {name}: {error}");
            }
            pool.state.send_modify(|state| state.slots[&id].phase = Phase::Failed(error));
            pool.when(|state| (state.slots[&id].users == 0).then_some(())).await;
        }
    }
    pool.state.send_modify(|state| drop(state.slots.shift_remove(&id)));
}

fn load(pool: &Pool, entry: &Entry) -> mlxcel::Result<Loaded> {
    let model = entry.model.load()?;
    let defaults = (pool.defaults)(&model);
    // Flags that the model would refuse with every request are refused now.
    let mut probe = defaults.clone();
    probe.max_tokens = Some(0);
    model.generate(Prompt::Tokens(vec![0]), &probe)?.finish()?;
    Ok(Loaded { name: entry.name.clone(), model, defaults })
}

/// Waits until the slot is unloading, and says why it is.
async fn await_end(pool: &Pool, id: u64) -> &'static str {
    let mut changes = pool.state.subscribe();
    let idle_until = |state: &State| {
        let slot = &state.slots[&id];
        slot.last_used.checked_add(pool.idle_timeout.filter(|_| slot.users == 0)?)
    };
    loop {
        let has_expired = pool.attempt(|state| {
            (idle_until(state)? <= Instant::now())
                .then(|| state.slots[&id].phase = Phase::Unloading)
        });
        if has_expired.is_some() {
            return "after its idle time";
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
