//! The tools of a request, each offered to the model as a function.

use std::collections::HashMap;
use std::sync::Once;

use mlxcel::{Chat, GenerateOptions, InputGrammar, ToolChoice};
use serde_json::{Value, json};

use crate::error::{ApiError, Result};

/// Bounds a namespace's name, of which each of its tools holds a copy. OpenAI allows 64 bytes.
const MAX_NAMESPACE_BYTES: usize = 256;
/// The built-in tools, whose type is also their name.
const BUILT_IN: [&str; 2] = ["apply_patch", "tool_search"];

/// A tool as the client knows it.
#[derive(Clone)]
pub(crate) struct DeclaredTool {
    pub name: String,
    pub namespace: Option<String>,
    pub kind: ToolKind,
    grammar: Option<InputGrammar>,
}

/// What a call of a tool is to the client.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ToolKind {
    Function,
    /// A tool that takes free text, which the model writes as the argument `input`.
    Custom,
    /// The Responses API's `tool_search`, where the client runs it.
    Search,
    /// The Responses API's `apply_patch`.
    Patch,
}

/// The tools of a request, under the client's names and under the model's.
#[derive(Default)]
pub struct Tools {
    /// Whether the tools came in the older `functions`. A call is then reported as `function_call`.
    pub(crate) are_functions: bool,
    /// Each tool in the form that a template takes. [`Self::offer`] moves them to the chat.
    functions: Vec<(DeclaredTool, Value)>,
    /// The tools, by the name that the model sees.
    offered: HashMap<String, DeclaredTool>,
    /// The model's name for each tool, by the client's namespace and name.
    names: HashMap<(Option<String>, String), String>,
    has_left_out: bool,
    /// Set if a provider's tool search was left out. Nothing would then find the deferred tools, so
    /// they are shown from the start.
    shows_deferred: bool,
}

impl DeclaredTool {
    fn function(name: &str) -> Self {
        Self { name: name.into(), namespace: None, kind: ToolKind::Function, grammar: None }
    }
}

impl Tools {
    /// Adds a tool of chat completions, which a template sees as it came.
    pub(crate) fn add_wrapped(&mut self, tool: Value) -> Result<()> {
        match tool["type"].as_str() {
            Some("function") => self.functions.push((declare(&tool["function"], None)?, tool)),
            Some("custom") => self.add_custom(&tool["custom"], None)?,
            _ => return Err(ApiError::invalid("tools", "must each be of type function or custom")),
        }
        Ok(())
    }

    /// Adds a function from a file, which may lack its wrapper, or be of a form that only its
    /// template knows.
    pub(crate) fn add_as_it_is(&mut self, tool: Value) {
        let name = tool.get("function").unwrap_or(&tool)["name"].as_str().unwrap_or_default();
        self.functions.push((DeclaredTool::function(name), tool));
    }

    /// `tool` has a `name`, and perhaps a `description`, `strict` and `defer_loading`.
    pub(crate) fn add_function(
        &mut self,
        tool: &Value,
        parameters: &Value,
        namespace: Option<&str>,
    ) -> Result<()> {
        self.add(ToolKind::Function, tool, parameters, namespace)
    }

    pub(crate) fn add_custom(&mut self, tool: &Value, namespace: Option<&str>) -> Result<()> {
        let grammar = tool["format"].get("grammar").unwrap_or(&tool["format"]);
        let description = match (grammar["syntax"].as_str(), grammar["definition"].as_str()) {
            (Some(syntax), Some(definition)) => {
                format!("Text that fits this {syntax} grammar:\n{definition}")
            }
            _ => "The tool's input, as free text".into(),
        };
        let parameters = json!({"type": "object", "required": ["input"], "additionalProperties": false,
            "properties": {"input": {"type": "string", "description": description}}});
        self.add(ToolKind::Custom, tool, &parameters, namespace)?;
        if let (Some((declared, _)), Some(syntax), Some(definition)) =
            (self.functions.last_mut(), grammar["syntax"].as_str(), grammar["definition"].as_str())
        {
            let (syntax, definition) = (syntax.into(), definition.into());
            declared.grammar = Some(InputGrammar { syntax, definition });
        }
        Ok(())
    }

    /// Adds `tool` as a function with these `parameters`, whatever its `kind`.
    pub(crate) fn add(
        &mut self,
        kind: ToolKind,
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
        let mut wrapped = json!({"type": "function", "function": function});
        if tool["defer_loading"] == true {
            wrapped["defer_loading"] = true.into();
        }
        self.functions.push((DeclaredTool { kind, ..declare(tool, namespace)? }, wrapped));
        Ok(())
    }

    /// Skips a tool that only a provider can run, such as a web search.
    pub(crate) fn leave_out(&mut self, kind: &str) {
        self.has_left_out = true;
        self.shows_deferred |= kind.starts_with("tool_search");
        static LOGGED: Once = Once::new();
        LOGGED.call_once(|| {
            tracing::warn!("tools that only a provider can run, such as web_search, are left out");
        });
    }

