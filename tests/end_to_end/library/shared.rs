//! Other people's configs and chat templates, which the repository does not hold. These tests run on
//! request, with `MLXCEL_SHARED` naming a folder that has `hub-configs/` and `chat-templates/`, and
//! both again under `current/` and `autumn/`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::{Value, json};

use crate::library::fitting::growing::round_and;
use crate::library::fitting::random::Conversation;
use crate::library::fitting::tools::awkward_tools;
use crate::library::fitting::{call, calls, chat, result, says, tokenizer};
use crate::support::*;

/// The configs under `autumn/` whose families load.
const AUTUMN_CONFIGS: [&str; 26] = [
    "deepseek-v4-flash",
    "deepseek-v4-flash-mlx-4bit",
    "flint-mlx-4bit",
    "glm-5.2",
    "glm-5.3-flash-mlx-4bit",
    "glm-ocr",
    "glm-ocr-mlx-bf16",
    "granite-3.3-8b",
    "granite-4.0-h-1b",
    "granite-4.0-h-small",
    "kimi-k2.5",
    "laguna-xs-2.1-mlx-nvfp4",
    "laguna-xs.2",
    "laguna-xs.2-int4",
    "lfm2-vl-1.6b",
    "lfm3-1.7b",
    "ling-3.0-tiny-mlx-4bit",
    "mistral-small-4",
    "modernbert-base",
    "muse-glimmer-30b",
    "nemotron-3.5-lightning-nvfp4",
    "nomic-embed-text-v1.5",
    "north-mini-code",
    "qwen2.5-vl-7b",
    "qwen3.6-27b-nvfp4",
    "qwen3.8-flash-next-mlx-4bit",
];

