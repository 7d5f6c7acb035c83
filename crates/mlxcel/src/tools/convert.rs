//! Writes a converted copy of a model: all of it, or nothing.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use mlxcel_base::speech::is_whisper;
use mlxcel_core::{Conversion, Error, Result, Weights};
use mlxcel_hub::Part;
use mlxcel_text::template::Templates;

use crate::load::{
    Checkpoint, Depth, MeasuredModel, ModelSpec, Network, NetworkSettings, Sources, SpeechSpec,
};
use crate::memory::Residency;
use crate::{Loader, threads};

/// The kinds of file that go with the weights: tokenizers, templates, settings, the licence.
const COPIED: [&str; 6] = [".json", ".jinja", ".txt", ".model", ".tiktoken", "LICENSE"];
const TEMPLATES: &str = "additional_chat_templates";

/// Converts the model into the new folder `target`, and fuses the loader's adapter into it.
pub fn convert(loader: &Loader, conversion: &Conversion, target: &Path) -> Result<()> {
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
    let settings = NetworkSettings { is_for_conversion: true, ..options.settings()? };
    let source = Sources::new(options).check_and_fetch(&Part::ALL, |sources| {
        let checkpoint = sources.checkpoint(&options.source)?;
        if is_whisper(&checkpoint.config) {
            options.refuse_generation_options(true)?;
            SpeechSpec::measure(sources, options)?;
        } else {
            MeasuredModel::find(sources, &options.source, options, settings.clone())?;
        }
        conversion.check(&checkpoint.config)?;
        Ok(checkpoint)
    })?;

    let failed = |error| Error::writing(target, error);
    let staging = staging_folder(target);
    remove_abandoned(target);
    fs::create_dir_all(&staging).map_err(failed)?;
    let in_use = File::open(&staging).map_err(failed)?;
    // The lock tells other conversions that this folder is in use. On a file system without locks,
    // no folder counts as abandoned.
    _ = in_use.try_lock();
    let conversion = conversion.clone();
    let folder = staging.clone();
    let write = move || {
        let _residency = Residency::new(settings.memory_limit, false)?;
        source.check_unused(&verify(&source, &settings)?, &settings)?;
        copy_companions(&source.folder, &folder)?;
        if source.folder.join(TEMPLATES).is_dir() {
            let templates = folder.join(TEMPLATES);
            fs::create_dir(&templates).map_err(|error| Error::writing(&templates, error))?;
            copy_companions(&source.folder.join(TEMPLATES), &templates)?;
        }
        let Checkpoint { folder: from, config } = &source;
        match &adapter {
            Some(adapter) => {
                let (network, weights) = Network::open(&source, &settings, Depth::Headers)?;
                let (origins, new_names) = (network.adapters.origins(), weights.new_names());
                drop((network, weights));
                conversion.write_fused(from, config, &folder, adapter, &origins, &new_names)?;
                Templates::adopt(&folder, adapter)?;
            }
            None => conversion.plan(from, config)?.write(&folder)?,
        }
        verify(&Checkpoint::read(folder)?, &settings).map(drop)
    };
    let publish = || {
        threads::run(write)?;
        refuse_existing()?;
        fs::rename(&staging, target).map_err(failed)
    };
    publish().inspect_err(|_| _ = fs::remove_dir_all(&staging))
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
        {
            // Not `fs::copy`, which would keep a cache's read-only permissions.
            let content = fs::read(&from).map_err(|error| Error::reading(&from, error))?;
            fs::write(&to, content).map_err(|error| Error::writing(&to, error))?;
        }
    }
    Ok(())
}
