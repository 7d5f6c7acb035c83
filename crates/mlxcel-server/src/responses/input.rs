//! From the items of a response's input to messages.

use std::collections::BTreeSet;

use mlxcel::Message;
use mlxcel_text::ExactJson;
use serde_json::{Value, json};

use super::items::{Call, built_in_call, result_in};
use super::tools::add_tool;
use crate::error::{ApiError, Result};
use crate::request::{MessageBuilder, RemovedTools, Tools};

/// A short item can name thousands of tools, and the prompt has a line for each.
const MAX_TOOL_CHANGES: usize = 100_000;

/// What a request's `input` comes to.
pub(super) struct Input {
    pub messages: Vec<Message>,
    pub removed: RemovedTools,
    /// The last effort that a `configuration_update` has set.
    pub effort: Option<String>,
    pub format: Option<Value>,
}

struct Reader<'a> {
    tools: &'a Tools,
    builder: MessageBuilder,
    /// How many tools the items so far have touched, to hold that below [`MAX_TOOL_CHANGES`].
    changes: usize,
}

impl Input {
    /// Adds the tools that `input` defines to `tools`, and settles their names.
    pub fn read(
        instructions: Option<String>,
        ExactJson(input): ExactJson,
        tools: &mut Tools,
    ) -> Result<Self> {
        let mut items = match input {
            Value::String(text) => vec![json!({"role": "user", "content": text})],
            Value::Array(items) => items,
            _ => return Err(ApiError::invalid("input", "must be a string or a list of items")),
        };
        add_tools(&mut items, tools)?;
        let mut reader = Reader { tools, builder: MessageBuilder::default(), changes: 0 };
        if let Some(text) = instructions.filter(|text| !text.is_empty()) {
            reader.builder.add("system", vec![text.into()])?;
        }
        for (index, item) in items.iter().enumerate() {
            reader.builder.place = format!("input[{index}]");
            reader.read(item)?;
        }
        let updated = |setting: &str| {
            let mut updates =
                items.iter().rev().filter(|item| item["type"] == "configuration_update");
            updates.find_map(|update| update.pointer(setting).filter(|value| !value.is_null()))
        };
        let effort = updated("/reasoning/effort").and_then(Value::as_str).map(String::from);
        let (messages, removed) = reader.builder.finish()?;
        Ok(Self { messages, removed, effort, format: updated("/text/format").cloned() })
    }
}

/// Adds the tools that `items` define. Tools from before the assistant's first turn move to the
/// request's own list, and later ones are deferred.
fn add_tools(items: &mut [Value], tools: &mut Tools) -> Result<()> {
    let is_opening =
        |item: &&mut Value| item["role"].as_str().is_some_and(|role| role != "assistant");
    for item in
        items.iter_mut().take_while(is_opening).filter(|item| item["type"] == "additional_tools")
    {
        list(&item["tools"].take()).try_for_each(|tool| add_tool(tools, tool, None).map(drop))?;
    }
    let mut defined =
        items.iter().flat_map(tools_added_by).filter(|entry| entry.get("reference").is_none());
    tools
        .add_deferred(|tools| defined.try_for_each(|tool| add_tool(tools, tool, None).map(drop)))?;
    tools.settle_names();
    Ok(())
}

