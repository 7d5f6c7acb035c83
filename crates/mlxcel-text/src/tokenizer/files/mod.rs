//! A tokenizer's files, each with the effect that transformers gives it.

mod added_tokens;
mod class;
mod older_files;
mod sentencepiece;

use std::path::Path;

use mlxcel_base::{Config, Error, Result, read_text};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use self::added_tokens::AddedTokens;
use self::older_files::assemble;
use self::sentencepiece::space_handling;

pub(super) use class::Class;

pub(super) struct Loaded {
    pub inner: Tokenizer,
    /// `bos_token` and its kin, as templates see them.
    pub named_tokens: Map<String, Value>,
    /// Whether decoding takes the space before punctuation away.
    pub tidies_spaces: bool,
}

/// `settings` is `tokenizer_config.json`, and `config` the model's.
pub(super) fn load(folder: &Path, settings: &Config, config: &Config) -> Result<Loaded> {
    let class = Class::of(settings, config)?;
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
    let text =
        if is_whole { read_text(&path)? } else { assemble(folder, class, settings)?.to_string() };
    let mut inner: Tokenizer = text.parse().map_err(damaged)?;
    // Some files keep the settings that they were trained with.
    inner.with_padding(None).with_truncation(None).map_err(damaged)?;
    apply_class(&mut inner, class, settings)?;

    let added = AddedTokens::read(folder, settings, class.default_tokens(), &inner)?;
    inner.add_tokens(added.tokens).map_err(damaged)?;
    inner.set_encode_special_tokens(settings.flag("split_special_tokens")?);
    // Beside a `tokenizer.json`, transformers ignores `add_bos_token` and `add_eos_token`.
    let ends = match class {
        Class::Bert => Some([Some("cls_token"), Some("sep_token")]),
        _ if is_whole => None,
        _ => Some([
            settings.flag("add_bos_token")?.then_some("bos_token"),
            settings.flag("add_eos_token")?.then_some("eos_token"),
        ]),
    };
    if let Some(ends) = ends {
        surround(&mut inner, ends.map(|name| added.named.get(name?)?.as_str()))?;
    }
    let is_bpe = matches!(inner.get_model(), tokenizers::ModelWrapper::BPE(_));
    let tidies_spaces = !is_bpe && settings.flag("clean_up_tokenization_spaces")?;
    Ok(Loaded { inner, named_tokens: added.named, tidies_spaces })
}

fn apply_class(inner: &mut Tokenizer, class: Class, settings: &Config) -> Result<()> {
    let prefix_space: Option<bool> = settings.optional("add_prefix_space")?;
    let is_byte_level = json!(inner.get_decoder()).to_string().contains("ByteLevel");
    match class {
        // DeepSeek and others name this class for tokenizers of another kind.
        Class::Llama if !is_byte_level => {
            let (spaces, decoder) =
                space_handling(prefix_space.unwrap_or(true), settings.flag("legacy")?);
            inner.with_normalizer(None::<NormalizerWrapper>).map_err(Error::model)?;
            inner.with_pre_tokenizer(Some(component::<PreTokenizerWrapper>(spaces)?));
            inner.with_decoder(Some(component::<DecoderWrapper>(decoder)?));
        }
        Class::Bert => {
            let normalizer = json!({
                "type": "BertNormalizer", "clean_text": true,
                "handle_chinese_chars": settings.optional("tokenize_chinese_chars")?.unwrap_or(true),
                "strip_accents": settings.optional::<bool>("strip_accents")?,
                "lowercase": settings.optional("do_lower_case")?.unwrap_or(true),
            });
            let normalizer: NormalizerWrapper = component(normalizer)?;
            inner.with_normalizer(Some(normalizer)).map_err(Error::model)?;
        }
        Class::Gpt2 | Class::Qwen2 if prefix_space == Some(true) => {
            let own = json!(inner.get_pre_tokenizer()).to_string();
            let spaced = own.replace(r#""add_prefix_space":false"#, r#""add_prefix_space":true"#);
            let spaced: Option<PreTokenizerWrapper> = component(spaced)?;
            inner.with_pre_tokenizer(spaced);
        }
        _ => {}
    }
    Ok(())
}

/// Has every text start and end with these tokens.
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

/// From text, since some components borrow from their JSON as they are read.
fn component<T: DeserializeOwned>(description: impl ToString) -> Result<T> {
    serde_json::from_str(&description.to_string()).map_err(Error::model)
}
