//! The chat templates in the folder of a model or of an adapter.

use std::fs;
use std::path::Path;

use mlxcel_base::{Config, Error, Result, read_text};
use serde::Deserialize;
use serde_json::{Map, Value};

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
const DEFAULT_FILE: &str = "chat_template.jinja";
const PROCESSOR_FILE: &str = "chat_template.json";

/// A model's chat templates. Most have one; some have another for tools.
#[derive(Debug)]
pub struct Templates {
    pub(crate) default: Option<String>,
    pub(crate) tool_use: Option<String>,
    /// `bos_token`, `eos_token` and the other named tokens, which templates get as variables.
    pub(crate) named_tokens: Map<String, Value>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template or a list of named ones")]
enum Stored {
    One(String),
    Many(Vec<Named>),
}

impl Stored {
    fn into_named(self) -> Vec<Named> {
        match self {
            Self::One(template) => vec![Named { name: DEFAULT.into(), template }],
            Self::Many(templates) => templates,
        }
    }
}

/// The template in a file's text: Jinja itself, or JSON with a `chat_template`.
pub fn template_in(text: String) -> Result<String> {
    let Ok(Value::Object(mut fields)) = serde_json::from_str(&text) else {
        return Ok(text);
    };
    let stored = fields.remove("chat_template").and_then(|stored| Stored::deserialize(stored).ok());
    let templates = stored.map_or(Vec::new(), Stored::into_named);
    if templates.len() > 1 {
        let names: Vec<&str> = templates.iter().map(|named| named.name.as_str()).collect();
        let names = names.join(", ");
        return Err(Error::input(format!(
            "it has several ({names}); save one as a file of its own"
        )));
    }
    let template = templates.into_iter().next().map(|named| named.template);
    template.ok_or_else(|| Error::input("it is JSON, and has no `chat_template`"))
}

impl Templates {
    /// Reads the templates in `folder`. A template file overrides the template in
    /// `tokenizer_config`.
    pub(crate) fn read(
        folder: &Path,
        tokenizer_config: &Config,
        named_tokens: Map<String, Value>,
    ) -> Result<Self> {
        let file = folder.join(DEFAULT_FILE);
        let stored = if file.exists() {
            Some(Stored::One(read_text(file)?))
        } else {
            let processor = Config::read_if_present(&folder.join(PROCESSOR_FILE))?;
            processor.optional("chat_template")?.or(tokenizer_config.optional("chat_template")?)
        };
        let stored = stored.map_or(Vec::new(), Stored::into_named);
        let find = |name: &str| {
            let file = folder.join(additional_file(name));
            if file.exists() {
                return read_text(file).map(Some);
            }
            Ok(stored.iter().find(|named| named.name == name).map(|named| named.template.clone()))
        };
        Ok(Self { default: find(DEFAULT)?, tool_use: find(TOOL_USE)?, named_tokens })
    }

    /// The templates that the adapter in `folder` was trained with, given the model's templates in
    /// `self`. `None` if the adapter brings no template.
    pub(crate) fn of_adapter(&self, folder: &Path) -> Result<Option<Self>> {
        let tokenizer_config = Config::read_if_present(&folder.join(TOKENIZER_CONFIG_FILE))?;
        let mut named_tokens = self.named_tokens.clone();
        // Tuning a base model for chat often makes the end-of-turn token its `eos_token`.
        for name in ["bos_token", "eos_token"] {
            let token =
                tokenizer_config.raw(name).map(|token| token.get("content").unwrap_or(token));
            named_tokens.extend(
                token.filter(|text| text.is_string()).map(|text| (name.into(), text.clone())),
            );
        }
        let adapter = Self::read(folder, &tokenizer_config, named_tokens)?;
        Ok((!adapter.is_empty())
            .then(|| Self { default: adapter.default.or(self.default.clone()), ..adapter }))
    }

    /// Replaces the templates in the folder `model` with any that the folder `adapter` has.
    pub fn adopt(model: &Path, adapter: &Path) -> Result<()> {
        let write = |name: &str, text: String| {
            let path = model.join(name);
            let created = path.parent().map_or(Ok(()), fs::create_dir_all);
            created
                .and_then(|()| fs::write(&path, text))
                .map_err(|error| Error::writing(&path, error))
        };
        let tokenizer_config = Config::read_if_present(&model.join(TOKENIZER_CONFIG_FILE))?;
        let Some(adopted) =
            Self::read(model, &tokenizer_config, Map::new())?.of_adapter(adapter)?
        else {
            return Ok(());
        };
        for name in [PROCESSOR_FILE, &additional_file(DEFAULT), &additional_file(TOOL_USE)] {
            let path = model.join(name);
            if path.exists() {
                fs::remove_file(&path).map_err(|error| Error::writing(&path, error))?;
            }
        }
        for name in [TOKENIZER_CONFIG_FILE, "special_tokens_map.json"] {
            if name == TOKENIZER_CONFIG_FILE || model.join(name).exists() {
                let mut fields = Config::read_if_present(&model.join(name))?.fields().clone();
                fields.shift_remove("chat_template");
                fields.extend(adopted.named_tokens.clone());
                write(name, format!("{:#}\n", Value::from(fields)))?;
            }
        }
        adopted.default.map_or(Ok(()), |template| write(DEFAULT_FILE, template))?;
        adopted.tool_use.map_or(Ok(()), |template| write(&additional_file(TOOL_USE), template))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.default.is_none() && self.tool_use.is_none()
    }
}

fn additional_file(name: &str) -> String {
    format!("additional_chat_templates/{name}.jinja")
}
