//! What a request asks of its reply, turned into a format for the parser and a grammar.

use std::collections::{BTreeMap, HashSet};

use mlxcel_base::{Error, Result};
use serde_json::{Value, json};

use super::format::ReplyFormat;
use crate::Tokenizer;
use crate::chat::{Chat, Content};
use crate::formats::{ReasoningFormat, Tool};
use crate::grammar::{AnswerShape, Grammar, InputGrammar, ReasoningShape, ReplyShape, Schema};

const MAX_PATTERN_BYTES: usize = 64 << 10;

/// Whether the model may or must call a tool. A required call is held to its tool's schema, as is
/// any call of a `strict` tool.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model cannot open a call. It still sees the tools, so the prompt stays the same.
    None,
    /// The model writes what it likes, and its calls stay in the text, for a caller that parses
    /// them itself.
    Unparsed,
    /// The model must call a tool.
    Required,
    /// The model must call this tool.
    Named(String),
}

impl ToolChoice {
    fn forces_call(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

/// What a request asks of the shape of its reply. The fields mean what they do in `GenerateOptions`.
#[derive(Clone, Copy)]
pub struct ReplyOptions<'a> {
    /// The schema of the answer.
    pub json_schema: Option<&'a Value>,
    /// Whether keywords that no grammar can enforce are checked afterwards, and not refused.
    pub best_effort_schema: bool,
    /// A regular expression for the whole answer.
    pub regex: Option<&'a str>,
    /// Whether a tool must be called.
    pub tool_choice: &'a ToolChoice,
    /// The names of the tools that may be called, if not all.
    pub allowed_tools: Option<&'a [String]>,
    /// The grammars of custom tools' inputs, by the tool's name.
    pub input_grammars: &'a BTreeMap<String, InputGrammar>,
    /// Whether a reply may make several calls.
    pub parallel_tool_calls: Option<bool>,
}

/// The grammar that a plain text's continuation must follow, if `options` ask for one.
pub fn expect_continuation(
    options: ReplyOptions,
    tokenizer: &Tokenizer,
) -> Result<Option<Grammar>> {
    if options.tool_choice.forces_call() || options.allowed_tools.is_some() {
        return Err(Error::input("only a chat can be made to call a tool"));
    }
    answer_only(options, tokenizer)
}

/// How to parse the reply to `chat`, and the grammar that the reply must follow, if any. `prompt` is
/// the rendered chat.
pub fn expect_reply(
    chat: &Chat,
    prompt: &str,
    options: ReplyOptions,
    tokenizer: &Tokenizer,
) -> Result<(ReplyFormat, Option<Grammar>)> {
    let markup = tokenizer.markup_of(chat)?;
    let shown: Vec<Tool> = chat.tools.iter().flatten().filter_map(Tool::read).collect();
    let is_limited = match options.tool_choice {
        ToolChoice::Unparsed => false,
        ToolChoice::None => !shown.is_empty(),
        _ => !shown.is_empty() && options.allowed_tools.is_some(),
    };
    let mut expected = ReplyFormat {
        tools: with_input_grammars(allowed(shown, options)?, options)?.into(),
        formats: markup.likely_call_formats(),
        open_reasoning: ReasoningFormat::opened_by(prompt).or_else(|| continued_reasoning(chat)),
        markup,
    };
    let is_forced = options.tool_choice.forces_call();
    let has_shape = options.json_schema.is_some() || options.regex.is_some();
    let has_strict_tool = expected.tools.iter().any(|tool| tool.is_strict);
    if !is_forced && !has_shape && !is_limited && !has_strict_tool {
        return Ok((expected, None));
    }

    // A request for JSON, a pattern or a call gets that at once, with no reasoning, unless it also
    // asks for thinking.
    let may_reason = asks_for_thinking(chat) || !is_forced && !has_shape;
    let is_answering = chat.continue_final_message && expected.open_reasoning.is_none();
    let reasoning = match expected.open_reasoning {
        Some(format) if may_reason => ReasoningShape::Open(format),
        None if is_answering => ReasoningShape::Absent,
        None if may_reason => ReasoningShape::Optional(expected.markup.reasoning),
        Some(format) if is_forced => ReasoningShape::Empty(format),
        _ => {
            expected.open_reasoning = None;
            ReasoningShape::Absent
        }
    };
    if !may_reason && !is_forced && expected.tools.is_empty() {
        return Ok((expected, answer_only(options, tokenizer)?));
    }
    let format = expected.markup.reasoning;
    let answer_opener = format.answer_openers.first().copied();
    let shape = ReplyShape {
        markup: expected.markup.clone(),
        header: format.next_message.filter(|_| prompt.ends_with(format.close)),
        reasoning,
        answer: (!is_forced).then_some(answer_shape(options)?),
        answer_opener: answer_opener
            .filter(|opener| may_reason && !is_answering && !prompt.ends_with(opener)),
        tools: callable(&expected.tools, options.tool_choice)?,
        allows_several_calls: match options.tool_choice {
            ToolChoice::Auto => options.parallel_tool_calls != Some(false),
            ToolChoice::Required => options.parallel_tool_calls == Some(true),
            ToolChoice::None | ToolChoice::Unparsed | ToolChoice::Named(_) => false,
        },
    };
    expected.formats = expected.markup.family_call_formats();
    Ok((expected, Some(tokenizer.vocabulary().reply_compiler()?.compile_reply(shape)?)))
}

/// The tools among those `shown` to the model that it may call.
fn allowed(mut shown: Vec<Tool>, options: ReplyOptions) -> Result<Vec<Tool>> {
    if let Some(names) = options.allowed_tools {
        let known: HashSet<&String> = shown.iter().map(|tool| &tool.name).collect();
        if let Some(name) = names.iter().find(|name| !known.contains(name)) {
            return Err(Error::input(format!("`{name}` is allowed, but there is no such tool")));
        }
        let names: HashSet<&String> = names.iter().collect();
        shown.retain(|tool| names.contains(&tool.name));
    }
    match options.tool_choice {
        ToolChoice::Unparsed if options.allowed_tools.is_some() => {
            Err(Error::input("calls that are left unparsed cannot be held to the allowed tools"))
        }
        ToolChoice::None | ToolChoice::Unparsed => Ok(Vec::new()),
        _ => Ok(shown),
    }
}

/// Makes each tool that has a grammar for its input a strict tool, whose `input` has that pattern.
fn with_input_grammars(mut tools: Vec<Tool>, options: ReplyOptions) -> Result<Vec<Tool>> {
    let mut bytes = 0;
    for tool in &mut tools {
        if let Some(grammar) = options.input_grammars.get(&tool.name) {
            let pattern = grammar.pattern(&tool.name)?;
            bytes += pattern.len();
            if bytes > 16 * MAX_PATTERN_BYTES {
                return Err(Error::input("the tools' grammars are longer than the limit of 1 MiB"));
            }
            tool.parameters = json!({"required": ["input"], "additionalProperties": false,
                "properties": {"input": {"type": "string", "pattern": pattern}}});
            tool.is_strict = true;
        }
    }
    Ok(tools)
}

/// The format of the reasoning that a continued last message leaves open.
fn continued_reasoning(chat: &Chat) -> Option<&'static ReasoningFormat> {
    let mut content = chat.messages.last().filter(|_| chat.continue_final_message)?.content.clone();
    content.join_texts();
    match content {
        Content::Text(text) => ReasoningFormat::left_open_by(&text),
        Content::Parts(_) => None,
    }
}

