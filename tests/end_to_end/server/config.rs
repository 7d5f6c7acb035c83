//! `serve --config`.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::adapters::adapter;
use crate::support::arbitrary::{check, text};
use crate::support::http::*;
use crate::support::retrieval::tiny;
use crate::support::*;

/// A folder with `mlxcel.toml`, and beside it the models `llama` and `bert` and the adapter `lora`.
fn folder_with(config: impl AsRef<[u8]>) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, model) in
        [("llama", checkpoint("llama")), ("bert", tiny("bert")), ("lora", adapter("peft-llama"))]
    {
        symlink(model, folder.path().join(name)).unwrap();
    }
    fs::write(folder.path().join("mlxcel.toml"), config).unwrap();
    folder
}

fn command(folder: &TempDir, flags: &str) -> Command {
    let mut command = bare_mlxcel();
    command.arg("serve").args(flags.split_whitespace());
    command.arg("--config").arg(folder.path().join("mlxcel.toml"));
    command
}

fn listed(server: &Server) -> Value {
    let models = server.send("GET /v1/models", "").json()["data"].take();
    models
        .as_array()
        .unwrap()
        .iter()
        .map(|model| json!([model["id"], model["context_length"]]))
        .collect()
}

fn answer(server: &Server, model: &str) -> Value {
    let request = json!({"model": model, "messages": [{"role": "user", "content": "hello"}]});
    server.send(CHAT, request).json()["choices"][0]["message"]["content"].take()
}

const TWO_MODELS: &str = r#"# Settings
dtype = "f32"
temperature = 0
max_tokens = 5
context-length = 300
no-speculation = true

[models.plain]
model = "llama"

[models."terse:1.5b"]  # Its own
model = "./llama"
system-prompt = "--Be terse, café."
chat-template = "own.jinja"
chat-template-config = { mood = "calm" }
adapter-path = "lora"
max-tokens = 9
context-length = 200
no-speculation = false
num-draft-tokens = 2
idle-timeout = 1
"#;
const TEMPLATE: &str = "{{ mood }}{% for message in messages %}{{ message.content }};{% endfor %}";

