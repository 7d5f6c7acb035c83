//! What a request expects of its reply: how to read it, and what to hold it to.

use std::collections::HashSet;
use std::sync::Arc;

use mlxcel_core::{Error, Result, generate};
use serde_json::{Value, json};

use super::content::Content;
use super::grammar::{AnswerShape, Grammar, ReasoningShape, ReplyShape, Schema};
use super::rules::{ReasoningBudget, Rules};
use crate::markup::{CallFormat, Markup, ReasoningFormat, Tool};
use crate::{Chat, EncodedPrompt, GenerateOptions, Prompt, Tokenizer, ToolChoice};

const MAX_PATTERN_BYTES: usize = 64 << 10;

/// How to read the reply to a chat.
#[derive(Clone)]
pub(crate) struct Reading {
    pub markup: Markup,
    pub tools: Arc<[Tool]>,
    pub formats: Vec<&'static CallFormat>,
    pub open_reasoning: Option<&'static ReasoningFormat>,
}

pub(crate) struct Expectation {
    /// `None` where a text is continued.
    pub reading: Option<Reading>,
    pub rules: Option<Rules>,
}

impl Expectation {
    /// Also adds the tokens that end a turn to `resolved`.
    pub fn new(
        prompt: &Prompt,
        encoded: &EncodedPrompt,
        options: &GenerateOptions,
        tokenizer: &Arc<Tokenizer>,
        resolved: &mut generate::Options,
    ) -> Result<Self> {
        let mut turn_ends = Vec::from_iter(encoded.turn_end);
        let (reading, grammar) = match prompt {
            Prompt::Chat(chat) => {
                let (reading, grammar) = of_chat(chat, &encoded.text, options, tokenizer)?;
                let after_calls =
                    reading.markup.calls.ends_turn.filter(|_| !reading.tools.is_empty());
                turn_ends.extend(after_calls.and_then(|marker| tokenizer.token_id(marker)));
                (Some(reading), grammar)
            }
            _ if options.tool_choice.forces_call() || options.allowed_tools.is_some() => {
                return Err(Error::input("only a chat can be made to call a tool"));
            }
            _ => (None, answer_only(options, tokenizer)?),
        };
        turn_ends.retain(|&id| !options.ignore_eos && tokenizer.has_row_for(id));
        resolved.stop_tokens.extend(&turn_ends);
        // A grammar allows an end token only where the reply is complete, and nothing can follow that.
        if !options.ignore_eos || grammar.is_some() {
            resolved.stop_tokens.extend(tokenizer.end_tokens());
        }

        let binding = options.max_reasoning_tokens.filter(|&most| {
            options.max_tokens.is_none_or(|max_tokens| most.saturating_add(1) < max_tokens)
        });
        let reasoning = binding.zip(reading.as_ref()).map(|(tokens, reading)| {
            let format = reading.open_reasoning.unwrap_or(reading.markup.reasoning);
            ReasoningBudget::new(tokens, format, reading.open_reasoning.is_some(), tokenizer)
        });
        let reasoning = reasoning.transpose()?;
        let min_tokens = options.min_tokens;
        let rules = (grammar.is_some() || reasoning.is_some() || min_tokens > 0).then(|| Rules {
            grammar,
            turn_ends,
            stop_tokens: resolved.stop_tokens[..].into(),
            min_tokens,
            reasoning,
        });
        Ok(Self { reading, rules })
    }
}