fn asks_for_thinking(chat: &Chat) -> bool {
    match chat.thinking_switch() {
        Some(switch) => *switch == true,
        None => chat.variables.get("reasoning_effort").is_some_and(|effort| effort != "none"),
    }
}

/// The grammar of a reply with no reasoning and no calls.
fn answer_only(options: ReplyOptions, tokenizer: &Tokenizer) -> Result<Option<Grammar>> {
    match answer_shape(options)? {
        AnswerShape::Text => Ok(None),
        AnswerShape::Json(schema) => {
            tokenizer.vocabulary().compiler()?.compile_json(schema).map(Some)
        }
        AnswerShape::Pattern(pattern) => {
            tokenizer.vocabulary().compiler()?.compile_pattern(pattern).map(Some)
        }
    }
}

fn answer_shape(options: ReplyOptions) -> Result<AnswerShape> {
    match (options.json_schema, options.regex) {
        (None, None) => Ok(AnswerShape::Text),
        (Some(root), None) => Ok(AnswerShape::Json(Schema {
            root: root.clone(),
            is_strict: !options.best_effort_schema,
            title: "the JSON schema".into(),
        })),
        (None, Some(pattern)) if pattern.len() > MAX_PATTERN_BYTES => {
            Err(Error::input("the regular expression is longer than the limit of 64 KiB"))
        }
        (None, Some(pattern)) => Ok(AnswerShape::Pattern(pattern.into())),
        (Some(_), Some(_)) => Err(Error::input(
            "an answer can follow a JSON schema or a regular expression, but not both",
        )),
    }
}

/// The name and the schema of each tool that `choice` lets the grammar call.
fn callable(tools: &[Tool], choice: &ToolChoice) -> Result<Vec<(String, Schema)>> {
    let is_chosen = |tool: &&Tool| !matches!(choice, ToolChoice::Named(name) if *name != tool.name);
    let with_schema = |tool: &Tool| {
        let mut root = match &tool.parameters {
            _ if !tool.is_strict && *choice == ToolChoice::Auto => json!({}),
            Value::Null => json!({"additionalProperties": false}),
            parameters => parameters.clone(),
        };
        if let Value::Object(keywords) = &mut root {
            keywords.entry("type").or_insert("object".into());
        }
        let title = format!("the schema of the tool `{}`", tool.name);
        (tool.name.clone(), Schema { root, is_strict: tool.is_strict, title })
    };
    let callable: Vec<_> = tools.iter().filter(is_chosen).map(with_schema).collect();
    match choice {
        ToolChoice::Named(name) if callable.is_empty() => Err(Error::input(format!(
            "a call of `{name}` is required, but there is no such tool to call"
        ))),
        ToolChoice::Required if callable.is_empty() => {
            Err(Error::input("a call is required, but there are no tools to call"))
        }
        _ => Ok(callable),
    }
}
