//! The tokens that files other than `tokenizer.json` add, or give a role.

use std::collections::BTreeMap;
use std::path::Path;

use mlxcel_base::{Config, Result};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::{AddedToken, Tokenizer};

pub(super) struct AddedTokens {
    /// The tokens to add to the tokenizer or to redefine, in the order of their ids.
    pub tokens: Vec<AddedToken>,
    /// The texts of `bos_token`, `eos_token` and the other named tokens.
    pub named: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token's text, or an object with its `content`")]
enum Stored {
    Text(String),
    Described {
        content: String,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        normalized: Option<bool>,
        #[serde(default)]
        special: bool,
    },
}

impl Stored {
    fn token(self, has_role: bool) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, has_role),
            Self::Described { content, single_word, lstrip, rstrip, normalized, special } => {
                let special = special || has_role;
                let normalized = normalized.unwrap_or(!special);
                AddedToken { content, single_word, lstrip, rstrip, normalized, special }
            }
        }
    }
}

impl AddedTokens {
    /// `defaults` are the named tokens of the tokenizer's class.
    pub fn read(
        folder: &Path,
        tokenizer_config: &Config,
        defaults: Value,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let listed: Option<BTreeMap<u32, Stored>> =
            tokenizer_config.optional("added_tokens_decoder")?;
        // `added_tokens_decoder` replaced two older files. They count only without it, and then
        // outrank `tokenizer_config.json`.
        let older = |name: &str| match listed {
            Some(_) => Ok(Config::from_value(Value::Null)),
            None => Config::read_if_present(&folder.join(name)),
        };
        let roles =
            tokenizer_config.with_fields(older("special_tokens_map.json")?.fields().clone().into());
        let (named, specials) = special_tokens(&roles, defaults, tokenizer)?;
        let is_special = |text: &str| specials.iter().any(|token| token.content == text);

        let mut by_id = BTreeMap::new();
        let unlisted = older("added_tokens.json")?;
        for text in unlisted.keys().filter(|text| !is_added(tokenizer, text)) {
            by_id.insert(unlisted.get::<u32>(text)?, AddedToken::from(text, is_special(text)));
        }
        for (id, stored) in listed.unwrap_or_default() {
            let token = stored.token(false);
            by_id.insert(
                id,
                AddedToken { special: token.special || is_special(&token.content), ..token },
            );
        }
        let mut tokens: Vec<AddedToken> = by_id.into_values().collect();
        for token in specials {
            if !is_added(tokenizer, &token.content)
                && tokens.iter().all(|known| known.content != token.content)
            {
                tokens.push(token);
            }
        }
        Ok(Self { tokens, named })
    }
}

fn is_added(tokenizer: &Tokenizer, text: &str) -> bool {
    tokenizer.get_added_vocabulary().get_vocab().contains_key(text)
}

/// Returns the texts of the named special tokens, and the list of all special tokens.
fn special_tokens(
    roles: &Config,
    defaults: Value,
    tokenizer: &Tokenizer,
) -> Result<(Map<String, Value>, Vec<AddedToken>)> {
    /// Tokens that are new get their ids in this order.
    const USUAL: [&str; 7] = [
        "bos_token",
        "eos_token",
        "unk_token",
        "sep_token",
        "pad_token",
        "cls_token",
        "mask_token",
    ];
    let mut defaults = defaults.as_object().cloned().unwrap_or_default();
    defaults
        .retain(|_, text| text.as_str().is_some_and(|text| tokenizer.token_to_id(text).is_some()));
    let mut roles = roles.with_defaults(defaults.into());
    let mut unnamed: Vec<Stored> = roles.optional("additional_special_tokens")?.unwrap_or_default();
    match roles.raw("extra_special_tokens") {
        Some(more @ Value::Object(_)) => roles = roles.with_fields(more.clone()),
        Some(_) => unnamed.extend(roles.get::<Vec<Stored>>("extra_special_tokens")?),
        None => {}
    }
    let unusual = roles.keys().filter(|name| name.ends_with("_token") && !USUAL.contains(name));
    let mut named = Map::new();
    let mut tokens = Vec::new();
    for name in USUAL.into_iter().chain(unusual) {
        // A flag such as `add_bos_token` also ends in `_token`, and is skipped here because it does
        // not parse.
        if let Ok(Some(stored)) = roles.optional::<Stored>(name) {
            let token = stored.token(true);
            named.insert(name.into(), token.content.clone().into());
            tokens.push(token);
        }
    }
    tokens.extend(unnamed.into_iter().map(|stored| stored.token(true)));
    Ok((named, tokens))
}
