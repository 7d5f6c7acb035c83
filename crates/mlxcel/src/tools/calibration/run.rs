//! The steps of a calibrated conversion, before and after the weights are written.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use mlxcel_base::describe_bytes;
use mlxcel_core::calibration::{Calibrator, Coverage, Stage, spare_bits};
use mlxcel_core::{
    Comparison, Config, Conversion, Error, ErrorKind, LanguageModel, Plan, Result, Streaming,
    Weights,
};

use super::{given_text, own_text};
use crate::load::{Checkpoint, MeasuredModel, Network, NetworkSettings};
use crate::memory::Memory;
use crate::{Loader, threads};

const DEFAULT_TOKENS: usize = 16_384;
/// Each expert sees only some of the tokens.
const DEFAULT_TOKENS_WITH_EXPERTS: usize = 2 * DEFAULT_TOKENS;
const TOKENS: std::ops::RangeInclusive<usize> = 256..=1 << 20;
/// For so many tokens of calibration, one more is kept apart to measure the result on.
const TOKENS_PER_HELD_OUT: usize = 8;
const MOST_HELD_OUT: usize = 2048;
/// The KV cache of the text that is being written may take this much, or a quarter of the weights.
const CACHE_BYTES: u64 = 1 << 30;
const LARGEST_BATCH: u64 = 128;

type Observer = Arc<dyn Fn(CalibrationStage, usize, usize) + Send + Sync>;

/// How to calibrate a conversion.
#[derive(Clone, Default)]
pub struct Calibration {
    /// The text to calibrate on. `None` has the model write its own.
    pub text: Option<Arc<str>>,
    /// How many tokens to calibrate on. `None` is 16,384, or twice that for a mixture of experts.
    pub tokens: Option<usize>,
    /// Decides what the model writes, or which passages of `text` are used.
    pub seed: u64,
    /// The most bits that a weight may take on average, scales and unquantised modules included. Each
    /// linear layer then gets as many as it deserves.
    pub bits_per_weight: Option<f64>,
    /// Is told of a stage, how many of its parts are done, and how many it has.
    pub on_progress: Option<Observer>,
}

/// A part of a calibrated conversion, in their order.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum CalibrationStage {
    /// The model writes its text.
    Writing,
    /// Each layer is tried with fewer bits.
    Trials,
    /// The weights are rounded.
    Rounding,
    /// The result is compared with the original.
    Comparing,
}

/// How a calibrated conversion went.
#[derive(Clone, Copy, Debug)]
pub struct Calibrated {
    /// How many tokens it was calibrated on.
    pub tokens: usize,
    /// How many matrices saw enough of them.
    pub coverage: Coverage,
    /// The result against the original, on text that it was not calibrated on.
    pub comparison: Comparison,
}

/// All that a conversion needs of the original's running, so that the two models are never in memory together.
pub(crate) struct Sample {
    calibration: Calibration,
    text: Vec<Vec<u32>>,
    held_out: Vec<Vec<u32>>,
    /// The original's logits for `held_out`, in a file with no name.
    logits: File,
    /// Where that file lies, and where the conversion is written.
    folder: PathBuf,
}

impl Calibration {
    /// Refuses what cannot be done, before anything is downloaded.
    pub(crate) fn check(&self, conversion: &Conversion) -> Result<()> {
        if let Some(tokens) = self.tokens.filter(|tokens| !TOKENS.contains(tokens)) {
            let (least, most) = TOKENS.into_inner();
            return Err(Error::input(format!(
                "calibration-tokens is {tokens}, but must be from {least} to {most}"
            )));
        }
        match self.bits_per_weight {
            Some(bits) if !(2.0..=16.0).contains(&bits) => {
                Err(Error::input(format!("target-bpw is {bits}, but must be from 2 to 16")))
            }
            Some(_) if conversion.bits.is_some() || conversion.recipe.is_some() => {
                Err(Error::input(
                    "target-bpw chooses the bits itself, so it takes no q-bits and no recipe",
                ))
            }
            _ => Ok(()),
        }
    }

    /// `conversion`, with a width near the target for the modules that no text reaches, such as an embedding.
    pub(crate) fn fitted(&self, conversion: &Conversion) -> Conversion {
        let below = |target: f64| {
            [8, 6, 5, 4, 3].into_iter().find(|&bits| f64::from(bits) + 0.25 <= target)
        };
        let bits = self.bits_per_weight.map(|target| below(target).unwrap_or(2));
        Conversion { bits: bits.or(conversion.bits), ..conversion.clone() }
    }

