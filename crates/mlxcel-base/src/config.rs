//! `config.json`, read so that every complaint names its field.

use std::fmt::Display;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::python_json::{plain_numbers, replace_non_finite, untag_infinities};
use crate::{Error, ErrorKind, Result, read_text};

/// The limit for sizes: above any real width or vocabulary, and low enough that shapes cannot
/// overflow.
const MAX_SIZE: i32 = 1 << 22;
/// A tighter limit, for numbers that multiply each other: layers, heads, experts.
const MAX_COUNT: i32 = 1 << 12;

/// A model's `config.json`.
#[derive(Clone, Debug)]
pub struct Config {
    /// What an error puts before a field's name: the file, and any enclosing fields.
    origin: String,
    fields: Map<String, Value>,
}

impl Config {
    /// Reads a JSON object, allowing the bare `Infinity` and `NaN` that Python writes.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = read_text(path)?;
        let fields = serde_json::from_str(&text)
            .or_else(|_| serde_json::from_str(&replace_non_finite(&text)))
            .map_err(|error| {
                Error::model(format!("{} is not a JSON object: {error}", path.display()))
            })?;
        Ok(Self { origin: format!("{}: ", path.display()), fields })
    }

    /// A field, or `None` if it is absent or `null`.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parse = |value| {
            serde_json::from_value(plain_numbers(untag_infinities(value)))
                .map_err(|error| self.invalid(key, format!("is wrong: {error}")))
        };
        self.raw(key).map(parse).transpose()
    }

    /// A field that must be there.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.invalid(key, "is missing"))
    }

    /// The `model_type` field, which names the family.
    pub fn model_type(&self) -> Result<String> {
        self.get("model_type")
    }

    /// A config with the fields of a JSON object. Any other value gives an empty config.
    pub fn from_value(value: Value) -> Self {
        Self { origin: "config.json: ".into(), fields: Map::new() }.with_defaults(value)
    }

    /// Like [`Self::read`], but a missing file is an empty object.
    pub fn read_if_present(path: &Path) -> Result<Self> {
        match Self::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::from_value(Value::Null)),
            other => other,
        }
    }

    /// Fills in absent fields from `defaults`. An explicit `null` stays, since it often means
    /// "off".
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut config = self.clone();
        if let Value::Object(defaults) = defaults {
            for (key, value) in defaults {
                config.fields.entry(key).or_insert(value);
            }
        }
        config
    }

    /// Sets `fields`, replacing any present values.
    pub fn with_fields(&self, fields: Value) -> Self {
        let mut config = self.clone();
        if let Value::Object(fields) = fields {
            config.fields.extend(fields);
        }
        config
    }

    /// Takes `key` from the field `alias`, if the file has only that spelling.
    pub fn with_alias(mut self, key: &str, alias: &str) -> Self {
        if self.raw(key).is_none()
            && let Some(value) = self.raw(alias).cloned()
        {
            self.fields.insert(key.into(), value);
        }
        self
    }

    /// Every field, as the file has it.
    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    /// The name of every field.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    /// A field that is neither absent nor `null`.
    pub fn raw(&self, key: &str) -> Option<&Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    /// A boolean, which is false if the field is absent.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    /// A width or a vocabulary size.
    pub fn size(&self, key: &str) -> Result<i32> {
        self.integer(key, 1, MAX_SIZE)
    }

    /// A number of layers, heads or experts, or the width of one head.
    pub fn count(&self, key: &str) -> Result<i32> {
        self.integer(key, 1, MAX_COUNT)
    }

    /// A count or a layer's index, which may be zero.
    pub fn index(&self, key: &str) -> Result<i32> {
        self.integer(key, 0, MAX_COUNT)
    }

    /// A number of tokens.
    pub fn length(&self, key: &str) -> Result<i32> {
        self.integer(key, 1, 1 << 30)
    }

    /// A finite number above zero.
    pub fn positive(&self, key: &str) -> Result<f32> {
        match self.get::<f32>(key)? {
            value if value > 0.0 && value.is_finite() => Ok(value),
            value => Err(self.invalid(key, format!("is {value}, but must be positive and finite"))),
        }
    }

    /// Applies a getter, such as [`Self::size`], if the field is there.
    pub fn maybe<T>(
        &self,
        key: &str,
        getter: impl Fn(&Self, &str) -> Result<T>,
    ) -> Result<Option<T>> {
        self.raw(key).map(|_| getter(self, key)).transpose()
    }

    /// A nested object.
    pub fn section(&self, key: &str) -> Result<Self> {
        Ok(Self { origin: format!("{}{key}.", self.origin), fields: self.get(key)? })
    }

    /// Refuses any value of the field but `implemented`. An absent field passes.
    pub fn only(&self, key: &str, implemented: impl Into<Value>) -> Result<()> {
        let implemented = implemented.into();
        let same = |value: &Value| {
            *value == implemented || (value.is_number() && value.as_f64() == implemented.as_f64())
        };
        if self.raw(key).is_none_or(same) { Ok(()) } else { Err(self.unsupported(key)) }
    }

    /// The error for a bad field. `complaint` follows the field's name: "is missing".
    pub fn invalid(&self, key: &str, complaint: impl Display) -> Error {
        Error::model(format!("{}{key} {complaint}", self.origin))
    }

    /// The error for a field whose value asks for something that is not implemented.
    pub fn unsupported(&self, key: &str) -> Error {
        let value = self.fields.get(key).unwrap_or(&Value::Null);
        Error::new(
            ErrorKind::Unsupported,
            format!("{}{key} is {value}, which is not supported", self.origin),
        )
    }

    fn integer(&self, key: &str, least: i32, most: i32) -> Result<i32> {
        match self.get::<f64>(key)? {
            value if value.fract() == 0.0 && (least.into()..=most.into()).contains(&value) => {
                Ok(value as i32)
            }
            value => Err(self.invalid(
                key,
                format!("is {value}, but must be a whole number from {least} to {most}"),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn infinity_is_read_in_both_spellings_and_left_alone_in_strings() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = r#"{"name": "\"Infinity\\", "a": [0.0, Infinity], "b": [0, {"__float__": "Infinity"}]}"#;
        std::fs::write(&file, text).unwrap();
        let config = Config::read(&file).unwrap();
        assert_eq!(config.get::<String>("name").unwrap(), r#""Infinity\"#);
        for key in ["a", "b"] {
            assert_eq!(config.get::<[f32; 2]>(key).unwrap(), [0.0, f32::INFINITY]);
        }
    }

    #[test]
    fn null_is_not_replaced_by_a_default() {
        let config = Config::from_value(json!({"window": null}))
            .with_defaults(json!({"window": 8, "heads": 2}));
        assert_eq!(config.maybe("window", Config::length).unwrap(), None);
        assert_eq!(config.count("heads").unwrap(), 2);
    }

    #[test]
    fn a_bad_size_is_named_with_its_section() {
        for value in [json!(0), json!(-1), json!(1.5), json!(1e12), json!("wide")] {
            let config = Config::from_value(json!({"text": {"width": value}}));
            let error = config.section("text").unwrap().size("width").unwrap_err();
            assert!(error.to_string().starts_with("config.json: text.width is"), "{error}");
        }
    }
}
