//! `mlxcel serve` with several models, or with none named.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::hub_mock::*;
use crate::support::*;

/// The weights of the `mistral` fixture take 280 kB, and its window keeps its cache at 8 kB.
const ROOM_FOR_ONE: &str = "--memory-limit 500kB --context-length 1000000000";
const ROOM_FOR_TWO: &str = "--memory-limit 700kB --context-length 1000000000";

fn command(flags: &str, models: &[(&str, &Path)]) -> Command {
    let mut command = bare_mlxcel();
    command.args(["serve", "--dtype", "f32"]).args(flags.split_whitespace());
    for (name, folder) in models {
        command.arg("-m").arg(folder).args(["--served-model-name", name]);
    }
    command
}

fn serve_copies(fixture: &str, flags: &str, names: &[&str]) -> Server {
    let folder = checkpoint(fixture);
    let models = Vec::from_iter(names.iter().map(|name| (*name, folder.as_path())));
    Server::start(&mut command(flags, &models))
}

fn request(model: impl Into<Value>) -> Value {
    json!({"model": model.into(), "prompt": "hello", "max_tokens": 6, "temperature": 0})
}

/// The name in the reply, and its text.
#[track_caller]
fn ask(server: &Server, model: impl Into<Value>) -> [Value; 2] {
    let reply = server.send(TEXT, request(model)).json();
    [reply["model"].clone(), reply["choices"][0]["text"].clone()]
}

fn answer_of(fixture: &str) -> Value {
    let flags = "generate --dtype f32 --ignore-chat-template -p hello -n 6";
    mlxcel(flags, checkpoint(fixture)).json()["text"].take()
}

fn names(server: &Server, is_wanted: impl Fn(&Value) -> bool) -> Vec<String> {
    let list = server.send("GET /v1/models", "").json();
    let models = list["data"].as_array().unwrap().iter().filter(|model| is_wanted(model));
    models.map(|model| model["id"].as_str().unwrap().to_owned()).collect()
}

fn loaded(server: &Server) -> Vec<String> {
    names(server, |model| model["loaded"] == true)
}

/// It runs until the connection is dropped.
fn keep_busy(server: &Server, model: &str) -> TcpStream {
    let endless = json!({"model": model, "prompt": "x", "ignore_eos": true, "max_tokens": 1 << 29});
    let connection = server.open(TEXT, "", endless);
    server.await_metric("running_sequences", 1.0);
    connection
}

#[test]
fn each_name_gets_its_own_model_which_loads_when_asked_for() {
    let models = [("one", &*checkpoint("llama")), ("team/two", &*checkpoint("qwen2"))];
    let server = Server::start(&mut command("", &models));
    assert_eq!(names(&server, |_| true), ["one", "team/two"]);
    for id in ["team/two", "team%2Ftwo"] {
        let model = server.send(&format!("GET /v1/models/{id}"), "").json();
        assert_eq!([&model["id"], &model["context_length"]], [&json!("team/two"), &json!(1024)]);
    }
    server.send("GET /v1/models/three", "").fails(404, "the models are one, team/two");
    assert_eq!(server.send("GET /health", "").status, 200);
    assert_eq!(server.metric("model_loads_total"), 0.0);

    let [llama, qwen] = ["llama", "qwen2"].map(answer_of);
    assert_ne!(llama, qwen);
    assert_eq!(ask(&server, "team/two"), [json!("team/two"), qwen]);
    assert_eq!(loaded(&server), ["team/two"]);
    assert_eq!(ask(&server, Value::Null), [json!("one"), llama]);
    let chat = json!({"model": "team/two", "stream": true, "max_tokens": 2,
        "messages": [{"role": "user", "content": "hello"}]});
    assert_eq!(server.send(CHAT, chat).chunks()[0]["model"], "team/two");
    assert_eq!([server.metric("model_loads_total"), server.metric("loaded_models")], [2.0, 2.0]);
}

#[test]
fn one_model_loads_at_the_start_and_answers_to_any_name() {
    let server = serve_copies("llama", "", &["only"]);
    assert_eq!(loaded(&server), ["only"]);
    for name in [json!("gpt-4o"), json!("../qwen2"), json!(7), Value::Null] {
        assert_eq!(ask(&server, name)[0], "only");
    }
    assert_eq!(server.send("GET /v1/models/other", "").json()["id"], "only");
}

