//! What `/v1/responses` takes and gives beside messages and functions.

use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::scripted::Script;
use crate::support::*;

const COUNT: &str = "POST /v1/responses/input_tokens";

#[test]
fn every_response_has_the_members_that_open_responses_requires() {
    const REQUIRED: &str = "id object created_at completed_at status incomplete_details model \
        previous_response_id instructions output error tools tool_choice truncation \
        parallel_tool_calls text top_p presence_penalty frequency_penalty top_logprobs temperature \
        reasoning usage max_output_tokens max_tool_calls store background service_tier metadata \
        safety_identifier prompt_cache_key";
    let server = Script::new("Yes.").serve();
    let echoed = json!({
        "metadata": {"run": "7"}, "temperature": 0.1, "top_k": 1, "truncation": "auto", "user": "u",
        "max_tool_calls": 3, "prompt_cache_key": "k", "top_logprobs": 2, "presence_penalty": 0.1,
    });
    let request = with(
        echoed.clone(),
        json!({
            "input": "Go.", "context_management": [{"type": "compaction", "compact_threshold": 9000}],
            "tools": [{"type": "function", "name": "f"}, {"type": "web_search"}],
        }),
    );
    let events = server.send(RESPONSES, with(request.clone(), json!({"stream": true}))).events();
    let whole = server.send(RESPONSES, request).json();
    for response in events.iter().filter_map(|event| event.get("response")).chain([&whole]) {
        for name in REQUIRED.split_whitespace() {
            assert!(response.get(name).is_some(), "{name}: {response}");
        }
        for (name, value) in echoed.as_object().unwrap().iter().filter(|(name, _)| *name != "top_k")
        {
            assert_eq!(response[name], *value);
        }
        let function = json!({"type": "function", "name": "f", "description": null, "parameters": null, "strict": false});
        assert_eq!(response["tools"], json!([function]));
    }
    let plain = server.send(RESPONSES, json!({"input": "Go."})).json();
    assert_eq!([&plain["metadata"], &plain["truncation"]], [&json!({}), &json!("disabled")]);
}

#[test]
fn input_tokens_are_counted_as_a_response_counts_them() {
    let server = Script::new("Yes.").serve();
    let request = json!({"input": "Go.", "instructions": "Help.", "tools": [{"type": "function", "name": "f"}]});
    let used = server.send(RESPONSES, &request).json()["usage"]["input_tokens"].take();
    let expected = json!({"object": "response.input_tokens", "input_tokens": used});
    assert_eq!(server.send(COUNT, request).json(), expected);
    server.send(COUNT, json!({"previous_response_id": "a"})).fails(400, "nothing is stored");
}

#[test]
fn automatic_truncation_drops_the_oldest_turns_and_keeps_the_cache() {
    let server = Server::start(&mut mlxcel("serve --context-length 1000", checkpoint("llama")));
    let ask = |input: &[Value], truncation: &str| {
        let request = json!({"instructions": "Help.", "input": input, "max_output_tokens": 1, "truncation": truncation});
        server.send(RESPONSES, request)
    };
    let usage = |reply: Reply| {
        let usage = reply.json()["usage"].take();
        [&usage["input_tokens"], &usage["input_tokens_details"]["cached_tokens"]]
            .map(|count| count.as_u64().unwrap())
    };
    // All but one token are cached only if the prompt is the very same.
    let is_same_prompt = |input: &[Value], length: u64| {
        let reply = ask(input, "disabled");
        reply.status == 200 && usage(reply) == [length, length - 1]
    };
    let say = |number: usize| json!({"role": (["user", "assistant"][number % 2]), "content": number.to_string()});
    let turns = Vec::from_iter((0..201).map(say));
    ask(&turns, "disabled").fails(400, "prompt is too long");
    let [length, _] = usage(ask(&turns, "auto"));
    assert!((800..1000).contains(&length), "{length}");
    assert!((50..200).step_by(2).any(|first| is_same_prompt(&turns[first..], length)));
    let goes_on = |more: usize| {
        let [length, cached] = usage(ask(&Vec::from_iter((0..201 + 2 * more).map(say)), "auto"));
        length - cached < 50
    };
    assert!((1..=8).filter(|&more| goes_on(more)).count() >= 6);

    let round = |number: usize| {
        let id = number.to_string();
        [
            json!({"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"}),
            json!({"type": "function_call_output", "call_id": id, "output": id}),
        ]
    };
    let task =
        |first: usize| Vec::from_iter([say(0)].into_iter().chain((first..40).flat_map(round)));
    let [length, _] = usage(ask(&task(0), "auto"));
    assert!((1..40).any(|first| is_same_prompt(&task(first), length)));
    let huge = [json!({"role": "user", "content": "x".repeat(2000)})];
    ask(&huge, "auto").fails(400, "prompt is too long");
}

