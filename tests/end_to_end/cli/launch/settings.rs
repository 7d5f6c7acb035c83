//! What each agent is told.

use serde_json::{Value, json};

use super::stand_in::*;
use crate::support::http::{CHAT, MESSAGES, RESPONSES, Server};
use crate::support::*;

/// A name that must stay text in JSON, in TOML and in a shell.
const NAME: &str = "a \"b\"\\ $(c)\u{7f}\n.é/d";
const KEY: &str = "made-\"up";

/// Starts `agent` on a server with two models, so that only the right name is answered.
fn launch(agent: &str, variables: &[(&str, &str)]) -> (Launched, Server, Agents) {
    let mut serve = mlxcel("serve --context-length 4000", checkpoint("llava"));
    serve.args(["--api-key", KEY, "--served-model-name", NAME, "--served-model-name", "other"]);
    let server = Server::start(serve.arg("-m").arg(checkpoint("llama")));
    let agents = Agents::new();
    let mut command = agents.command(&format!("{agent} --port {}", port_of(&server)));
    command.env("MLXCEL_API_KEY", KEY).env("MLXCEL_MODEL", NAME).envs(variables.iter().copied());
    let launched = agents.start(command.args(["--", "--port", "two words", ""]));
    assert!(launched.arguments.ends_with(&["--port", "two words", ""].map(String::from)));
    assert!(launched.arguments.iter().all(|argument| !argument.contains("made-")));
    assert!(is_empty(&agents.home));
    (launched, server, agents)
}

#[test]
fn claude_code() {
    let theirs = [
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_CUSTOM_HEADERS",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "CLAUDE_CODE_USE_BEDROCK",
    ];
    let mut variables = Vec::from(theirs.map(|name| (name, "theirs")));
    variables.extend([("ANTHROPIC_BASE_URL", "theirs"), ("no_proxy", "a.test"), ("NO_PROXY", "")]);
    let (launched, _server, _agents) = launch("claude", &variables);
    let environment = &launched.environment;
    assert!(environment.values().all(|value| value != "theirs"), "{environment:?}");
    assert_eq!(launched.ask().json()["model"], NAME);
    for model in ["ANTHROPIC_DEFAULT_HAIKU_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"] {
        let key = &environment["ANTHROPIC_AUTH_TOKEN"];
        send(&launched.url(), MESSAGES, key, &environment[model]).json();
    }
    assert_eq!(environment["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"], "1");
    assert_eq!([&environment["no_proxy"], &environment["NO_PROXY"]], ["a.test,127.0.0.1"; 2]);
    let limits =
        json!({"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "4000", "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "1000"});
    assert_eq!(launched.arguments[..2], ["--settings".into(), json!({"env": limits}).to_string()]);
}

#[test]
fn codex() {
    let (launched, _server, _agents) = launch("codex", &[]);
    let settings = launched.arguments.chunks(2).take_while(|pair| pair[0] == "-c");
    let settings = Vec::from_iter(settings.map(|pair| pair[1].as_str())).join("\n");
    let config = toml::de::DeTable::parse(&settings).unwrap().into_inner();
    let get = |path: &[&str]| {
        path[1..]
            .iter()
            .fold(config[path[0]].get_ref(), |table, key| table.get(*key).unwrap().get_ref())
    };
    let text = |path: &[&str]| get(path).as_str().unwrap();
    let provider = |name| text(&["model_providers", text(&["model_provider"]), name]);
    for model in ["model", "review_model"] {
        let key = &launched.environment[provider("env_key")];
        assert_eq!(
            send(provider("base_url"), RESPONSES, key, text(&[model])).json()["model"],
            NAME
        );
    }
    assert_eq!(get(&["model_context_window"]).as_integer().unwrap().as_str(), "4000");
}

#[test]
fn opencode() {
    let theirs = r#"{"model": "a/b", "agent": {"plan": {"model": "a/b", "steps": 3}}, /* mine */}"#;
    let (launched, server, agents) = launch("opencode", &[("OPENCODE_CONFIG_CONTENT", theirs)]);
    let config: Value =
        serde_json::from_str(&launched.environment["OPENCODE_CONFIG_CONTENT"]).unwrap();
    let (name, model) = config["model"].as_str().unwrap().split_once('/').unwrap();
    let provider = &config["provider"][name];
    let [url, key] = ["baseURL", "apiKey"].map(|name| provider["options"][name].as_str().unwrap());
    assert_eq!(send(url, CHAT, key, model).json()["model"], NAME);
    assert_eq!(provider["models"][model]["limit"], json!({"context": 4000, "output": 1000}));
    assert_eq!(provider["models"][model]["modalities"]["input"], json!(["text", "image"]));
    assert_eq!(config["enabled_providers"], json!([name]));
    assert_eq!(config["small_model"], config["model"]);
    assert_eq!(config["agent"]["plan"], json!({"model": config["model"], "steps": 3}));

    let mut broken = agents.command(&format!("opencode other --port {}", port_of(&server)));
    broken.env("MLXCEL_API_KEY", KEY).env("OPENCODE_CONFIG_CONTENT", "[");
    broken.fails(1, "OPENCODE_CONFIG_CONTENT is not a JSON object");
    agents.command("opencode llama --port 0 --api-key {file:a}").fails(1, "would expand");
}
