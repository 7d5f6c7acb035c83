//! `/save` and `/load`.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};

use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::support::*;
use crate::server::agents::rigged::rig;
use crate::support::arbitrary::{self, check};
use crate::support::media::{case_of, media};
use crate::support::*;

#[test]
fn a_chat_goes_on_as_if_it_had_never_ended() {
    let (_, model) = case_of("gemma4-audio");
    let folder = TempDir::new().unwrap();
    let files = [fixtures().join("cat.png"), media("clip.mp4"), media("chirp.wav")];
    let place = |file: &Path| folder.path().join(file.file_name().unwrap());
    files.iter().for_each(|file| _ = fs::copy(file, place(file)).unwrap());
    let chat = || chat_in(&folder, model.path());
    let before = "/set temp 2\n/set seed 7\n/set max_tokens 9\n/set think high\n\
                  /image cat.png\n/video clip.mp4 one\n/audio chirp.wav\n";
    let flags = ["--system-prompt", "Be brief", "--top-k", "50"];
    let whole = run(chat().args(flags), &format!("{before}two\n/save whole\n")).succeeds();
    let first = run(chat().args(flags), &format!("{before}/save half\n")).succeeds();

    files.iter().for_each(|file| fs::remove_file(place(file)).unwrap());
    let second = run(&mut chat(), "/set top_p 0.1\nother\n/load half\ntwo\n/save again\n");
    let second = second.says("[loaded 3 messages from half]").succeeds();
    assert!(second.ends_with(whole.strip_prefix(&first).unwrap()));
    let [whole, again] = ["whole", "again"].map(|name| read_json(folder.path().join(name)));
    assert_eq!(again, whole);
    assert_eq!(whole["messages"][0], json!({"role": "system", "content": "Be brief"}));
    assert_eq!(whole["top_k"], 50);
    assert_eq!(whole["messages"][3]["content"][0]["type"], "audio_url");
}

#[test]
fn media_are_saved_as_they_were_when_they_were_added() {
    let (_, model) = case_of("gemma4-audio");
    let folder = TempDir::new().unwrap();
    let [image, clip] = ["a.png", "a.mp4"].map(|name| folder.path().join(name));
    fs::copy(fixtures().join("cat.png"), &image).unwrap();
    fs::copy(media("clip.mp4"), &clip).unwrap();
    let lines = "/image a.png\n/video a.mp4 one\n";
    let expected = run(&mut chat_in(&folder, model.path()), &format!("{lines}/save early\n"));
    expected.succeeds();

    let mut chat = chat_in(&folder, model.path());
    let piped = Stdio::piped;
    let mut chat = chat.stdin(piped()).stdout(piped()).stderr(piped()).spawn().unwrap();
    let mut keys = chat.stdin.take().unwrap();
    keys.write_all(lines.as_bytes()).unwrap();
    chat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    fs::write(image, "another picture").unwrap();
    fs::remove_file(clip).unwrap();
    keys.write_all(b"/save late\n").unwrap();
    drop(keys);
    assert!(chat.wait_with_output().unwrap().status.success());
    assert_eq!(read_json(folder.path().join("late")), read_json(folder.path().join("early")));
}

#[test]
fn reasoning_comes_back_to_the_model() {
    let template = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}\
        {% if messages | selectattr('reasoning_content', 'eq', 'Hm.') | list %}<again>\
        {% elif add_generation_prompt %}<asked>{% endif %}";
    let chains = [&["<asked>", "<think>", "Hm.", "</think>", "Yes."][..], &["<again>", "Kept."]];
    let model = rig("llama", template, &chains);
    let folder = TempDir::new().unwrap();
    let chat = |lines| run(mlxcel("chat", model.path()).current_dir(&folder), lines).succeeds();
    chat("one\n/save a\n");
    assert_eq!(chat("/load a\ntwo\n"), "Kept.\n");
}

#[test]
fn turns_that_no_longer_fit_are_saved_too() {
    let folder = TempDir::new().unwrap();
    let mut chat = chat_in(&folder, "llama");
    run(chat.args(["--context-length", "100"]), &("a question\n".repeat(8) + "/save a\n"))
        .says("the oldest turns are forgotten")
        .says("[saved 16 messages to a]");
}

#[test]
fn the_first_version_stays_readable_by_chat_and_by_messages() {
    let saved = fixtures().join("saved-chat-v1.json");
    let mut tokenize = mlxcel("tokenize", checkpoint("llava"));
    let prompt = tokenize.arg("--messages").arg(&saved).json()["prompt"].take();
    let prompt = prompt.as_str().unwrap().replace("<image>", "");
    assert_eq!(prompt, "<s>system: Be brief|user: What is it?|assistant: A dot.|assistant:");

    let folder = TempDir::new().unwrap();
    let lines = format!("/load {}\n/save again\n", saved.display());
    let ended = run(&mut chat_in(&folder, "llava"), &lines).says("it was held with test/model");
    assert!(!ended.notes.contains("warning"), "{}", ended.notes);
    let again = with(read_json(folder.path().join("again")), json!({"model": "test/model"}));
    assert_eq!(again, read_json(saved));
}

