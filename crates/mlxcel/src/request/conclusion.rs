//! An answer's last event, which is an error if the answer breaks its schema.

use std::sync::Arc;
use std::thread;

use mlxcel_core::{Error, ErrorKind, Result};
use mlxcel_text::grammar::Check;

use super::event::{Completion, Event};
use crate::{FinishReason, ReplyPart};

/// This does not block: a check may take long, so it has a thread of its own.
pub(crate) fn conclude(
    outcome: Result<Completion>,
    check: Option<Arc<Check>>,
    listener: flume::Sender<Result<Event>>,
) {
    let Some((check, json)) =
        check.and_then(|check| Some((check, json_in(outcome.as_ref().ok()?)?)))
    else {
        _ = listener.send(outcome.map(Event::Done));
        return;
    };
    let own_listener = listener.clone();
    let send_checked = move || _ = own_listener.send(check.run(json).and(outcome).map(Event::Done));
    if let Err(error) = thread::Builder::new().name("mlxcel-check".into()).spawn(send_checked) {
        let message = format!("cannot check the answer against its schema: {error}");
        _ = listener.send(Err(Error::new(ErrorKind::Backend, message)));
    }
}

/// `None` if the answer was cancelled, or calls a tool instead.
fn json_in(completion: &Completion) -> Option<String> {
    let text_of = |part: &ReplyPart| match part {
        ReplyPart::Text(text) => Some(text.clone()),
        ReplyPart::Reasoning(_) => Some(String::new()),
        _ => None,
    };
    match &completion.parts[..] {
        _ if completion.finish_reason == FinishReason::Cancelled => None,
        [] => Some(completion.text.clone()),
        parts => parts.iter().map(text_of).collect(),
    }
}