/// Definitions of tools, and entries with a `reference` to one.
fn tools_added_by(item: &Value) -> impl Iterator<Item = &Value> {
    let tools = &item["tools"];
    list(match item["type"].as_str() {
        Some("additional_tools" | "tool_search_output") => tools,
        Some("configuration_update") => tools.get("replace").unwrap_or(&tools["add"]),
        _ => &Value::Null,
    })
    .map(|entry| entry.get("definition").unwrap_or(entry))
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

impl Reader<'_> {
    fn read(&mut self, item: &Value) -> Result<()> {
        let untyped = if item["role"].is_null() { "item_reference" } else { "message" };
        match item["type"].as_str().unwrap_or(untyped) {
            "message" if item["role"] == "assistant" => {
                self.builder.add_text(self.parts_of(&item["content"])?)
            }
            "message" => {
                self.builder.add(item["role"].clone(), self.parts_of(&item["content"])?)?
            }
            "reasoning" => {
                let written =
                    if list(&item["content"]).next().is_some() { "content" } else { "summary" };
                let thoughts = list(&item[written]).filter_map(|part| part["text"].as_str());
                thoughts.for_each(|thought| self.builder.add_reasoning(thought));
            }
            "function_call" => self.call(item, "call_id", item["arguments"].clone())?,
            "custom_tool_call" => self.call(item, "call_id", json!({"input": item["input"]}))?,
            "mcp_approval_request" => self.call(item, "id", item["arguments"].clone())?,
            kind @ "mcp_call" => {
                self.call(item, "id", item["arguments"].clone())?;
                self.add_result(item, result_in(kind, item).unwrap_or_default())?;
            }
            "tool_search_output" => {
                let mut parts = self.change_tools(item)?;
                parts.extend(parts.is_empty().then(|| "No tool was found.".into()));
                self.add_result(item, parts.into())?;
            }
            "additional_tools" | "configuration_update" => {
                let parts = self.change_tools(item)?;
                if !parts.is_empty() {
                    self.builder.add("system", parts)?;
                }
            }
            "current_time_reminder" => {
                let time =
                    item["current_time"].as_str().ok_or_else(|| self.lacks("current_time"))?;
                self.builder.add("system", vec![format!("The time is {time}.").into()])?;
            }
            "compaction" => {
                let note = "[A summary of earlier turns was left out here: only its provider can read it.]";
                self.builder.add("system", vec![note.into()])?;
            }
            // These items are about a provider's own tools and limits, or are a search with no results.
            "mcp_list_tools" | "reasoning_deadline" => {}
            "web_search_call" if item["results"].is_null() => {}
            "item_reference" if item["id"].is_null() => {
                return Err(self.wrong("needs a `type` or a `role`"));
            }
            "item_reference" => {
                return Err(
                    self.wrong("refers to an item, but nothing is stored; send the item itself")
                );
            }
            kind => self.read_tool_item(kind, item)?,
        }
        Ok(())
    }

    fn read_tool_item(&mut self, kind: &str, item: &Value) -> Result<()> {
        if let Some(Call { name, arguments, result }) = built_in_call(kind, item) {
            let id = if result.is_some() { &item["id"] } else { &item["call_id"] };
            self.builder.add_call(id, name, arguments, &Value::Null);
            return result.map_or(Ok(()), |result| self.add_result(item, result));
        }
        match result_in(kind, item) {
            Some(Value::Null) => Err(self.lacks("output")),
            Some(result) => self.add_result(item, result),
            None => Err(self.wrong(&format!("is of type `{kind}`, which is not supported"))),
        }
    }

    /// `id` names the member that holds the call's id.
    fn call(&mut self, item: &Value, id: &str, arguments: Value) -> Result<()> {
        let name = self.tools.name_of(item).ok_or_else(|| self.lacks("name"))?;
        item[id].as_str().ok_or_else(|| self.lacks(id))?;
        self.builder.add_call(&item[id], &name, arguments, &Value::Null);
        Ok(())
    }

    fn add_result(&mut self, item: &Value, content: Value) -> Result<()> {
        let id = match item["type"].as_str() {
            Some("mcp_approval_response") => &item["approval_request_id"],
            Some(kind) if kind.ends_with("_call") || kind == "local_shell_call_output" => {
                item.get("call_id").unwrap_or(&item["id"])
            }
            _ => &item["call_id"],
        };
        // Without an id, a result answers the first open call of its name, or of any.
        let name = self.tools.name_of(item).filter(|_| id.is_null());
        self.builder.add_result(content, json!({"tool_call_id": id, "name": name}))
    }

    /// Returns the parts that tell the model of the tools that `item` gives it or takes away.
    fn change_tools(&mut self, item: &Value) -> Result<Vec<Value>> {
        let added = self.names_in(tools_added_by(item))?;
        let taken = match item["tools"].get("replace") {
            Some(_) => &self.names_where(|_| true)? - &added,
            None => self.names_in(list(&item["tools"]["remove"]))?,
        };
        let removed = &mut self.builder.removed;
        let mut parts = Vec::from_iter(taken.iter().filter_map(|name| removed.remove(name)));
        parts.extend(added.iter().map(|name| removed.restore(name)));
        Ok(parts)
    }

    /// The model's names for the tools that `entries` define or refer to.
    fn names_in<'a>(
        &mut self,
        entries: impl Iterator<Item = &'a Value>,
    ) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for entry in entries.map(|entry| entry.get("reference").unwrap_or(entry)) {
            match (entry["type"].as_str(), entry["tools"].as_array()) {
                (Some("namespace"), Some(inner)) => {
                    let within =
                        |tool: &Value| json!({"name": tool["name"], "namespace": entry["name"]});
                    names.extend(inner.iter().filter_map(|tool| self.tools.name_of(&within(tool))));
                }
                (Some("namespace"), None) => {
                    names.extend(self.names_where(|namespace| {
                        namespace.is_some_and(|name| entry["name"] == name)
                    })?);
                }
                (Some("mcp"), _) => {}
                _ => names.extend(self.tools.name_of(entry)),
            }
        }
        names.retain(|name| self.tools.has(name));
        Ok(names)
    }

    /// The model's names for the tools whose namespace `is_meant`.
    fn names_where(&mut self, is_meant: impl Fn(Option<&str>) -> bool) -> Result<BTreeSet<String>> {
        self.changes += self.tools.names().count();
        if self.changes > MAX_TOOL_CHANGES {
            return Err(
                self.wrong(&format!("brings the changes of tools to more than {MAX_TOOL_CHANGES}"))
            );
        }
        let meant = self.tools.names().filter(|(_, namespace)| is_meant(*namespace));
        Ok(meant.map(|(name, _)| name.into()).collect())
    }

    /// The parts of `content`. `Message` accepts each, replaces it with a note or refuses it.
    fn parts_of(&self, content: &Value) -> Result<Vec<Value>> {
        match content {
            Value::String(_) => Ok(vec![content.clone()]),
            Value::Array(parts) => Ok(parts.clone()),
            _ => Err(self.wrong("needs content that is a string or a list of parts")),
        }
    }

    fn lacks(&self, name: &str) -> ApiError {
        self.wrong(&format!("lacks the string `{name}`"))
    }

    fn wrong(&self, complaint: &str) -> ApiError {
        ApiError::invalid(&self.builder.place, complaint)
    }
}
