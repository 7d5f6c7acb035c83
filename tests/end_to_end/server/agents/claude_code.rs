//! Claude Code's tool loop and its next conversation, and how much of them comes from the cache.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::launched::{User, manual_for};
use super::rigged::rig;
use crate::library::fitting::says;
use crate::support::http::*;
use crate::support::*;

/// Full attention, a sliding window, and recurrent layers.
const FAMILIES: [&str; 3] = ["llama", "gemma3_text", "qwen3_5_text"];
/// Claude Code sends a reminder after some calls with no word for the user.
const CALLS: [(&str, &str); 7] = [
    ("Read", r#"{"file_path": "cat.png"}"#),
    ("ToolSearch", r#"{"query": "select:NotebookEdit"}"#),
    ("Bash", r#"{"command": "echo 1"}"#),
    ("Bash", r#"{"command": "echo 2"}"#),
    ("Bash", r#"{"command": "echo 3"}"#),
    ("Bash", r#"{"command": "echo 4"}"#),
    ("Bash", r#"{"command": "echo 5"}"#),
];
const SUCCESS: &str = "All came back.";

/// Like Qwen3.6's, it begins with the tools, takes no late system message, and shows reasoning only
/// since the user last spoke. Its last token tells the model which call is next, or how the loop went.
const TEMPLATE: &str = r#"
{%- set ns = namespace(question=0, calls=0, results="") %}
{%- for message in messages %}
    {%- if message.role == "user" %}{% set ns.question = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}[tools]{{ tools | tojson }}{% endif %}
{%- for message in messages %}
    {%- if message.role == "system" and not loop.first %}{{ raise_exception("system first") }}{% endif -%}
    [{{ message.role }}]
    {%- if message.reasoning_content and loop.index > ns.question %}
        {{- "<think>" ~ message.reasoning_content ~ "</think>" }}
        {%- set ns.calls = ns.calls + 1 %}
    {%- endif %}
    {%- if message.role == "tool" %}{% set ns.results = ns.results ~ message.content %}{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- "<tool_call>" ~ call.function | tojson ~ "</tool_call>" }}
    {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}
    {%- if messages | selectattr("role", "eq", "assistant") | list | length > ns.calls %}<failed>
    {%- elif ns.calls < 7 %}<call{{ ns.calls }}>
    {%- elif "An image was left out" in ns.results and "notebook_path" in ns.results
        and "<system-reminder>" in ns.results %}<passed>
    {%- else %}<failed>{% endif %}
{%- endif %}"#;

fn serve(family: &str) -> (Server, TempDir) {
    let call = |(index, (name, arguments))| {
        let call =
            format!(r#"<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>"#);
        [format!("<call{index}>"), format!("<think>Step {index}.</think> {call}")]
    };
    let calls = Vec::from_iter(CALLS.into_iter().enumerate().map(call));
    let mut chains = Vec::from_iter(calls.iter().map(|[cue, call]| [cue.as_str(), call]));
    chains.extend([["<passed>", SUCCESS], ["<failed>", "Something was lost."]]);
    let model = rig(family, TEMPLATE, &Vec::from_iter(chains.iter().map(|chain| &chain[..])));
    (Server::start(&mut mlxcel("serve", model.path())), model)
}

/// A prompt's tokens, and those of them that came from the cache.
fn tokens_in(usage: &Value) -> (u64, u64) {
    let cached = usage["cache_read_input_tokens"].as_u64().unwrap();
    (usage["input_tokens"].as_u64().unwrap() + cached, cached)
}

/// `converse` runs the loop for a question, and returns the usage of each of its requests.
fn assert_cached(converse: impl Fn(&Server, &str) -> Vec<Value>) {
    let mut shared_start = None;
    for family in FAMILIES {
        let (server, _model) = serve(family);
        let [first, second] = ["Go.", "Again."].map(|question| converse(&server, question));
        assert_eq!(first.len(), CALLS.len() + 1);
        // Full attention goes back to any token, so it finds all that the two conversations share.
        let (prompt, cached) = tokens_in(&second[0]);
        let shared_start = *shared_start.get_or_insert(cached);
        assert!(4 * shared_start > 3 * prompt, "{shared_start} of {prompt}");
        // In a loop, each request has seen the whole prompt before it.
        let in_loop = first.windows(2).map(|pair| (tokens_in(&pair[1]).1, tokens_in(&pair[0]).0));
        let counts = Vec::from_iter(in_loop.chain([(cached, shared_start)]));
        println!("{family}: cached and seen, the second conversation last: {counts:?}");
        assert!(
            counts.iter().all(|(cached, seen)| 100 * cached >= 95 * seen),
            "{family}: {counts:?}"
        );
    }
}

/// Runs the loop with requests of Claude Code's form. Returns the usage of each.
fn imitate(server: &Server, question: &str) -> Vec<Value> {
    let tool = |name: &str| json!({"name": name, "description": "Does it. ".repeat(30), "input_schema": {}});
    let mut tools = Vec::from(["Bash", "Read", "ToolSearch"].map(tool));
    let mut messages = vec![says("user", question), says("system", "The environment.")];
    let mut usages = Vec::new();
    loop {
        let body = json!({"max_tokens": 9, "system": "Be good. ".repeat(50), "tools": tools, "messages": messages});
        let mut reply = server.send(MESSAGES, body).json();
        usages.push(reply["usage"].take());
        let last = reply["content"].as_array().unwrap().last().unwrap();
        let content = match last["name"].as_str() {
            None => {
                assert_eq!(last["text"], SUCCESS);
                return usages;
            }
            Some("Read") => {
                json!([{"type": "image", "source": {"type": "base64", "data": "AAAA"}}])
            }
            Some("ToolSearch") => {
                let schema = json!({"required": ["notebook_path"]});
                tools.insert(
                    1,
                    json!({"name": "NotebookEdit", "input_schema": schema, "defer_loading": true}),
                );
                json!([{"type": "tool_reference", "tool_name": "NotebookEdit"}])
            }
            Some(_) => "A line. ".repeat(30).into(),
        };
        let result = json!({"type": "tool_result", "tool_use_id": last["id"], "content": content});
        messages.extend([says("assistant", reply["content"].take()), says("user", [result])]);
        messages.extend((usages.len() == 5).then(|| says("system", "Keep the user informed.")));
    }
}

#[test]
fn requests_of_its_form_come_from_the_cache() {
    assert_cached(imitate);
}

#[test]
fn a_prompt_is_cached_up_to_each_cache_control() {
    let marked = |text: String| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let document = || marked("A page. ".repeat(100));
    let tools = json!([{"name": "f", "description": "Does it. ".repeat(100), "input_schema": {}, "cache_control": {}}]);
    let plain = |text: &str| json!({"type": "text", "text": text});
    let bodies = |ending: &str| {
        let question = [says("user", "Go.")];
        [
            (MESSAGES, json!({"messages": [says("user", [document(), plain(ending)])]})),
            (MESSAGES, json!({"system": [document(), plain(ending)], "messages": question})),
            (MESSAGES, json!({"tools": tools, "system": ending, "messages": question})),
            (
                CHAT,
                json!({"messages": [says("user", [marked("Another </s> page. ".repeat(60)), plain(ending)])]}),
            ),
        ]
    };
    for family in FAMILIES {
        let (server, _model) = serve(family);
        let [first, second] = ["1 ", "2 "].map(|word| bodies(&word.repeat(100)));
        for ((route, first), (_, second)) in first.into_iter().zip(second) {
            let [_, usage] = [first, second].map(|body| {
                server.send(route, with(body, json!({"max_tokens": 1}))).json()["usage"].take()
            });
            let cached = usage
                .get("cache_read_input_tokens")
                .unwrap_or(&usage["prompt_tokens_details"]["cached_tokens"]);
            let prompt = usage["prompt_tokens"].as_u64().unwrap_or_else(|| tokens_in(&usage).0);
            // What differs has 200 characters.
            assert!(prompt > 600 && prompt - cached.as_u64().unwrap() < 230, "{family}: {usage}");
        }
    }
}

/// Returns the usage of each of its requests.
fn run_claude_code(user: &User, claude: &mut Command, question: &str) -> Vec<Value> {
    fs::copy(fixtures().join("cat.png"), user.work.path().join("cat.png")).unwrap();
    claude.args(["--print", question, "--output-format", "stream-json"]);
    let events = user.events_of(claude.args(["--verbose", "--include-partial-messages"]));
    assert_eq!(events.last().unwrap()["result"], SUCCESS, "{events:?}");
    let ends = events.iter().filter(|event| event["event"]["type"] == "message_delta");
    ends.map(|event| event["event"]["usage"].clone()).collect()
}

fn user_of_another_provider() -> User {
    let variables = json!({
        "ANTHROPIC_BASE_URL": "ELSEWHERE",
        "ANTHROPIC_API_KEY": "theirs",
        "ANTHROPIC_AUTH_TOKEN": "theirs",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "999000",
        // By itself, Claude Code sends the reminder only to models that it knows.
        "CLAUDE_CODE_SILENT_TURN_REMINDER": "1",
    });
    let settings = json!({"model": "theirs", "env": variables});
    User::new("MLXCEL_CLAUDE_CODE").with_settings(".claude/settings.json", &settings.to_string())
}

#[test]
#[ignore = "needs MLXCEL_CLAUDE_CODE and no network but loopback; see scripts/check-claude-code"]
fn the_real_one_finishes_its_loop_from_the_cache() {
    let user = user_of_another_provider();
    assert_cached(|server, question| {
        let (_, port) = server.address.split_once(':').unwrap();
        run_claude_code(&user, &mut user.launch(&format!("--port {port}")), question)
    });
}

#[test]
#[ignore = "needs MLXCEL_CLAUDE_CODE and no network but loopback; see scripts/check-claude-code"]
fn the_real_one_knows_the_context_of_its_own_server() {
    let user = user_of_another_provider();
    let mut claude = user.launch("--port 0 --context-length 77000");
    claude.env("MLXCEL_MODEL", checkpoint("llama"));
    let events = user.events_of(claude.args(["--print", "/context", "--output-format", "json"]));
    assert!(joined(&events, "/result").contains(" / 77k"), "{events:?}");
}

#[test]
#[ignore = "needs MLXCEL_CLAUDE_CODE and no network but loopback; see scripts/check-claude-code"]
fn the_settings_of_the_manual_work_too() {
    let (server, _model) = serve("gemma3_text");
    let (user, manual) = (User::new("MLXCEL_CLAUDE_CODE"), manual_for(&server.address));
    let variables = manual.lines().filter_map(|line| line.strip_prefix("export ")?.split_once('='));
    run_claude_code(&user, user.agent().envs(variables), "Go.");
}