    /// Refuses a target that the model misses even with the fewest bits, or whose trials the memory cannot
    /// hold, before the long work begins.
    pub(crate) fn check_target(
        &self,
        conversion: &Conversion,
        original: &MeasuredModel,
    ) -> Result<()> {
        let Some(target) = self.bits_per_weight else { return Ok(()) };
        let memory = original.settings.memory_limit.unwrap_or(Memory::of_machine().usable_bytes);
        if original.weights.bytes > memory {
            let [needed, memory] = [original.weights.bytes, memory].map(describe_bytes);
            let message = format!(
                "target-bpw tries each layer within the whole model, whose weights take {needed}, but \
                 only {memory} of memory may be used\nuse --calibrate with --q-bits instead"
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let smallest = Conversion { bits: Some(2), ..conversion.clone() };
        let MeasuredModel { checkpoint, settings, .. } = original.clone();
        threads::run(move || {
            let plan = smallest.plan(&checkpoint.folder, &checkpoint.config)?;
            spare_bits(plan, &|config, weights| build(config, weights, &settings), target).map(drop)
        })
    }

    fn report(&self, stage: CalibrationStage, done: usize, total: usize) {
        self.on_progress.iter().for_each(|observer| observer(stage, done, total));
    }
}

impl Sample {
    /// Runs the `original`, which is in `source`. The conversion will be written to `folder`.
    pub fn take(
        calibration: &Calibration,
        loader: &Loader,
        original: &MeasuredModel,
        folder: &Path,
    ) -> Result<Self> {
        let wanted = match calibration.tokens {
            Some(tokens) => tokens,
            None if original.weights.streamable.has_experts() => DEFAULT_TOKENS_WITH_EXPERTS,
            None => DEFAULT_TOKENS,
        };
        let with_held_out = wanted + (wanted / TOKENS_PER_HELD_OUT).min(MOST_HELD_OUT);
        let each = original.layout.cache_bytes(own_text::LENGTH).max(1);
        let batch_size =
            (CACHE_BYTES.max(original.weights.bytes / 4) / each).clamp(1, LARGEST_BATCH) as usize;
        let loader = plain_loader(loader, &original.checkpoint.folder);
        let model = loader.batch_size(NonZeroUsize::new(batch_size).expect("at least 1")).load()?;
        let mut text = match &calibration.text {
            Some(text) => given_text::sample(&model, text, with_held_out, calibration.seed)?,
            None => {
                let count = with_held_out.div_ceil(own_text::LENGTH.min(model.context_length()));
                let report = |done| calibration.report(CalibrationStage::Writing, done, count);
                own_text::write(&model, count, batch_size, calibration.seed, &report)?
            }
        };
        let mask = original.layout.diffusion().map(|diffusion| diffusion.mask_token);
        if let Some(mask) =
            mask.and_then(|stated| stated.or(model.tokenizer().vocabulary().mask_token()))
        {
            mask_some(&mut text, mask, calibration.seed);
        }
        let held_out = (text.len() * (with_held_out - wanted) / with_held_out).max(1);
        let held_out = text.split_off(text.len() - held_out);

        let failed = |error| Error::writing(folder, error);
        let mut logits = tempfile::tempfile_in(folder).map_err(failed)?;
        for tokens in &held_out {
            for rows in model.logits(tokens.clone(), None)? {
                logits.write_all(bytemuck::cast_slice(&rows?)).map_err(failed)?;
            }
        }
        logits.rewind().map_err(failed)?;
        Ok(Self {
            calibration: calibration.clone(),
            text,
            held_out,
            logits,
            folder: folder.to_owned(),
        })
    }

    /// The plan of `conversion`, calibrated. This must run on one of MLX's threads.
    pub fn calibrate(
        &self,
        conversion: &Conversion,
        source: &Checkpoint,
        settings: &NetworkSettings,
    ) -> Result<(Plan, Coverage)> {
        let calibrator = Calibrator {
            text: &self.text,
            plan: &|| conversion.plan(&source.folder, &source.config),
            build: &|config, weights| build(config, weights, settings),
            kernels: settings.kernels,
            report: &|stage, done, total| {
                let stage = match stage {
                    Stage::Trials => CalibrationStage::Trials,
                    Stage::Rounding => CalibrationStage::Rounding,
                };
                self.calibration.report(stage, done, total);
            },
        };
        calibrator.run(self.calibration.bits_per_weight)
    }

    /// Compares the conversion, which has been written, with the original.
    pub fn compare(&self, loader: &Loader, coverage: Coverage) -> Result<Calibrated> {
        let model = plain_loader(loader, &self.folder).load()?;
        let mut comparison = Comparison::default();
        for (done, tokens) in self.held_out.iter().enumerate() {
            self.calibration.report(CalibrationStage::Comparing, done, self.held_out.len());
            for rows in model.logits(tokens.clone(), None)? {
                let rows = rows?;
                let mut original = vec![0.0; rows.len()];
                let read = (&self.logits).read_exact(bytemuck::cast_slice_mut(&mut original));
                read.map_err(|error| Error::reading(&self.folder, error))?;
                comparison.add(&rows, &original, model.vocab_size);
            }
        }
        self.calibration.report(
            CalibrationStage::Comparing,
            self.held_out.len(),
            self.held_out.len(),
        );
        Ok(Calibrated { tokens: self.text.iter().map(Vec::len).sum(), coverage, comparison })
    }
}

fn build(
    config: &Config,
    weights: &Weights,
    settings: &NetworkSettings,
) -> Result<Rc<dyn LanguageModel>> {
    Ok(Network::build(config, weights, settings, Streaming::default())?.model)
}

/// `loader` for the model in `folder`, with nothing that depends on timing or on earlier requests.
fn plain_loader(loader: &Loader, folder: &Path) -> Loader {
    loader.for_source(folder).prefix_cache_bytes(0).no_speculation()
}

/// A diffusion model runs on text that is partly masked, by any share.
fn mask_some(text: &mut [Vec<u32>], mask: u32, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    for tokens in text {
        let (prompt, share) = (tokens.len() / 4, random.f32());
        tokens[prompt..]
            .iter_mut()
            .filter(|_| random.f32() < share)
            .for_each(|token| *token = mask);
    }
}