fn of_chat(
    chat: &Chat,
    prompt: &str,
    options: &GenerateOptions,
    tokenizer: &Tokenizer,
) -> Result<(Reading, Option<Grammar>)> {
    let markup = tokenizer.markup_of(chat)?;
    let shown: Vec<Tool> = chat.tools.iter().flatten().filter_map(Tool::read).collect();
    let is_limited = match options.tool_choice {
        ToolChoice::Unparsed => false,
        ToolChoice::None => !shown.is_empty(),
        _ => !shown.is_empty() && options.allowed_tools.is_some(),
    };
    let mut reading = Reading {
        tools: with_input_grammars(allowed(shown, options)?, options)?.into(),
        formats: markup.likely_call_formats(),
        open_reasoning: ReasoningFormat::opened_by(prompt).or_else(|| continued_reasoning(chat)),
        markup,
    };
    let is_forced = options.tool_choice.forces_call();
    let has_shape = options.json_schema.is_some() || options.regex.is_some();
    let has_strict_tool = reading.tools.iter().any(|tool| tool.is_strict);
    if !is_forced && !has_shape && !is_limited && !has_strict_tool {
        return Ok((reading, None));
    }

    // Whoever asks for JSON, a pattern or a call gets that at once, unless they also ask for thinking.
    let may_reason = asks_for_thinking(chat) || !is_forced && !has_shape;
    let is_answering = chat.continue_final_message && reading.open_reasoning.is_none();
    let reasoning = match reading.open_reasoning {
        Some(format) if may_reason => ReasoningShape::Open(format),
        None if is_answering => ReasoningShape::Absent,
        None if may_reason => ReasoningShape::Optional(reading.markup.reasoning),
        Some(format) if is_forced => ReasoningShape::Empty(format),
        _ => {
            reading.open_reasoning = None;
            ReasoningShape::Absent
        }
    };
    if !may_reason && !is_forced && reading.tools.is_empty() {
        return Ok((reading, answer_only(options, tokenizer)?));
    }
    let answer_opener = reading.markup.reasoning.answer_openers.first().copied();
    let shape = ReplyShape {
        markup: reading.markup.clone(),
        reasoning,
        answer: (!is_forced).then_some(answer_shape(options)?),
        answer_opener: answer_opener
            .filter(|opener| may_reason && !is_answering && !prompt.ends_with(opener)),
        tools: callable(&reading.tools, &options.tool_choice)?,
        allows_several_calls: match options.tool_choice {
            ToolChoice::Auto => options.parallel_tool_calls != Some(false),
            ToolChoice::Required => options.parallel_tool_calls == Some(true),
            ToolChoice::None | ToolChoice::Unparsed | ToolChoice::Named(_) => false,
        },
    };
    reading.formats = reading.markup.own_call_formats();
    Ok((reading, Some(tokenizer.reply_compiler()?.compile_reply(shape)?)))
}

/// Those of the tools that the model sees which it may call.
fn allowed(mut shown: Vec<Tool>, options: &GenerateOptions) -> Result<Vec<Tool>> {
    if let Some(names) = &options.allowed_tools {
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

/// A tool with a grammar for its input becomes a strict one with a pattern.
fn with_input_grammars(mut tools: Vec<Tool>, options: &GenerateOptions) -> Result<Vec<Tool>> {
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

fn continued_reasoning(chat: &Chat) -> Option<&'static ReasoningFormat> {
    let mut content = chat.messages.last().filter(|_| chat.continue_final_message)?.content.clone();
    content.join_texts();
    match content {
        Content::Text(text) => ReasoningFormat::left_open_by(&text),
        Content::Parts(_) => None,
    }
}

fn asks_for_thinking(chat: &Chat) -> bool {
    let switch = ["enable_thinking", "thinking"].iter().find_map(|name| chat.variables.get(*name));
    match switch {
        Some(switch) => *switch == true,
        None => chat.variables.get("reasoning_effort").is_some_and(|effort| effort != "none"),
    }
}

/// The grammar of a reply that is nothing but its answer.
fn answer_only(options: &GenerateOptions, tokenizer: &Tokenizer) -> Result<Option<Grammar>> {
    match answer_shape(options)? {
        AnswerShape::Text => Ok(None),
        AnswerShape::Json(schema) => tokenizer.compiler()?.compile_json(schema).map(Some),
        AnswerShape::Pattern(pattern) => tokenizer.compiler()?.compile_pattern(pattern).map(Some),
    }
}

fn answer_shape(options: &GenerateOptions) -> Result<AnswerShape> {
    match (&options.json_schema, &options.regex) {
        (None, None) => Ok(AnswerShape::Text),
        (Some(root), None) => Ok(AnswerShape::Json(Schema {
            root: root.clone(),
            is_strict: !options.best_effort_schema,
            title: "the JSON schema".into(),
        })),
        (None, Some(pattern)) if pattern.len() > MAX_PATTERN_BYTES => {
            Err(Error::input("the regular expression is longer than the limit of 64 KiB"))
        }
        (None, Some(pattern)) => Ok(AnswerShape::Pattern(pattern.clone())),
        (Some(_), Some(_)) => Err(Error::input(
            "an answer can follow a JSON schema or a regular expression, but not both",
        )),
    }
}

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
