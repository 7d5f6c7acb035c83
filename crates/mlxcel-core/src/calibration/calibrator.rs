//! Takes a text through a model, and rounds one linear layer after another.
//!
//! MLX computes nothing until it is asked to. So the graphs of all passes are built first, with a tap
//! on each linear layer, and then the model is dropped. Asking for a tap's inputs computes only what lies
//! between it and the tap before, and frees what no later layer reads. Memory thus holds one layer's
//! weights, inputs and statistics, however a family has wired its layers.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use mlx_rs::Array;
use mlx_rs::transforms::eval;

use super::allocation::{Claim, TRIAL_WIDTH, WIDTHS, allocate};
use super::factor::Factor;
use super::hessian::Hessian;
use super::rounding::{joined, round};
use super::samples::{Samples, with_floats};
use crate::backend::ops::{narrow, token_row};
use crate::backend::{Format, Kernels, Matrix, Packing, device, ffi};
use crate::step::Segment;
use crate::weights::{Plan, Tap, Taps};
use crate::{
    Batch, Cache, Comparison, Config, Error, KernelChoice, LanguageModel, Output, Precision,
    Result, SequenceId, Weights, forward,
};

/// The most tokens in a pass, unless one sequence has more.
const PASS_TOKENS: usize = 2048;
/// A matrix that saw fewer tokens than this is rounded plainly.
const FEWEST_TOKENS: usize = 32;
/// A trial of one layer runs the ends of so many sequences, with so many tokens each.
const TRIAL_SHAPE: [usize; 2] = [6, 64];

/// Builds a model from its config and its weights.
type Build<'a> = &'a dyn Fn(&Config, &Weights) -> Result<Rc<dyn LanguageModel>>;

/// Calibrates conversions of one model on one text.
pub struct Calibrator<'a> {
    /// The token ids of each sequence.
    pub text: &'a [Vec<u32>],
    /// Makes a new plan of the conversion, with nothing loaded.
    pub plan: &'a dyn Fn() -> Result<Plan>,
    /// Builds the model.
    pub build: Build<'a>,
    /// The kernels that run it.
    pub kernels: KernelChoice,
    /// Is told how many of a stage's linear layers are done, and how many there are.
    pub report: &'a dyn Fn(Stage, usize, usize),
}

/// A part of the work.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Stage {
    /// Measuring how much each layer's rounding changes the model's predictions.
    Trials,
    /// Rounding the weights.
    Rounding,
}

/// How many of the matrices that the text reached, each expert counted, were rounded in which way.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coverage {
    /// Those that were calibrated.
    pub calibrated: usize,
    /// Those that saw too few tokens, and were rounded plainly.
    pub plain: usize,
}

/// A model with a tap on each linear layer. None of their weights is loaded.
struct TappedModel {
    model: Rc<dyn LanguageModel>,
    taps: Rc<Taps>,
    kernels: &'static dyn Kernels,
    /// The plan's name for each tensor that the family has renamed.
    stored_names: HashMap<String, String>,
}

/// A linear layer with the inputs that the text gave it.
struct Visit<'a> {
    tap: &'a Tap,
    /// The modules that it was made of.
    modules: Vec<String>,
    matrix: Matrix,
    samples: Samples,
}

