//! The file of `--config`: TOML whose keys are the long flags, with a table for each model.

use std::any::TypeId;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, ArgAction, Command};
use mlxcel_base::{in_home, read_text};
use mlxcel_server::request::is_typo_of;
use serde::Deserialize;
use serde_json::Value;
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue, ValueDeserializer};

/// Far above any list of models, and it stops a wrong path from filling the memory.
const MAX_BYTES: u64 = 1 << 20;
/// What TextEdit and web pages put in place of quotes and spaces.
const TYPOGRAPHY: [char; 5] = ['“', '”', '‘', '’', '\u{a0}'];
/// The flags that one model cannot have its own of.
const OF_SERVER: [&str; 14] = [
    "adapter",
    "allow-host",
    "allow-origin",
    "allow-updates-from",
    "api-key",
    "client-timeout",
    "host",
    "hosts",
    "max-queue",
    "max-request-size",
    "memory-limit",
    "port",
    "served-model-name",
    "threads",
];

#[derive(Default)]
pub struct ConfigFile {
    /// The settings above the first table.
    pub common: Vec<Setting>,
    pub models: Vec<ModelTable>,
}

/// A `[models.NAME]` table.
pub struct ModelTable {
    pub name: String,
    /// A folder or a Hub id.
    pub path: PathBuf,
    /// The file and the line that name the model.
    pub place: String,
    pub settings: Vec<Setting>,
}

/// One key, as it would be typed on the command line.
#[derive(Clone)]
pub struct Setting {
    pub flag: String,
    /// None for a switch that is off, and several for a list.
    pub words: Vec<OsString>,
    pub place: String,
}

type Pair<'a> = (Spanned<DeString<'a>>, Spanned<DeValue<'a>>);

struct Reader<'a> {
    path: &'a Path,
    /// The offset of each line's end.
    line_ends: Vec<usize>,
    command: &'a Command,
}

impl ConfigFile {
    /// Reads the file at `path`, whose keys must be flags of `command`.
    pub fn read(path: &Path, command: &Command) -> Result<Self> {
        let is_small = path.metadata().map_or(true, |file| file.len() <= MAX_BYTES);
        ensure!(is_small, "{} is over 1 MiB, which is too large for settings", path.display());
        let text = read_text(path)?;
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let reader = Reader { path, line_ends, command };
        // The parser's whole message would quote the line, which may hold the API key.
        let document = DeTable::parse(&text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = text.lines().nth(reader.line(offset) - 1).unwrap_or_default();
            let hint = if line.contains(TYPOGRAPHY) {
                "; retype its curly quotes and no-break spaces as plain ones"
            } else {
                ""
            };
            anyhow!("{}: this is not TOML: {}{hint}", reader.place(offset), error.message())
        })?;
        let mut file = Self::default();
        for (key, value) in document.into_inner() {
            if key.get_ref() != "models" {
                file.common.push(reader.setting((key, value))?);
                continue;
            }
            for pair in reader.table(key.span().start, value)? {
                file.models.push(reader.model(pair)?);
            }
        }
        Ok(file)
    }
}