    /// Adds, with `add`, the tools that a conversation defines on its way. Each is shown where it is
    /// referred to. A second definition of a tool takes the place of the first.
    pub(crate) fn add_deferred(&mut self, add: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let listed = self.functions.len();
        add(self)?;
        let added = self.functions.split_off(listed);
        let key = |declared: &DeclaredTool| (declared.namespace.clone(), declared.name.clone());
        let known = self.functions.iter().map(|(declared, _)| key(declared));
        let mut places: HashMap<_, _> = known.zip(0..).collect();
        for (declared, mut tool) in added {
            let place = *places.entry(key(&declared)).or_insert(self.functions.len());
            if let Some(first) = self.functions.get_mut(place) {
                first.0 = declared;
                first.1["function"] = tool["function"].take();
            } else {
                tool["defer_loading"] = true.into();
                self.functions.push((declared, tool));
            }
        }
        Ok(())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.offered.contains_key(name)
    }

    /// Each tool's name for the model, with its namespace.
    pub(crate) fn names(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.offered.iter().map(|(name, tool)| (name.as_str(), tool.namespace.as_deref()))
    }

    /// Names the tools for the model. One within a namespace keeps its name, unless another has it too.
    pub(crate) fn settle_names(&mut self) {
        let mut counts = HashMap::<String, usize>::new();
        for (declared, _) in &self.functions {
            *counts.entry(declared.name.clone()).or_default() += 1;
        }
        for (declared, function) in &mut self.functions {
            let name = match &declared.namespace {
                Some(namespace) if counts[&declared.name] > 1 => {
                    let name = format!("{namespace}__{}", declared.name);
                    function["function"]["name"] = name.as_str().into();
                    name
                }
                _ => declared.name.clone(),
            };
            self.names.insert((declared.namespace.clone(), declared.name.clone()), name.clone());
            self.offered.insert(name, declared.clone());
        }
    }

    /// The model's name for the tool that `reference` names.
    pub(crate) fn name_of(&self, reference: &Value) -> Option<String> {
        let wrapped = ["function", "custom"].iter().find_map(|kind| reference.get(kind));
        let built_in = reference["type"].as_str().filter(|kind| BUILT_IN.contains(kind));
        let name = wrapped.unwrap_or(reference)["name"].as_str().or(built_in)?;
        let key = (reference["namespace"].as_str().map(String::from), name.to_owned());
        Some(self.names.get(&key).cloned().unwrap_or(key.1))
    }

    /// The tool that the model calls `name`. The model may have made the name up.
    pub(crate) fn called(&self, name: &str) -> DeclaredTool {
        self.offered.get(name).cloned().unwrap_or_else(|| DeclaredTool::function(name))
    }

    /// Hands the tools to `chat`. `choice` is a `tool_choice` of either of OpenAI's APIs. The model
    /// sees every tool whatever the choice, so that the start of its prompt stays in the cache.
    pub(crate) fn offer(
        &mut self,
        choice: Option<Value>,
        chat: &mut Chat,
        options: &mut GenerateOptions,
    ) -> Result<()> {
        let mut functions = Vec::from_iter(self.functions.drain(..).map(|(_, function)| function));
        if self.shows_deferred {
            for function in functions.iter_mut().filter_map(Value::as_object_mut) {
                function.shift_remove("defer_loading");
            }
        }
        let grammars = self
            .offered
            .iter_mut()
            .filter_map(|(name, tool)| Some((name.clone(), tool.grammar.take()?)));
        options.input_grammars = grammars.collect();
        let choice = choice.unwrap_or("auto".into());
        let mut mode = &choice;
        if choice["type"] == "allowed_tools" {
            let allowed = choice.get("allowed_tools").unwrap_or(&choice);
            options.allowed_tools = Some(self.names_in(&allowed["tools"])?);
            mode = &allowed["mode"];
        }
        // The client would take the model's own prose for what the provider found.
        if functions.is_empty() && self.has_left_out && mode != "none" {
            let complaint = "needs a tool that only a provider can run, such as web_search, and \
                             this server runs none";
            let param = if mode == "auto" { "tools" } else { "tool_choice" };
            return Err(ApiError::invalid(param, complaint));
        }
        options.tool_choice = match (mode.as_str(), self.name_of(mode)) {
            (Some("none"), _) => ToolChoice::None,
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

    /// The model's names for the tools that a choice allows.
    fn names_in(&self, allowed: &Value) -> Result<Vec<String>> {
        let names = allowed.as_array().into_iter().flatten().filter_map(|tool| self.name_of(tool));
        let check = |name: String| {
            if self.offered.contains_key(&name) {
                return Ok(name);
            }
            let complaint = format!("allows `{name}`, which is not among `tools`");
            Err(ApiError::invalid("tool_choice", complaint))
        };
        names.map(check).collect()
    }
}

fn declare(tool: &Value, namespace: Option<&str>) -> Result<DeclaredTool> {
    let name = tool["name"].as_str().filter(|name| !name.is_empty());
    let name =
        name.ok_or_else(|| ApiError::invalid("tools", "must each have a function's `name`"))?;
    if namespace.is_some_and(|namespace| namespace.len() > MAX_NAMESPACE_BYTES) {
        let complaint = format!("has a namespace whose name is over {MAX_NAMESPACE_BYTES} bytes");
        return Err(ApiError::invalid("tools", complaint));
    }
    Ok(DeclaredTool { namespace: namespace.map(String::from), ..DeclaredTool::function(name) })
}
