//! Finds the call that each result answers.

use std::collections::{HashMap, HashSet, VecDeque};

use serde_json::Value;

use crate::chat::message::{Message, Role};

/// A message, with the results of any calls in it.
pub(crate) struct Round {
    pub message: Message,
    pub results: Vec<ToolResult>,
}

pub(crate) struct ToolResult {
    /// The index of the call that this answers, in the round's message. `None` if it answers none
    /// of them.
    pub call: Option<usize>,
    pub message: Message,
}

/// A way in which a result can name its call.
#[derive(Eq, Hash, PartialEq)]
enum Key {
    Id(String),
    Name(String),
    WithoutId,
    Any,
}

/// The calls that have no result yet.
#[derive(Default)]
struct OpenCalls {
    /// For each key, the last round that has such calls, and their indices in that round.
    by_key: HashMap<Key, (usize, VecDeque<usize>)>,
    answered: HashSet<(usize, usize)>,
}

impl OpenCalls {
    fn add(&mut self, round: usize, message: &Message) {
        for (place, call) in message.tool_calls().iter().enumerate() {
            let id = id_in(call.get("id")).map_or(Key::WithoutId, Key::Id);
            let name = call["function"]["name"].as_str().map(|name| Key::Name(name.into()));
            for key in [id, Key::Any].into_iter().chain(name) {
                let (latest, places) = self.by_key.entry(key).or_default();
                if std::mem::replace(latest, round) != round {
                    places.clear();
                }
                places.push_back(place);
            }
        }
    }

    /// The round and the index of the call that `result` answers. Only an id can name a call from
    /// before `last_round`.
    fn answer(&mut self, result: &Message, last_round: usize) -> Option<(usize, usize)> {
        let name = result.fields.get("name").and_then(Value::as_str);
        let keys = match id_in(result.fields.get("tool_call_id")) {
            Some(id) => [Key::Id(id), Key::WithoutId],
            None => [name.map_or(Key::Any, |name| Key::Name(name.into())), Key::Any],
        };
        keys.iter().find_map(|key| {
            let (round, places) = self.by_key.get_mut(key)?;
            if *round != last_round && !matches!(key, Key::Id(_)) {
                return None;
            }
            let mut calls = std::iter::from_fn(|| places.pop_front()).map(|place| (*round, place));
            calls.find(|&call| self.answered.insert(call))
        })
    }
}

pub(crate) fn id_in(field: Option<&Value>) -> Option<String> {
    match field? {
        Value::String(id) if !id.is_empty() => Some(id.clone()),
        Value::Number(id) => Some(id.to_string()),
        _ => None,
    }
}

/// Groups each message with the results of its calls. A result that follows no call is a round of
/// its own.
pub(crate) fn gather(messages: Vec<Message>) -> Vec<Round> {
    let mut rounds: Vec<Round> = Vec::new();
    let mut open = OpenCalls::default();
    for message in messages {
        if message.role == Role::Tool
            && let Some(last) = rounds.len().checked_sub(1)
        {
            if let Some((round, call)) = open.answer(&message, last) {
                rounds[round].results.push(ToolResult { call: Some(call), message });
                continue;
            }
            if rounds[last].message.has_calls() {
                rounds[last].results.push(ToolResult { call: None, message });
                continue;
            }
        }
        open.add(rounds.len(), &message);
        rounds.push(Round { message, results: Vec::new() });
    }
    rounds
}