#[test]
fn the_clients_own_search_and_patches_get_their_own_items() {
    let server = Script::new("").serve();
    let search =
        json!({"type": "tool_search", "execution": "client", "parameters": {"type": "object"}});
    let operation = json!({"type": "update_file", "path": "a", "diff": "@@\n-a\n+b"});
    for (tool, arguments, kind, member) in [
        (search, json!({"query": "mail"}), "tool_search_call", "arguments"),
        (json!({"type": "apply_patch"}), operation, "apply_patch_call", "operation"),
    ] {
        let call = json!({"name": tool["type"], "arguments": arguments}).to_string();
        let spaced = call.replace("\":", "\": ").replace("\",", "\", ");
        server.say(&format!("<tool_call>\n{spaced}\n</tool_call>"));
        let request = json!({"input": "Go.", "tools": [tool], "max_output_tokens": 300});
        let item = server.send(RESPONSES, &request).json()["output"][0].take();
        assert_eq!([&item["type"], &item[member]], [&json!(kind), &arguments], "{item}");
        let events = server.send(RESPONSES, with(request, json!({"stream": true}))).events();
        assert_eq!(events[events.len() - 2]["item"][member], arguments);
    }
}

#[test]
fn a_request_whose_only_tools_are_a_providers_is_refused() {
    let server = Script::new("It is sunny.").serve();
    let asked = json!({"max_tokens": 99, "messages": [{"role": "user", "content": "Search."}],
        "tools": [{"type": "web_search_20250305", "name": "web_search"}]});
    for choice in [json!(null), json!({"type": "tool", "name": "web_search"})] {
        let request = with(asked.clone(), json!({"tool_choice": choice}));
        server.send(MESSAGES, request).fails(400, "only a provider can run");
    }
    server.send(MESSAGES, with(asked, json!({"tool_choice": {"type": "none"}}))).json();
    let request = json!({"input": "Search.", "tools": [{"type": "web_search"}]});
    server.send(RESPONSES, request).fails(400, "only a provider can run");
}

#[test]
fn no_choice_of_tools_changes_the_prompt() {
    let server = Script::new("Yes.").serve();
    let [f, g] = ["f", "g"].map(|name| json!({"type": "function", "name": name}));
    let count = |choice: Value| {
        server.send(COUNT, json!({"input": "Go.", "tools": [f, g], "tool_choice": choice})).json()
    };
    for choice in [json!("none"), json!({"type": "allowed_tools", "tools": [g]}), g.clone()] {
        assert_eq!(count(choice), count(json!("auto")));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn many_log_probabilities_take_about_the_memory_of_their_json() {
    let server = Server::start(&mut mlxcel("serve --context-length 4000", checkpoint("mistral")));
    let request = json!({"input": "Go.", "max_output_tokens": 3000, "ignore_eos": true, "seed": 1});
    server.send(RESPONSES, &request).json();
    let before = server.peak_mb();
    for is_streamed in [false, true] {
        let more = json!({"top_logprobs": 20, "stream": is_streamed});
        assert!(server.send(RESPONSES, with(request.clone(), more)).body.len() > 3_000_000);
    }
    assert!(server.peak_mb() < before + 80, "from {before} to {} MB", server.peak_mb());
}
