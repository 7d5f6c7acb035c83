//! From Anthropic's turns to messages.

use mlxcel::Message;
use serde_json::{Value, json};

use super::blocks::{blocks_of, read_part, read_result, text_field};
use super::signature;
use super::tools::add_tool;
use crate::error::{ApiError, Result};
use crate::request::{MessageBuilder, RemovedTools, Tools, text_part};

/// Claude Code opens its system text with such a line. It changes from request to request, so nothing
/// after it would ever come from the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
/// Claude Code writes this beside the result of a search for tools. It is not the user's, and the
/// result says as much.
const TOOL_LOADED: &str = "Tool loaded.";

/// A request's `messages`.
pub(super) struct Turns(Vec<Turn>);

struct Turn {
    place: String,
    role: Role,
    blocks: Vec<Value>,
    effort: Option<String>,
    /// Whether the turn's text is shown only until the user's next message.
    is_transient: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    System,
    User,
    Assistant,
}

impl Turns {
    pub fn read(turns: impl Iterator<Item = Value>) -> Result<Self> {
        let read = |(index, turn)| Turn::read(turn, format!("messages[{index}]"));
        let mut turns: Vec<Turn> = turns.enumerate().map(read).collect::<Result<_>>()?;
        let last_question = turns.iter().rposition(|turn| turn.role == Role::User).unwrap_or(0);
        for turn in turns[..last_question].iter_mut().filter(|turn| turn.is_transient) {
            turn.blocks.retain(|block| block["type"] != "text");
        }
        drop_compacted(&mut turns);
        Ok(Self(turns))
    }

    /// A conversation that ends with the assistant's text asks for more of that text.
    pub fn ends_with_prefill(&self) -> bool {
        self.0.last().is_some_and(|turn| {
            turn.role == Role::Assistant
                && turn.blocks.last().is_some_and(|block| block["type"] == "text")
        })
    }

    /// The last effort that a system message has set.
    pub fn effort(&self) -> Option<String> {
        self.0.iter().rev().find_map(|turn| turn.effort.clone())
    }

    /// Adds the tools that system messages define.
    pub fn add_tools(&self, tools: &mut Tools) -> Result<()> {
        let blocks = self.0.iter().flat_map(|turn| &turn.blocks);
        let additions = blocks.filter(|block| block["type"] == "tool_addition");
        let mut definitions = additions.filter_map(|block| block["tool"].get("definition"));
        tools.add_deferred(|tools| definitions.try_for_each(|tool| add_tool(tools, tool)))
    }

    /// `are_tools_marked` says that a tool has `cache_control`.
    pub fn into_messages(
        self,
        system: Option<Value>,
        tools: &Tools,
        are_tools_marked: bool,
    ) -> Result<(Vec<Message>, RemovedTools)> {
        let mut builder = MessageBuilder::default();
        if let Some(system) = system {
            builder.place = "system".into();
            let mut blocks = blocks_of(system, "system")?;
            if are_tools_marked {
                blocks.insert(0, json!({"type": "text", "text": "", "cache_control": {}}));
            }
            read_system(blocks, tools, &mut builder)?;
        }
        for Turn { place, role, blocks, .. } in self.0 {
            builder.place = place;
            match role {
                Role::System => read_system(blocks, tools, &mut builder)?,
                Role::User => read_user(blocks, &mut builder)?,
                Role::Assistant => read_assistant(blocks, &mut builder)?,
            }
        }
        builder.finish()
    }
}

impl Turn {
    fn read(mut turn: Value, place: String) -> Result<Self> {
        let wrong = |complaint| Err(ApiError::invalid(&place, complaint));
        let role = match turn["role"].as_str() {
            Some("system") => Role::System,
            Some("user") => Role::User,
            Some("assistant") => Role::Assistant,
            _ => return wrong("needs the `role` user, assistant or system"),
        };
        let has_settings = !turn["clear_at"].is_null() || !turn["output_config"].is_null();
        if has_settings && role != Role::System {
            return wrong(
                "has `clear_at` or `output_config`, which only a system message may have",
            );
        }
        let is_transient = turn["clear_at"] == "next_user_message";
        if !is_transient && !turn["clear_at"].is_null() && turn["clear_at"] != "never" {
            return wrong("has a `clear_at` that is neither next_user_message nor never");
        }
        let effort = turn["output_config"]["effort"].as_str().map(String::from);
        let blocks = match turn["content"].take() {
            Value::Null if effort.is_some() => Vec::new(),
            // An empty list is an empty text.
            Value::Array(blocks) if blocks.is_empty() => blocks_of("".into(), &place)?,
            content => blocks_of(content, &place)?,
        };
        Ok(Self { place, role, blocks, effort, is_transient })
    }

