//! `VisionLanguageModel` around its text model.

use std::cell::RefCell;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::{join, narrow, token_row};
use mlxcel_core::generate::{
    Event, Generation, Options, PromptImage, Request, SchedulerConfig, logits_at_position,
};
use mlxcel_core::{
    Cache, Config, KernelChoice, LanguageModel, Layout, Precision, Result, SequenceId, Step,
    Streamer, Streaming, Weights,
};
use mlxcel_image::Image;
use mlxcel_media::Span;
use mlxcel_vision::{VisionLanguageModel, processor};

const FAMILIES: [&str; 22] = [
    "fast_vlm",
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "glm5_next",
    "glm_ocr",
    "idefics3",
    "inkling2_loop",
    "kimi_k25",
    "lfm2_vl",
    "lfm3_vl",
    "llama4",
    "llava",
    "llava_next",
    "mistral3",
    "muse_glimmer",
    "prism_hadamard_qwen35",
    "qwen2_5_vl",
    "qwen2_vl",
    "qwen3_5",
    "qwen3_vl",
    "qwen4_exp",
];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/checkpoints").join(name)
}

fn open(name: &str, precision: Precision, kernels: KernelChoice) -> (Config, Weights) {
    let config = Config::read(fixture(name).join("config.json")).unwrap();
    let weights = Weights::open(fixture(name), &config, precision, kernels).unwrap();
    (config, weights)
}

/// Three tokens, the wide picture's placeholders, and two more.
fn request(name: &str, config: &Config) -> Request {
    let processor =
        processor(&fixture(name), config, &|_| Some("<image>".into())).unwrap().image.unwrap();
    let mut request = Request::new(&[60, 61, 62], &Options::default());
    for group in processor
        .expand(&Image::open(fixture(name).join("wide.png")).unwrap(), NonZeroUsize::MAX)
        .unwrap()
        .tile_groups
    {
        request.images.push(PromptImage {
            start: request.tokens.len(),
            input: Arc::new(Span::Tiles(group.clone())),
        });
        request.tokens.extend(vec![4; group.tokens]);
    }
    request.tokens.extend([63, 64]);
    request.options.max_tokens = Some(6);
    request
}

