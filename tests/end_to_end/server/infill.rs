//! Filling in the middle: `/infill`, and `suffix` in OpenAI's and Ollama's APIs.

use mlxcel::{Infill, Loader, Prompt};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::arbitrary::{check, text};
use crate::support::http::*;
use crate::support::scripted::{Script, ScriptServer};
use crate::support::*;

const INFILL: &str = "POST /infill";
const QWEN: [&str; 6] = [
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
    "<|repo_name|>",
    "<|file_sep|>",
    "<|endoftext|>",
];
const FIRST_ADDED_ID: u32 = 310;

fn serve(script: &str) -> ScriptServer {
    Script::new(script).with_tokens(&QWEN).serve()
}

fn gap(more: Value) -> Value {
    with(json!({"input_prefix": "a", "input_suffix": "b"}), more)
}

#[test]
fn each_family_gets_its_own_tokens_in_its_own_order() {
    // llama.cpp builds the first four prompts alike. Mistral and Seed-Coder put the suffix first.
    for (tokens, want) in [
        (&QWEN[..], "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"),
        (
            &["<fim_middle>", "<fim_prefix>", "<fim_suffix>"],
            "<fim_prefix>a<fim_suffix>b<fim_middle>",
        ),
        (
            &["<｜fim▁hole｜>", "<｜fim▁begin｜>", "<｜fim▁end｜>"],
            "<｜fim▁begin｜>a<｜fim▁hole｜>b<｜fim▁end｜>",
        ),
        (
            &["<|code_prefix|>", "<|code_middle|>", "<|code_suffix|>"],
            "<|code_prefix|>a<|code_suffix|>b<|code_middle|>",
        ),
        (&["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "[SUFFIX]b[PREFIX]a"),
        (
            &["<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"],
            "<[fim-suffix]>b<[fim-prefix]>a<[fim-middle]>",
        ),
    ] {
        let model = Script::new("").with_tokens(tokens).load();
        let encode = |prompt| model.tokenizer().encode(&prompt).unwrap().token_ids;
        assert_eq!(
            encode(Prompt::Infill(Infill::new("a", "b"))),
            encode(Prompt::Text(want.into()))
        );
    }
    let mut infill = Infill::new("a", "b");
    infill.files = vec![("one.py".into(), "1\n".into()), ("two.py".into(), "2".into())];
    let model = Script::new("").with_tokens(&QWEN).load();
    assert_eq!(
        model.tokenizer().encode(&Prompt::Infill(infill)).unwrap().text,
        "<|repo_name|>project\n<|file_sep|>one.py\n1\n<|file_sep|>two.py\n2\n<|file_sep|>untitled\n\
         <|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    );
}

#[test]
fn a_file_that_spells_a_control_token_stays_text() {
    let server = serve("");
    let tokenizer = Loader::new(server.folder()).load_tokenizer().unwrap();
    let piece = prop_oneof![
        text(),
        prop::sample::select(&QWEN[..]).prop_map(String::from),
        Just("<|fim_".into())
    ];
    let texts = prop::collection::vec(piece, 0..4).prop_map(|pieces| pieces.concat());
    check(100, [(); 4].map(|()| texts.clone()), |[prefix, suffix, name, file]| {
        let mut infill = Infill::new(prefix, suffix);
        infill.files = vec![(name, file)];
        let encoded = tokenizer.encode(&Prompt::Infill(infill)).unwrap();
        let added = encoded.token_ids.iter().filter_map(|id| id.checked_sub(FIRST_ADDED_ID));
        prop_assert_eq!(Vec::from_iter(added), [3, 4, 4, 0, 1, 2]);
        prop_assert!(tokenizer.decode(&encoded.token_ids).unwrap().ends_with(&encoded.text));
        Ok(())
    });
}

#[test]
fn every_route_fills_the_gap_and_stops_where_the_model_leaves_the_file() {
    let server = serve("x + y<|file_sep|>other.py");
    let reply = server.send(INFILL, gap(json!({}))).json();
    // llama.vscode fails without it.
    assert_eq!(reply["generation_settings"]["n_ctx"], 1 << 16);
    assert_eq!((&reply["content"], &reply["stop_type"]), (&json!("x + y"), &json!("eos")));
    let prompt = json!({"prompt": "a", "suffix": "b", "stream": false});
    let openai = server.send(TEXT, &prompt).json();
    assert_eq!(openai["choices"][0]["text"], "x + y");
    assert_eq!(openai["usage"]["prompt_tokens"], reply["tokens_evaluated"]);
    let ollama = server.send("POST /api/generate", &prompt).json();
    assert_eq!(
        (&ollama["response"], &ollama["prompt_eval_count"]),
        (&json!("x + y"), &reply["tokens_evaluated"])
    );

    let stream = server.send(INFILL, gap(json!({"stream": true}))).body;
    let events = stream.lines().filter_map(|line| line.strip_prefix("data: "));
    let events = Vec::from_iter(events.map(|data| serde_json::from_str::<Value>(data).unwrap()));
    assert_eq!(joined(&events, "/content"), "x + y");
    assert_eq!(events.iter().position(|event| event["stop"] == true), Some(events.len() - 1));

    server.send(TEXT, json!({"prompt": [60], "suffix": "b"})).fails(400, "one text");
    let bare = with(prompt.clone(), json!({"add_special_tokens": false}));
    server.send(TEXT, bare).fails(400, "`add_special_tokens`");
    server.send(TEXT, with(prompt, json!({"echo": true}))).fails(400, "`echo`");
    server.send(INFILL, json!({"input_prefix": "a"})).fails(400, "`input_suffix` is missing");
}

#[test]
fn an_editors_limits_end_the_suggestion() {
    let server = serve("one\n    two\n\t\t\t\tthree\n  four\nfive");
    let vim = json!({"model": "", "id_slot": 0, "input_extra": [{"text": "c", "time": 1, "filename": "d"}],
        "prompt": "e", "n_predict": 128, "stop": [], "top_k": 40, "top_p": 0.9, "stream": false,
        "samplers": ["top_k", "top_p", "infill"], "cache_prompt": true, "t_max_prompt_ms": 500,
        "response_fields": ["content", "timings/predicted_n", "stop_type", "unheard/of"]});
    for (more, content, stop_type) in [
        (json!({"n_indent": 4}), "one\n    two\n\t\t\t\tthree\n  ", "limit"),
        (json!({"n_indent": 5}), "one\n    ", "limit"),
        (json!({"t_max_predict_ms": 1e-6}), "one\n", "limit"),
        (
            json!({"t_max_predict_ms": 1e6, "stop": ["five"]}),
            "one\n    two\n\t\t\t\tthree\n  four\n",
            "word",
        ),
        (json!({"n_predict": 0}), "", "limit"),
    ] {
        let mut reply = server.send(INFILL, gap(with(vim.clone(), more))).json();
        assert!(reply.as_object_mut().unwrap().remove("timings/predicted_n").unwrap().is_u64());
        assert_eq!(reply, json!({"content": content, "stop_type": stop_type}));
    }
    let several = server.send(INFILL, gap(json!({"n_cmpl": 2, "n_indent": 5}))).json();
    assert_eq!([&several[0]["content"], &several[1]["content"]], ["one\n    "; 2]);
}

#[test]
fn too_much_text_loses_what_is_farthest_from_the_cursor() {
    let server = serve("x");
    let long = "far ".repeat(60_000);
    let tokens = |request: Value, is_truncated: bool| {
        let reply = server.send(INFILL, request).json();
        assert_eq!((&reply["content"], &reply["truncated"]), (&json!("x"), &json!(is_truncated)));
        reply["tokens_evaluated"].as_u64().unwrap()
    };
    let near = tokens(gap(json!({"input_extra": [{"text": "near"}]})), false);
    assert_eq!(tokens(gap(json!({"input_extra": [{"text": long}, {"text": "near"}]})), true), near);
    assert!(
        (30_000..=1 << 16)
            .contains(&tokens(json!({"input_prefix": long, "input_suffix": long}), true))
    );
    server.send(TEXT, json!({"prompt": long, "suffix": "b"})).fails(400, "too long");

    let mut infill = Infill::new("1234é", "é5678");
    assert!(infill.shorten());
    assert_eq!([infill.prefix, infill.suffix], ["34é", "é56"]);
}

mod real_models {
    use super::*;

    #[test]
    #[ignore = "downloads 700 MB"]
    fn granite_fills_in_code_that_only_the_suffix_explains() {
        bare_mlxcel().args(["models", "pull", GRANITE]).stdout_text();
        let server = Server::start(&mut mlxcel("serve --temp 0", GRANITE));
        let request = json!({"input_prefix": "import math\n\n\ndef ", "n_predict": 24,
            "input_suffix": "(radius):\n    return math.pi * radius ** 2\n\n\nprint(disc_surface(2))\n"});
        let reply = server.send(INFILL, request).json();
        assert!(reply["content"].as_str().unwrap().starts_with("disc_surface"), "{reply}");
    }
}