    fn new(role: Role, blocks: Vec<Value>, place: &str) -> Self {
        Self { place: place.into(), role, blocks, effort: None, is_transient: false }
    }
}

/// The last summary replaces all that stands before it. Changes of tools and of effort stay in force.
fn drop_compacted(turns: &mut Vec<Turn>) {
    let is_summary = |block: &Value| block["type"] == "compaction" && block["content"].is_string();
    let find =
        |(index, turn): (usize, &Turn)| Some((index, turn.blocks.iter().rposition(is_summary)?));
    let Some((index, position)) = turns.iter().enumerate().rev().find_map(find) else {
        return;
    };
    let mut summary = turns[index].blocks.drain(..=position).next_back().unwrap_or_default();
    let changes = summary["tool_changes"].take();
    for turn in &mut turns[..index] {
        let is_change =
            |block: &Value| block["type"] == "tool_addition" || block["type"] == "tool_removal";
        turn.blocks.retain(|block| is_change(block) && changes.is_null());
    }
    let text = summary["content"].as_str().unwrap_or_default();
    let text = text_part(format!("A summary of the conversation so far:\n\n{text}"), &summary);
    let changes = if let Value::Array(changes) = changes { changes } else { Vec::new() };
    let place = &turns[index].place;
    let standing =
        [Turn::new(Role::System, changes, place), Turn::new(Role::User, vec![text], place)];
    turns.splice(index..index, standing);
}

fn read_system(blocks: Vec<Value>, tools: &Tools, builder: &mut MessageBuilder) -> Result<()> {
    let mut parts = Vec::new();
    for block in blocks {
        match block["type"].as_str() {
            Some(kind @ ("tool_addition" | "tool_removal")) => {
                let tool = block["tool"].get("definition").unwrap_or(&block["tool"]);
                // A tool that is not offered to the model is one that only Anthropic can run.
                let name = tool["name"]
                    .as_str()
                    .filter(|name| tools.has(name) && tool["server_name"].is_null());
                parts.extend(name.and_then(|name| match kind {
                    "tool_addition" => Some(builder.removed.restore(name)),
                    _ => builder.removed.remove(name),
                }));
                parts.push(text_part("", &block));
            }
            Some("text") => {
                let lines = text_field(&block, "text", &builder.place)?.split_inclusive('\n');
                let text: String = lines.filter(|line| !line.starts_with(BILLING_HEADER)).collect();
                parts.push(text_part(text, &block));
            }
            _ => read_part(block, &builder.place, &mut parts)?,
        }
    }
    if parts.iter().all(is_blank) { Ok(()) } else { builder.add("system", parts) }
}

/// A message for each result of a tool, and one for the rest.
fn read_user(blocks: Vec<Value>, builder: &mut MessageBuilder) -> Result<()> {
    let mut parts = Vec::new();
    let mut has_result = false;
    for block in blocks {
        match block["type"].as_str() {
            Some("tool_result") => {
                has_result = true;
                read_result(block, builder)?;
            }
            // A compaction that is still here has no summary: it failed, and changes nothing.
            Some("compaction") => {}
            Some("text") if has_result && block["text"] == TOOL_LOADED => {}
            _ => read_part(block, &builder.place, &mut parts)?,
        }
    }
    if parts.is_empty() || has_result && parts.iter().all(is_blank) {
        return Ok(());
    }
    builder.add("user", parts)
}

fn read_assistant(blocks: Vec<Value>, builder: &mut MessageBuilder) -> Result<()> {
    for mut block in blocks {
        match block["type"].as_str() {
            Some("thinking") => {
                let hidden = block["signature"].as_str().and_then(signature::reasoning_in);
                builder.add_reasoning(block["thinking"].as_str().unwrap_or_default());
                builder.add_reasoning(&hidden.unwrap_or_default());
            }
            // These blocks are for Anthropic's servers, or say nothing.
            Some("redacted_thinking" | "compaction" | "fallback" | "mcp_tool_listing") => {}
            Some("tool_use" | "server_tool_use" | "mcp_tool_use") => {
                let arguments = block["input"].take();
                text_field(&block, "id", &builder.place)?;
                let name = text_field(&block, "name", &builder.place)?;
                builder.add_call(&block["id"], name, arguments, &block["cache_control"]);
            }
            Some(kind) if kind.ends_with("_tool_result") => read_result(block, builder)?,
            _ => {
                let mut parts = Vec::new();
                read_part(block, &builder.place, &mut parts)?;
                builder.add_text(parts);
            }
        }
    }
    builder.end_turn()
}

fn is_blank(part: &Value) -> bool {
    part["text"] == ""
}