impl Calibrator<'_> {
    /// The plan, with codes for every linear layer that the text reaches. With `bits_per_weight`, each
    /// layer gets its own width, so that the model has at most so many on average.
    pub fn run(&self, bits_per_weight: Option<f64>) -> Result<(Plan, Coverage)> {
        device::forbid_tf32();
        let mut plan = (self.plan)()?;
        if let Some(target) = bits_per_weight {
            self.choose_widths(&mut plan, target)?;
        }
        let mut coverage = Coverage::default();
        self.visit_layers(
            self.tapped(&plan)?,
            Stage::Rounding,
            |Visit { modules, samples, .. }| {
                let floats =
                    modules.iter().filter_map(|module| Some((module, plan.floats_of(module)?)));
                let (modules, floats): (Vec<_>, Vec<_>) = floats.unzip();
                for (module, parts) in
                    modules.iter().zip(self.round_all(&floats, &samples, &mut coverage)?)
                {
                    plan.set_codes(module, parts);
                }
                Ok(())
            },
        )?;
        Ok((plan, coverage))
    }

    /// Rounds each layer alone, measures the harm on a few tokens, and shares the bits out by that.
    fn choose_widths(&self, plan: &mut Plan, target: f64) -> Result<()> {
        let TappedModel { model, taps, .. } = self.tapped(&(self.plan)()?)?;
        let in_model = taps.take();
        for tap in &in_model {
            taps.load(tap)?;
            tap.matrix.take();
            eval(tap.weight.borrow().arrays())?;
        }
        let [count, length] = TRIAL_SHAPE;
        // Chats all begin alike, but a model needs its start token.
        let start_and_end = |tokens: &Vec<u32>| {
            [&tokens[..1], &tokens[tokens.len().saturating_sub(length).max(1)..]].concat()
        };
        let trial = Vec::from_iter(self.text.iter().take(count).map(start_and_end));
        let logits = || with_floats(&pass(&*model, &trial)?.logits()?, <[f32]>::to_vec);
        let original = logits()?;

        let mut claims: BTreeMap<Vec<String>, Claim> = BTreeMap::new();
        let other = self.tapped(&(self.plan)()?)?;
        let kernels = other.kernels;
        self.visit_layers(other, Stage::Trials, |Visit { tap, mut modules, matrix, samples }| {
            modules.retain(|module| plan.floats_of(module).is_some());
            let floats = Vec::from_iter(modules.iter().filter_map(|module| plan.floats_of(module)));
            let Some(&(_, format)) = floats.first() else { return Ok(()) };
            let format = Format { bits: TRIAL_WIDTH, ..format };
            let rounded =
                self.round_all(&[(matrix.values, format)], &samples, &mut Coverage::default())?;
            let [values, scales, biases] = rounded[0].clone();
            let rounded = Matrix { values, packing: Some(Packing::affine(scales, biases, format)) };

            let twin = &in_model[tap.index].weight;
            let unrounded = twin.replace(kernels.arrange(rounded)?);
            let mut comparison = Comparison::default();
            comparison.add(&logits()?, &original, model.layout().vocab_size());
            twin.replace(unrounded);
            let weights = floats.iter().map(|(floats, _)| floats.size() as u64).sum();
            claims.entry(modules).or_insert(Claim { weights, harm: 0.0 }).harm +=
                comparison.kl_divergence();
            Ok(())
        })?;

        let set_width = |plan: &mut Plan, modules: &[String], width: i32| {
            for module in modules {
                plan.formats.entry(module.clone()).and_modify(|format| format.bits = width);
            }
        };
        let mut smallest = (self.plan)()?;
        claims.keys().for_each(|modules| set_width(&mut smallest, modules, WIDTHS[0]));
        let spare = spare_bits(smallest, self.build, target)?;
        let (groups, claims): (Vec<_>, Vec<_>) = claims.into_iter().unzip();
        for (modules, width) in groups.iter().zip(allocate(&claims, spare)) {
            set_width(plan, modules, width);
        }
        Ok(())
    }

    fn tapped(&self, plan: &Plan) -> Result<TappedModel> {
        let taps = Rc::new(Taps::default());
        let weights = Weights::tapped(plan, &taps, self.kernels)?;
        let model = (self.build)(plan.source_config(), &weights)?;
        let stored_names =
            weights.new_names().into_iter().map(|(stored, new)| (new, stored)).collect();
        Ok(TappedModel { model, taps, kernels: weights.kernels(), stored_names })
    }

    /// Calls `visit` for each linear layer that the text reaches, in the order of a pass.
    fn visit_layers(
        &self,
        TappedModel { model, taps, stored_names, .. }: TappedModel,
        stage: Stage,
        mut visit: impl FnMut(Visit) -> Result<()>,
    ) -> Result<()> {
        let longest = self.text.iter().map(Vec::len).max().unwrap_or(1);
        for sequences in self.text.chunks((PASS_TOKENS / longest).max(1)) {
            taps.record_next_pass();
            pass(&*model, sequences)?;
        }
        drop(model);
        let mut reached = taps.take();
        reached.retain(|tap| !tap.inputs.borrow().is_empty());
        let count = reached.len();
        for (done, tap) in reached.into_iter().enumerate() {
            (self.report)(stage, done, count);
            taps.load(&tap)?;
            let matrix = tap.matrix.take().expect("a tap is visited once");
            let stored = tap.tensors.iter().map(|name| stored_names.get(name).unwrap_or(name));
            let modules = Vec::from_iter(
                stored.filter_map(|name| Some(name.strip_suffix(".weight")?.to_owned())),
            );
            let matrices = if matrix.values.ndim() == 3 { matrix.values.dim(0) } else { 1 };
            let samples = Samples::new(tap.inputs.take(), matrices)?;
            visit(Visit { tap: &tap, modules, matrix, samples }).map_err(|error| {
                Error::new(error.kind(), format!("cannot calibrate {}: {error}", tap.tensors[0]))
            })?;
        }
        (self.report)(stage, count, count);
        Ok(())
    }

    /// The codes, scales and biases of each of `floats`, which all multiply `samples`.
    fn round_all(
        &self,
        floats: &[(Array, Format)],
        samples: &Samples,
        coverage: &mut Coverage,
    ) -> Result<Vec<[Array; 3]>> {
        let Some(&(_, Format { group, .. })) = floats.first() else { return Ok(Vec::new()) };
        let mut rounded = vec![Vec::new(); floats.len()];
        for matrix in 0..samples.matrices() {
            let factor = self.factor(&samples.of(matrix)?, group as usize)?;
            *if factor.is_some() { &mut coverage.calibrated } else { &mut coverage.plain } +=
                floats.len();
            for ((all, format), parts) in floats.iter().zip(&mut rounded) {
                let all = all.reshape(&[samples.matrices() as i32, -1, all.dim(-1)])?;
                let own = narrow(&all, 0, matrix as i32..matrix as i32 + 1)?.squeeze_axes(&[0])?;
                parts.push(match &factor {
                    Some(factor) => round(&own, factor, *format)?,
                    None => {
                        ffi::quantize(&own, *format)?.try_into().expect("affine has three parts")
                    }
                });
            }
        }
        let like_floats = |((floats, _), parts): (&(Array, Format), &Vec<[Array; 3]>)| {
            let shape = [&floats.shape()[..floats.ndim() - 1], &[-1]].concat();
            let [codes, scales, biases] = joined(parts)?.map(|plane| plane.reshape(&shape));
            let planes = [codes?, scales?, biases?];
            eval(&planes)?;
            Ok(planes)
        };
        floats.iter().zip(&rounded).map(like_floats).collect()
    }

    /// `None` if `inputs` say too little.
    fn factor(&self, inputs: &[Array], group: usize) -> Result<Option<Factor>> {
        if inputs.iter().map(|piece| piece.dim(0) as usize).sum::<usize>() < FEWEST_TOKENS {
            return Ok(None);
        }
        let hessian = Hessian::new(inputs, group, self.kernels.kernels_for(Precision::Auto))?;
        (!hessian.is_blank()).then(|| Factor::new(&hessian, self.kernels.kernels())).transpose()
    }
}

/// How many bits the model of `plan` could grow by, and still have at most `bits_per_weight`.
pub fn spare_bits(plan: Plan, build: Build, bits_per_weight: f64) -> Result<u64> {
    let (config, weights) = Weights::of_finished(plan)?;
    build(&config, &weights)?;
    let (parameters, bits) = (weights.parameters() as f64, 8.0 * weights.bytes() as f64);
    if bits_per_weight * parameters < bits {
        return Err(Error::input(format!(
            "this model cannot be as small as {bits_per_weight} bits a weight; it takes at least {:.2}",
            (100.0 * bits / parameters).ceil() / 100.0
        )));
    }
    Ok((bits_per_weight * parameters - bits) as u64)
}

/// The graph of one pass over `sequences`, with logits for every token.
fn pass(model: &dyn LanguageModel, sequences: &[Vec<u32>]) -> Result<Output> {
    let segments = (0..).zip(sequences).map(|(id, tokens)| Segment {
        wanted: 0..tokens.len(),
        ..Segment::new(SequenceId::new(id), 0, tokens.len())
    });
    let batch = Batch::new(segments.collect(), Some(token_row(&sequences.concat())))?;
    forward(model, &batch, &mut Cache::new())
}
