//! What a pass of a retrieval model computes.

use std::path::Path;
use std::sync::Arc;

use mlxcel_core::backend::device;
use mlxcel_core::{Config, KernelChoice, Precision, Weights};
use mlxcel_models::retrieval::{Purpose, Recipe, RetrievalModel, Text};

/// Each with whether its pooling reads one row of a text.
const MODELS: [(&str, bool); 10] = [
    ("bert", false),
    ("bert-reranker", true),
    ("embedding_gemma2_text", false),
    ("gemma3_text", false),
    ("modernbert", true),
    ("mpnet", false),
    ("nomic_bert", false),
    ("qwen3", true),
    ("qwen3-reranker", true),
    ("xlm-roberta", true),
];

fn load(name: &str) -> RetrievalModel {
    let folder =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/retrieval").join(name);
    let config = Config::read(folder.join("config.json")).unwrap();
    let open = |folder: &Path, config: &Config| {
        Weights::open(folder, config, Precision::F32, KernelChoice::Mlx)
    };
    let purpose = if name.ends_with("reranker") { Purpose::Reranking } else { Purpose::Embedding };
    let recipe = Recipe::read(&folder, &config, purpose).unwrap();
    RetrievalModel::load(&recipe, &open(&folder, &config).unwrap(), open).unwrap()
}

/// No two are equally long.
fn texts(count: usize) -> Vec<Text> {
    (0..count).map(|text| Text { ids: vec![7; 40 - text], ..Text::default() }).collect()
}

#[test]
fn on_metals_branch_the_launches_do_not_grow_with_the_texts() {
    for (name, _) in MODELS {
        let mut model = load(name);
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

#[test]
fn a_shared_query_is_read_once_and_held_no_longer_than_its_texts() {
    let mut model = load("qwen3-reranker");
    let query: Arc<[u32]> = (0..100).collect();
    let pairs = Vec::from_iter(
        texts(3).into_iter().map(|text| Text { prefix: Some(query.clone()), ..text }),
    );
    // Two layers, with keys and values of one head of 16.
    let bytes = 100 * 2 * 2 * 16 * 4;
    assert_eq!([model.prefix_bytes(&pairs), model.prefix_bytes(&[])], [bytes, 0]);

    let first = model.hidden_states(&pairs[..1]).unwrap();
    let whole = Text { ids: [&query[..], &pairs[0].ids].concat(), ..Text::default() };
    let expected = model.hidden_states(&[whole]).unwrap();
    assert!(
        first.subtract(expected).unwrap().abs().unwrap().max(false).unwrap().item_exact::<f32>()
            < 1e-5
    );
    model.run(&pairs[1..]).unwrap();
    model.release_prefixes(false);
    assert_eq!([model.prefix_bytes(&pairs), model.prefix_bytes(&[])], [bytes, bytes]);

    drop((query, pairs));
    model.release_prefixes(false);
    assert_eq!(model.prefix_bytes(&[]), 0);
}
