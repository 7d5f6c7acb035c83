//! Other people's configs and chat templates, which the repository does not hold. These tests run on
//! request, with `MLXCEL_SHARED` naming a folder that has `hub-configs/` and `chat-templates/`.

use std::path::PathBuf;

use crate::support::*;

fn shared(folder: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MLXCEL_SHARED").expect("MLXCEL_SHARED is not set")).join(folder)
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_templates_render_exactly() {
    let folder = shared("chat-templates");
    for (template, conversations) in read_json(folder.join("expected.json")).as_object().unwrap() {
        for (conversation, expected) in conversations.as_object().unwrap() {
            let mut command = mlxcel("tokenize", checkpoint("llama"));
            command
                .arg("--chat-template")
                .arg(folder.join(format!("{template}.jinja")))
                .arg("--messages")
                .arg(folder.join(format!("{conversation}.json")));
            match expected["error"].as_str() {
                Some(message) => command.fails(1, message),
                None => {
                    assert_eq!(command.json()["prompt"], *expected, "{template} {conversation}")
                }
            }
        }
    }
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_configs_have_the_parameters_that_transformers_counts() {
    let folder = shared("hub-configs");
    for (name, expected) in read_json(folder.join("parameters.json")).as_object().unwrap() {
        let counted = mlxcel("inspect", folder.join(name)).json()["parameters"].as_f64().unwrap();
        assert!(
            (counted / expected.as_f64().unwrap() - 1.0).abs() < 0.01,
            "{name}: {counted}, not {expected}"
        );
    }
}
