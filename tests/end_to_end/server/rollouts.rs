//! What trainers ask of the server and the library: exact token ids, and their log-probabilities.

use mlxcel::{GenerateOptions, Loader, LogprobsMode, Precision, Prompt};
use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::scripted::Script;
use crate::support::*;

const GENERATE: &str = "POST /inference/v1/generate";

fn serve(flags: &str) -> Server {
    Server::start(&mut mlxcel(&format!("serve --dtype f32 {flags}"), checkpoint("llama")))
}

/// A prompt, with what transformers makes of it.
fn recorded() -> (Value, Value) {
    let case = read_json(checkpoint("llama/cases.json"))[1].take();
    let prompt = serde_json::from_str(&format!("[{}]", case["args"][1].as_str().unwrap())).unwrap();
    (prompt, case["expect"].clone())
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

fn each(values: &Value, field: &str) -> Value {
    list(values).iter().map(|value| value[field].clone()).collect()
}

/// The log-probability of each of `ids` in `prompt_logprobs`, from the second on.
fn own_scores(prompt_logprobs: &Value, ids: &[Value]) -> Vec<Value> {
    assert!(prompt_logprobs[0].is_null() && list(prompt_logprobs).len() == ids.len());
    let logprob_of = |(scores, id): (&Value, &Value)| scores[id.to_string()]["logprob"].clone();
    list(prompt_logprobs).iter().zip(ids).skip(1).map(logprob_of).collect()
}

#[test]
fn each_route_gives_the_ids_and_scores_of_transformers() {
    let server = serve("");
    let (prompt, expected) = recorded();
    let names: Value =
        list(&expected["token_ids"]).iter().map(|id| format!("token_id:{id}")).collect();
    let settings = json!({"max_tokens": list(&names).len(), "temperature": 0, "logprobs": 1, "prompt_logprobs": 2});

    let flags =
        json!({"prompt": prompt, "return_token_ids": true, "return_tokens_as_token_ids": true});
    let choice = server.send(TEXT, with(settings.clone(), flags)).json()["choices"][0].take();
    assert_eq!(
        [&choice["prompt_token_ids"], &choice["token_ids"]],
        [&prompt, &expected["token_ids"]]
    );
    assert_eq!(choice["logprobs"]["tokens"], names);
    assert_close("text", &choice["logprobs"]["token_logprobs"], &expected["logprobs"], 0.002);
    let scores = own_scores(&choice["prompt_logprobs"], list(&prompt));
    assert_close("prompt", &scores.into(), &expected["prompt_logprobs"], 0.002);

    let parameters =
        with(settings, json!({"skip_special_tokens": false, "output_kind": 2, "n": 2}));
    let request = json!({"request_id": "r", "token_ids": prompt, "features": null, "priority": 1, "sampling_params": parameters});
    let reply = server.send(GENERATE, request).json();
    assert_eq!(
        [&reply["request_id"], &reply["prompt_logprobs"]],
        [&json!("r"), &choice["prompt_logprobs"]]
    );
    assert_eq!(list(&reply["choices"]).len(), 2);
    for choice in list(&reply["choices"]) {
        let content = &choice["logprobs"]["content"];
        assert_eq!([&choice["token_ids"], &each(content, "token_id")], [&expected["token_ids"]; 2]);
        assert_eq!(each(content, "token"), names);
        assert_close("tokens", &each(content, "logprob"), &expected["logprobs"], 0.002);
    }
}

#[test]
fn a_rollout_scores_as_the_same_tokens_do_in_a_prompt() {
    for flags in ["", "--prompt-lookup"] {
        let server =
            Server::start(&mut mlxcel(&format!("serve {flags}"), checkpoint("qwen3_5-mlx4")));
        let request = json!({"messages": [{"role": "user", "content": "Go."}], "n": 4, "seed": 1, "max_tokens": 24,
            "logprobs": true, "return_token_ids": true});
        let reply = server.send(CHAT, &request).json();
        let chunks = server.send(CHAT, with(request, json!({"stream": true}))).chunks();
        assert_eq!(chunks[0]["prompt_token_ids"], reply["prompt_token_ids"]);
        for choice in list(&reply["choices"]) {
            let entries = chunks.iter().map(|chunk| &chunk["choices"][0]);
            let of_choice = entries.filter(|entry| entry["index"] == choice["index"]);
            assert_eq!(
                of_choice.flat_map(|entry| list(&entry["token_ids"]).to_vec()).collect::<Value>(),
                choice["token_ids"]
            );

            let all = [list(&reply["prompt_token_ids"]), list(&choice["token_ids"])].concat();
            let scored = server
                .send(TEXT, json!({"prompt": all, "max_tokens": 1, "prompt_logprobs": 0}))
                .json();
            let scores = own_scores(&scored["choices"][0]["prompt_logprobs"], &all);
            let drawn = each(&choice["logprobs"]["content"], "logprob");
            let scores = json!(scores[scores.len() - list(&drawn).len()..]);
            assert_close(
                flags,
                &scores,
                &drawn,
                if cfg!(target_arch = "x86_64") { 0.0 } else { 0.1 },
            );
        }
    }
}

#[test]
fn a_prompts_token_has_its_true_rank() {
    let server = serve("");
    let first = server
        .send(
            TEXT,
            json!({"prompt": [60], "max_tokens": 1, "temperature": 0, "logprobs": 20,
        "return_tokens_as_token_ids": true}),
        )
        .json();
    let likeliest = first["choices"][0]["logprobs"]["top_logprobs"][0].as_object().unwrap();
    for (place, name) in likeliest.keys().enumerate().step_by(6) {
        let id = name.strip_prefix("token_id:").unwrap();
        let request = json!({"prompt": [60, id.parse::<u32>().unwrap()], "max_tokens": 0, "prompt_logprobs": 2});
        let scores = server.send(TEXT, request).json()["choices"][0]["prompt_logprobs"][1].take();
        assert_eq!(scores[id]["rank"], place + 1);
        assert_eq!(scores.as_object().unwrap().len(), if place < 2 { 2 } else { 3 });
    }
    server.send(TEXT, json!({"prompt": "a", "prompt_logprobs": 21})).fails(400, "at most 20");
    server
        .send(TEXT, json!({"prompt": "a", "prompt_logprobs": 1, "stream": true}))
        .fails(400, "streamed");
}

#[test]
fn processed_scores_are_those_of_the_draw_and_share_a_batch_with_raw_ones() {
    let model = Loader::new(checkpoint("llama")).precision(Precision::F32).load().unwrap();
    let request = |mode, temperature| {
        let mut options = GenerateOptions::default();
        options.max_tokens = Some(2);
        options.logprobs = true;
        options.top_logprobs = 5;
        options.sampling.temperature = temperature;
        options.sampling.top_k = 3;
        options.sampling.seed = Some(1);
        options.sampling.logprobs_mode = mode;
        mlxcel::BatchRequest::new(Prompt::Tokens(vec![60, 61]), options)
    };
    let requests =
        [(LogprobsMode::Raw, 0.5), (LogprobsMode::Processed, 0.5), (LogprobsMode::Processed, 0.0)];
    let answers =
        model.generate_batch(requests.map(|(mode, temperature)| request(mode, temperature)));
    let tops =
        Vec::from_iter(answers.map(|samples| samples.unwrap().remove(0).top_logprobs.unwrap()));
    let logprobs = |top: &[(u32, f32)]| Value::from_iter(top.iter().map(|(_, logprob)| *logprob));
    for (raw, processed) in tops[0].iter().zip(&tops[1]) {
        let tempered = raw[..3].iter().map(|(_, logprob)| f64::from(*logprob) / 0.5);
        let total = tempered.clone().map(f64::exp).sum::<f64>().ln();
        assert_close(
            "drawn",
            &logprobs(processed),
            &tempered.map(|logit| logit - total).collect(),
            1e-5,
        );
    }
    assert_close("greedy", &logprobs(&tops[2][0]), &logprobs(&tops[0][0]), 1e-5);
}

#[test]
fn the_mode_is_a_flag_of_serve_and_generate() {
    let request =
        json!({"prompt": "a", "max_tokens": 2, "top_k": 1, "logprobs": 0, "prompt_logprobs": 0});
    let [raw, processed] = ["raw", "processed"].map(|mode| {
        serve(&format!("--logprobs-mode {mode}")).send(TEXT, &request).json()["choices"][0].take()
    });
    assert_eq!(floats(&processed["logprobs"]["token_logprobs"]), [0.0; 2]);
    assert!(floats(&raw["logprobs"]["token_logprobs"])[0] < -1.0);
    assert_eq!(raw["prompt_logprobs"], processed["prompt_logprobs"]);
    let flags = "generate -p a -n 2 --temp 1 --top-k 1 --logprobs --logprobs-mode processed";
    assert_eq!(floats(&mlxcel(flags, checkpoint("llama")).json()["logprobs"]), [0.0; 2]);
}

#[test]
fn an_answer_follows_a_pattern_or_a_choice() {
    let server = serve("");
    let ask = |structure: Value| {
        server
            .send(TEXT, json!({"prompt": "a", "seed": 1, "n": 8, "structured_outputs": structure}))
    };
    let texts = |structure| each(&ask(structure).json()["choices"], "text");
    for text in list(&texts(json!({"regex": r"^\d{2}/[ab]$", "json": null}))) {
        assert!(
            matches!(
                text.as_str().unwrap().as_bytes(),
                [b'0'..=b'9', b'0'..=b'9', b'/', b'a' | b'b']
            ),
            "{text}"
        );
    }
    assert!(
        list(&texts(json!({"choice": ["a.b", "(c)"]})))
            .iter()
            .all(|text| text == "a.b" || text == "(c)")
    );
    assert_eq!(texts(json!({"json": r#"{"const": 7}"#}))[0], "7");
    ask(json!({"regex": "(?=a)"})).fails(400, "look-around");
    ask(json!({"regex": "a".repeat(70_000)})).fails(400, "64 KiB");
    ask(json!({"grammar": "a"})).fails(400, "`grammar`");

    // A pattern may well have a marker, which the model should write as its token.
    let server = Script::new("<think>a</think>b").with_tokens(&["<think>", "</think>"]).serve();
    let request = json!({"messages": [{"role": "user", "content": "Go."}], "return_token_ids": true,
        "structured_outputs": {"regex": "<think>.</think>."}});
    assert_eq!(list(&server.send(CHAT, request).json()["choices"][0]["token_ids"]).len(), 4);
}

#[test]
fn special_tokens_and_stops_are_shown_as_asked() {
    let server = Script::new("a<pad>b.c").serve();
    for (more, text) in [
        (json!({}), "a<pad>b.c"),
        (json!({"skip_special_tokens": true}), "ab.c"),
        (json!({"stop": "b.", "skip_special_tokens": false}), "a<pad>"),
        (json!({"stop": "b.", "include_stop_str_in_output": true}), "ab."),
        (json!({"include_stop_str_in_output": true}), "ab.c"),
        (
            json!({"include_stop_str_in_output": true, "skip_special_tokens": false}),
            "a<pad>b.c</s>",
        ),
    ] {
        let request = with(json!({"prompt": "xy", "temperature": 0}), more);
        assert_eq!(server.send(TEXT, &request).json()["choices"][0]["text"], text, "{request}");
    }
}

#[test]
fn a_trainer_that_parses_calls_itself_still_has_the_tools_shown() {
    let server = Script::new("[TOOL_CALLS]f[ARGS]{}").serve();
    let request = json!({"messages": [{"role": "user", "content": "Go."}], "return_token_ids": true,
        "tools": [{"type": "function", "function": {"name": "f"}}]});
    let parsed = server.send(CHAT, &request).json();
    let unparsed = server.send(CHAT, with(request, json!({"tool_choice": "none"}))).json();
    assert_eq!(unparsed["prompt_token_ids"], parsed["prompt_token_ids"]);
    assert_eq!(unparsed["choices"][0]["message"]["content"], "[TOOL_CALLS]f[ARGS]{}");
}

#[test]
fn only_equal_salts_share_a_prefix() {
    let server = serve("");
    let cached = |salt: Value| {
        let request = json!({"prompt": [60, 61, 62], "max_tokens": 1, "cache_salt": salt});
        server.send(TEXT, request).json()["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    };
    assert_eq!([json!("a"), json!("b"), Value::Null, json!("a")].map(cached), [0, 0, 0, 2]);
}

#[test]
fn text_becomes_tokens_and_back() {
    let server = serve("");
    let tokenize = |request: Value| server.send("POST /tokenize", request).json();
    let vocabulary = &read_json(checkpoint("llama/tokenizer.json"))["model"]["vocab"];
    let bare = tokenize(
        json!({"prompt": "a b</s>", "add_special_tokens": false, "return_token_strs": true}),
    );
    let ids = json!([vocabulary["a"], vocabulary["Ġ"], vocabulary["b"], 2]);
    assert_eq!(
        bare,
        json!({"count": 4, "max_model_len": 1024, "tokens": ids, "token_strs": ["a", "Ġ", "b", "</s>"]})
    );
    assert_eq!(tokenize(json!({"prompt": "a"}))["tokens"], json!([1, vocabulary["a"]]));
    assert_eq!(tokenize(json!({"prompt": "a".repeat(5000)}))["count"], 5001);
    let chat = json!({"messages": [{"role": "user", "content": "Go."}]});
    let answered = server
        .send(CHAT, with(chat.clone(), json!({"max_tokens": 1, "return_token_ids": true})))
        .json();
    assert_eq!(tokenize(chat)["tokens"], answered["prompt_token_ids"]);

    assert_eq!(
        server.send("POST /detokenize", json!({"tokens": ids})).json(),
        json!({"prompt": "a b</s>"})
    );
    server.send("POST /detokenize", json!({"tokens": [320]})).fails(400, "out of range");
    server.send("POST /tokenize", json!({})).fails(400, "`prompt` is missing");
    assert_eq!(server.send("GET /tokenizer_info", "").json()["eos_token"], "</s>");
}

#[test]
#[ignore = "downloads 270 MB, and needs MLXCEL_LM_EVAL; see scripts/check-lm-eval"]
fn lm_evaluation_harness_scores_a_local_task_as_transformers_does() {
    let server =
        Server::start(&mut mlxcel("serve --dtype f32", "HuggingFaceTB/SmolLM2-135M-Instruct"));
    let results = tempfile::TempDir::new().unwrap();
    let mut harness = std::process::Command::new(
        std::env::var_os("MLXCEL_LM_EVAL").expect("MLXCEL_LM_EVAL is not set"),
    );
    harness
        .current_dir(fixtures().join("lm_eval"))
        .env("NO_PROXY", "127.0.0.1")
        .env("HF_DATASETS_CACHE", results.path());
    harness.args(
        "--model local-completions --include_path . --tasks capitals --log_samples --batch_size 4"
            .split(' '),
    );
    harness
        .arg("--model_args")
        .arg(format!("model=any,base_url=http://{}/v1/completions", server.address));
    harness.arg("--output_path").arg(results.path()).stdout_text();

    let mut files =
        std::fs::read_dir(results.path().join("any")).unwrap().map(|entry| entry.unwrap().path());
    let samples =
        files.find(|path| path.extension().is_some_and(|extension| extension == "jsonl")).unwrap();
    let samples = std::fs::read_to_string(samples).unwrap();
    assert_eq!(samples.lines().count(), 3);
    for sample in samples.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let score = |response: &Value| response[0].as_str().unwrap().parse::<f64>().unwrap();
        let scores = list(&sample["filtered_resps"]).iter().map(score).collect();
        assert_close(&sample["doc"], &scores, &sample["doc"]["logprobs"], 0.002);
    }
}
