//! `Embedder` and `Reranker`.

use std::thread;

use mlxcel::{EmbedOptions, ErrorKind, Loader, Precision};
use serde_json::json;

use crate::support::retrieval::*;
use crate::support::*;

fn loader(name: &str) -> Loader {
    Loader::new(tiny(name)).precision(Precision::F32)
}

#[test]
fn threads_that_share_passes_each_get_their_own_vectors() {
    let embedder = loader("xlm-roberta").load_embedder().unwrap();
    assert_eq!([embedder.dimensions(), embedder.max_tokens()], [32, 48]);
    let expected = &case_of("xlm-roberta")["embeddings"];
    thread::scope(|scope| {
        for (index, text) in texts().into_iter().enumerate() {
            let embedder = embedder.clone();
            scope.spawn(move || {
                for copies in 1..40 {
                    let result = embedder.embed(&vec![&text; copies], &EmbedOptions::default());
                    let expected = json!(vec![&expected[index]; copies]);
                    assert_vectors(index, &json!(result.unwrap().vectors), &expected, TOLERANCE);
                }
            });
        }
    });
    assert!(embedder.embed(&[""; 0], &EmbedOptions::default()).unwrap().vectors.is_empty());
}

/// Tokenized whole, each of these would take 25 GB.
#[test]
fn a_huge_text_is_read_only_as_far_as_its_cut() {
    let huge = [texts()[3].clone(), " the cat".repeat(12 << 20)].concat();
    let embedder = loader("bert").load_embedder().unwrap();
    let result = embedder.embed(&[&huge], &EmbedOptions::default()).unwrap();
    assert_close("huge", &json!(result.vectors[0]), &case_of("bert")["embeddings"][3], TOLERANCE);
    assert_eq!((result.tokens, result.truncated), (48, vec![0]));

    let few_tokens = ["a".repeat(100 << 20), " ".repeat(100 << 20)];
    assert_eq!(embedder.embed(&few_tokens, &EmbedOptions::default()).unwrap().truncated, [0, 1]);

    let case = case_of(RERANKER);
    let reranker = loader(RERANKER).load_reranker().unwrap();
    let scored = reranker.score(case["query"].as_str().unwrap(), &[&huge]).unwrap();
    assert_close("huge", &json!(scored.scores), &json!([case["scores"][3]]), TOLERANCE);
    assert_eq!(reranker.score(&huge, &[&huge]).unwrap().tokens, 48);
}

#[test]
fn a_window_grows_past_blanks() {
    let embedder = loader("bert").load_embedder().unwrap();
    let spaced = format!("the{}cat", " ".repeat(100_000));
    let result = embedder.embed(&[spaced], &EmbedOptions::default()).unwrap();
    assert_close("spaced", &json!(result.vectors[0]), &case_of("bert")["embeddings"][5], TOLERANCE);
    assert!(result.truncated.is_empty());
}

#[test]
fn words_out_of_a_windows_reach_are_not_dropped() {
    let embedder = loader("bert").load_embedder().unwrap();
    let spaced = format!("the{}cat", " ".repeat(300_000));
    let error = embedder.embed(&["a", &spaced], &EmbedOptions::default()).unwrap_err().to_string();
    assert!(error.starts_with("text 1: its first 262144 bytes have only 1 tokens"), "{error}");
}

#[test]
fn query_and_document_are_no_prompt_where_the_model_stores_none() {
    let settings = json!({"prompts": {"empty": "", "own": "a dog "}, "default_prompt_name": "own"});
    let model = variant("bert", &json!({"config_sentence_transformers.json": settings}));
    let embed = |name: &str| {
        let mut options = EmbedOptions::default();
        options.prompt_name = Some(name.into());
        let embedder = Loader::new(model.path()).load_embedder().unwrap();
        embedder.embed(&["the cat"], &options).map(|result| result.vectors)
    };
    for name in ["query", "document"] {
        assert_eq!(embed(name).unwrap(), embed("empty").unwrap());
        assert_ne!(embed(name).unwrap(), embed("own").unwrap());
    }
    assert!(embed("passage").is_err());
}

#[test]
fn the_settings_of_generation_are_refused() {
    let bert = || loader("bert");
    let one = 1.try_into().unwrap();
    for loader in [
        bert().mtp(),
        bert().draft_model(checkpoint("llama")),
        bert().batch_size(one),
        bert().max_image_tiles(one),
        bert().prefix_cache_bytes(0),
        bert().prefix_cache_dir("unused"),
    ] {
        assert_eq!(loader.load_embedder().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
