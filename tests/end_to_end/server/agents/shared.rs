//! Replies that were taken from published templates, which the repository does not hold.

use std::collections::BTreeSet;

use mlxcel::{ReplyParser, ReplyPart};
use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::scripted::Script;
use crate::support::*;

/// Those of the published vocabularies.
const MARKERS: &str = r#"<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value>
    </arg_value> <minimax:tool_call> </minimax:tool_call> <|tool_call> <tool_call|> <|"|> <|channel>
    <channel|> <|tool_call_start|> <|tool_call_end|> [TOOL_CALLS] [ARGS] <|channel|> <|message|> <|end|>
    <|start|>"#;

fn cases() -> Vec<(Value, String)> {
    let cases = read_json(shared("current/replies.json"));
    let with_template = |case: &Value| {
        let name = format!("current/chat-templates/{}.jinja", case["template"].as_str().unwrap());
        (case.clone(), std::fs::read_to_string(shared(&name)).unwrap())
    };
    cases.as_array().unwrap().iter().map(with_template).collect()
}

fn call(function: &Value) -> Value {
    let arguments: Value = serde_json::from_str(function["arguments"].as_str().unwrap()).unwrap();
    json!({"name": function["name"], "arguments": arguments})
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_replies_parse_the_same_wherever_they_are_cut() {
    for (case, _) in cases() {
        let reply = case["reply"].as_str().unwrap();
        let prompt = if reply.starts_with("The file") { "<think>" } else { "" };
        let by_name = ReplyParser::with_tools(
            prompt,
            &["edit_file", "search"].map(|name| json!({"name": name})),
        );
        let by_schema = ReplyParser::with_tools(prompt, case["tools"].as_array().unwrap());
        for (cut, _) in reply.char_indices() {
            for mut parser in [by_name.clone(), by_schema.clone()] {
                let mut reasoning = String::new();
                let mut calls = Vec::new();
                for part in
                    [parser.push(&reply[..cut]), parser.push(&reply[cut..]), parser.finish()]
                        .concat()
                {
                    match part {
                        ReplyPart::Reasoning(text) => reasoning += &text,
                        ReplyPart::ToolCall { name, arguments, .. } => {
                            calls.push(json!({"name": name, "arguments": arguments}));
                        }
                        ReplyPart::Text(text) => panic!("{text:?} in {reply}"),
                        _ => {}
                    }
                }
                assert_eq!(reasoning, case["reasoning"].as_str().unwrap_or_default(), "{reply}");
                assert_eq!(case["calls"], json!(calls), "{reply}");
            }
        }
    }
}

/// The grammar of a strict or a required call must leave each family's own way of writing it alone.
#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_replies_are_served_free_strict_and_forced() {
    for (case, template) in cases() {
        let reply = case["reply"].as_str().unwrap();
        let used =
            Vec::from_iter(MARKERS.split_whitespace().filter(|marker| template.contains(marker)));
        for tokens in [&[][..], &used] {
            let server = Script::new(reply).with_template(&template).with_tokens(tokens).serve();
            let free = json!({"messages": [{"role": "user", "content": "Go."}], "tools": case["tools"],
                "chat_template_kwargs": case["chat_template_kwargs"], "max_tokens": 999});
            let mut strict = free.clone();
            for tool in strict["tools"].as_array_mut().unwrap() {
                tool["function"]["strict"] = true.into();
            }
            let forced =
                with(free.clone(), json!({"tool_choice": "required", "parallel_tool_calls": true}));
            for (how, request) in [("free", free), ("strict", strict), ("forced", forced)] {
                let context = format!("{} {how} with {tokens:?}", case["template"]);
                let choice = server.send(CHAT, &request).json()["choices"][0].take();
                let message = &choice["message"];
                let calls = message["tool_calls"]
                    .as_array()
                    .unwrap_or_else(|| panic!("{context}: {choice}"));
                let calls: Value = calls.iter().map(|entry| call(&entry["function"])).collect();
                assert_eq!(
                    [
                        &calls,
                        &message["reasoning_content"],
                        &message["content"],
                        &choice["finish_reason"]
                    ],
                    [&case["calls"], &case["reasoning"], &Value::Null, &json!("tool_calls")],
                    "{context}"
                );
                let chunks = server.send(CHAT, with(request, json!({"stream": true}))).chunks();
                let pieces = "/choices/0/delta/tool_calls/0/function/arguments";
                let whole =
                    joined(message["tool_calls"].as_array().unwrap(), "/function/arguments");
                assert_eq!(joined(&chunks, pieces), whole, "{context}");
                assert!(
                    chunks.iter().filter_map(|chunk| chunk.pointer(pieces)).count() > 8,
                    "{context}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn a_random_model_is_forced_to_call_in_its_templates_format() {
    let parameters = json!({"properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"],
        "additionalProperties": false});
    let line = json!({"messages": [{"role": "user", "content": "Go."}], "tool_choice": "required",
        "tools": [{"type": "function", "function": {"name": "f", "description": "", "parameters": parameters}}]});
    let mut seen = BTreeSet::new();
    for (case, template) in
        cases().into_iter().filter(|(case, _)| seen.insert(case["template"].to_string()))
    {
        let mut command = mlxcel("generate --context-length 8000", checkpoint("llama"));
        let [template, line] = [template, line.to_string()].map(file_with);
        let record = command
            .arg("--chat-template")
            .arg(template.path())
            .arg("--batch")
            .arg(line.path())
            .json();
        let unit = &record["tool_calls"][0]["arguments"]["unit"];
        assert!(unit == "C" || unit == "F", "{record}");
        // What the published reply has just before its tool's name.
        let name = case["calls"][0]["name"].as_str().unwrap();
        let (before, _) = case["reply"].as_str().unwrap().split_once(name).unwrap();
        let text = record["text"].as_str().unwrap();
        let is_harmony = before.ends_with("functions.") && text.contains("to=functions.f");
        assert!(
            is_harmony || text.contains(&format!("{}f", &before[before.len() - 11..])),
            "{text}"
        );
    }
}

const MUSE_TOKENS: &str = "<|start|> <|message|> <|eom|>";

fn muse_call(city: &str) -> String {
    format!(
        " to=f<|message|><atem:function_calls>\n<atem:invoke name=\"f\">\n<atem:parameter name=\"city\">{city}\
         </atem:parameter>\n</atem:invoke>\n</atem:function_calls>"
    )
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn muse_makes_each_call_in_a_message_of_its_own_and_hears_of_the_effort() {
    let template =
        std::fs::read_to_string(shared("autumn/chat-templates/muse-glimmer.jinja")).unwrap();
    let script = ["Oslo", "Rome"].map(muse_call).join("<|eom|><|start|>assistant");
    let tokens = Vec::from_iter(MUSE_TOKENS.split(' '));
    let script = Script::new(&script).with_template(&template).with_tokens(&tokens);
    let mut chat = mlxcel::Chat::new([mlxcel::Message::user("Go.")]);
    chat.variables.insert("reasoning_effort".into(), "minimal".into());
    let prompt = script.load().tokenizer().encode(&chat.into()).unwrap();
    assert!(prompt.text.contains("Reasoning strength: low."));

    let server = script.serve();
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}});
    for strict in [false, true] {
        let function =
            json!({"name": "f", "description": "", "parameters": parameters, "strict": strict});
        let request = json!({"messages": [{"role": "user", "content": "Go."}], "max_tokens": 999,
            "tools": [{"type": "function", "function": function}]});
        let message = server.send(CHAT, request).json()["choices"][0]["message"].take();
        let arguments = [0, 1].map(|call| &message["tool_calls"][call]["function"]["arguments"]);
        assert_eq!(arguments, [r#"{"city":"Oslo"}"#, r#"{"city":"Rome"}"#], "{message}");
        assert!(message["content"].as_str().is_none_or(str::is_empty), "{message}");
    }
}

/// Each reply is as its template would write it, after a prompt that may have opened the reasoning.
#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn north_laguna_muse_and_smollm3_reason_answer_and_call_in_their_own_way() {
    let north = "<|START_THINKING|> <|END_THINKING|> <|START_TEXT|> <|END_TEXT|> <|START_ACTION|> <|END_ACTION|>";
    let glm = "<think> </think> <tool_call> </tool_call>";
    let list = r#"{"tool_call_id": "0", "tool_name": "f", "parameters": {"city": "Oslo"}}"#;
    let (key, value) = ("<arg_key>city</arg_key>", "<arg_value>Oslo</arg_value>");
    let json = r#"{"name": "f", "arguments": {"city": "Oslo"}}"#;
    for (name, tokens, reasoning, answer, call) in [
        (
            "cohere2-moe",
            north,
            "Hm.<|END_THINKING|>",
            "<|START_TEXT|>{}<|END_TEXT|>",
            format!("<|START_ACTION|>[\n    {list}\n]<|END_ACTION|>"),
        ),
        (
            "laguna-v2",
            glm,
            "\nHm.\n</think>\n",
            "{}",
            format!("<tool_call>f\n{key}\n{value}\n</tool_call>"),
        ),
        ("laguna-v8", glm, "Hm.</think>", "{}", format!("<tool_call>f{key}{value}</tool_call>")),
        (
            "muse-glimmer",
            MUSE_TOKENS,
            " to=self<|message|>Hm.<|eom|><|start|>assistant",
            " to=user<|message|>{}",
            muse_call("Oslo"),
        ),
        (
            "smollm3",
            glm,
            "<think>\nHm.\n</think>\n",
            "{}",
            format!("<tool_call>\n{json}\n</tool_call>"),
        ),
    ] {
        let template =
            std::fs::read_to_string(shared(&format!("autumn/chat-templates/{name}.jinja")))
                .unwrap();
        let tokens = Vec::from_iter(tokens.split(' '));
        let serve = |rest: &str| {
            Script::new(&format!("{reasoning}{rest}"))
                .with_template(&template)
                .with_tokens(&tokens)
                .serve()
        };
        let request = json!({"messages": [{"role": "user", "content": "Go."}], "max_tokens": 999,
            "chat_template_kwargs": {"enable_thinking": true}});
        let server = serve(answer);
        for held in [json!({}), json!({"response_format": {"type": "json_object"}})] {
            let message =
                server.send(CHAT, with(request.clone(), held)).json()["choices"][0]["message"]
                    .take();
            assert_eq!(
                [&message["reasoning_content"], &message["content"]],
                ["Hm.", "{}"],
                "{name}"
            );
        }
        let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}});
        let tools = json!([{"type": "function", "function": {"name": "f", "description": "", "parameters": parameters}}]);
        let server = serve(&call);
        for choice in ["auto", "required"] {
            let request = with(request.clone(), json!({"tools": tools, "tool_choice": choice}));
            let message = server.send(CHAT, request).json()["choices"][0]["message"].take();
            let expected = json!({"name": "f", "arguments": r#"{"city":"Oslo"}"#});
            assert_eq!(
                message["tool_calls"][0]["function"], expected,
                "{name} {choice}: {message}"
            );
            assert_eq!(message["reasoning_content"], "Hm.", "{name} {choice}");
        }
    }
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn an_effort_that_a_template_refuses_becomes_the_nearest() {
    let prompt = |effort: &str| {
        let mut command = mlxcel("tokenize -p Go.", checkpoint("llama"));
        command.arg("--chat-template").arg(shared("current/chat-templates/qwen3.8.jinja"));
        command
            .arg("--chat-template-args")
            .arg(json!({"reasoning_effort": effort}).to_string())
            .json()
    };
    assert_eq!([prompt("high"), prompt("minimal")], [prompt("xhigh"), prompt("low")]);
    assert_ne!(prompt("xhigh"), prompt("low"));
}
