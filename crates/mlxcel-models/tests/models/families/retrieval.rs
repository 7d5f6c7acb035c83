//! What a pass of a retrieval model computes.

use std::path::Path;

use mlxcel_core::backend::device;
use mlxcel_core::{Config, KernelChoice, Precision, Weights};
use mlxcel_models::retrieval::{Recipe, RetrievalModel, Text};

/// Each with whether its pooling reads one row of a text.
const MODELS: [(&str, bool); 5] = [
    ("bert", false),
    ("bert-reranker", true),
    ("gemma3_text", false),
    ("qwen3", true),
    ("xlm-roberta", true),
];

fn load(name: &str) -> RetrievalModel {
    let folder =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/retrieval").join(name);
    let config = Config::read(folder.join("config.json")).unwrap();
    let open = |folder: &Path, config: &Config| {
        Weights::open(folder, config, Precision::F32, KernelChoice::Mlx)
    };
    let recipe = Recipe::read(&folder, &config).unwrap().unwrap();
    RetrievalModel::load(&recipe, &open(&folder, &config).unwrap(), open).unwrap()
}

/// No two are equally long.
fn texts(count: usize) -> Vec<Text> {
    (0..count).map(|text| Text { ids: vec![7; 40 - text], ..Text::default() }).collect()
}

#[test]
fn on_metals_branch_the_launches_do_not_grow_with_the_texts() {
    for (name, _) in MODELS {
        let model = load(name);
        let [one, four, thirty_two] = [1, 4, 32].map(|count| {
            device::pending_operations(&[&model.hidden_states(&texts(count)).unwrap()]).len()
        });
        println!("{name}: {one}, {four} and {thirty_two} primitives");
        assert!(one > 50 && four <= 2 * one && thirty_two == four, "{name}");
    }
}

#[test]
fn only_the_rows_that_pooling_reads_leave_the_encoder() {
    for (name, reads_one_row) in MODELS {
        let rows = load(name).hidden_states(&texts(3)).unwrap().dim(1);
        assert_eq!(rows, if reads_one_row { 3 } else { 40 + 39 + 38 }, "{name}");
    }
}
