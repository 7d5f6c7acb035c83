//! The real opencode.

use super::launched::User;
use super::rigged::rig;
use crate::support::*;

const SETTINGS: &str = r#"{
    "$schema": "https://opencode.ai/config.json",
    "provider": {"theirs": {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": "ELSEWHERE/v1", "apiKey": "theirs"},
        "models": {"large": {}}
    }},
    "model": "theirs/large",
    "small_model": "theirs/large",
    "agent": {"build": {"model": "theirs/large"}, "title": {"model": "theirs/large"}}
}"#;

/// Its last token tells the model whether the call's result and its own reasoning came back.
const TEMPLATE: &str = r#"
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for message in messages -%}
    {{ message.role }}: {{ message.reasoning_content }} {{ message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- "<tool_call>" ~ call.function | tojson ~ "</tool_call>" }}
    {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}
    {%- if messages[-1].role != "tool" %}<asked>
    {%- elif "forty-two" in messages[-1].content and messages[-2].reasoning_content == "Hm." %}<answered>
    {%- else %}<failed>{% endif %}
{%- endif %}"#;
const CALL: &str = r#"<think>Hm.</think> <tool_call>{"name": "bash", "arguments": {"command": "echo forty'-'two", "description": "Counts"}}</tool_call>"#;

#[test]
#[ignore = "needs MLXCEL_OPENCODE and no network but loopback; see scripts/check-opencode"]
fn launched_it_runs_a_call_and_returns_its_result() {
    let chains =
        [["<asked>", CALL], ["<answered>", "It came back."], ["<failed>", "Something was lost."]];
    let model = rig("mistral", TEMPLATE, &chains.each_ref().map(|chain| &chain[..]));
    let user =
        User::new("MLXCEL_OPENCODE").with_settings(".config/opencode/opencode.json", SETTINGS);
    let mut opencode = user.launch("--port 0");
    opencode.env("MLXCEL_MODEL", model.path()).args(["run", "--format", "json", "Go."]);
    let events = user.events_of(&mut opencode);
    assert!(joined(&events, "/part/state/output").contains("forty-two"), "{events:?}");
    assert!(joined(&events, "/part/text").ends_with("It came back."), "{events:?}");
    let cached = &events.last().unwrap()["part"]["tokens"]["cache"]["read"];
    assert!(cached.as_u64() > Some(1000), "{events:?}");
}
