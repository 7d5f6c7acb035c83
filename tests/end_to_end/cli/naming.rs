//! Naming a model without a flag, and naming an adapter in its place.

use crate::support::hub_mock::{Hub, files_of};
use crate::support::*;

#[test]
fn every_command_takes_the_model_as_its_first_word() {
    let text = file_with("a cat sleeps\na dog barks\n");
    let file = text.path().to_str().unwrap();
    let [embedder, reranker] =
        ["bert", "bert-reranker"].map(|name| fixtures().join("retrieval").join(name));
    for (command, model, rest) in [
        ("embed", &embedder, &["a cat", "a dog"][..]),
        ("embed", &embedder, &["--file", file]),
        ("rerank", &reranker, &["--query", "cat", "a cat", "a dog"]),
        ("perplexity", &checkpoint("llama"), &[file]),
        ("perplexity", &checkpoint("llama"), &["--file", file]),
    ] {
        let got = bare_mlxcel().arg(command).arg(model).args(rest).stdout_text();
        assert_eq!(got, mlxcel(command, model).args(rest).stdout_text());
        let mut by_variable = bare_mlxcel();
        by_variable.env("MLXCEL_MODEL", model).arg(command).args(rest);
        assert_eq!(got, by_variable.stdout_text());
    }
}

#[test]
fn without_a_model_one_of_the_right_kind_is_suggested() {
    bare_mlxcel().args(["embed", "a cat"]).fails(1, "all-MiniLM");
    bare_mlxcel().args(["rerank", "-q", "cat", "a cat"]).fails(1, "ms-marco");
}

#[test]
fn an_adapter_in_a_models_place_is_pointed_to_its_flag() {
    for name in ["peft-llama", "mlx-dora"] {
        let folder = copy_of(fixtures().join("adapters").join(name));
        std::fs::write(folder.path().join("training_args.bin"), "").unwrap();
        for words in
            ["generate -p x", "chat", "inspect", "bench", "tokenize -p x", "serve --port 0"]
        {
            mlxcel(words, folder.path()).fails(1, "--adapter-path");
        }
        let target = folder.path().join("converted");
        mlxcel("convert", folder.path()).arg("--mlx-path").arg(target).fails(1, "--adapter-path");
        // Some trainers save the base's config beside the adapter.
        for file in ["config.json", "tokenizer.json"] {
            std::fs::copy(checkpoint("llama").join(file), folder.path().join(file)).unwrap();
        }
        mlxcel("generate -p x", folder.path()).fails(1, "--adapter-path");
    }
    let hub = Hub::serving(files_of("../adapters/peft-llama"));
    hub.mlxcel("generate test/model x").fails(1, "--adapter-path");
}
