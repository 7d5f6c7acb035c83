//! What every host but the first does: it replays the edits and runs the passes that arrive.

use super::Link;
use super::message::Message;
use super::pass::Pass;
use super::replay::replay;
use crate::cache::MAX_LEN;
use crate::{Cache, LanguageModel, PipelineStage, Result};

/// A slab's length class is a power of two, and can be this much however short the context.
const SHORTEST_CLASS: usize = 1024;

/// Runs `model`, which was loaded for `stage`, until the first host has finished.
pub fn run_stage(
    model: &dyn LanguageModel,
    stage: &PipelineStage,
    context_length: usize,
    link: &dyn Link,
) -> Result<()> {
    let max_tokens = context_length.clamp(SHORTEST_CLASS, MAX_LEN).next_power_of_two();
    let mut cache = Cache::new();
    while let Some(bytes) = link.receive()? {
        let Message { mut edits, pass } = Message::decode(&bytes, max_tokens)?;
        drop(bytes);
        edits.iter().try_for_each(|edit| replay(&mut cache, edit, max_tokens))?;
        if stage.is_last() {
            edits.clear();
        }
        if let Some(pass) = pass {
            if let Some(ids) = &pass.ids {
                model.layout().check_token(ids.max(None)?.try_item_exact::<u32>()?.into())?;
            }
            let rows = pass.rows()?;
            let mut step = pass.enter(stage, &mut cache)?;
            let hidden = model.hidden_states(&rows, &mut step)?;
            let pass = Some(Pass::leaving(stage, &step, &hidden)?);
            link.send(Message { edits, pass }.encode(step.state_arrays())?)?;
        } else if !edits.is_empty() {
            link.send(Message { edits, pass: None }.encode([])?)?;
        }
    }
    Ok(())
}
