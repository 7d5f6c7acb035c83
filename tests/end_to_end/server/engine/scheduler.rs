//! The scheduler, as the binary's users meet it.

use mlxcel::family::mlx_rs::Array;
use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::*;

#[test]
fn a_model_that_computes_nan_says_so() {
    let broken = copy_of("llama");
    map_tensors(&broken, |name, tensor| match name.as_str() {
        "model.norm.weight" => (name, tensor.multiply(Array::from_f32(f32::NAN)).unwrap()),
        _ => (name, tensor),
    });
    for kernels in ["auto", "mlx"] {
        for flags in ["", "--temp 1 --top-p 0.9", "-n 0 --prompt-logprobs --json"] {
            let mut command = mlxcel(&format!("generate -p hello {flags}"), broken.path());
            command.env("MLXCEL_KERNELS", kernels).fails(1, "logits are NaN");
        }
    }
    let server = Server::start(&mut mlxcel("serve", broken.path()));
    let chat = json!({"messages": [{"role": "user", "content": "hello"}]});
    server.send(CHAT, chat).fails(500, "logits are NaN");
}

#[test]
fn a_recurrent_model_reuses_a_turn_whose_generation_prompt_the_history_drops() {
    let model = copy_of("jamba");
    let template = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}\
        {% if add_generation_prompt %}[assistant]<think>{% endif %}";
    std::fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::start(&mut mlxcel("serve", model.path()));
    let usage = |messages: &[Value]| {
        server.send(CHAT, json!({"messages": messages, "max_tokens": 3})).json()["usage"].clone()
    };
    let question = "Which of these two is longer?";
    let mut messages = vec![json!({"role": "user", "content": question})];
    usage(&messages);
    messages.push(json!({"role": "assistant", "content": "This."}));
    messages.push(json!({"role": "user", "content": "Why?"}));
    // The fixture's tokens are bytes.
    let history = "[user]".len() + question.len();
    assert_eq!(usage(&messages)["prompt_tokens_details"]["cached_tokens"], history);
}

#[test]
fn bench_counts_a_batchs_launches() {
    let [one, eight, thirty_two] = [1, 8, 32].map(|size| {
        let flags = "bench --prompt-tokens 9 --generation-tokens 2 --num-trials 1 --batch-size";
        let mut command = mlxcel(&format!("{flags} {size}"), checkpoint("llama"));
        let step = &command.env("MLXCEL_KERNELS", "mlx").json()["decode_step"];
        let count = |name: &str| step[name].as_u64().unwrap();
        assert!(count("batch_primitives") > count("primitives"), "{step}");
        count("batch_primitives")
    });
    assert!(one < eight && eight <= 2 * one && thirty_two == eight, "{one}, {eight}, {thirty_two}");
}
