//! The prompts of a request that waits for its turn to be prepared.

use std::sync::Arc;

use mlxcel::{Error, Prompt};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, Result};
use crate::state::{Server, UNPREPARED_BYTES};

/// A request up to this size takes none of the shared memory, and waits in a queue of its own, so that
/// large ones cannot lock it out.
const SMALL_BYTES: usize = 128 << 10;

pub(super) struct QueuedPrompts {
    /// Each prompt with its tools as JSON text, which takes a tenth of the memory of a tree.
    prompts: Vec<(Prompt, Option<String>)>,
    _share: OwnedSemaphorePermit,
}

impl QueuedPrompts {
    /// Reserves memory for `prompts`, and returns the semaphore on which they wait for their turn.
    /// Parsed JSON takes many times its size, so it needs more than the body's bytes, which are
    /// `counted` already.
    pub fn admit(
        server: &Server,
        prompts: Vec<Prompt>,
        other_bytes: usize,
        counted: usize,
    ) -> Result<(Self, &Arc<Semaphore>)> {
        let preparers = match other_bytes + prompts.iter().map(Prompt::bytes).sum::<usize>() {
            _ if prompts.iter().any(Prompt::has_media) => &server.media_preparers,
            0..=SMALL_BYTES => &server.text_preparers,
            _ => &server.large_preparers,
        };
        let prompts = Vec::from_iter(prompts.into_iter().map(pack));
        let size = |(prompt, tools): &(Prompt, Option<String>)| {
            prompt.bytes() + tools.as_ref().map_or(0, String::capacity)
        };
        let bytes = other_bytes + prompts.iter().map(size).sum::<usize>();
        let permits = share_of(bytes.saturating_sub(counted), UNPREPARED_BYTES);
        let share = server.unprepared_bytes.clone().try_acquire_many_owned(permits as u32);
        let share = share.map_err(|_| ApiError::busy("too many large requests are waiting"))?;
        Ok((Self { prompts, _share: share }, preparers))
    }

    pub fn into_prompts(self) -> impl Iterator<Item = mlxcel::Result<Prompt>> {
        self.prompts.into_iter().map(|(mut prompt, tools)| {
            if let (Prompt::Chat(chat), Some(tools)) = (&mut prompt, tools) {
                let unreadable = |error| Error::input(format!("the tools cannot be read: {error}"));
                chat.tools = serde_json::from_str(&tools).map_err(unreadable)?;
            }
            Ok(prompt)
        })
    }
}

/// The permits that a request of `bytes` takes from a semaphore that has `room` in all.
pub(super) fn share_of(bytes: usize, room: usize) -> usize {
    if bytes <= SMALL_BYTES { 0 } else { bytes.min(room) }
}

fn pack(mut prompt: Prompt) -> (Prompt, Option<String>) {
    let tools = match &mut prompt {
        Prompt::Chat(chat) => chat.tools.take(),
        _ => None,
    };
    (prompt, tools.map(|tools| Value::from(tools).to_string()))
}