#[test]
fn the_least_recently_used_model_makes_room_and_its_memory_is_freed() {
    let server = serve_copies("mistral", ROOM_FOR_TWO, &["a", "b", "c"]);
    for name in ["a", "b", "a", "c"] {
        ask(&server, name);
    }
    assert_eq!(loaded(&server), ["a", "c"]);
    ask(&server, "b");
    assert_eq!(loaded(&server), ["b", "c"]);
    assert!((500e3..700e3).contains(&server.metric("memory_bytes")));
}

#[test]
fn an_idle_model_is_dropped_but_a_busy_one_is_not() {
    let flags = format!("{ROOM_FOR_TWO} --idle-timeout 1");
    let server = serve_copies("mistral", &flags, &["busy", "idle"]);
    let connection = keep_busy(&server, "busy");
    let answer = ask(&server, "idle");
    server.await_metric("loaded_models", 1.0);
    assert_eq!(loaded(&server), ["busy"]);
    drop(connection);
    server.await_metric("loaded_models", 0.0);
    assert!(server.metric("memory_bytes") < 50e3);
    assert_eq!(ask(&server, "idle"), answer);
}

#[test]
fn a_request_waits_for_a_busy_model_and_later_requests_do_not_overtake_it() {
    let server = serve_copies("mistral", ROOM_FOR_ONE, &["a", "b"]);
    let busy = keep_busy(&server, "a");
    let waiting = [(); 3].map(|()| server.open(TEXT, "", request("b")));
    server.await_metric("requests_awaiting_model", 3.0);
    let later = server.open(TEXT, "", request("a"));
    server.await_metric("requests_awaiting_model", 4.0);
    assert_eq!(loaded(&server), ["a"]);
    assert_eq!(server.metric("running_sequences"), 1.0);

    drop(busy);
    for connection in waiting {
        assert_eq!(Reply::read(connection).json()["model"], "b");
    }
    assert_eq!(Reply::read(later).json()["model"], "a");
    assert_eq!(server.metric("model_loads_total"), 3.0);
}

#[test]
fn a_waiting_client_that_hangs_up_costs_no_model_its_place() {
    let flags = format!("{ROOM_FOR_ONE} --batch-size 2 --max-queue 0");
    let server = serve_copies("mistral", &flags, &["a", "b"]);
    let _busy = keep_busy(&server, "a");
    let waiting = [(); 2].map(|()| server.open(TEXT, "", request("b")));
    server.await_metric("requests_awaiting_model", 2.0);
    server.send(TEXT, request("b")).fails(429, "the queue is full");
    drop(waiting);
    server.await_metric("requests_awaiting_model", 0.0);
    assert_eq!(ask(&server, "a")[0], "a");
    assert_eq!(server.metric("model_loads_total"), 1.0);
}

#[test]
fn a_long_prompt_takes_the_room_of_another_model_only_if_that_helps() {
    // Two sets of weights of 231 kB, and two caches of 4096 tokens at 512 bytes each.
    let server = serve_copies("llama", "--memory-limit 4.7MB --context-length 20000", &["a", "b"]);
    let read = |tokens: usize| {
        server.send(TEXT, json!({"model": "a", "prompt": vec![60; tokens], "max_tokens": 1}))
    };
    ask(&server, "b");
    read(100).json();
    read(10_000).fails(400, "memory");
    assert_eq!(loaded(&server), ["a", "b"]);
    read(5000).json();
    assert_eq!(loaded(&server), ["a"]);
}

#[test]
fn a_slow_load_happens_once_and_holds_up_nothing_else() {
    let slow = copy_of("qwen2");
    let models = [("ready", &*checkpoint("llama")), ("slow", slow.path())];
    let server = Server::start(command("", &models).env("TOKIO_WORKER_THREADS", "1"));
    ask(&server, "ready");
    // The load lasts until this pipe is written.
    let path = slow.path().join("tokenizer_config.json");
    let content = fs::read(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());

    let waiting = [(); 4].map(|()| server.open(TEXT, "", request("slow")));
    let mut pipe = File::create(&path).unwrap();
    server.await_metric("requests_awaiting_model", 4.0);
    assert_eq!(server.send("GET /health", "").status, 200);
    assert_eq!(ask(&server, "ready")[0], "ready");
    fs::remove_file(&path).unwrap();
    fs::write(&path, &content).unwrap();
    pipe.write_all(&content).unwrap();
    drop(pipe);
    for connection in waiting {
        assert_eq!(Reply::read(connection).json()["model"], "slow");
    }
    assert_eq!(server.metric("model_loads_total"), 2.0);
}

