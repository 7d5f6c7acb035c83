//! The choices that are made for Metal's sake change no result.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::retrieval::tiny;
use crate::support::*;

#[test]
fn each_can_be_switched_off_and_an_unknown_name_is_refused() {
    let all =
        "pipelining, large-command-buffers,window-size,batched-heads,spare-buffers,time-slices";
    for (model, flags) in [("gemma4_text", ""), ("gpt_oss", "--kv-bits 8")] {
        let generate = |disabled: &str| {
            let words = "generate -p a-prompt-that-outgrows-the-window -n 9 --dtype f32";
            let mut command =
                mlxcel(&format!("{words} --no-speculation {flags}"), checkpoint(model));
            command.env("MLXCEL_KERNELS", "mlx").env("MLXCEL_DISABLE", disabled);
            command
        };
        assert_eq!(generate(all).json()["token_ids"], generate("").json()["token_ids"], "{model}");
        generate("window-size,speed").fails(1, "MLXCEL_DISABLE names `speed`, but takes these");
    }
}

#[test]
fn the_layers_score_a_batch_the_same_with_their_plain_launches() {
    let lines = file_with("{\"prompt\": \"a longer prompt\"}\n{\"prompt\": \"short\"}");
    for model in ["llama", "qwen3_moe", "qwen3_next", "deepseek_v3", "jamba", "nemotron_h"] {
        let [on, off] = ["", "expert-product,uncopied-slices,early-convolution"].map(|disabled| {
            let words = "generate -n 5 --dtype f32 --ignore-eos --logprobs --no-speculation";
            let mut command = mlxcel(words, checkpoint(model));
            command.env("MLXCEL_KERNELS", "mlx").env("MLXCEL_DISABLE", disabled);
            let output = command.arg("--batch").arg(lines.path()).output().unwrap();
            let records = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
            let scores =
                records.flat_map(|record: Result<Value, _>| floats(&record.unwrap()["logprobs"]));
            json!(Vec::from_iter(scores))
        });
        assert_close(model, &on, &off, 1e-4);
    }
}

#[test]
fn long_passes_beside_another_model_give_what_they_do_whole() {
    let (text, image) = ("a b c d e f g ".repeat(12), fixtures().join("cat.png"));
    let image = format!("data:image/png;base64,{}", STANDARD.encode(std::fs::read(image).unwrap()));
    let picture = json!([{"type": "image_url", "image_url": {"url": image}}]);
    let models = [
        ("windows", checkpoint("gemma4_text")),
        ("recurrent", checkpoint("qwen3_next")),
        ("vision", checkpoint("llava")),
        ("embedder", tiny("bert")),
    ];
    for kernels in ["auto", "mlx"] {
        let [sliced, whole] = ["", "time-slices"].map(|disabled| {
            let mut command = bare_mlxcel();
            command.args(["serve", "--dtype", "f32"]);
            for (name, folder) in &models {
                command.arg("-m").arg(folder).args(["--served-model-name", name]);
            }
            command.env("MLXCEL_KERNELS", kernels).env("MLXCEL_DISABLE", disabled);
            let server = Server::start(&mut command);
            let embed = || {
                let body = json!({"model": "embedder", "input": vec!["a b c d e f g"; 30]});
                server.send("POST /v1/embeddings", body).json()["data"].take()
            };
            let answer = |route, body| {
                let settings = json!({"max_tokens": 3, "temperature": 0, "seed": 1});
                server.send(route, with(body, settings)).json()["choices"].take()
            };
            // This loads the first model, so that each later request has another beside it.
            embed();
            let messages = json!([{"role": "user", "content": picture}]);
            [
                answer(TEXT, json!({"model": "windows", "prompt": vec![7; 200], "logprobs": 2})),
                answer(
                    TEXT,
                    json!({"model": "recurrent", "prompt": text, "logprobs": 2, "echo": true}),
                ),
                answer(CHAT, json!({"model": "vision", "messages": messages, "logprobs": true})),
                embed(),
            ]
        });
        assert!(sliced.iter().all(|result| result.is_array()));
        assert_eq!(sliced, whole, "{kernels}");
    }
}
