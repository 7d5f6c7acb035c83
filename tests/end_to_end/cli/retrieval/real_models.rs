//! Models of the Hub against sentence-transformers.

use crate::support::retrieval::*;
use crate::support::*;

#[test]
#[ignore = "downloads two MiniLM models, MPNet and a small ModernBERT"]
fn real_models_embed_and_rerank_as_sentence_transformers_does() {
    let cases = Vec::from_iter(cases().into_iter().filter(|case| case.get("model").is_some()));
    assert_eq!(cases.len(), 4);
    for case in cases {
        let result = command_for(&case, case["model"].as_str().unwrap(), "--dtype f32").json();
        assert_matches(&result, &case, if case.get("query").is_some() { 1e-3 } else { TOLERANCE });
    }
}
