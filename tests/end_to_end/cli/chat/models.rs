//! `/model` and `/set think`.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use super::support::*;
use crate::server::agents::rigged::rig;
use crate::support::adapters::adapter;
use crate::support::hub_mock::{Hub, files_of};
use crate::support::*;

fn change_to(model: impl AsRef<std::path::Path>) -> String {
    format!("/model {}\n", checkpoint(model).display())
}

#[test]
fn another_model_answers_the_whole_conversation_with_its_own_sampling() {
    let folder = TempDir::new().unwrap();
    let other = copy_of("qwen3");
    let sampling = json!({"do_sample": true, "temperature": 3.0, "top_k": 1});
    fs::write(other.path().join("generation_config.json"), sampling.to_string()).unwrap();
    let lines =
        format!("/set seed 1\n/set top_k 0\none\n/model\n{}two\n/save a\n", change_to(&other));
    run(&mut chat_in(&folder, "llama"), &lines)
        .says(&format!("[the model is {}]", checkpoint("llama").display()))
        .says(&format!("[the model is {}]", other.path().display()))
        .succeeds();
    let mut messages = read_json(folder.path().join("a"))["messages"].take();
    let last = messages.as_array_mut().unwrap().pop().unwrap();
    assert_eq!(messages.as_array().unwrap().len(), 3);
    let mut generate =
        mlxcel("generate --dtype f32 -n 6 --ignore-eos --temp 3 --seed 1", other.path());
    let expected = generate.arg("--messages").arg(file_with(messages.to_string()).path()).json();
    assert_eq!(last["content"].as_str().unwrap().trim(), expected["text"].as_str().unwrap().trim());
}

#[test]
fn a_failed_change_loses_nothing() {
    let folder = TempDir::new().unwrap();
    let [damaged, base] = [(); 2].map(|()| copy_of("llama"));
    fs::write(damaged.path().join("model.safetensors"), "no weights").unwrap();
    fs::remove_file(base.path().join("chat_template.jinja")).unwrap();
    let chat = |change: &str| {
        let mut command = chat_in(&folder, "llama");
        run(
            command.arg("--adapter-path").arg(adapter("peft-llama")),
            &format!("one\n{change}two\n"),
        )
    };
    let expected = chat("").succeeds();
    for (change, cause) in [
        ("/model ./missing\n".into(), "missing"),
        (change_to(&damaged), "model.safetensors"),
        (change_to(&base), "no chat template"),
        (change_to(retrieval::tiny("bert")), "not a language model"),
        // Only loading shows that the adapter does not fit, so the first model is loaded again.
        (change_to("qwen3"), "lora_B.weight has shape"),
    ] {
        assert_eq!(chat(&change).says("cannot change to").fails(cause), expected);
    }
}

#[test]
fn a_model_is_downloaded_once() {
    let hub = Hub::serving(files_of("qwen3"));
    let folder = TempDir::new().unwrap();
    let expected = run(&mut chat_in(&folder, "qwen3"), "one\n").succeeds();
    let chat = || run(&mut hub.direct(chat_in(&folder, "llama")), "/model test/model\none\n");
    assert_eq!(chat().succeeds(), expected);
    assert_eq!(hub.requests_during(|| assert_eq!(chat().succeeds(), expected)), 0);
}

#[test]
fn images_outlast_a_model_that_cannot_see() {
    let folder = TempDir::new().unwrap();
    let image = format!("/image {}", fixtures().join("cat.png").display());
    let chat = |lines: String| run(&mut chat_in(&folder, "llava"), &lines);
    let [away, back] = ["llama", "llava"].map(change_to);
    assert_eq!(
        chat(format!("{image} one\n{away}{back}two\n")).says("cannot take some").succeeds(),
        chat(format!("{image} one\ntwo\n")).succeeds()
    );
    chat(format!("{image} one\n{image}\n{away}two\n")).says("so that is left out").succeeds();
}

#[test]
fn thinking_is_switched_and_given_a_level() {
    let template = "{% for m in messages %}{{ m.content }}{% endfor %}\
        {% if enable_thinking is undefined %}<unset>{% elif not enable_thinking %}<off>\
        {% elif reasoning_effort is undefined %}<on>\
        {% elif reasoning_effort in ['minimal', 'low'] %}<low>{% else %}<high>{% endif %}";
    let chains =
        [["<unset>", "U!"], ["<off>", "F!"], ["<on>", "N!"], ["<low>", "L!"], ["<high>", "H!"]];
    let model = rig("llama", template, &chains.each_ref().map(|chain| &chain[..]));
    let settings = ["think low", "think", "nothink", "think HIGH", "think off", "think on"];
    let lines = String::from_iter(settings.map(|setting| format!("/set {setting}\na\n")));
    let ended = run(&mut mlxcel("chat", model.path()), &format!("a\n{lines}/set think much\na\n"));
    assert!(!ended.notes.contains("warning"), "{}", ended.notes);
    assert_eq!(ended.says("think cannot be `much`").succeeds(), "U!\nL!\nN!\nF!\nH!\nF!\nN!\nN!\n");
}

#[test]
fn a_template_that_cannot_follow_is_pointed_out() {
    for (variable, setting, expected) in [
        ("other", "think", "has no setting for thinking"),
        ("enable_thinking", "think high", "knows no levels"),
        ("reasoning_effort", "nothink", "cannot switch thinking off"),
    ] {
        let template = file_with(format!("{{{{ {variable} }}}}:{{{{ messages[-1].content }}}}"));
        let mut chat = mlxcel("chat", checkpoint("llama"));
        run(chat.arg("--chat-template").arg(template.path()), &format!("/set {setting}\n"))
            .says(expected);
    }
}
