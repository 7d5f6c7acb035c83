//! Fits calls and results to a template.
//!
//! What a template would not show is written into the messages' text, in the Qwen/Hermes format
//! unless the template asks for another.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::offer::{ToolOffer, function};
use super::rounds::{Round, ToolResult, gather, id_in};
use crate::chat::message::{Content, Message, Part, Role};
use crate::chat::probe::ToolNeeds;
use crate::template;

const SHORT_ID_LENGTH: usize = 9;

/// Fits every round of tool use. Afterwards each result directly follows the message with its call.
pub(crate) fn fit_rounds(
    messages: Vec<Message>,
    needs: &ToolNeeds,
    offer: ToolOffer,
) -> Vec<Message> {
    let spells_all =
        offer == ToolOffer::SpeltOut || offer == ToolOffer::NoTools && needs.tools_for_calls;
    let spells_calls = spells_all || needs.hides_calls;
    let spells_results = spells_all || needs.hides_results;
    let mut fitted = Vec::new();
    let mut ids = Ids { taken: HashSet::new(), are_short: needs.short_ids };
    for mut round in gather(messages) {
        if !round.message.has_calls() {
            let mut media = Vec::new();
            if round.message.role == Role::Tool
                && (spells_results || needs_call(&round.message, needs))
            {
                spell_out_result(&mut round.message);
            } else if round.message.role == Role::Tool && needs.hides_media_in_results {
                take_media(&mut round.message, &mut media);
            }
            fitted.push(round.message);
            fitted.extend(showing(media));
            continue;
        }
        if needs.single_calls {
            pair_leftovers(&mut round);
        }
        if spells_calls || !needs.shows_ids {
            round.results.sort_by_key(|result| result.call.unwrap_or(usize::MAX));
        }
        if needs.names_in_results {
            name_results(&mut round);
        }
        let mut media = Vec::new();
        for ToolResult { call, message } in &mut round.results {
            let is_alone = spells_calls || needs.single_calls && call.is_none();
            if spells_results || is_alone && needs_call(message, needs) {
                spell_out_result(message);
            } else if needs.hides_media_in_results {
                take_media(message, &mut media);
            }
        }
        if spells_calls {
            spell_out_calls(&mut round.message, needs);
        } else {
            round.message.tool_calls_mut().for_each(|call| fit_call(call, needs));
            if offer != ToolOffer::NoTools && needs.null_beside_calls {
                round.message.fields.shift_remove("content");
            }
            if needs.ids {
                ids.assign(&mut round);
            }
        }
        if needs.single_calls && !spells_calls {
            split_calls(round, &mut fitted);
        } else {
            fitted.push(round.message);
            fitted.extend(round.results.into_iter().map(|result| result.message));
        }
        fitted.extend(showing(media));
    }
    fitted
}

/// Whether the template can show `result` only together with its call.
fn needs_call(result: &Message, needs: &ToolNeeds) -> bool {
    let lacks_name = needs.names_in_results && !result.fields.contains_key("name");
    needs.calls_for_results || needs.short_ids || lacks_name
}

fn spell_out_calls(message: &mut Message, needs: &ToolNeeds) {
    let spell = |call: &Value| format!("<tool_call>{}</tool_call>", function(call));
    let listed = |call: &Value| template::dumps(call.get("function").unwrap_or(call));
    let calls = message.tool_calls().iter();
    let calls: String = match needs.asked_calls {
        Some(format) => {
            format!("{}[{}]", format.opener(), Vec::from_iter(calls.map(listed)).join(", "))
        }
        None => calls.map(spell).collect(),
    };
    message.fields.shift_remove("tool_calls");
    message.content.surround("", &calls);
}

fn spell_out_result(message: &mut Message) {
    message.role = Role::User;
    message.content.surround("<tool_response>", "</tool_response>");
}