impl Reader<'_> {
    fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|&end| end < offset) + 1
    }

    fn place(&self, offset: usize) -> String {
        format!("{}, line {}", self.path.display(), self.line(offset))
    }

    fn table<'t>(&self, offset: usize, value: Spanned<DeValue<'t>>) -> Result<DeTable<'t>> {
        let DeValue::Table(table) = value.into_inner() else {
            let place = self.place(offset);
            bail!(
                "{place}: each model is a table, such as [models.small] with `model = \"HUB_ID\"` below it"
            );
        };
        Ok(table)
    }

    fn model(&self, (name, table): Pair) -> Result<ModelTable> {
        let offset = name.span().start;
        let (name, place) = (name.into_inner().into_owned(), self.place(offset));
        ensure!(!name.is_empty(), "{place}: a model's name is empty");
        let path = self.model_path(&name);
        let mut model = ModelTable { name, path, place, settings: Vec::new() };
        for (key, value) in self.table(offset, table)? {
            let place = self.place(key.span().start);
            if key.get_ref() == "model" {
                let path = value.get_ref().as_str().filter(|path| !path.is_empty());
                let wrong = || format!("{place}: `model` takes a folder or a Hub id, in quotes");
                (model.path, model.place) = (self.model_path(path.with_context(wrong)?), place);
                continue;
            }
            ensure!(
                !value.get_ref().is_table() || self.flag(key.get_ref()).is_ok(),
                "{place}: a name with a dot needs quotes, as in [models.\"{}.{}\"]",
                model.name,
                key.get_ref()
            );
            let setting = self.setting((key, value))?;
            ensure!(
                !OF_SERVER.contains(&setting.flag.as_str()),
                "{place}: `{}` is for the whole server, so it goes above the first table",
                setting.flag
            );
            model.settings.push(setting);
        }
        Ok(model)
    }

    fn setting(&self, (key, value): Pair) -> Result<Setting> {
        let place = self.place(key.span().start);
        let read = || {
            let arg = self.flag(key.get_ref())?;
            let value = Value::deserialize(ValueDeserializer::from(value));
            let words = self.words(arg, value.map_err(|error| anyhow!("{}", error.message()))?)?;
            anyhow::Ok((arg.get_long().unwrap_or_default().to_owned(), words))
        };
        let (flag, words) = read().with_context(|| place.clone())?;
        Ok(Setting { flag, words, place })
    }

    fn flag(&self, key: &str) -> Result<&Arg> {
        let flags = || {
            let args = self.command.get_arguments().filter(|arg| arg.get_id() != "config");
            args.flat_map(|arg| {
                let names = arg.get_long_and_visible_aliases().unwrap_or_default();
                names.into_iter().map(move |name| (name, arg))
            })
        };
        let dashed = key.replace('_', "-");
        flags().find(|(name, _)| *name == dashed).map(|(_, arg)| arg).with_context(|| {
            let mut names = flags().map(|(name, _)| name);
            match names.find(|name| is_typo_of(key, name)) {
                Some(meant) => format!("there is no setting `{key}`; is `{meant}` meant?"),
                None => format!(
                    "there is no setting `{key}`; the settings are the long flags in `mlxcel serve --help`"
                ),
            }
        })
    }

    fn words(&self, arg: &Arg, value: Value) -> Result<Vec<OsString>> {
        let flag = arg.get_long().unwrap_or_default();
        if !arg.get_action().takes_values() {
            let is_on = value.as_bool().with_context(|| format!("`{flag}` takes true or false"))?;
            return Ok(Vec::from_iter(is_on.then(|| format!("--{flag}").into())));
        }
        let values = match value {
            Value::Array(values) if matches!(arg.get_action(), ArgAction::Append) => values,
            value => vec![value],
        };
        let word = |value: Value| {
            let text = match value {
                Value::String(text) => self.with_folder(arg, text),
                Value::Number(number) => number.to_string().into(),
                Value::Object(_) if flag == "chat-template-config" => value.to_string().into(),
                _ => bail!("`{flag}` takes a number, or a text in quotes"),
            };
            Ok(OsString::from_iter([format!("--{flag}=").into(), text]))
        };
        values.into_iter().map(word).collect()
    }

    /// A path in the file starts from the file's folder, wherever the server was started.
    fn with_folder(&self, arg: &Arg, text: String) -> OsString {
        match (arg.get_id().as_str(), text.split_once('=')) {
            _ if text.is_empty() => text.into(),
            ("model" | "draft_model", _) => self.model_path(&text).into(),
            ("adapter", Some((name, folder))) if !folder.is_empty() => OsString::from_iter([
                format!("{name}=").into(),
                self.local(folder).into_os_string(),
            ]),
            _ if arg.get_value_parser().type_id() == TypeId::of::<PathBuf>() => {
                self.local(&text).into()
            }
            _ => text.into(),
        }
    }

    fn model_path(&self, text: &str) -> PathBuf {
        let local = self.local(text);
        if text.starts_with(['.', '~']) || local.exists() { local } else { text.into() }
    }

    fn local(&self, text: &str) -> PathBuf {
        in_home(text).unwrap_or_else(|| self.path.parent().unwrap_or(Path::new("")).join(text))
    }
}
