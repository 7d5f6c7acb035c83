//! What a step carries besides embeddings, through a wrapper that knows nothing of it.

use std::cell::RefCell;
use std::rc::Rc;

use mlx_rs::Array;
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::generate::{PlacedImage, Request};
use mlxcel_core::{Cache, Digest, ImageSpan, LanguageModel, Layout, Result, Step};

use crate::own_family::OwnFamily;
use crate::run::{ROOMY, Run};
use crate::support::*;

#[derive(Debug, PartialEq)]
struct Carried {
    ids: Vec<u32>,
    positions: Vec<i32>,
    /// The first value of each row.
    extra_input: Option<Vec<f32>>,
    adapters: Vec<Option<Digest>>,
}

struct Curious(OwnFamily, RefCell<Vec<Carried>>);

impl LanguageModel for Curious {
    fn layout(&self) -> &Layout {
        self.0.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.0.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        let firsts =
            |rows: Array| rows.to_vec_exact::<f32>().unwrap().into_iter().step_by(16).collect();
        self.1.borrow_mut().push(Carried {
            ids: step.token_ids()?.to_vec_exact()?,
            positions: step.positions_by_axis()?.contiguous()?.to_vec_exact()?,
            extra_input: step.extra_input(1)?.map(firsts),
            adapters: step.adapters(),
        });
        self.0.hidden_states(embeddings, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.0.head(hidden)
    }
}

/// Four tokens from position 1 on, as two rows of two. Each set of features holds its own number.
fn image(digest: u8) -> PlacedImage {
    let span = ImageSpan {
        digest: [digest; 32],
        positions: 1..5,
        bidirectional: false,
        grid: Some([1, 2, 2]),
    };
    let features = || Ok(Array::from_iter((0..3 * 64).map(|at| (at / 64) as f32), &[3, 4, 16]));
    PlacedImage { span, features: Rc::new(features) }
}

#[test]
fn ids_positions_features_and_adapters_reach_the_layers() {
    let model = Curious(OwnFamily::new(true), RefCell::default());
    let wrapper = Watched::new(&model);
    let mut run = Run::new(&wrapper, ROOMY);
    let adapter = Some([9; 32]);
    let seeing = run.submit_request(Request {
        images: vec![image(1)],
        ..Request::new(&[7, 0, 0, 0, 0, 8], &up_to(2))
    });
    let adapted = run.submit_request(Request { adapter, ..Request::new(&[5], &up_to(2)) });
    model.1.take();
    let first_tokens = [seeing, adapted].map(|id| run.finish(id).tokens[0]);

    let expected = [
        Carried {
            ids: vec![7, 0, 0, 0, 0, 8],
            positions: [[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]].concat(),
            extra_input: Some(vec![0.0, 2.0, 2.0, 2.0, 2.0, 0.0]),
            adapters: vec![None; 6],
        },
        Carried { ids: vec![5], positions: vec![0; 3], extra_input: None, adapters: vec![adapter] },
        Carried {
            ids: first_tokens.into(),
            positions: [4, 1].repeat(3),
            extra_input: None,
            adapters: vec![None, adapter],
        },
    ];
    assert_eq!(model.1.take(), expected);
}

#[test]
fn state_is_reused_only_with_the_same_images_and_adapter() {
    let model = OwnFamily::new(true);
    let mut run = Run::new(&model, ROOMY);
    let reused = [(1, None), (1, None), (2, None), (1, Some([9; 32]))].map(|(digest, adapter)| {
        run.answer(Request {
            images: vec![image(digest)],
            adapter,
            ..Request::new(&prompt(9), &up_to(1))
        })
        .reused
    });
    assert_eq!(reused, [0, 8, 1, 0]);
}

#[test]
fn a_step_without_ids_names_what_is_missing() {
    let model = Curious(OwnFamily::new(true), RefCell::default());
    let embeddings = model.embed(&token_row(&[1, 2])).unwrap();
    let mut cache = Cache::new();
    let mut step = cache.step(DEFAULT, &embeddings, 1..2).unwrap();
    let error = model.hidden_states(&embeddings, &mut step).unwrap_err();
    assert!(error.to_string().contains("Cache::step_with_ids"), "{error}");
}
