//! A failure ends the request that caused it, and no other.

use std::cell::RefCell;

use mlx_rs::{Array, Dtype, ops};
use mlxcel_core::generate::{Generation, Limits, Options, Request};
use mlxcel_core::{Cache, Error, KernelChoice, LanguageModel, Layout, Result, SequenceId, Step};

use crate::support::run::{ROOMY, Run, with_kernels};
use crate::support::*;

const UNLUCKY_POSITION: i32 = 42;

/// Spoils the hidden states of a pass, given which of its rows are at the unlucky position.
type Spoil = fn(&Array, &Array) -> Result<Array>;

/// Fails on any pass that holds the unlucky position, and notes what it is asked to do.
struct Fragile {
    model: Box<dyn LanguageModel>,
    spoil: Spoil,
    entered: RefCell<Vec<(SequenceId, i32)>>,
    pass_rows: RefCell<Vec<i32>>,
}

impl LanguageModel for Fragile {
    fn layout(&self) -> &Layout {
        self.model.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.model.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.pass_rows.borrow_mut().push(embeddings.dim(1));
        let positions = step.positions();
        if !positions.to_vec_exact::<i32>()?.contains(&UNLUCKY_POSITION) {
            return self.model.hidden_states(embeddings, step);
        }
        let is_unlucky = positions.eq(Array::from_int(UNLUCKY_POSITION))?.expand_dims(1)?;
        self.model.hidden_states(&(self.spoil)(embeddings, &is_unlucky)?, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.model.head(hidden)
    }

    fn forward_last_logits_with_sequence_id(
        &self,
        ids: &Array,
        cache: &mut Cache,
        id: SequenceId,
        last: usize,
    ) -> Result<Array> {
        self.entered.borrow_mut().push((id, ids.dim(1)));
        self.forward_last_logits_with_embeddings_and_sequence_id(ids, None, cache, id, last)
    }
}

/// Returns how many tokens each pass held.
fn assert_only_the_culprit_ends(
    name: &str,
    kernels: KernelChoice,
    spoil: Spoil,
    cause: &str,
) -> Vec<i32> {
    let model = load(&fixture(name), kernels);
    let fragile =
        Fragile { model, spoil, entered: RefCell::default(), pass_rows: RefCell::default() };
    let mut run = Run::new(&fragile, Limits { batch_size: 3, prefix_cache_bytes: 0, ..ROOMY });
    let doomed = run.submit(&[70; 40], &up_to(8));
    // The last takes the place that the culprit leaves.
    let innocent = [(20, 1), (19, 2), (3, 3)].map(|(len, seed)| {
        let prompt = prompt(40).split_off(40 - len);
        (run.submit(&prompt, &seeded(16, seed)), prompt, seed)
    });
    for (id, prompt, seed) in &innocent {
        let expected = generate(fragile.model.as_ref(), prompt, &seeded(16, *seed));
        assert_eq!(run.finish(*id).tokens, expected, "{name} {kernels:?}");
    }
    let outcome = &run.finish(doomed).outcome;
    assert!(
        matches!(outcome, Some(Err(error)) if error.to_string().contains(cause)),
        "{name}: {outcome:?}"
    );
    assert_eq!(fragile.entered.borrow()[..2], [(doomed, 40), (innocent[0].0, 20)]);
    fragile.pass_rows.take()
}

fn for_attention_and_recurrence(check: impl Fn(&str, KernelChoice)) {
    for name in ["gemma2", "jamba"] {
        BOTH_KERNELS.into_iter().for_each(|kernels| check(name, kernels));
    }
}

#[test]
fn after_an_error_or_a_panic_in_building_the_others_share_passes_again_and_read_nothing_twice() {
    let spoils: [(Spoil, &str); 2] =
        [(|_, _| Err(Error::model("unlucky")), "unlucky"), (|_, _| panic!("unlucky"), "panicked")];
    for_attention_and_recurrence(|name, kernels| {
        for (spoil, cause) in spoils {
            let rows = assert_only_the_culprit_ends(name, kernels, spoil, cause);
            assert!(rows[3..].iter().all(|&rows| rows <= 3), "{name}: {rows:?}");
            assert!(rows.iter().filter(|&&rows| rows == 3).count() > 10, "{name}: {rows:?}");
        }
    });
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "Metal has the operation that this needs to be missing")]
fn an_error_in_evaluating_ends_only_the_culprit() {
    let unsupported: Spoil = |embeddings, _| {
        let matrix = ops::zeros_dtype(&[1, 1, 1], Dtype::Bfloat16)?;
        let first = Array::from_slice(&[0_u32], &[1]);
        Ok(embeddings.add(ops::gather_mm(&matrix, &matrix, None, &first, false)?)?)
    };
    for_attention_and_recurrence(|name, kernels| {
        assert_only_the_culprit_ends(name, kernels, unsupported, "MLX failed");
    });
}

#[test]
fn nan_in_one_row_reaches_neither_its_neighbours_nor_its_successor() {
    let nan: Spoil =
        |embeddings, rows| Ok(ops::select(rows, Array::from_f32(f32::NAN), embeddings)?);
    for_attention_and_recurrence(|name, kernels| {
        assert_only_the_culprit_ends(name, kernels, nan, "NaN");
    });
}

#[test]
fn nan_in_the_weights_is_an_error_however_the_logits_are_read() {
    let mut scoring = up_to(0);
    scoring.prompt_logprobs = true;
    let mut drawing = up_to(4);
    drawing.sampling.temperature = 1.0;
    let cases: [(&str, &str, Vec<Options>); 2] = [
        ("llama", "model.norm.weight", vec![up_to(4), seeded(4, 1), scoring]),
        ("llada", "model.transformer.ln_f.weight", vec![up_to(4), drawing]),
    ];
    for (name, norm, all_options) in cases {
        let damaged = edited(name, |_| {});
        edit_tensors(damaged.path(), |tensors| {
            let weight = tensors.get_mut(norm).unwrap();
            *weight = weight.multiply(Array::from_f32(f32::NAN)).unwrap();
        });
        for kernels in BOTH_KERNELS {
            let model = load(damaged.path(), kernels);
            for options in &all_options {
                let config = with_kernels(kernels, Limits::default());
                let mut cache = Cache::new();
                let generation = Generation::with_config(
                    model.as_ref(),
                    &mut cache,
                    Request::new(&prompt(5), options),
                    config,
                );
                let error = generation.unwrap().collect::<Result<Vec<_>>>().unwrap_err();
                assert!(error.to_string().contains("NaN"), "{name} {kernels:?}: {error}");
            }
        }
    }
}
