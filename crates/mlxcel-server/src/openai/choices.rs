//! The envelope around the choices of a completion.

use mlxcel::Event;
use serde::Serialize;
use serde_json::{Value, json};

use super::choice::{Choice, finish_reason};
use super::rollout::PromptFields;
use crate::error::ApiError;
use crate::models::Lease;
use crate::reply::{Frame, Protocol, RawJson, Usage, to_raw_json};
use crate::request::GenerationParams;
use crate::stamps::{now, random_id};

pub(super) struct Choices<C> {
    /// Each choice with its finish reason, once it has one.
    choices: Vec<(C, Option<&'static str>)>,
    id: String,
    request_id: Option<String>,
    object: &'static str,
    created: u64,
    model: String,
    include_usage: bool,
    has_running_usage: bool,
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    request_id: Option<&'a str>,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<RawJson>,
    #[serde(flatten)]
    prompt: PromptFields,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

impl<C: Choice> Choices<C> {
    pub fn begin(lease: &Lease, request: &GenerationParams) -> Self {
        Self {
            choices: Vec::new(),
            id: format!("{}-{}", C::ID_PREFIX, random_id(24)),
            request_id: request.request_id.clone(),
            object: C::OBJECTS[usize::from(request.stream)],
            created: now(),
            model: lease.name().into(),
            include_usage: request.include_usage,
            has_running_usage: request.has_running_usage,
        }
    }

    /// Uses the reply's id as the `request_id`, if the client sent none.
    pub fn with_request_id(mut self) -> Self {
        self.request_id.get_or_insert_with(|| self.id.clone());
        self
    }

    pub fn of(self, choices: impl Iterator<Item = C>) -> Self {
        Self { choices: choices.map(|choice| (choice, None)).collect(), ..self }
    }

    fn take_shared(&mut self) -> PromptFields {
        self.choices.first_mut().map(|(choice, _)| choice.take_shared()).unwrap_or_default()
    }

    fn wrap(&self, choices: Vec<RawJson>, prompt: PromptFields, usage: Option<Value>) -> RawJson {
        let Self { id, object, created, model, .. } = self;
        let request_id = self.request_id.as_deref();
        to_raw_json(&Envelope {
            id,
            request_id,
            object,
            created: *created,
            model,
            choices,
            prompt,
            usage,
        })
    }
}

impl<C: Choice> Protocol for Choices<C> {
    fn take(&mut self, index: usize, event: Event, usage: &Usage) -> Vec<Frame> {
        let (choice, reason) = &mut self.choices[index];
        if let Event::Done(completion) = &event {
            *reason = Some(finish_reason(completion));
        }
        let entries = choice.take(event);
        let usage =
            self.include_usage.then(|| self.has_running_usage.then(|| describe(usage)).into());
        let chunk = |entry| {
            let prompt = self.take_shared();
            Frame::default().data(self.wrap(vec![entry], prompt, usage.clone()).get())
        };
        entries.into_iter().map(chunk).collect()
    }

    fn keep_alive(&mut self) -> Frame {
        Frame::default().comment("")
    }

    fn close(self, outcome: Result<&Usage, &ApiError>) -> Vec<Frame> {
        let last = match outcome {
            Ok(usage) => self
                .include_usage
                .then(|| self.wrap(Vec::new(), PromptFields::default(), Some(describe(usage)))),
            Err(error) => Some(to_raw_json(&error.body())),
        };
        let data = last.iter().map(|chunk| chunk.get()).chain(["[DONE]"]);
        data.map(|data| Frame::default().data(data)).collect()
    }

    fn whole(mut self, usage: &Usage) -> RawJson {
        let prompt = self.take_shared();
        let finished = self.choices.drain(..);
        let entries = finished.filter_map(|(choice, reason)| Some(choice.whole(reason?))).collect();
        self.wrap(entries, prompt, Some(describe(usage)))
    }
}

fn describe(usage: &Usage) -> Value {
    let mut details = json!({"reasoning_tokens": usage.reasoning});
    if usage.accepted_draft_tokens + usage.rejected_draft_tokens > 0 {
        details["accepted_prediction_tokens"] = usage.accepted_draft_tokens.into();
        details["rejected_prediction_tokens"] = usage.rejected_draft_tokens.into();
    }
    json!({
        "prompt_tokens": usage.prompt, "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": details,
    })
}
