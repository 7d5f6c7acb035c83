//! The body of a chat completion, as the server gets it and as a batch's line holds it.

use mlxcel::{Chat, GenerateOptions, Message, ToolChoice};
use mlxcel_text::ExactJson;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::conversation::{message, set_effort, set_thinking, take_variables};
use super::fields::Fields;
use super::generation::{GenerationParams, take_limit, take_logprobs};
use super::structured::take_format;
use super::tools::Tools;
use crate::error::Result;

/// All of the body that does not go into the [`Chat`].
pub struct ChatRequest {
    /// How to generate.
    pub generation: GenerationParams,
    pub(crate) tools: Tools,
    pub(crate) shows_reasoning: bool,
}

/// How much to reason, and whether the reply shows it.
pub struct Reasoning {
    budget: Option<usize>,
    is_shown: bool,
}

/// `thinking`: a switch, or the object that Anthropic, DeepSeek and Z.ai take.
#[derive(Deserialize)]
#[serde(untagged, expecting = r#"expected true, false, or {"type": "enabled"} or "disabled""#)]
enum Thinking {
    Switch(bool),
    Object {
        #[serde(rename = "type")]
        mode: ThinkingMode,
        budget_tokens: Option<usize>,
    },
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ThinkingMode {
    Adaptive,
    Disabled,
    Enabled,
}

/// `reasoning`: a switch, or the object that OpenRouter takes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, false, or an object with `effort` or `enabled`")]
enum Effort {
    Switch(bool),
    Object {
        effort: Option<String>,
        enabled: Option<bool>,
        max_tokens: Option<usize>,
        exclude: Option<bool>,
    },
}

/// `prediction`: the text that the answer is expected to resemble.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Prediction {
    Content { content: PredictedText },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected `content` to be a string, or a list of text parts")]
enum PredictedText {
    Whole(String),
    Parts(Vec<TextPart>),
}

#[derive(Deserialize)]
struct TextPart {
    text: String,
}

impl Prediction {
    fn into_text(self) -> String {
        let Self::Content { content } = self;
        match content {
            PredictedText::Whole(text) => text,
            PredictedText::Parts(parts) => parts.into_iter().map(|part| part.text).collect(),
        }
    }
}

impl ChatRequest {
    /// Takes everything but the messages. `chat` and `options` hold the defaults on entry.
    pub fn take(
        fields: &mut Fields,
        chat: &mut Chat,
        mut options: GenerateOptions,
    ) -> Result<Self> {
        let Reasoning { budget, is_shown } = take_template_settings(fields, chat)?;
        options.max_reasoning_tokens = budget;
        let tools = take_tools(fields, chat, &mut options)?;
        take_logprobs(fields, &mut options)?;
        fields.accept_only("modalities", &[json!(["text"])])?;
        options.prediction = fields.take_unless_column("prediction")?.map(Prediction::into_text);
        let samples = fields.take("n")?.unwrap_or(1);

        // A format or a pattern in the request replaces the schema of `--json-schema`.
        let of_flag = options.json_schema.take().filter(|_| !fields.has("response_format"));
        take_format(fields, &mut options)?;
        let mut generation = GenerationParams::take(fields, options, samples)?;
        let options = &mut generation.options;
        if options.regex.is_none() && options.json_schema.is_none() {
            options.json_schema = of_flag;
        }
        take_limit(fields, &["max_completion_tokens"], options)?;
        Ok(Self { generation, tools, shows_reasoning: is_shown })
    }
}

/// Takes the list of messages that is called `name`.
pub fn take_messages(fields: &mut Fields, name: &'static str) -> Result<Option<Vec<Message>>> {
    let is_lenient = fields.is_lenient();
    let read = |(index, ExactJson(given))| {
        let given = if is_lenient { from_share_gpt(given) } else { given };
        message(given, &format!("{name}[{index}]"))
    };
    let messages: Option<Vec<ExactJson<Map<String, Value>>>> = fields.take(name)?;
    messages.map(|messages| messages.into_iter().enumerate().map(read).collect()).transpose()
}

/// Takes the parameters that tell the template how to render `chat`.
pub fn take_template_settings(fields: &mut Fields, chat: &mut Chat) -> Result<Reasoning> {
    if let Some(continues) = fields.take("continue_final_message")? {
        chat.continue_final_message = continues;
    }
    if let Some(is_added) = fields.take::<bool>("add_generation_prompt")? {
        chat.variables.insert("add_generation_prompt".into(), is_added.into());
    }
    if let Some(documents) = fields.take_unless_column::<Vec<Map<_, _>>>("documents")? {
        chat.variables.insert("documents".into(), documents.into());
    }
    // The chat template writes the special tokens.
    fields.accept_only("add_special_tokens", &[json!(false)])?;
    let reasoning = take_reasoning(fields, chat)?;
    take_variables(chat, fields)?;
    Ok(reasoning)
}

/// An effort also switches thinking on, but an explicit switch outranks it.
fn take_reasoning(fields: &mut Fields, chat: &mut Chat) -> Result<Reasoning> {
    let mut budget = fields.take_any(&["thinking_token_budget", "thinking_budget"])?;
    let mut is_shown = fields.take("include_reasoning")?.unwrap_or(true);
    let mut effort = fields.take("reasoning_effort")?;
    let mut switch = fields.take("enable_thinking")?;
    match fields.take_unless_column("thinking")? {
        Some(Thinking::Switch(is_on)) => switch = switch.or(Some(is_on)),
        Some(Thinking::Object { mode, budget_tokens }) => {
            switch = switch.or(Some(mode != ThinkingMode::Disabled));
            budget = budget.or(budget_tokens);
        }
        None => {}
    }
    match fields.take_unless_column("reasoning")? {
        Some(Effort::Switch(is_on)) => switch = switch.or(Some(is_on)),
        Some(Effort::Object { effort: level, enabled, max_tokens, exclude }) => {
            switch = switch.or(enabled).or(max_tokens.map(|tokens| tokens > 0));
            effort = effort.or(level);
            budget = budget.or(max_tokens);
            is_shown &= exclude != Some(true);
        }
        None => {}
    }
    set_effort(chat, effort);
    if let Some(is_on) = switch {
        set_thinking(chat, is_on);
    }
    Ok(Reasoning { budget, is_shown })
}

/// Takes `tools` and `tool_choice`, or the older `functions` and `function_call`.
pub fn take_tools(
    fields: &mut Fields,
    chat: &mut Chat,
    options: &mut GenerateOptions,
) -> Result<Tools> {
    let mut tools = Tools::default();
    let functions: Option<Vec<Map<_, _>>> = fields.take_unless_column("functions")?;
    let described: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    tools.are_functions = functions.is_some() && described.is_empty();
    let wrap = |function| json!({"type": "function", "function": function});
    for tool in described.into_iter().chain(functions.into_iter().flatten().map(wrap)) {
        // Data sets made for transformers may leave the wrapper, or its `type`, out.
        if fields.is_lenient() && tool["type"] != "custom" {
            tools.add_as_it_is(tool);
        } else {
            tools.add_wrapped(tool)?;
        }
    }
    tools.settle_names();
    let function_call = fields.take("function_call")?;
    tools.offer(fields.take("tool_choice")?.or(function_call), chat, options)?;
    // A trainer that reads the tokens itself sends `none` only to keep a server from parsing them.
    if options.tool_choice == ToolChoice::None && fields.peek("return_token_ids") == Some("true") {
        options.tool_choice = ToolChoice::Unparsed;
        options.allowed_tools = None;
    }
    options.parallel_tool_calls = fields.take("parallel_tool_calls")?;
    if tools.are_functions {
        options.parallel_tool_calls = Some(false);
    }
    Ok(tools)
}

/// ShareGPT's data sets have `from` and `value` for `role` and `content`, and a few roles of their
/// own. `Message` knows the usual aliases, such as `human` and `gpt`.
fn from_share_gpt(mut message: Map<String, Value>) -> Map<String, Value> {
    let role = match message.get("from").and_then(Value::as_str) {
        _ if message.contains_key("role") => return message,
        Some("chatgpt" | "bard" | "bing") => "assistant",
        Some("observation" | "function_response") => "tool",
        Some(role) => role,
        None => return message,
    };
    message.insert("role".into(), role.into());
    message.shift_remove("from");
    if let Some(content) = message.shift_remove("value") {
        message.insert("content".into(), content);
    }
    message
}
