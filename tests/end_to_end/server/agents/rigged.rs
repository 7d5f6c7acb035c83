//! Checkpoints whose weights make them say set things, such as a call of a tool.

use mlxcel::family::mlx_rs::Array;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const WIDTH: usize = 64;
const VOCABULARY: usize = 400;
const FIRST_FREE_ID: usize = 310;
const END: usize = 2;

/// It ends the prompt with one of three tokens, and the model's next token depends on its last alone.
const TEMPLATE: &str = r#"
{%- for tool in tools or [] %}{{ tool.function.name }} {% endfor -%}
{%- for message in messages -%}
    {{ message.role }}: {{ message.reasoning_content or "" }} {{ message.content }}
    {%- for call in message.tool_calls or [] -%}
        {{ "<tool_call>\n<function=" ~ call.function.name ~ ">\n" }}
        {%- for key, value in call.function.arguments.items() -%}
            {{ "<parameter=" ~ key ~ ">\n" ~ value ~ "\n</parameter>\n" }}
        {%- endfor -%}
        {{ "</function>\n</tool_call>" }}
    {%- endfor %};
{%- endfor -%}
{%- if add_generation_prompt -%}
    {%- if messages[-1].role != "tool" %}<asked>
    {%- elif "forty-two" in messages[-1].content and "It needs" in messages[-2].reasoning_content | default("") %}<answered>
    {%- else %}<failed>{% endif -%}
{%- endif -%}"#;

/// Reasons, and calls `exec_command` with the `cmd` below and `max_output_tokens: 100`. Given a
/// result with `forty-two`, and its own reasoning back, it says "The result came back."
pub fn rigged_checkpoint() -> TempDir {
    let asked = [
        "<asked>",
        "<think>",
        "It needs",
        " a command.",
        "</think>",
        "Running it.\n",
        "<tool_call>",
        "\n<function=exec_command>\n<parameter=cmd>\necho ",
        "forty",
        "'-'two",
        "\n</parameter>\n<parameter=max_output_tokens>\n100\n</parameter>\n</function>\n",
        "</tool_call>",
    ];
    let chains = [
        &asked[..],
        &["<answered>", "The result", " came back."],
        &["<failed>", "Something was lost."],
    ];
    rig("mistral", TEMPLATE, &chains)
}

/// A copy of the fixture `family` that goes on from each token of a chain to the next, and then ends.
/// Its layers add nothing, but keep their state as ever.
pub fn rig(family: &str, template: &str, chains: &[&[&str]]) -> TempDir {
    // Each of these tokens has a direction of its own, and every other token has the first.
    let mut embeddings = vec![0.0_f32; VOCABULARY * WIDTH];
    let mut head = embeddings.clone();
    (0..FIRST_FREE_ID).for_each(|id| embeddings[id * WIDTH] = 1.0);
    head[END * WIDTH] = 10.0;
    let mut added = Vec::new();
    for chain in chains {
        for (place, token) in chain.iter().enumerate() {
            let id = FIRST_FREE_ID + added.len();
            added.push((id.to_string(), json!({"content": token})));
            let direction = added.len();
            embeddings[id * WIDTH + direction] = 1.0;
            let next = if place + 1 == chain.len() { END } else { id + 1 };
            head[next * WIDTH + direction] = 10.0;
        }
    }

    let folder = copy_of(family);
    edit_tensors(&folder, |tensors| {
        for (name, tensor) in tensors.iter_mut() {
            let value = f32::from(name == "model.norm.weight");
            *tensor = Array::from_slice(&vec![value; tensor.size()], tensor.shape());
        }
        for (name, values) in [("model.embed_tokens.weight", embeddings), ("lm_head.weight", head)]
        {
            tensors.insert(
                name.into(),
                Array::from_slice(&values, &[VOCABULARY as i32, WIDTH as i32]),
            );
        }
    });
    set_field(&folder, "config.json", "tie_word_embeddings", false);
    set_field(&folder, "config.json", "vocab_size", VOCABULARY);
    set_field(&folder, "config.json", "max_position_embeddings", 100_000);
    set_field(&folder, "tokenizer_config.json", "added_tokens_decoder", Value::from_iter(added));
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    folder
}