fn take_media(result: &mut Message, media: &mut Vec<Part>) {
    if let Content::Parts(parts) = &mut result.content {
        media.extend(parts.extract_if(.., |part| part.media().is_some()));
        if let Some(last) = media.last().and_then(Part::media).filter(|_| parts.is_empty()) {
            result.content = Content::Text(format!("The {} follows.", last.kind.noun()));
        }
    }
}

/// A user's message with `media`, for a template that shows none in a result.
fn showing(media: Vec<Part>) -> Option<Message> {
    let is_needed = !media.is_empty();
    is_needed.then(|| Message { content: Content::Parts(media), ..Message::user("") })
}

/// Pairs results whose ids match no call with the unanswered calls, in order.
fn pair_leftovers(round: &mut Round) {
    let answered: HashSet<usize> = round.results.iter().filter_map(|result| result.call).collect();
    let mut open = (0..round.message.tool_calls().len()).filter(|call| !answered.contains(call));
    for result in round.results.iter_mut().filter(|result| result.call.is_none()) {
        result.call = open.next();
    }
}

fn name_results(round: &mut Round) {
    let calls = round.message.tool_calls();
    for result in &mut round.results {
        let name = &calls[result.call.unwrap_or(calls.len() - 1)]["function"]["name"];
        result.message.fields.entry("name").or_insert_with(|| name.clone());
    }
}

fn fit_call(call: &mut Value, needs: &ToolNeeds) {
    if call["type"].is_null() {
        call["type"] = "function".into();
    }
    let arguments = &mut call["function"]["arguments"];
    let is_refused = match arguments {
        Value::Object(_) => false,
        Value::String(_) => needs.refuses_text_arguments,
        _ => needs.refuses_list_arguments,
    };
    if needs.arguments_as_text && !arguments.is_string() {
        *arguments = template::dumps(arguments).into();
    } else if is_refused {
        *arguments = json!({"arguments": arguments.take()});
    }
}

/// Gives each call a message of its own, followed by its result. The results must be in the order
/// of the calls.
fn split_calls(mut round: Round, fitted: &mut Vec<Message>) {
    let calls: Vec<Value> = round.message.tool_calls_mut().map(Value::take).collect();
    let mut first = Some(round.message);
    let mut results = round.results.into_iter().peekable();
    for (place, call) in calls.into_iter().enumerate() {
        let mut message = first.take().unwrap_or_else(|| Message::assistant(""));
        message.fields.insert("tool_calls".into(), vec![call].into());
        fitted.push(message);
        fitted.extend(results.next_if(|result| result.call == Some(place)).map(|r| r.message));
    }
    fitted.extend(results.map(|result| result.message));
}

/// The call ids that a conversation has used so far.
struct Ids {
    taken: HashSet<String>,
    are_short: bool,
}

impl Ids {
    /// Gives each call an id that no earlier call has, and gives its result the same id.
    fn assign(&mut self, round: &mut Round) {
        for call in round.message.tool_calls_mut() {
            call["id"] = self.claim(id_in(call.get("id"))).into();
        }
        for ToolResult { call, message } in &mut round.results {
            let id = match call {
                Some(place) => round.message.tool_calls()[*place]["id"].clone(),
                None => self.claim(id_in(message.fields.get("tool_call_id"))).into(),
            };
            message.fields.insert("tool_call_id".into(), id);
        }
    }

    /// Returns `given` if it is usable, or else a new id. A new id depends only on the calls before
    /// it, so every turn of a conversation gets the same prefix.
    fn claim(&mut self, given: Option<String>) -> String {
        let is_short = |id: &String| {
            id.len() == SHORT_ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
        };
        let mut hasher = DefaultHasher::new();
        self.taken.len().hash(&mut hasher);
        let mut id = given.filter(|id| !self.are_short || is_short(id));
        loop {
            if let Some(id) = id.filter(|id| self.taken.insert(id.clone())) {
                return id;
            }
            hasher.write_u8(0);
            id = Some(format!("{:016x}", hasher.finish())[..SHORT_ID_LENGTH].into());
        }
    }
}