/// An entry point's name, and the sequence, embeddings and position that it was given.
type Call = (&'static str, Option<SequenceId>, Option<f32>, usize);

/// Overrides every entry point, and has nothing behind them.
struct Spy(Layout, Rc<RefCell<Vec<Call>>>);

impl Spy {
    fn note(&self, call: Call) -> Result<Array> {
        self.1.borrow_mut().push(call);
        Ok(Array::from_f32(self.1.borrow().len() as f32))
    }
}

impl LanguageModel for Spy {
    fn layout(&self) -> &Layout {
        &self.0
    }

    fn embed(&self, _: &Array) -> Result<Array> {
        unreachable!("an override was skipped")
    }

    fn hidden_states(&self, _: &Array, _: &mut Step) -> Result<Array> {
        unreachable!("an override was skipped")
    }

    fn head(&self, _: &Array) -> Result<Array> {
        unreachable!("an override was skipped")
    }

    fn forward(&self, _: &Array, _: &mut Cache) -> Result<Array> {
        self.note(("full", None, None, 0))
    }

    fn forward_last_logits(&self, _: &Array, _: &mut Cache, position: usize) -> Result<Array> {
        self.note(("plain", None, None, position))
    }

    fn forward_last_logits_with_sequence_id(
        &self,
        _: &Array,
        _: &mut Cache,
        id: SequenceId,
        position: usize,
    ) -> Result<Array> {
        self.note(("with id", Some(id), None, position))
    }

    fn forward_last_logits_with_embeddings_and_sequence_id(
        &self,
        _: &Array,
        embeddings: Option<&Array>,
        _: &mut Cache,
        id: SequenceId,
        position: usize,
    ) -> Result<Array> {
        self.note((
            "with embeddings",
            Some(id),
            embeddings.map(|given| given.sum(None).unwrap().item_exact()),
            position,
        ))
    }
}

#[test]
fn each_entry_point_reaches_the_text_models_override() {
    let ((config, weights), calls) =
        (open("llava", Precision::F32, KernelChoice::Auto), Rc::default());
    let spy = Spy(Layout::new(320, 64), Rc::clone(&calls));
    let model = VisionLanguageModel::load(&config, &weights, |_, _| Ok(Box::new(spy))).unwrap();
    let (ids, embeddings, cache) = (
        token_row(&[1, 2, 3]),
        Array::from_slice(&[1.0_f32, 2.0, 4.0], &[1, 3, 1]),
        &mut Cache::new(),
    );
    let [seven, nine] = [7, 9].map(SequenceId::new);
    let results = [
        model.forward(&ids, cache),
        model.forward_last_logits(&ids, cache, 2),
        model.forward_last_logits_with_sequence_id(&ids, cache, seven, 1),
        model.forward_last_logits_with_embeddings_and_sequence_id(
            &ids,
            Some(&embeddings),
            cache,
            nine,
            2,
        ),
    ];
    assert_eq!(results.map(|result| result.unwrap().item_exact::<f32>()), [1.0, 2.0, 3.0, 4.0]);
    assert_eq!(
        *calls.borrow(),
        [
            ("full", None, None, 0),
            ("plain", None, None, 2),
            ("with id", Some(seven), None, 1),
            ("with embeddings", Some(nine), Some(7.0), 2)
        ]
    );
}

/// Greedy tokens, each from the logits of every row of the whole sequence so far.
fn greedy_with_full_logits(model: &VisionLanguageModel, request: &Request) -> Vec<u32> {
    let mut tokens = request.tokens.clone();
    let features: Vec<Array> =
        request.images.iter().map(|image| model.image_encoder().encode(image).unwrap()).collect();
    for _ in 0..6 {
        let text = model.embed(&token_row(&tokens)).unwrap();
        let after = narrow(&text, 1, request.tokens.len() as i32 - 2..tokens.len() as i32).unwrap();
        let embeddings =
            join(&[&[narrow(&text, 1, 0..3).unwrap()], &features[..], &[after]].concat(), 1)
                .unwrap();
        let mut cache = Cache::new();
        let mut step = cache
            .step_with_ids(SequenceId::default(), &token_row(&tokens), &embeddings, 0..tokens.len())
            .unwrap();
        let logits = model.head(&model.hidden_states(&embeddings, &mut step).unwrap()).unwrap();
        assert_eq!(logits.dim(1) as usize, tokens.len());
        tokens.push(
            mlx_rs::ops::indexing::argmax(
                logits_at_position(&logits, tokens.len() - 1).unwrap(),
                None,
            )
            .unwrap()
            .item_exact(),
        );
    }
    tokens.split_off(request.tokens.len())
}

fn assert_last_row_equals_full_logits(name: &str, kernels: KernelChoice) {
    let (config, weights) = open(name, Precision::F32, kernels);
    let model = VisionLanguageModel::load(&config, &weights, mlxcel_models::load).unwrap();
    let (request, mut cache) = (request(name, &config), Cache::new());
    let expected = greedy_with_full_logits(&model, &request);
    let config =
        SchedulerConfig { image_encoder: Some(model.image_encoder()), ..Default::default() };
    let id = |event: Result<Event>| {
        if let Event::Token(token) = event.unwrap() { Some(token.id) } else { None }
    };
    assert_eq!(
        Vec::from_iter(
            Generation::with_config(&model, &mut cache, request, config).unwrap().filter_map(id)
        ),
        expected
    );
}

#[test]
fn greedy_output_with_an_image_is_the_same_with_last_row_and_with_full_logits() {
    for kernels in [KernelChoice::Auto, KernelChoice::Mlx] {
        assert_last_row_equals_full_logits("llava_next", kernels);
    }
}

#[test]
fn features_keep_half_precision_and_are_computed_once() {
    for (name, (precision, dtype)) in FAMILIES.into_iter().flat_map(|name| {
        [(name, (Precision::Bf16, Dtype::Bfloat16)), (name, (Precision::F16, Dtype::Float16))]
    }) {
        let (config, weights) = open(name, precision, KernelChoice::Mlx);
        let model = VisionLanguageModel::load(&config, &weights, mlxcel_models::load).unwrap();
        let [first, again] = [(); 2]
            .map(|()| model.image_encoder().encode(&request(name, &config).images[0]).unwrap());
        assert_eq!(first.dtype(), dtype, "{name}");
        assert!(first.is_finite().unwrap().all(None).unwrap().item_exact::<bool>(), "{name}");
        let address = |features: &Array| {
            let bytes = features.view_dtype(Dtype::Uint16).unwrap();
            bytes.eval().unwrap();
            bytes.as_slice::<u16>().as_ptr()
        };
        assert_eq!(address(&first), address(&again), "{name}");
    }
}

#[test]
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
fn a_tower_under_auto_is_nearer_to_f32_than_one_that_is_all_bf16() {
    for name in FAMILIES {
        let features = |precision, kernels| {
            let (config, weights) = open(name, precision, kernels);
            let model = VisionLanguageModel::load(&config, &weights, mlxcel_models::load).unwrap();
            model.image_encoder().encode(&request(name, &config).images[0]).unwrap()
        };
        let exact = features(Precision::F32, KernelChoice::Auto);
        let error = |features: Array| {
            features
                .subtract(&exact)
                .unwrap()
                .abs()
                .unwrap()
                .mean(None)
                .unwrap()
                .item_exact::<f32>()
        };
        let auto = error(features(Precision::Auto, KernelChoice::Auto));
        let bf16 = error(features(Precision::Bf16, KernelChoice::Mlx));
        assert!(auto < bf16, "{name}: {auto} and {bf16}");
        let (_, weights) = open(name, Precision::Auto, KernelChoice::Auto);
        assert_eq!(auto > 0.0, weights.rounds_in_tower(), "{name}");
    }
}

#[test]
fn a_tower_that_stays_on_the_disk_gives_the_same_bits() {
    for (name, kernels) in FAMILIES
        .into_iter()
        .flat_map(|name| [(name, KernelChoice::Auto), (name, KernelChoice::Mlx)])
    {
        let load = |config: &Config, weights: &Weights| {
            VisionLanguageModel::load(config, weights, mlxcel_models::load).unwrap()
        };
        let features = |streaming| {
            let (config, weights) = open(name, Precision::Auto, kernels);
            let model = load(&config, &weights.with_streamer(&Streamer::new(streaming)));
            let features = model.image_encoder().encode(&request(name, &config).images[0]).unwrap();
            (features, weights.streamable().saved_by(&streaming))
        };
        let (config, _) = open(name, Precision::Auto, kernels);
        let measured =
            Weights::to_verify(&fixture(name), &config, Precision::Auto, kernels).unwrap();
        load(&config, &measured);
        let streaming = measured.streamable().choices()[1];
        let ((want, _), (got, saved)) = (features(Streaming::default()), features(streaming));
        assert!(
            streaming.has_tower() && saved == measured.streamable().saved_by(&streaming),
            "{name}"
        );
        assert!(got.eq_values(&want).unwrap(), "{name} with {kernels:?}");
    }
}

#[test]
fn a_tower_layer_that_nobody_reads_is_counted_and_not_loaded() {
    let (config, weights) = open("llava", Precision::F32, KernelChoice::Auto);
    VisionLanguageModel::load(&config, &weights, mlxcel_models::load).unwrap();
    let is_left =
        |layer: usize| weights.has(&format!("vision_tower.encoder.layers.{layer}.mlp.fc1.weight"));
    assert_eq!([0, 1, 2].map(is_left), [false, false, true]);
    assert_eq!(weights.unused_tensors(), [""; 0]);
    let stored = Array::load_safetensors(fixture("llava").join("model.safetensors")).unwrap();
    assert_eq!(
        weights.parameters(),
        stored.values().map(|tensor| tensor.size() as u64).sum::<u64>()
    );
}