#[test]
fn a_failed_load_is_that_requests_error_and_can_be_tried_again() {
    let flaky = copy_of("qwen2");
    let models = [("sound", &*checkpoint("llama")), ("flaky", flaky.path())];
    let server = Server::start(&mut command("", &models));
    let weights = flaky.path().join("model.safetensors");
    let aside = flaky.path().join("aside");
    fs::rename(&weights, &aside).unwrap();
    let failure = server.send(TEXT, request("flaky"));
    failure.fails(500, "cannot load flaky");
    failure.fails(500, "model.safetensors");
    assert_eq!(server.send("GET /health", "").status, 200);
    assert_eq!(ask(&server, "sound")[0], "sound");
    fs::rename(&aside, &weights).unwrap();
    assert_eq!(ask(&server, "flaky")[1], answer_of("qwen2"));
}

#[test]
fn mistakes_in_the_flags_or_in_any_model_stop_the_start() {
    let llama = checkpoint("llama");
    let with_second = |flags: &str, second: &Path| command(flags, &[("a", &llama), ("b", second)]);
    with_second("", Path::new("./no-such")).fails(1, "b: `./no-such` is neither a folder");
    for file in ["model.safetensors", "tokenizer.json"] {
        let broken = copy_of("llama");
        fs::write(broken.path().join(file), "{").unwrap();
        with_second("", broken.path()).fails(1, file);
    }
    with_second("--memory-limit 400kB", &checkpoint("jamba")).fails(1, "the memory limit is");
    with_second("--served-model-name c", &llama).fails(1, "there are 3 for 2");
    with_second("--draft-model x", &llama).fails(1, "needs exactly one --model");
    with_second("--max-image-tiles 2", &llama).fails(1, "reads only text");
    with_second("--top-p 2", &llama).fails(1, "top-p is 2");
    command("", &[("a", &llama), ("a", &llama)]).fails(1, "two models are called `a`");
    mlxcel("generate -p x -m other", &llama).fails(2, "cannot be used multiple times");
}

#[test]
fn given_models_download_at_the_start_and_never_again() {
    let hub = Hub::serving(files_of("llama"));
    hub.mlxcel("models pull test/other").stdout_text();
    let server = Server::start(&mut hub.mlxcel("serve --dtype f32 -m test/a -m test/b@v0"));
    assert_eq!(hub.gets_of("model.safetensors").len(), 3);
    hub.state().commits.push(files_of("qwen2"));
    let requests = hub.state().requests;
    drop(server);
    let server = Server::start(&mut hub.mlxcel("serve --dtype f32 -m test/a -m test/b@v0"));
    for name in ["test/a", "test/b@v0"] {
        assert_eq!(ask(&server, name), [json!(name), answer_of("llama")]);
    }
    server.send(TEXT, request("test/other")).fails(404, "the models are test/a, test/b@v0");
    assert_eq!(hub.state().requests, requests);
}

