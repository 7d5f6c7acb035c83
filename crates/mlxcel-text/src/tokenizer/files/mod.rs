//! A tokenizer's files, each with the effect that transformers gives it.

mod added_tokens;
mod class;
mod older_files;
mod sentencepiece;
mod tiktoken;

use std::path::Path;

use mlxcel_base::{Config, Error, Result, read_text};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use self::added_tokens::AddedTokens;
use self::older_files::assemble;
use self::sentencepiece::space_handling;

pub(super) use class::TokenizerClass;

pub(super) struct LoadedTokenizer {
    pub inner: Tokenizer,
    /// `bos_token`, `eos_token` and the other named tokens, as templates see them.
    pub named_tokens: Map<String, Value>,
    /// Whether decoding removes the space before punctuation (`clean_up_tokenization_spaces`).
    pub tidies_spaces: bool,
}

/// Loads the tokenizer in `folder`. `config` is the model's `config.json`.
pub(super) fn load(
    folder: &Path,
    tokenizer_config: &Config,
    config: &Config,
) -> Result<LoadedTokenizer> {
    let class = TokenizerClass::of(tokenizer_config, config)?;
    let path = folder.join("tokenizer.json");
    let is_whole = path.exists();
    let damaged = |error: tokenizers::Error| {
        let name = if is_whole {
            path.display().to_string()
        } else {
            format!("the vocabulary in {}", folder.display())
        };
        Error::model(format!("{name} is damaged: {error}"))
    };
    let text = if is_whole {
        read_text(&path)?
    } else {
        assemble(folder, class, tokenizer_config)?.to_string()
    };
    let mut inner: Tokenizer = text.parse().map_err(damaged)?;
    // Some files keep the padding and truncation that they were trained with.
    inner.with_padding(None).with_truncation(None).map_err(damaged)?;
    apply_class(&mut inner, class, tokenizer_config)?;

    let added = AddedTokens::read(folder, tokenizer_config, class.default_tokens(), &inner)?;
    inner.add_tokens(added.tokens).map_err(damaged)?;
    inner.set_encode_special_tokens(tokenizer_config.flag("split_special_tokens")?);
    // Beside a `tokenizer.json`, transformers ignores `add_bos_token` and `add_eos_token`.
    let ends = match class {
        TokenizerClass::Bert => Some([Some("cls_token"), Some("sep_token")]),
        _ if is_whole => None,
        _ => Some([
            tokenizer_config.flag("add_bos_token")?.then_some("bos_token"),
            tokenizer_config.flag("add_eos_token")?.then_some("eos_token"),
        ]),
    };
    if let Some(ends) = ends {
        surround(&mut inner, ends.map(|name| added.named.get(name?)?.as_str()))?;
    }
    let is_bpe = matches!(inner.get_model(), tokenizers::ModelWrapper::BPE(_));
    let tidies_spaces = !is_bpe && tokenizer_config.flag("clean_up_tokenization_spaces")?;
    Ok(LoadedTokenizer { inner, named_tokens: added.named, tidies_spaces })
}

fn apply_class(
    inner: &mut Tokenizer,
    class: TokenizerClass,
    tokenizer_config: &Config,
) -> Result<()> {
    let prefix_space: Option<bool> = tokenizer_config.optional("add_prefix_space")?;
    let is_byte_level = json!(inner.get_decoder()).to_string().contains("ByteLevel");
    match class {
        // DeepSeek and others name this class for tokenizers of another kind.
        TokenizerClass::Llama if !is_byte_level => {
            let (spaces, decoder) =
                space_handling(prefix_space.unwrap_or(true), tokenizer_config.flag("legacy")?);
            inner.with_normalizer(None::<NormalizerWrapper>).map_err(Error::model)?;
            inner.with_pre_tokenizer(Some(component::<PreTokenizerWrapper>(spaces)?));
            inner.with_decoder(Some(component::<DecoderWrapper>(decoder)?));
        }
        TokenizerClass::Bert => {
            let normalizer = json!({
                "type": "BertNormalizer", "clean_text": true,
                "handle_chinese_chars": tokenizer_config.optional("tokenize_chinese_chars")?.unwrap_or(true),
                "strip_accents": tokenizer_config.optional::<bool>("strip_accents")?,
                "lowercase": tokenizer_config.optional("do_lower_case")?.unwrap_or(true),
            });
            let normalizer: NormalizerWrapper = component(normalizer)?;
            inner.with_normalizer(Some(normalizer)).map_err(Error::model)?;
        }
        TokenizerClass::Gpt2 | TokenizerClass::Qwen2 if prefix_space == Some(true) => {
            let unspaced = json!(inner.get_pre_tokenizer()).to_string();
            let spaced =
                unspaced.replace(r#""add_prefix_space":false"#, r#""add_prefix_space":true"#);
            let spaced: Option<PreTokenizerWrapper> = component(spaced)?;
            inner.with_pre_tokenizer(spaced);
        }
        _ => {}
    }
    Ok(())
}

/// Makes the tokenizer put the tokens `first` and `last` around every text.
fn surround(inner: &mut Tokenizer, [first, last]: [Option<&str>; 2]) -> Result<()> {
    let known = |token: &str| Some((token.to_owned(), inner.token_to_id(token)?));
    let [first, last] = [first, last].map(|token| known(token?));
    let name = |token: &Option<(String, u32)>| token.as_ref().map(|(name, _)| name.clone());
    let pieces: Vec<String> =
        [name(&first), Some("$A".into()), name(&last)].into_iter().flatten().collect();
    let processor = tokenizers::processors::template::TemplateProcessing::builder()
        .try_single(pieces)
        .map_err(Error::model)?
        .special_tokens(Vec::from_iter(first.into_iter().chain(last)))
        .build()
        .map_err(Error::model)?;
    inner.with_post_processor(Some(processor));
    Ok(())
}

/// Parses one component of a tokenizer. This goes through a string, since some components borrow
/// from their JSON as they are deserialised.
fn component<T: DeserializeOwned>(description: impl ToString) -> Result<T> {
    serde_json::from_str(&description.to_string()).map_err(Error::model)
}
