//! What to serve, from the command line and the file of settings together.
//!
//! The file's settings become flags, and go through the same parser and checks as typed ones. A typed
//! flag outranks a model's table, which outranks the top of the file.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use clap::parser::ValueSource;
use clap::{Command, FromArgMatches};
use mlxcel::serving::{ModelKind, SharedLoader};
use mlxcel_server::{
    AdapterSource, ModelSettings, ModelSource, Models, PoolSettings, ServerConfig,
};

use super::args::{Args, HostFailure};
use super::config::{ConfigFile, Setting};

/// The flags that mean something to a model that does not generate, or to the server itself.
const OF_EVERY_KIND: [&str; 18] = [
    "allow-host",
    "allow-origin",
    "api-key",
    "client-timeout",
    "config",
    "context-length",
    "dtype",
    "host",
    "idle-timeout",
    "max-queue",
    "max-request-size",
    "memory-limit",
    "model",
    "no-wire",
    "port",
    "prefill-step-size",
    "served-model-name",
    "threads",
];

pub struct Plan {
    /// The flags with the top of the file.
    pub args: Args,
    pub server: ServerConfig,
    pub pool: PoolSettings,
    /// Empty if the download cache is served.
    pub sources: Vec<ModelSource>,
    /// For each of `sources`, the index of its table in the file, if it has one.
    pub tables: Vec<Option<usize>>,
}

pub struct Planner {
    command: Command,
    /// The long flags that were typed.
    typed: Vec<String>,
    file: ConfigFile,
    host_failure: HostFailure,
}

