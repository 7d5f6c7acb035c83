//! One decode step, for one sequence or for many in a single forward pass.

use mlx_rs::{Array, transforms};

use super::choice::Pending;
use super::logits_at_position;
use super::task::Task;
use crate::model::{last_logits, wanted_hidden_states};
use crate::ops::join;
use crate::{Cache, LanguageModel, Result, SequenceId};

/// Starts the device on each task's next token, and only then waits for the queued one.
///
/// An error is the forward pass's, and leaves every queued token in place. A failure of one task
/// alone becomes its outcome.
pub(super) fn step(
    model: &dyn LanguageModel,
    cache: &mut Cache,
    tasks: &mut [&mut Task],
) -> Result<()> {
    let layout = model.layout();
    let inputs: Vec<(SequenceId, Array)> = (tasks.iter().filter(|task| task.runs_ahead(layout)))
        .filter_map(|task| Some((task.id, task.queued.as_ref()?.ids.clone())))
        .collect();
    let mut rows = forward(model, cache, &inputs)?.into_iter();

    let mut turns = Vec::with_capacity(tasks.len());
    for task in tasks.iter_mut() {
        let mut logits = task.runs_ahead(layout).then(|| rows.next()).flatten();
        let current = task.queued.take();
        // A constraint must see the current token first. The forward pass runs meanwhile.
        if let Some(logits) = logits.take_if(|_| task.constraint.is_none()) {
            attempt(task, |task| task.queue(&logits));
        }
        turns.push((current, logits));
    }
    let chosen = tasks.iter().flat_map(|task| &task.queued).flat_map(Pending::arrays);
    let undecided = turns.iter().flat_map(|(_, logits)| logits);
    let states = inputs.iter().flat_map(|(id, _)| cache.arrays(*id));
    if let Err(error) = transforms::async_eval(chosen.chain(undecided).chain(states)) {
        let error = crate::Error::from(error);
        tasks.iter_mut().for_each(|task| task.outcome = Some(Err(error.clone())));
    }

    for (task, (current, undecided)) in tasks.iter_mut().zip(turns) {
        attempt(task, |task| {
            current.map_or(Ok(()), |current| task.accept(current.read()?))?;
            task.record(cache);
            task.check_rope(cache, layout);
            if let Some(logits) = undecided.filter(|_| task.outcome.is_none()) {
                task.queue(&logits)?;
                transforms::async_eval(task.queued.iter().flat_map(Pending::arrays))?;
            }
            Ok(())
        });
    }
    Ok(())
}

fn attempt(task: &mut Task, work: impl FnOnce(&mut Task) -> Result<()>) {
    if task.outcome.is_none()
        && let Err(error) = work(task)
    {
        task.outcome = Some(Err(error));
    }
}

/// The `[1, 1, V]` logits after each sequence's one token.
fn forward(
    model: &dyn LanguageModel,
    cache: &mut Cache,
    inputs: &[(SequenceId, Array)],
) -> Result<Vec<Array>> {
    match inputs {
        [] => Ok(Vec::new()),
        [(id, token)] => Ok(vec![last_logits(model, token, None, cache, *id)?]),
        _ => {
            let (ids, tokens): (Vec<_>, Vec<_>) = inputs.iter().cloned().unzip();
            let tokens = join(&tokens, 1)?;
            let embeddings = model.embed(&tokens)?;
            let inputs = ids
                .iter()
                .map(|&id| (id, crate::cache::Input { length: 1, wanted: 0..1 }))
                .collect();
            let hidden =
                wanted_hidden_states(model, &embeddings, &mut cache.packed_step(inputs, &tokens)?)?;
            let logits = model.head(&hidden)?;
            (0..ids.len()).map(|row| logits_at_position(&logits, row)).collect()
        }
    }
}