#[test]
fn each_model_has_its_own_settings_however_the_file_was_saved() {
    let template = file_with(TEMPLATE);
    let generate = |flags: &str| {
        mlxcel(&format!("generate --dtype f32 -p hello {flags}"), checkpoint("llama"))
    };
    let plain = generate("-n 5").json()["text"].take();
    let mut own = generate(r#"-n 9 --chat-template-config {"mood":"calm"}"#);
    own.args(["--system-prompt", "--Be terse, café."])
        .arg("--adapter-path")
        .arg(adapter("peft-llama"));
    let terse = own.arg("--chat-template").arg(template.path()).json()["text"].take();

    let windows = format!("\u{feff}{}", TWO_MODELS.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [TWO_MODELS.as_bytes(), windows.as_bytes(), &utf16] {
        let folder = folder_with(bytes);
        fs::write(folder.path().join("own.jinja"), TEMPLATE).unwrap();
        let server = Server::start(command(&folder, "").env("MLXCEL_MODEL", "not/this"));
        assert_eq!(listed(&server), json!([["plain", 300], ["terse:1.5b", 200]]));
        assert_eq!(
            [answer(&server, "plain"), answer(&server, "terse:1.5b")],
            [plain.clone(), terse.clone()]
        );
        server.await_metric("loaded_models", 1.0);
    }
}

#[test]
fn typed_flags_outrank_the_file() {
    let folder = folder_with(format!("port = 1\n{TWO_MODELS}"));
    fs::write(folder.path().join("own.jinja"), TEMPLATE).unwrap();
    let listed_with = |flags| listed(&Server::start(&mut command(&folder, flags)));
    assert_eq!(listed_with("--context-length 99"), json!([["plain", 99], ["terse:1.5b", 99]]));
    assert_eq!(listed_with("terse:1.5b"), json!([["terse:1.5b", 200]]));
    assert_eq!(listed_with("-m terse:1.5b --served-model-name other"), json!([["other", 200]]));
    // A table's name, given to another model, brings neither its path nor its settings.
    let mut other = command(&folder, "--served-model-name terse:1.5b");
    let server = Server::start(other.arg("-m").arg(checkpoint("qwen2")));
    assert_eq!(listed(&server), json!([["terse:1.5b", 300]]));
}

#[test]
fn the_top_of_the_file_takes_the_servers_flags() {
    let config = "api-key = 'secret'\nallow-origin = ['http://a', 'http://b']\nmodel = 'llama'\n\
        served-model-name = 'base'\nadapter = ['tuned=lora']\n[models.bert]";
    let folder = folder_with(config);
    let server = Server::start(&mut command(&folder, ""));
    server.send("GET /v1/models", "").fails(401, "API key");
    let headers = "Authorization: Bearer secret\r\nOrigin: http://b\r\n";
    let list = Reply::read(server.open("GET /v1/models", headers, "")).json();
    assert_eq!([0, 1, 2].map(|index| &list["data"][index]["id"]), ["base", "bert", "tuned"]);
}

#[test]
fn a_mistake_names_its_line() {
    // The mistake is on the line that ends with `#`.
    for (config, expected) in [
        ("port = 0\ntemprature = 1 #", "is `temperature` meant?"),
        ("[server] #\nport = 0", "there is no setting `server`"),
        ("config = 'other.toml' #", "there is no setting `config`"),
        ("port = 0\nhost = localhost #", "not TOML"),
        ("host = “localhost” #", "curly quotes"),
        ("host\u{a0}= 'localhost' #", "no-break spaces"),
        ("port = 0\nport = 1 #", "duplicate key"),
        ("temp = 0\ntemperature = 1 #", "multiple times"),
        ("top-k = 1\nport = 70000 #\ntemp = 1", "invalid value '70000'"),
        ("port = [1, 2] #", "takes a number"),
        ("no-wire = 'yes' #", "true or false"),
        ("system-prompt = true #", "a text in quotes"),
        ("memory-limit = '3 bananas' #", "a size such as"),
        ("top-k = 1\ntop-p = 3 #\ntemp = 1", "top-p"),
        ("prefix-cache-dir-size = '1GB' #\ntemp = 1", "--prefix-cache-dir"),
        ("allow-updates-from = 'nowhere' #", "needs a folder"),
        ("temp = 1\nmodel = './nowhere' #", "nowhere"),
        ("[[models]] #\nname = 'a'", "each model is a table"),
        ("[models]\na = 'llama' #", "each model is a table"),
        ("[models.qwen3.5] #\nmodel = 'llama'", r#"[models."qwen3.5"]"#),
        ("[models.llama]\nport = 0 #", "above the first table"),
        ("[models.llama]\nkv-bits = 3 #\ntemp = 1", "must be 4 or 8"),
        ("[models.llama]\nchat-template = 'none.jinja' #", "none.jinja"),
        ("no-speculation = true\n[models.llama]\nprompt-lookup = true #", "cannot be used with"),
        ("[models.llama]\n[models.b]\ntemp = 1\nmodel = './nowhere' #", "nowhere"),
        ("[models.llama]\n[models.b]\nmodel = 3 #", "a folder or a Hub id"),
        ("[models.llama]\n[models.bert]\ntemp = 1 #", "generation only"),
        ("temp = 1 #\n[models.bert]", "generation only"),
    ] {
        let line = config.lines().position(|line| line.ends_with('#')).unwrap() + 1;
        let message = failure(config);
        assert!(
            message.contains(&format!("mlxcel.toml, line {line}: ")) && message.contains(expected),
            "{config}\n{message}"
        );
    }
    assert!(!failure("api-key = 'secret").contains("secret"));
    assert!(failure(&"#".repeat(2 << 20)).contains("too large"));
    let folder = TempDir::new().unwrap();
    command(&folder, "").fails(1, "mlxcel.toml");
}

/// What `serve` says of `config`. It is told to listen where it cannot, so it never runs.
fn failure(config: &str) -> String {
    let folder = folder_with(config);
    let mut command = command(&folder, if config.contains("host") { "" } else { "--host=" });
    let output = command.env("HF_HOME", folder.path()).env("HF_HUB_OFFLINE", "1").output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{config}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn any_value_is_taken_or_refused_by_its_line() {
    let keys = [
        "temp",
        "top-k",
        "no-wire",
        "allow-origin",
        "memory-limit",
        "chat-template",
        "chat-template-config",
        "adapter",
        "unheard",
    ];
    let literals = [
        "1",
        "-1",
        "nan",
        "1e999",
        "0x10",
        "true",
        "[]",
        "[[1]]",
        "{a = 1}",
        "2027-01-01",
        "''",
        "99999999999999999999",
    ];
    let value = prop_oneof![
        prop::sample::select(literals.to_vec()).prop_map(String::from),
        text().prop_map(|text| json!(text.replace("host", "")).to_string()),
    ];
    check(80, (prop::sample::select(keys.to_vec()), value), |(key, value)| {
        let message = failure(&format!("port = 0\n{key} = {value}\n"));
        prop_assert!(
            message.contains("line 2: ") || message.contains("cannot listen"),
            "{message}"
        );
        Ok(())
    });
}
