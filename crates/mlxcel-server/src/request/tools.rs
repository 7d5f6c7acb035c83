//! The tools of a request, each offered to the model as a function.

use std::collections::{HashMap, HashSet};
use std::sync::Once;

use mlxcel::{Chat, GenerateOptions, ToolChoice};
use serde_json::{Value, json};

use crate::error::{ApiError, Result};

/// A tool as the client knows it.
#[derive(Clone)]
pub(crate) struct Declared {
    pub name: String,
    pub namespace: Option<String>,
    /// It takes free text, which the model writes as the argument `input`.
    pub is_custom: bool,
}

#[derive(Default)]
pub(crate) struct Tools {
    /// Whether the model still sees them if it may call none.
    pub stay_when_unused: bool,
    /// As a template takes them, until they are offered.
    functions: Vec<(Declared, Value)>,
    /// By the name that the model sees.
    offered: HashMap<String, Declared>,
    /// That name, by the namespace and the name that the client has.
    names: HashMap<(Option<String>, String), String>,
}

impl Tools {
    /// Adds a tool of chat completions, which a template sees as it came.
    pub fn add_wrapped(&mut self, tool: Value) -> Result<()> {
        match tool["type"].as_str() {
            Some("function") => self.push(declare(&tool["function"], None)?, tool),
            Some("custom") => self.add_custom(&tool["custom"], None)?,
            _ => return Err(ApiError::invalid("tools", "must each be of type function or custom")),
        }
        Ok(())
    }

    /// `tool` has a `name`, and perhaps a `description` and `strict`.
    pub fn add_function(
        &mut self,
        tool: &Value,
        parameters: &Value,
        namespace: Option<&str>,
    ) -> Result<()> {
        let mut function = json!({"name": tool["name"], "description": tool["description"],
            "parameters": parameters, "strict": (tool["strict"] == true).then_some(true)});
        function
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        self.push(declare(tool, namespace)?, json!({"type": "function", "function": function}));
        Ok(())
    }

    pub fn add_custom(&mut self, tool: &Value, namespace: Option<&str>) -> Result<()> {
        let grammar = tool["format"].get("grammar").unwrap_or(&tool["format"]);
        let description = match (grammar["syntax"].as_str(), grammar["definition"].as_str()) {
            (Some(syntax), Some(definition)) => {
                format!("Text that fits this {syntax} grammar:\n{definition}")
            }
            _ => "The tool's input, as free text".into(),
        };
        let parameters = json!({"type": "object", "required": ["input"], "additionalProperties": false,
            "properties": {"input": {"type": "string", "description": description}}});
        self.add_function(tool, &parameters, namespace)?;
        self.functions.last_mut().into_iter().for_each(|(declared, _)| declared.is_custom = true);
        Ok(())
    }

    /// For a tool that only a provider can run, such as a web search.
    pub fn leave_out(&self) {
        static LOGGED: Once = Once::new();
        LOGGED.call_once(|| {
            tracing::warn!("tools that only a provider can run, such as web_search, are left out");
        });
    }

    /// Names the tools for the model. One within a namespace keeps its name, unless another has it too.
    pub fn settle_names(&mut self) {
        let mut counts = HashMap::<String, usize>::new();
        for (declared, _) in &self.functions {
            *counts.entry(declared.name.clone()).or_default() += 1;
        }
        for (declared, function) in &mut self.functions {
            let name = match &declared.namespace {
                Some(namespace) if counts[&declared.name] > 1 => {
                    format!("{namespace}__{}", declared.name)
                }
                _ => declared.name.clone(),
            };
            function["function"]["name"] = name.as_str().into();
            self.names.insert((declared.namespace.clone(), declared.name.clone()), name.clone());
            self.offered.insert(name, declared.clone());
        }
    }

    /// The model's name for the tool that `reference` names.
    pub fn name_of(&self, reference: &Value) -> Option<String> {
        let wrapped = ["function", "custom"].iter().find_map(|kind| reference.get(kind));
        let name = wrapped.unwrap_or(reference)["name"].as_str()?;
        let key = (reference["namespace"].as_str().map(String::from), name.to_owned());
        Some(self.names.get(&key).cloned().unwrap_or(key.1))
    }

    /// The tool that the model calls `name`. It may have made one up.
    pub fn called(&self, name: &str) -> Declared {
        let unknown = || Declared { name: name.into(), namespace: None, is_custom: false };
        self.offered.get(name).cloned().unwrap_or_else(unknown)
    }

    /// Hands the tools to `chat`. `choice` is a `tool_choice` of either of OpenAI's APIs.
    pub fn offer(
        &mut self,
        choice: Option<Value>,
        chat: &mut Chat,
        options: &mut GenerateOptions,
    ) -> Result<()> {
        let mut functions: Vec<Value> =
            self.functions.drain(..).map(|(_, function)| function).collect();
        let choice = choice.unwrap_or("auto".into());
        let mut mode = &choice;
        if choice["type"] == "allowed_tools" {
            let allowed = choice.get("allowed_tools").unwrap_or(&choice);
            let listed = allowed["tools"].as_array().into_iter().flatten();
            let names: HashSet<String> = listed.filter_map(|tool| self.name_of(tool)).collect();
            if let Some(unknown) = names.iter().find(|name| !self.offered.contains_key(*name)) {
                return Err(ApiError::invalid(
                    "tool_choice",
                    format!("allows `{unknown}`, which is not among `tools`"),
                ));
            }
            functions.retain(|tool| {
                tool["function"]["name"].as_str().is_some_and(|name| names.contains(name))
            });
            mode = &allowed["mode"];
        }
        options.tool_choice = match (mode.as_str(), self.name_of(mode)) {
            (Some("none"), _) if self.stay_when_unused => ToolChoice::Unparsed,
            (Some("none"), _) => return Ok(()),
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("required"), _) if !functions.is_empty() => ToolChoice::Required,
            (_, Some(name)) if self.offered.contains_key(&name) => ToolChoice::Named(name),
            _ => {
                let complaint =
                    "must be none, auto, required with `tools`, or a function among them";
                return Err(ApiError::invalid("tool_choice", complaint));
            }
        };
        chat.tools = (!functions.is_empty()).then_some(functions);
        Ok(())
    }

    fn push(&mut self, declared: Declared, function: Value) {
        self.functions.push((declared, function));
    }
}

fn declare(tool: &Value, namespace: Option<&str>) -> Result<Declared> {
    let name = tool["name"].as_str().filter(|name| !name.is_empty());
    let name =
        name.ok_or_else(|| ApiError::invalid("tools", "must each have a function's `name`"))?;
    Ok(Declared { name: name.into(), namespace: namespace.map(String::from), is_custom: false })
}