impl Planner {
    pub fn new(args: &Args, host_failure: HostFailure) -> Result<Self> {
        let command =
            <Args as clap::Args>::augment_args(Command::new("serve").no_binary_name(true));
        // Only the parser can tell a flag that was given from its default.
        let matches = command.clone().try_get_matches_from(std::env::args_os().skip(2))?;
        let is_typed = |arg: &&clap::Arg| {
            matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        let flags = command.get_arguments().filter(is_typed);
        let typed = flags.map(|arg| arg.get_long().unwrap_or("model").into()).collect();
        let file = args.config.as_ref().map(|path| ConfigFile::read(path, &command)).transpose()?;
        Ok(Self { command, typed, file: file.unwrap_or_default(), host_failure })
    }

    pub fn plan(&self) -> Result<Plan> {
        let mut plan = blame(&self.file.common, |settings| self.plan_server(settings))?;
        for (source, table) in plan.sources.iter_mut().zip(&plan.tables) {
            let Some(table) = table.map(|index| &self.file.models[index]) else { continue };
            let is_replaced =
                |common: &&Setting| table.settings.iter().any(|own| own.flag == common.flag);
            let inherited = self.file.common.iter().filter(|common| !is_replaced(common));
            let all = Vec::from_iter(inherited.chain(&table.settings).cloned());
            source.settings = blame(&all, |settings| self.model_settings(&self.parse(settings)?))?;
            source.path = table.path.clone();
            source.origin = Some(table.place.clone());
        }
        Ok(plan)
    }

    /// Refuses the settings for generation that no model has a use for.
    pub fn check_kinds(&self, tables: &[Option<usize>], models: &Models) -> Result<()> {
        let check = |flag: &str, place: String, reason: &str| {
            let is_used = OF_EVERY_KIND.contains(&flag);
            ensure!(is_used, "{place}--{flag} applies to generation only, and {reason}");
            Ok(())
        };
        let check_all = |settings: &[Setting], reason: &str| {
            let check =
                |Setting { flag, place, .. }: &Setting| check(flag, format!("{place}: "), reason);
            settings.iter().try_for_each(check)
        };
        for (table, kind) in tables.iter().zip(models.kinds()) {
            if let Some(index) = table.filter(|_| kind != ModelKind::Language) {
                check_all(
                    &self.file.models[index].settings,
                    &format!("this is {}", kind.describe()),
                )?;
            }
        }
        if !tables.is_empty() && models.kinds().all(|kind| kind != ModelKind::Language) {
            let reason = "no --model is a language model";
            self.typed.iter().try_for_each(|flag| check(flag, String::new(), reason))?;
            check_all(&self.file.common, reason)?;
        }
        Ok(())
    }

    fn parse(&self, settings: &[Setting]) -> Result<Args> {
        // The file's names are for the file's models.
        let is_outranked = |flag: &str| {
            self.is_typed(flag) || flag == "served-model-name" && self.is_typed("model")
        };
        let settings = settings.iter().filter(|setting| !is_outranked(&setting.flag));
        let words = settings.flat_map(|setting| setting.words.clone());
        let matches =
            self.command.clone().try_get_matches_from(words.chain(std::env::args_os().skip(2)));
        let args = matches.and_then(|matches| Args::from_arg_matches(&matches)).map_err(|error| {
            let text = error.to_string();
            let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            anyhow!("{cause}")
        });
        args?.with_named_model()
    }

    fn is_typed(&self, flag: &str) -> bool {
        self.typed.iter().any(|typed| typed == flag)
    }

    fn model_settings(&self, args: &Args) -> Result<Arc<ModelSettings>> {
        let settings = args.model_settings(self.host_failure.clone())?;
        SharedLoader::new(settings.loader.clone())?;
        Ok(settings.into())
    }

    /// The plan in which every model has the common settings.
    fn plan_server(&self, settings: &[Setting]) -> Result<Plan> {
        let args = self.parse(settings)?;
        let common = self.model_settings(&args)?;
        let in_file = &self.file.models;
        let is_typed = self.is_typed("model");
        let stated = settings.iter().find(|setting| setting.flag == "model").filter(|_| !is_typed);
        // `MLXCEL_MODEL` counts only if the file names no model.
        let has_flags = is_typed || stated.is_some() || in_file.is_empty();
        let mut named = if has_flags { args.models()? } else { Vec::new() };
        let table_of = |path: &Path| {
            in_file.iter().position(|table| is_typed && path.as_os_str() == table.name.as_str())
        };
        let mut tables = Vec::from_iter(named.iter().map(|(_, path)| table_of(path)));
        if !is_typed {
            named.extend(in_file.iter().map(|table| (table.name.clone(), table.path.clone())));
            tables.extend((0..in_file.len()).map(Some));
        }
        let origin = stated.map(|setting| setting.place.clone());
        let source = |(name, path)| ModelSource {
            name,
            path,
            settings: common.clone(),
            origin: origin.clone(),
        };
        let sources = Vec::from_iter(named.into_iter().map(source));
        check_names(&sources, &args.adapter)?;
        args.check_count(sources.len())?;
        Ok(Plan {
            server: args.server_config(),
            pool: args.pool_settings(common)?,
            sources,
            tables,
            args,
        })
    }
}

/// Runs `build`. If it fails, names the line of the last setting that the error depends on.
fn blame<T>(settings: &[Setting], build: impl Fn(&[Setting]) -> Result<T>) -> Result<T> {
    build(settings).map_err(|error| {
        let message = Some(format!("{error:#}"));
        let matters = |&index: &usize| {
            let others = [&settings[..index], &settings[index + 1..]].concat();
            build(&others).err().map(|error| format!("{error:#}")) != message
        };
        match (0..settings.len()).rfind(matters) {
            Some(index) => error.context(settings[index].place.clone()),
            None => error,
        }
    })
}

fn check_names(models: &[ModelSource], adapters: &[AdapterSource]) -> Result<()> {
    ensure!(
        adapters.is_empty() || !models.is_empty(),
        "--adapter needs the --model that it adapts"
    );
    let mut names = HashSet::new();
    for ModelSource { name, .. } in models {
        ensure!(
            names.insert(name),
            "two models are called `{name}`; give each its own --served-model-name"
        );
    }
    for AdapterSource { name, .. } in adapters {
        ensure!(names.insert(name), "two models or adapters are called `{name}`");
    }
    Ok(())
}
