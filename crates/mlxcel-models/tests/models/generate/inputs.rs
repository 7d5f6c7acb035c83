//! What a pass carries besides embeddings, through a wrapper that knows nothing of it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::Array;
use mlxcel_core::backend::ops::narrow;
use mlxcel_core::generate::{ImageEncoder, PromptImage, Request, SchedulerConfig};
use mlxcel_core::{ImageSpan, LanguageModel, Layout, Result, Step};

use crate::own_family::OwnFamily;
use crate::support::run::{ROOMY, Run, within};
use crate::support::*;

#[derive(Debug, PartialEq)]
struct Carried {
    ids: Vec<u32>,
    positions: Vec<i32>,
    /// Each row's first value in the image's last set of features.
    features: Option<Vec<f32>>,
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
        let firsts = || narrow(embeddings, 2, 32..33).unwrap().contiguous().unwrap().to_vec_exact();
        self.1.borrow_mut().push(Carried {
            ids: step.token_ids()?.to_vec_exact()?,
            positions: step.positions().to_vec_exact()?,
            features: (embeddings.dim(2) > 16).then(firsts).transpose()?,
        });
        self.0.hidden_states(&narrow(embeddings, 2, 0..16)?, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.0.head(hidden)
    }
}

/// An image is a byte, and fills four tokens. Each of its three sets of features holds its own number.
struct Numbering;

impl ImageEncoder for Numbering {
    fn span(&self, image: &PromptImage) -> Result<ImageSpan> {
        let digest = [*image.input.downcast_ref::<u8>().unwrap(); 32];
        let positions = image.start..image.start + 4;
        Ok(ImageSpan { digest, positions, bidirectional: false, grid: Some([1, 2, 2]), time: None })
    }

    fn encode(&self, _image: &PromptImage) -> Result<Array> {
        Ok(Array::from_iter((0..3 * 64).map(|at| (at / 64) as f32), &[3, 4, 16]))
    }
}

fn image(byte: u8) -> PromptImage {
    PromptImage { start: 1, input: Arc::new(byte) }
}

fn seeing(model: &dyn LanguageModel) -> Run<'_> {
    Run::with(model, SchedulerConfig { image_encoder: Some(Rc::new(Numbering)), ..within(ROOMY) })
}

#[test]
fn ids_positions_and_features_reach_the_layers() {
    let model = Curious(OwnFamily::new(true), RefCell::default());
    let wrapper = Watched::new(&model);
    let mut run = seeing(&wrapper);
    let with_image = run.submit_request(Request {
        images: vec![image(1)],
        ..Request::new(&[7, 0, 0, 0, 0, 8], &up_to(2))
    });
    let plain = run.submit(&[5], &up_to(2));
    model.1.take();
    let first_tokens = [with_image, plain].map(|id| run.finish(id).tokens[0]);

    let expected = [
        Carried {
            ids: vec![7, 0, 0, 0, 0, 8],
            positions: vec![0, 1, 2, 3, 4, 5],
            features: Some(vec![0.0, 2.0, 2.0, 2.0, 2.0, 0.0]),
        },
        Carried { ids: vec![5], positions: vec![0], features: None },
        Carried { ids: first_tokens.into(), positions: vec![6, 1], features: None },
    ];
    assert_eq!(model.1.take(), expected);
}

#[test]
fn state_is_reused_only_with_the_same_images_and_adapter() {
    let model = Curious(OwnFamily::new(true), RefCell::default());
    let mut run = seeing(&model);
    let reused = [(1, None), (1, None), (2, None), (1, Some([9; 32]))].map(|(byte, adapter)| {
        let request = Request::new(&prompt(9), &up_to(1));
        run.answer(Request { images: vec![image(byte)], adapter, ..request }).reused
    });
    assert_eq!(reused, [0, 8, 1, 0]);
}

#[test]
fn a_scheduler_without_an_encoder_refuses_images() {
    let model = OwnFamily::new(true);
    let request = Request { images: vec![image(1)], ..Request::new(&prompt(9), &up_to(1)) };
    let error = Run::new(&model, ROOMY).scheduler.submit(&request, 1).unwrap_err();
    assert!(error.to_string().contains("only text"), "{error}");
}

#[test]
fn a_request_can_be_made_on_another_thread() {
    let request = std::thread::spawn(|| Request::new(&prompt(9), &up_to(3))).join().unwrap();
    assert_eq!(Run::new(&OwnFamily::new(true), ROOMY).answer(request).tokens.len(), 3);
}
