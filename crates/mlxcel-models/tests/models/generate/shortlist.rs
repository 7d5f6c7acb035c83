//! A drafter's head on a large vocabulary, of which it scores only a part.

use std::cell::Cell;
use std::rc::Rc;

use mlx_rs::{Array, ops};
use mlxcel_core::generate::{DraftSource, Request, SchedulerConfig};
use mlxcel_core::{
    BlockHead, Config, DraftHead, LanguageModel, Layout, Precision, Result, Shortlist, Step,
    Weights,
};
use serde_json::json;
use tempfile::TempDir;

use crate::support::run::{ROOMY, Run, with_kernels};
use crate::support::*;

const VOCABULARY: i32 = 40_000;
/// A common token, a rare one that is in the prompt, and an added one.
const LISTED: [u32; 3] = [70, 25_001, 39_990];

/// Holds each use of a shortlist against the whole head, and counts those uses.
struct Compared(Box<dyn LanguageModel>, Cell<usize>);

impl Compared {
    fn compare(&self, short: Array, whole: &Array) -> Result<Array> {
        let is_scored = short.gt(Array::from_f32(-1000.0))?;
        assert_close("scored", &ops::select(&is_scored, &short, whole)?, whole);
        assert!(
            is_scored
                .take_axis(Array::from_slice(&LISTED, &[3]), 2)?
                .all(None)?
                .try_item_exact()?
        );
        assert!(is_scored.mean(None)?.try_item_exact::<f32>()? < 0.5);
        self.1.update(|uses| uses + 1);
        Ok(short)
    }
}

impl LanguageModel for Compared {
    fn layout(&self) -> &Layout {
        self.0.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.0.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.0.hidden_states(embeddings, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.0.head(hidden)
    }

    fn shortlisted_head(&self, hidden: &Array, shortlist: &Shortlist) -> Result<Array> {
        self.compare(self.0.shortlisted_head(hidden, shortlist)?, &self.0.head(hidden)?)
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        self.0.draft_head()
    }

    fn block_head(&self) -> Option<&dyn BlockHead> {
        Some(self)
    }
}

impl BlockHead for Compared {
    fn block_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.0.block_head().unwrap().block_states(embeddings, step)
    }

    fn block_logits(&self, states: &Array, shortlist: Option<&Shortlist>) -> Result<Array> {
        let head = self.0.block_head().unwrap();
        self.compare(head.block_logits(states, shortlist)?, &head.block_logits(states, None)?)
    }

    fn logits_after(&self, previous: &Array, states: &Array, logits: &Array) -> Result<Array> {
        self.0.block_head().unwrap().logits_after(previous, states, logits)
    }
}

/// A fixture with a large vocabulary, whose tokens take the fixture's vectors in no pattern.
fn enlarged(name: &str) -> TempDir {
    let copy = edited(name, |config| config["vocab_size"] = VOCABULARY.into());
    let rows = Array::from_iter((0..VOCABULARY).map(|id| id * id % 9973 % 320), &[VOCABULARY]);
    edit_tensors(copy.path(), |tensors| {
        for (name, tensor) in tensors {
            if name.contains("embed_tokens") || name.contains("lm_head") {
                *tensor = tensor.take_axis(&rows, 0).unwrap();
            }
        }
    });
    copy
}

#[test]
fn every_drafter_scores_the_listed_tokens_as_the_whole_head_does() {
    // The heads are quantised, tied with a soft cap, and plain.
    for name in ["llama-mlx4", "gemma2", "qwen3_next-other", "qwen3"] {
        let folder = enlarged(name);
        for kernels in BOTH_KERNELS {
            let open = |folder: &std::path::Path| {
                let config = Config::read(folder.join("config.json")).unwrap();
                (Weights::open(folder, &config, Precision::F32, kernels).unwrap(), config)
            };
            let (mut weights, config) = open(folder.path());
            weights = weights.with_prediction_layers(name == "qwen3_next-other");
            if name == "qwen3" {
                let (drafter, its_config) = open(&fixture("../drafters/dflash"));
                let its_config = its_config.with_fields(json!({"vocab_size": VOCABULARY}));
                weights = weights.with_drafter(its_config, drafter);
            }
            let model =
                Rc::new(Compared(mlxcel_models::load(&config, &weights).unwrap(), 0.into()));
            // A model with no drafter of its own drafts for itself.
            let draft_model = model.layout().prediction().is_none().then(|| model.clone() as _);
            let config = SchedulerConfig { draft_model, ..with_kernels(kernels, ROOMY) };
            let request = Request::new(&LISTED, &drafting(DraftSource::Network, 3, &up_to(6)));
            let tokens = Run::with(model.as_ref(), config).answer(request).tokens.clone();
            assert!(model.1.get() > 0, "{name}");
            assert_eq!(
                tokens,
                generate_with(kernels, model.0.as_ref(), &LISTED, &up_to(6)),
                "{name}"
            );
        }
    }
}