#[test]
fn other_tools_conversations_load_too() {
    let folder = TempDir::new().unwrap();
    let turns = json!([{"from": "human", "value": "one"}, {"from": "gpt", "value": "1"}]);
    let record = json!({"conversations": turns, "source": "a", "max_tokens": 2});
    fs::write(folder.path().join("a b"), record.to_string()).unwrap();
    let ended = run(&mut chat_in(&folder, "llama"), "/load a\\ b\n/save '~/c d'\n/load c d\ntwo\n");
    let messages = json!([turns[0], turns[1], {"role": "user", "content": "two"}]);
    let mut generate = mlxcel("generate --dtype f32 -n 2 --ignore-eos", checkpoint("llama"));
    let expected =
        generate.arg("--messages").arg(file_with(messages.to_string()).path()).stdout_text();
    assert_eq!(ended.says("these fields are ignored: source").succeeds(), expected);
}

#[test]
fn a_failed_load_loses_nothing() {
    let folder = TempDir::new().unwrap();
    let saved = |more| with(json!({"format": "mlxcel-chat", "version": 1, "messages": []}), more);
    let cases = [
        (saved(json!({"version": 2, "messages": 5})), "a saved chat of version 2"),
        (saved(json!({"version": "one"})), "no valid `version`"),
        (saved(json!({"temperature": -1})), "temperature"),
        (saved(json!({"max_tokens": -2})), "max_tokens cannot be `-2`"),
        (saved(json!({"messages": [{"content": "a"}], "top_k": 1})), "needs a `role`"),
        (saved(json!({"unsent_media": [{"image_url": {"url": "a.png"}}]})), "no data URL"),
        (json!("text"), "is not a conversation"),
    ];
    let mut lines = String::from("one\n/load missing\n/load .\n/load -\n");
    for (index, (content, _)) in cases.iter().enumerate() {
        fs::write(folder.path().join(index.to_string()), content.to_string()).unwrap();
        lines += &format!("/load {index}\n");
    }
    let chat =
        |lines: &str| run(chat_in(&folder, "llama").args(["--temp", "2", "--seed", "1"]), lines);
    let ended = cases.iter().fold(chat(&(lines + "two\n")), |ended, case| ended.says(case.1));
    assert_eq!(ended.fails("there is no file missing"), chat("one\ntwo\n").succeeds());
    let mut tokenize = mlxcel("tokenize --messages 0", checkpoint("llama"));
    tokenize.current_dir(&folder).fails(1, "version 2");
}

#[test]
fn only_a_saved_chat_is_written_over() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    let chat = |lines: &str| run(&mut chat_in(&folder, "llama"), lines);
    for content in [
        "my notes",
        r#"{"messages": [{"role": "user", "content": "mine"}]}"#,
        r#"{"format": "mlxcel-chat", "version": 2, "messages": []}"#,
    ] {
        fs::write(path("mine"), content).unwrap();
        chat("/save mine\n").fails("choose another name");
        assert_eq!(fs::read_to_string(path("mine")).unwrap(), content);
    }
    chat("/save .\n/save no/such\n/save\n")
        .says("is not a file")
        .says("needs a file")
        .fails("no folder");

    chat("/save a\n").succeeds();
    fs::set_permissions(path("a"), Permissions::from_mode(0o640)).unwrap();
    symlink("a", path("link")).unwrap();
    chat("one\n/save link\n").says("in place of what it held").succeeds();
    assert!(path("link").is_symlink());
    assert_eq!(read_json(path("a"))["messages"][0]["content"], "one");
    assert_eq!(path("a").metadata().unwrap().permissions().mode() & 0o777, 0o640);
    fs::set_permissions(path("a"), Permissions::from_mode(0o440)).unwrap();
    chat("/save a\n").fails("read-only");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
}

#[test]
fn a_save_that_is_cut_short_leaves_the_earlier_one() {
    let folder = TempDir::new().unwrap();
    run(&mut chat_in(&folder, "llama"), "one\n/save a\n").succeeds();
    let earlier = fs::read(folder.path().join("a")).unwrap();
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"trap '' XFSZ; ulimit -f 8; exec "$@""#, "sh"]).current_dir(&folder);
    limited.args([env!("CARGO_BIN_EXE_mlxcel"), "chat"]).arg(checkpoint("llama"));
    run(&mut limited, &format!("/set system {}\n/save a\n", "a".repeat(20_000)))
        .fails("cannot save to a");
    assert_eq!(fs::read(folder.path().join("a")).unwrap(), earlier);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn any_text_and_any_variables_survive() {
    let folder = TempDir::new().unwrap();
    let conversation = (vec(arbitrary::text(), 0..4), arbitrary::json());
    check(3, vec(conversation, 20), |conversations| {
        let saved = |(texts, variable): &(Vec<String>, Value)| {
            let message =
                |text: &String| json!({"role": "user", "content": format!("{text}/* NaN,]")});
            json!({
                "format": "mlxcel-chat", "version": 1, "model": checkpoint("llama"), "max_tokens": -1,
                "chat_template_kwargs": {"a": variable}, "messages": Vec::from_iter(texts.iter().map(message)),
            })
        };
        let mut lines = String::new();
        for (index, conversation) in conversations.iter().enumerate() {
            fs::write(folder.path().join(index.to_string()), saved(conversation).to_string())?;
            lines += &format!("/load {index}\n/save {index}.out\n");
        }
        run(&mut chat_in(&folder, "llama"), &lines).succeeds();
        for (index, conversation) in conversations.iter().enumerate() {
            prop_assert_eq!(
                read_json(folder.path().join(format!("{index}.out"))),
                saved(conversation)
            );
        }
        Ok(())
    });
}