#[test]
fn with_no_model_named_requests_reach_what_the_cache_holds_and_nothing_else() {
    let hub = Hub::serving(files_of("llama"));
    let empty = Server::start(&mut hub.mlxcel("serve --dtype f32"));
    empty.send(TEXT, request("test/llama")).fails(404, "mlxcel models pull");
    hub.mlxcel("models pull test/llama").stdout_text();
    assert_eq!(ask(&empty, "test/llama")[1], answer_of("llama"));
    hub.mlxcel("tokenize -p x -m test/weightless").stdout_text();
    hub.mlxcel("models pull test/foreign").stdout_text();
    let foreign = format!("hub/models--test--foreign/snapshots/{}/config.json", commit(0));
    fs::write(hub.home.path().join(foreign), r#"{"model_type": "unheard_of"}"#).unwrap();
    hub.state().commits.push(files_of("qwen2"));
    hub.mlxcel("models pull test/qwen@v1").stdout_text();
    // Folders that pass for Hub ids, one of them for a cached model's.
    let here = tempfile::TempDir::new().unwrap();
    fs::create_dir(here.path().join("test")).unwrap();
    for name in ["test/local", "test/llama", "folder"] {
        std::os::unix::fs::symlink(checkpoint("mistral"), here.path().join(name)).unwrap();
    }
    let downloads = hub.state().gets.len();

    let server = Server::start(hub.mlxcel("serve --dtype f32").current_dir(here.path()));
    let choices = "the models are test/llama, test/qwen";
    server.send(TEXT, request(Value::Null)).fails(400, choices);
    let absolute = checkpoint("llama").display().to_string();
    let paths = [&absolute, "./folder", "folder", "test/local", "test/../folder", "../x", ""];
    let ids =
        ["test/new", "test/weightless", "test/llama@v1", "test/llama@../../x", "hf.co/test/x"];
    for name in paths.into_iter().chain(ids) {
        let reply = server.send(TEXT, request(name));
        reply.fails(404, choices);
        assert!(reply.body.contains("model_not_found"));
    }
    server.send(TEXT, request("test/foreign")).fails(404, "`unheard_of`");
    assert_eq!(ask(&server, "test/llama")[1], answer_of("llama"));
    assert_eq!(ask(&server, "test/qwen")[1], answer_of("qwen2"));
    assert_eq!(hub.state().gets.len(), downloads);

    hub.mlxcel("models pull test/new").stdout_text();
    assert_eq!(ask(&server, "test/new")[1], answer_of("qwen2"));
    let log = String::from_utf8(server.stop("TERM").stderr).unwrap();
    assert!(log.contains("loaded test/new") && !log.contains("folder"), "{log}");
}

#[test]
fn in_the_download_cache_no_model_answers_to_anothers_name() {
    let hub = Hub::serving(files_of("llama"));
    hub.mlxcel("models pull test/one").stdout_text();
    let server = Server::start(&mut hub.mlxcel("serve --dtype f32"));
    server.send(TEXT, request("test/two")).fails(404, "the models are test/one");
    server.send("GET /v1/models/test/two", "").fails(404, "the models are test/one");
    assert_eq!(ask(&server, Value::Null)[0], "test/one");

    hub.mlxcel("models pull test/two").stdout_text();
    assert_eq!(ask(&server, "test/two")[0], "test/two");
    let config = format!("hub/models--test--three/snapshots/{}/config.json", commit(0));
    hub.mlxcel("models rm test/two").stdout_text();
    server.send(TEXT, request("test/two")).fails(404, "the models are test/one");
    hub.mlxcel("models pull test/three").stdout_text();
    fs::write(hub.home.path().join(config), r#"{"model_type": "unheard_of"}"#).unwrap();
    server.send(TEXT, request("test/three")).fails(404, "cannot be served");
}

#[test]
fn a_finished_answer_holds_no_model_however_slowly_it_is_read() {
    let folder = tempfile::TempDir::new().unwrap();
    let flags = format!(
        "{ROOM_FOR_ONE} --client-timeout 9999 --allow-updates-from {}",
        folder.path().display()
    );
    let server = serve_copies("mistral", &flags, &["a", "b"]);
    // Far more than the sockets' buffers take.
    let much = json!({"model": "a", "max_tokens": 4000, "stream": true, "ignore_eos": true,
        "n": 4, "logprobs": true, "top_logprobs": 20, "messages": [{"role": "user", "content": "x"}]});
    let unread = server.open(CHAT, "", much);
    server.await_metric("model_loads_total", 1.0);
    assert_eq!(ask(&server, "b")[0], "b");
    assert_eq!(loaded(&server), ["b"]);
    server.send("POST /pause?mode=wait", "").json();
    assert!(server.metric("generated_tokens_total") < 16_000.0, "the buffers took all of it");
    assert_eq!(Reply::read(unread).body.matches(r#""finish_reason":"length""#).count(), 4);
}

#[test]
fn the_list_of_models_has_pages_and_says_what_each_is_for() {
    let retrieval = |name: &str| fixtures().join("retrieval").join(name);
    let blind = copy_of("llava");
    edit_tensors(&blind, |tensors| {
        tensors.retain(|name, _| name.contains("language_model") || name.contains("lm_head"))
    });
    let folders = [
        checkpoint("llama"),
        checkpoint("llava"),
        blind.path().into(),
        retrieval("bert"),
        retrieval("bert-reranker"),
    ];
    let models = Vec::from_iter(
        ["a", "b", "c", "d", "e"].into_iter().zip(folders.iter().map(|path| &**path)),
    );
    let server = Server::start(&mut command("", &models));
    let list = |query: &str| server.send(&format!("GET /v1/models?{query}"), "");
    let all = list("").json();
    let purposes =
        all["data"].as_array().unwrap().iter().map(|model| {
            json!([model["purpose"], model["capabilities"]["image_input"]["supported"]])
        });
    assert_eq!(
        Value::from_iter(purposes),
        json!([
            ["generation", false],
            ["generation", true],
            ["generation", false],
            ["embedding", false],
            ["reranking", false]
        ])
    );
    assert_eq!(all["data"][0]["max_input_tokens"], 1024);
    for (query, ids, has_more) in [
        ("limit=2", "ab", true),
        ("limit=2&after_id=c", "de", false),
        ("limit=2&before_id=e", "cd", true),
        ("after_id=e", "", false),
        ("lifecycle[]=retired", "", false),
        ("lifecycle[]=retired&lifecycle[]=active&beta=true", "abcde", false),
    ] {
        let page = list(query).json();
        assert_eq!(joined(page["data"].as_array().unwrap(), "/id"), ids, "{query}");
        assert_eq!(page["has_more"], has_more, "{query}");
        assert_eq!(page["last_id"], json!(ids.chars().last()));
    }
    list("limit=0").fails(400, "`limit`");
    list("after_id=z").fails(400, "`after_id`");
}

#[test]
fn the_log_names_the_model_and_the_kind_of_cause_and_nothing_of_the_clients() {
    let server = serve_copies("llama", "", &["a", "b"]);
    let cases = [
        (TEXT, request("secret"), "there is no such model"),
        (TEXT, with(request("b"), json!({"secret": 1})), "a parameter is not supported, model b"),
        (TEXT, with(request("a"), json!({"top_p": "secret"})), "`top_p` is invalid, model a"),
        (
            TEXT,
            with(request("a"), json!({"prompt": "secret".repeat(999)})),
            "the prompt is too long, model a",
        ),
        (TEXT, json!("secret"), "the body is not a JSON object"),
        ("POST /v1/embeddings", json!({"model": "b"}), "the model is of another kind, model b"),
        ("POST /secret", json!({}), "there is no such route"),
        ("secret /health", json!({}), "OTHER /health 405"),
    ];
    cases.iter().for_each(|(route, body, _)| assert_ne!(server.send(route, body).status, 200));
    let log = String::from_utf8(server.stop("TERM").stderr).unwrap();
    assert!(
        cases.iter().all(|(_, _, cause)| log.contains(cause)) && !log.contains("secret"),
        "{log}"
    );
}

#[test]
fn an_idle_model_is_dropped_before_another_streams_and_the_metrics_count_its_experts() {
    let size = mlxcel("inspect --dtype f32", checkpoint("mixtral")).json();
    let models = [("dense", &*checkpoint("mistral")), ("mixture", &*checkpoint("mixtral"))];
    let [weights, cache] =
        ["weight_bytes", "cache_bytes_at_full_context"].map(|key| size[key].as_u64().unwrap());
    for (limit, streams) in [(weights + cache, false), (weights - 1, true)] {
        let server = Server::start(&mut command(&format!("--memory-limit {limit}"), &models));
        ask(&server, "dense");
        assert_eq!(ask(&server, "mixture")[1], answer_of("mixtral"));
        assert_eq!(loaded(&server), ["mixture"]);
        // The counts outlive their model.
        ask(&server, "dense");
        for name in ["expert_hits_total", "expert_misses_total"] {
            assert_eq!(server.metric(name) > 0.0, streams, "{name}");
        }
    }
}
