//! Writes a converted copy of a model: all of it, or nothing.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use mlxcel_base::shards::MODELOPT_FILE;
use mlxcel_base::speech::is_whisper;
use mlxcel_core::calibration::Coverage;
use mlxcel_core::{Conversion, Error, Result, Weights};
use mlxcel_hub::Part;
use mlxcel_text::template::Templates;

use super::calibration::{Calibrated, Calibration, Sample};
use crate::load::{
    Checkpoint, Depth, MeasuredModel, ModelSpec, Network, NetworkSettings, Sources, SpeechSpec,
};
use crate::memory::Residency;
use crate::{Loader, threads};

/// The kinds of file that go with the weights: tokenizers, templates, settings, the licence.
const COPIED: [&str; 6] = [".json", ".jinja", ".txt", ".model", ".tiktoken", "LICENSE"];
const TEMPLATES: &str = "additional_chat_templates";
/// Files that describe a vendor's format, which the result no longer has.
const OF_THE_FORMAT: [&str; 3] = [MODELOPT_FILE, "quant_config.json", "quantize_config.json"];

/// Converts the model into the new folder `target`, and fuses the loader's adapter into it. With a
/// `calibration`, it returns how that went.
pub fn convert(
    loader: &Loader,
    conversion: &Conversion,
    calibration: Option<&Calibration>,
    target: &Path,
) -> Result<Option<Calibrated>> {
    let refuse_existing = || match target.symlink_metadata() {
        Ok(_) => {
            Err(Error::input(format!("{} exists already; name a new folder", target.display())))
        }
        Err(_) => Ok(()),
    };
    refuse_existing()?;
    let options = &loader.options;
    let adapter = options.adapter.clone();
    if adapter.is_some() {
        conversion.check_fusing()?;
    }
    calibration.map(|calibration| calibration.check(conversion)).transpose()?;
    let settings = NetworkSettings { is_for_conversion: true, ..options.settings()? };
    let (source, measured) = Sources::new(options).check_and_fetch(&Part::ALL, |sources| {
        let checkpoint = sources.checkpoint(&options.source)?;
        let mut measured = None;
        if !is_whisper(&checkpoint.config) {
            measured =
                Some(MeasuredModel::find(sources, &options.source, options, settings.clone())?);
        } else if calibration.is_some() {
            return Err(Error::input("a speech model cannot be calibrated; use -q alone"));
        } else {
            options.refuse_generation_options(true)?;
            SpeechSpec::measure(sources, options)?;
        }
        conversion.check(&checkpoint.config)?;
        if calibration.is_some() {
            conversion.check_calibrating(&checkpoint.config)?;
        }
        Ok((checkpoint, measured))
    })?;

    let failed = |error| Error::writing(target, error);
    let staging = staging_folder(target);
    remove_abandoned(target);
    fs::create_dir_all(&staging).map_err(failed)?;
    let in_use = File::open(&staging).map_err(failed)?;
    // The lock tells other conversions that this folder is in use. On a file system without locks,
    // no folder counts as abandoned.
    _ = in_use.try_lock();
    let conversion =
        calibration.map_or_else(|| conversion.clone(), |given| given.fitted(conversion));
    let job = Job { source, settings, conversion, adapter, folder: staging.clone() };
    let publish = || {
        let calibrated = match calibration.zip(measured) {
            None => threads::run(move || job.write(None)).map(|_| None)?,
            Some((calibration, original)) => {
                calibration.check_target(&job.conversion, &original)?;
                let sample = Sample::take(calibration, loader, &original, &staging)?;
                let (coverage, sample) =
                    threads::run(move || Ok((job.write(Some(&sample))?, sample)))?;
                Some(sample.compare(loader, coverage)?)
            }
        };
        refuse_existing()?;
        fs::rename(&staging, target).map_err(failed)?;
        Ok(calibrated)
    };
    publish().inspect_err(|_| _ = fs::remove_dir_all(&staging))
}

/// The part of a conversion that runs on one of MLX's threads.
struct Job {
    source: Checkpoint,
    settings: NetworkSettings,
    conversion: Conversion,
    adapter: Option<PathBuf>,
    folder: PathBuf,
}

impl Job {
    fn write(&self, sample: Option<&Sample>) -> Result<Coverage> {
        let Self { source, settings, conversion, adapter, folder } = self;
        let _residency = Residency::new(settings.memory_limit, false)?;
        let weights = verify(source, settings)?;
        source.check_unused(&weights, settings)?;
        let conversion = &Conversion { omitted: weights.needless_biases(), ..conversion.clone() };
        drop(weights);
        copy_companions(&source.folder, folder)?;
        if source.folder.join(TEMPLATES).is_dir() {
            let templates = folder.join(TEMPLATES);
            fs::create_dir(&templates).map_err(|error| Error::writing(&templates, error))?;
            copy_companions(&source.folder.join(TEMPLATES), &templates)?;
        }
        let Checkpoint { folder: from, config } = source;
        let mut coverage = Coverage::default();
        match (adapter, sample) {
            (Some(adapter), _) => {
                let (network, weights) = Network::open(source, settings, Depth::Headers)?;
                let (origins, new_names) = (network.adapters.origins(), weights.new_names());
                drop((network, weights));
                conversion.write_fused(from, config, folder, adapter, &origins, &new_names)?;
                Templates::adopt(folder, adapter)?;
            }
            (None, Some(sample)) => {
                let plan;
                (plan, coverage) = sample.calibrate(conversion, source, settings)?;
                plan.write(folder)?;
            }
            (None, None) => conversion.plan(from, config)?.write(folder)?,
        }
        verify(&Checkpoint::read(folder.clone())?, settings)?;
        Ok(coverage)
    }
}

/// Checks the shape of each tensor that the model takes, and returns the weights that are left.
fn verify(checkpoint: &Checkpoint, settings: &NetworkSettings) -> Result<Weights> {
    if is_whisper(&checkpoint.config) {
        return Ok(SpeechSpec::open(checkpoint, settings, Depth::Headers)?.1);
    }
    Ok(Network::open(checkpoint, settings, Depth::Headers)?.1)
}

/// Where this process writes `target` until it is whole: beside it, so that a rename publishes it.
pub fn staging_folder(target: &Path) -> PathBuf {
    target.with_file_name(format!("{}{}", staging_prefix(target), std::process::id()))
}

fn staging_prefix(target: &Path) -> String {
    format!(".{}.partial-", target.file_name().unwrap_or_default().display())
}

/// Removes what conversions to `target` left when they were killed. A running one locks its folder.
fn remove_abandoned(target: &Path) {
    let prefix = staging_prefix(target);
    let parent = target.with_file_name(".");
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let process = name.to_str().and_then(|name| name.strip_prefix(&prefix));
        if process.is_some_and(|process| process.parse::<u32>().is_ok())
            && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok())
        {
            _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn copy_companions(source: &Path, target: &Path) -> Result<()> {
    for entry in fs::read_dir(source).map_err(|error| Error::reading(source, error))? {
        let name = entry.map_err(|error| Error::reading(source, error))?.file_name();
        let from = source.join(&name);
        let to = target.join(&name);
        let name = name.to_string_lossy();
        if from.is_file()
            && COPIED.iter().any(|end| name.ends_with(end))
            && !name.ends_with(".index.json")
            && !OF_THE_FORMAT.contains(&&*name)
        {
            // Not `fs::copy`, which would keep a cache's read-only permissions.
            let content = fs::read(&from).map_err(|error| Error::reading(&from, error))?;
            fs::write(&to, content).map_err(|error| Error::writing(&to, error))?;
        }
    }
    Ok(())
}