/// Templates and conversations of which transformers loses a part or a setting, or adds an empty
/// message, with a sign of the repair.
const REPAIRED: [(&str, &str, &str); 13] = [
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "agent", "Looking."),
    ("cohere2-moe", "agent", "Looking."),
    ("glm-5.2", "thinking", "Effort: High"),
    ("granite-3.3", "agent", r#""days": 2"#),
    ("granite-3.3", "tools", r#""days": 2"#),
    ("inkling", "not-thinking", "effort level: 0<"),
    ("inkling", "tools", "?<|end_message|><|message_model|>weather"),
    ("lfm2", "agent", r#""unit":"C""#),
    ("lfm2", "tools", r#""days":2"#),
    ("ministral-3-reasoning", "agent", "[THINK]Two places.[/THINK]Looking."),
    ("ministral-3-reasoning", "thinking", "[THINK]Hm.[/THINK]Because."),
    ("muse-glimmer", "agent", "Looking."),
    ("muse-glimmer", "thinking", "strength: low"),
];

/// `expected` has, by template and conversation, a prompt, a refusal, or null where Python crashes.
fn assert_renderings(expected: &Value, templates: &Path, conversations: &Path) {
    let expected = expected.as_object().unwrap();
    assert!(!expected.is_empty());
    let mut failures = Vec::new();
    for (template, renderings) in expected {
        for (conversation, expected) in
            renderings.as_object().unwrap().iter().filter(|(_, expected)| !expected.is_null())
        {
            let file = conversations.join(format!("{conversation}.json"));
            let mut command = mlxcel("tokenize", checkpoint("llama"));
            command.arg("--chat-template").arg(templates.join(format!("{template}.jinja")));
            command.arg("--messages").arg(&file);
            // transformers shows these templates' models no tools. We spell them out.
            let hides_tools = read_json(&file)["tools"].is_array()
                && !expected.to_string().contains("How many days");
            let output = command.arg("--json").output().unwrap();
            let got = match serde_json::from_slice::<Value>(&output.stdout) {
                Ok(record) => record["prompt"].as_str().unwrap().to_owned(),
                Err(_) => String::from_utf8(output.stderr).unwrap(),
            };
            let repaired =
                REPAIRED.iter().find(|case| case.0 == template && case.1 == conversation);
            let agrees = match (expected.as_str(), repaired) {
                _ if hides_tools => got.contains("How many days") && got.contains("4.5"),
                (Some(expected), Some((_, _, sign))) => {
                    got.contains(sign) && !expected.contains(sign)
                }
                (Some(expected), None) => got == expected,
                // What a template refuses is fitted to it.
                (None, _) => {
                    read_json(&file)["messages"].as_array().unwrap().iter().all(|message| {
                        got.contains(
                            message["content"].as_str().unwrap().lines().next().unwrap_or(""),
                        )
                    })
                }
            };
            if !agrees || !output.status.success() {
                failures.push(format!("{template} {conversation}: {got:?}, not {expected}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_templates_render_exactly() {
    let folder = shared("chat-templates");
    assert_renderings(&read_json(folder.join("expected.json")), &folder, &folder);
}

#[test]
#[ignore = "needs MLXCEL_SHARED, and MLXCEL_PYTHON with transformers"]
fn current_templates_render_as_transformers_renders_them() {
    for folder in ["current", "autumn"] {
        let templates = shared(&format!("{folder}/chat-templates"));
        for conversations in [shared("chat-templates"), fixtures().join("conversations")] {
            let folders = [&checkpoint("llama"), &templates, &conversations];
            let expected = python("render_templates.py").args(folders).stdout_text();
            let expected = serde_json::from_str(&expected).unwrap();
            assert_renderings(&expected, &templates, &conversations);
        }
    }
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_configs_have_the_parameters_that_transformers_counts() {
    for folder in ["hub-configs", "current/hub-configs", "autumn/hub-configs"].map(shared) {
        let counts = read_json(folder.join("parameters.json"));
        // An assistant only drafts for another model.
        let is_counted = |name: &str| {
            !name.ends_with("-assistant")
                && (!folder.ends_with("autumn/hub-configs") || AUTUMN_CONFIGS.contains(&name))
        };
        for (name, expected) in
            counts.as_object().unwrap().iter().filter(|(name, _)| is_counted(name))
        {
            let counted =
                mlxcel("inspect", folder.join(name)).json()["parameters"].as_f64().unwrap();
            // `parameters.json` leaves audio towers out. These are transformers' counts of those.
            let of_audio = match name.as_str() {
                "gemma-4-e2b" => 307_183_904.0,
                "gemma-4-e4b" => 308_756_768.0,
                _ => 0.0,
            };
            let expected = expected.as_f64().unwrap() + of_audio;
            assert!((counted / expected - 1.0).abs() < 0.01, "{name}: {counted}, not {expected}");
        }
    }
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn chats_end_where_published_templates_end_them() {
    for (template, token) in [
        ("autumn/chat-templates/cohere2-moe.jinja", "<|END_TEXT|>"),
        ("autumn/chat-templates/deepseek-v4.jinja", "<｜end▁of▁sentence｜>"),
        ("autumn/chat-templates/laguna-v8.jinja", "</assistant>"),
        ("autumn/chat-templates/muse-glimmer.jinja", "<|eot|>"),
        ("autumn/chat-templates/qwen2.5-vl.jinja", "<|im_end|>"),
        ("autumn/chat-templates/smollm3.jinja", "<|im_end|>"),
        ("current/chat-templates/cohere2.jinja", "<|END_RESPONSE|>"),
        ("current/chat-templates/gemma-4-31b.jinja", "<turn|>"),
        ("current/chat-templates/gemma-4-e2b.jinja", "<turn|>"),
        ("current/chat-templates/gpt-oss.jinja", "<|return|>"),
        ("current/chat-templates/lfm2.jinja", "<|im_end|>"),
        ("current/chat-templates/lfm2.5.jinja", "<|im_end|>"),
        ("current/chat-templates/minimax-m2.jinja", "[e~["),
        ("current/chat-templates/qwen3-vl.jinja", "<|im_end|>"),
        ("current/chat-templates/qwen3.5.jinja", "<|im_end|>"),
        ("current/chat-templates/qwen3.5-small.jinja", "<|im_end|>"),
        ("current/chat-templates/qwen3.6.jinja", "<|im_end|>"),
        ("current/chat-templates/qwen3.8.jinja", "<|im_end|>"),
        ("current/chat-templates/Qwen3-Coder.jinja", "<|im_end|>"),
        ("chat-templates/CohereForAI-c4ai-command-r7b-12-2024-tool_use.jinja", "<|END_RESPONSE|>"),
        ("chat-templates/google-gemma-2-2b-it.jinja", "<end_of_turn>"),
        ("chat-templates/microsoft-Phi-3.5-mini-instruct.jinja", "<|end|>"),
    ] {
        let model = copy_of("llama");
        set_field(
            &model,
            "tokenizer_config.json",
            "added_tokens_decoder",
            json!({"310": {"content": token}}),
        );
        let line = file_with(r#"{"prompt": "hi", "max_tokens": 2, "logit_bias": {"310": 100}}"#);
        let mut command = mlxcel("generate --context-length 8000", model.path());
        command.arg("--chat-template").arg(shared(template)).arg("--batch").arg(line.path());
        let record = command.json();
        assert_eq!(
            (&record["text"], &record["token_ids"]),
            (&json!(""), &json!([310])),
            "{template}"
        );
    }
}

/// By name.
fn published_templates() -> Vec<(String, String)> {
    let folders = ["chat-templates", "current/chat-templates", "autumn/chat-templates"].map(shared);
    let files = folders.iter().flat_map(|folder| std::fs::read_dir(folder).unwrap());
    let templates: Vec<_> = (files.map(|file| file.unwrap().path()))
        .filter(|path| path.extension().is_some_and(|extension| extension == "jinja"))
        .map(|path| {
            let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
            (name, std::fs::read_to_string(path).unwrap())
        })
        .collect();
    assert!(!templates.is_empty());
    templates
}

/// One that writes its parts in a list takes no plain text, and needs a model that reads images.
fn model_for(template: &str) -> &'static str {
    if template == "llava_next" { "llava" } else { "llama" }
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_templates_show_all_of_any_agents_conversation() {
    let mut failures = Vec::new();
    for (name, template) in published_templates() {
        // gpt-oss takes a text beside a call for reasoning, which it drops once there is an answer.
        let excused: &[&str] = if name == "gpt-oss" { &["beside"] } else { &[] };
        for model in BTreeSet::from([model_for(&name), "llava"]) {
            let tokenizer = tokenizer(model);
            let fault = |seed| Conversation::new(seed).fault(&tokenizer, &template, excused);
            failures
                .extend((0..200).find_map(fault).map(|fault| format!("{name} {model}: {fault}")));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_templates_show_the_tools_that_clients_write() {
    let mut failures = Vec::new();
    for (name, template) in published_templates() {
        let tokenizer = tokenizer(model_for(&name));
        for tool in awkward_tools() {
            let mut chat = chat(&template, json!([says("user", "q")]));
            chat.tools = Some(vec![tool.clone()]);
            match tokenizer.encode(&chat.into()).map(|prompt| prompt.text) {
                Ok(text) if text.contains("offered") && text.contains("wanted") => {}
                other => failures.push(format!("{name} {tool}: {:?}", other.err())),
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_templates_write_calls_and_reasoning_in_their_own_way() {
    let mut message =
        calls("Looking.", [call("call_1", "f", r#"{"x": 1.50}"#), call("call_2", "g", "")]);
    message["reasoning"] = "Hm.".into();
    let messages = json!([
        says("system", "S"),
        says("user", "q"),
        message,
        result("call_2", "G"),
        result("call_1", "F")
    ]);
    let templates = BTreeMap::from_iter(published_templates());
    for (name, expected) in [
        ("Kimi-K2-Instruct", "## Return of functions.g:1\nG"),
        ("gemma-4-31b", "Hm.\n<channel|>Looking.<|tool_call>call:f{x:1.50}"),
        ("gemma3", "</tool_response>\n\n<tool_response>G</tool_response><end_of_turn>"),
        ("gpt-oss", "analysis<|message|>Hm.\n\nLooking.<|end|>"),
        ("gpt-oss", "functions.g to=assistant<|channel|>commentary<|message|>\"G\""),
        ("lfm2.5", "<think>Hm.</think>Looking.<|tool_call_start|>[f(x=1.50), g()]"),
        ("meta-llama-Llama-3.1-8B-Instruct", r#"{"name": "g", "parameters": {}}<|eot_id|>"#),
        ("ministral-3-reasoning", "[THINK]Hm.[/THINK]Looking.[TOOL_CALLS]f[ARGS]{\"x\": 1.50}"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "[INST]S\n\n"),
        ("mistralai-Mistral-Nemo-Instruct-2407", r#"[TOOL_CALLS][{"name": "f""#),
        ("qwen3.5", "F\n</tool_response>\n<tool_response>\nG"),
    ] {
        let mut chat = chat(&templates[name], messages.clone());
        chat.tools = Some(vec![json!({"type": "function", "function": {"name": "f"}})]);
        let text = tokenizer("llama").encode(&chat.into()).unwrap().text;
        assert!(text.contains(expected), "{name}: {text}");
    }
}

#[test]
#[ignore = "needs MLXCEL_SHARED, and MLXCEL_PYTHON with transformers"]
fn published_templates_are_continued_as_transformers_continues_them() {
    let conversations = tempfile::TempDir::new().unwrap();
    for (name, text) in [("bare", "One, two,"), ("blank", "One, two, ")] {
        let messages = [says("user", "Count."), says("assistant", text)];
        let request = json!({"messages": messages, "continue_final_message": true});
        std::fs::write(conversations.path().join(format!("{name}.json")), request.to_string())
            .unwrap();
    }
    for templates in ["chat-templates", "current/chat-templates"].map(shared) {
        let folders = [&checkpoint("llama"), &templates, conversations.path()];
        let expected = python("render_templates.py").args(folders).stdout_text();
        assert!(expected.contains("One, two,"));
        let expected = serde_json::from_str(&expected).unwrap();
        assert_renderings(&expected, &templates, conversations.path());
    }
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn with_published_templates_a_reminder_or_a_deferred_tool_only_adds_to_the_prompt() {
    let tool =
        |name: &str| json!({"type": "function", "function": {"name": name, "description": "d"}});
    let mut failures = Vec::new();
    for (name, template) in published_templates() {
        let tokenizer = tokenizer(model_for(&name));
        let render = |more: &[Value]| {
            let mut chat = chat(&template, round_and(more.to_vec()));
            let deferred = with(tool("added"), json!({"defer_loading": true}));
            chat.tools =
                Some([tool("f")].into_iter().chain(more.first().map(|_| deferred)).collect());
            // Mistral Nemo's needs a turn of the user's between a text and a call.
            if !name.contains("Nemo-") {
                let said = with(round_and([])[2].take(), json!({"content": "Looking."}));
                chat.messages[2] = serde_json::from_value(said).unwrap();
            }
            chat.messages[3] = serde_json::from_value(result("1", "found")).unwrap();
            tokenizer.encode(&chat.into()).unwrap().text
        };
        let before = render(&[]);
        let history = &before[..before.find("found").unwrap()];
        let next_round = [calls("", [call("2", "f", "")]), result("2", "r")];
        for aside in [
            says("system", "added"),
            says("user", "<system-reminder>added</system-reminder>"),
            says("system", json!([{"type": "tool_reference", "tool_name": "added"}])),
        ] {
            let more = [&[aside], &next_round[..]].concat();
            for after in [render(&more[..1]), render(&more)] {
                if !after.strip_prefix(history).is_some_and(|rest| rest.contains("added")) {
                    failures.push(format!("{name}: {before:?}, and then {after:?}"));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn deepseek_is_told_of_its_tools_and_keeps_its_own_format() {
    let templates = BTreeMap::from_iter(published_templates());
    for name in ["deepseek-ai-DeepSeek-V3.1", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"] {
        let mut chat = chat(&templates[name], round_and([]));
        chat.tools = Some(vec![json!({"type": "function", "function": {"name": "offered"}})]);
        let text = tokenizer("llama").encode(&chat.into()).unwrap().text;
        let (head, turns) = text.split_once("<｜User｜>").unwrap();
        assert!(head.contains("offered") && head.contains("<｜tool▁calls▁begin｜>"), "{text}");
        assert!(turns.contains("<｜tool▁output▁begin｜>r<｜tool▁output▁end｜>"), "{text}");
        assert!(
            turns.matches("<｜Assistant｜>").count() == 1 && !text.contains("<tool_"),
            "{text}"
        );
    }
}
