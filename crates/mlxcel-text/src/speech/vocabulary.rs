//! Whisper's tokens: text, then the tokens that steer it, then timestamps.

use std::path::Path;

use mlxcel_base::{Config, Error, Result};

use super::languages::language_code;
use crate::tokenizer::Vocabulary;

/// No token has more bytes, so a prompt's last tokens lie within this many bytes for each.
const LONGEST_TOKEN: usize = 64;
/// The latest that a window's first segment may start, in steps, if the checkpoint does not say.
const LATEST_START: u32 = 50;

/// What to write down.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Task {
    /// The words in their own language.
    Transcribe,
    /// The words in English.
    Translate,
}

/// One of a model's languages.
#[derive(Clone, Debug, PartialEq)]
pub struct Language {
    /// Such as `en`.
    pub code: String,
    /// `None` for a model that knows only English, and is not told so.
    token: Option<u32>,
}

/// The tokenizer of a Whisper model, with the roles of its tokens.
pub struct SpeechVocabulary {
    text: Vocabulary,
    /// The number of logits.
    pub(super) size: usize,
    /// Ends an output. Every lower id is text.
    pub end: u32,
    /// Starts an output.
    pub start: u32,
    /// Would follow [`Self::start`] if the window held no speech.
    pub no_speech: u32,
    /// The timestamp of a window's start. Every higher id is a step later than the one before.
    pub first_timestamp: u32,
    previous_text: u32,
    transcribe: u32,
    translate: u32,
    languages: Vec<Language>,
    /// The language that the checkpoint always transcribes, if it was tuned for one.
    default_language: Option<String>,
    /// The tokens that are never written, and those that do not start an output.
    pub(super) suppressed: [Vec<u32>; 2],
    pub(super) latest_start: u32,
}

impl SpeechVocabulary {
    /// Reads the tokenizer and `generation_config.json` in `folder`, for a model with `size` logits.
    pub fn read(folder: &Path, config: &Config, size: usize) -> Result<Self> {
        let tokenizer_config = Config::read_if_present(&folder.join("tokenizer_config.json"))?;
        let (text, _) = Vocabulary::read(folder, &tokenizer_config, config)?;
        let generation = Config::read_if_present(&folder.join("generation_config.json"))?;
        let lacks = |name: &str| {
            let folder = folder.display();
            Error::model(format!("the tokenizer in {folder} lacks Whisper's token {name}"))
        };
        let find = |name: &str| text.token_id(name).filter(|&id| id as usize + 1 < size);
        let id = |name: &str| find(name).ok_or_else(|| lacks(name));
        let (start, translate) = (id("<|startoftranscript|>")?, id("<|translate|>")?);
        let language = |token: u32| {
            let code = text.token_name(token)?.strip_prefix("<|")?.strip_suffix("|>")?.into();
            Some(Language { code, token: Some(token) })
        };
        let mut languages = Vec::from_iter((start + 1..translate).filter_map(language));
        // The English models have GPT-2's tokens, which are one fewer.
        let is_multilingual = generation.optional("is_multilingual")?.unwrap_or(size != 51_864);
        if !is_multilingual || languages.is_empty() {
            languages = vec![Language { code: "en".into(), token: None }];
        }
        let suppressed = |key: &str| -> Result<Vec<u32>> {
            let source = if generation.raw(key).is_some() { &generation } else { config };
            let ids: Vec<i64> = source.optional(key)?.unwrap_or_default();
            Ok(ids
                .into_iter()
                .filter(|id| (0..size as i64).contains(id))
                .map(|id| id as u32)
                .collect())
        };
        let default_language: Option<String> = generation.optional("language")?;
        let (end, untimed) = (id("<|endoftext|>")?, id("<|notimestamps|>")?);
        if untimed < end {
            return Err(lacks("<|notimestamps|> after <|endoftext|>"));
        }
        Ok(Self {
            size,
            end,
            start,
            no_speech: find("<|nocaptions|>").map_or_else(|| id("<|nospeech|>"), Ok)?,
            first_timestamp: untimed + 1,
            previous_text: id("<|startofprev|>")?,
            transcribe: id("<|transcribe|>")?,
            translate,
            languages,
            default_language: default_language.map(|name| name.replace(['<', '|', '>'], "")),
            suppressed: [suppressed("suppress_tokens")?, suppressed("begin_suppress_tokens")?],
            latest_start: generation
                .optional("max_initial_timestamp_index")?
                .unwrap_or(LATEST_START),
            text,
        })
    }

    /// The model's languages.
    pub fn languages(&self) -> &[Language] {
        &self.languages
    }

    /// The language that is `typed`, or else the only one that the model transcribes. `None` if it must be
    /// detected. Refuses a language or a `task` that the model lacks.
    pub fn choose_language(&self, typed: Option<&str>, task: Task) -> Result<Option<Language>> {
        let only_english = self.languages.first().filter(|language| language.token.is_none());
        if task == Task::Translate && only_english.is_some() {
            return Err(Error::input("this model knows only English, so it cannot translate"));
        }
        let Some(typed) = typed.or(self.default_language.as_deref()) else {
            return Ok(only_english.cloned());
        };
        let code = language_code(typed);
        let found = self.languages.iter().find(|language| language.code == code);
        found.cloned().map(Some).ok_or_else(|| {
            let mut codes = Vec::from_iter(self.languages.iter().map(|one| one.code.as_str()));
            codes.sort_unstable();
            let codes = codes.join(", ");
            Error::input(format!("this model has no language `{typed:.40}`; it has {codes}"))
        })
    }

    /// The likeliest language, by the `logits` that follow [`Self::start`].
    pub fn detect_language(&self, logits: &[f32]) -> &Language {
        let logit =
            |language: &Language| language.token.map_or(0.0, |token| logits[token as usize]);
        let likelier = |best, next| if logit(next) > logit(best) { next } else { best };
        self.languages.iter().fold(&self.languages[0], likelier)
    }

    /// The tokens that present `text` as what was said before a window. They are `most` at most, and
    /// hold the text's end.
    pub fn context(&self, text: &str, most: usize) -> Result<Vec<u32>> {
        let text = text.trim();
        if text.is_empty() {
            return Ok(Vec::new());
        }
        let end =
            &text[text.floor_char_boundary(text.len().saturating_sub(most * LONGEST_TOKEN))..];
        let mut ids = self.text.literal_ids(&format!(" {end}"))?;
        ids.retain(|&id| id < self.end);
        ids.drain(..(ids.len() + 1).saturating_sub(most).min(ids.len()));
        ids.insert(0, self.previous_text);
        Ok(ids)
    }

    /// The prompt of a window: its [`context`](Self::context), and then what is to be done.
    pub fn prompt(&self, context: &[u32], language: &Language, task: Task) -> Vec<u32> {
        let task = if task == Task::Translate { self.translate } else { self.transcribe };
        let steering = language.token.into_iter().flat_map(|language| [language, task]);
        context.iter().copied().chain([self.start]).chain(steering).collect()
    }

    /// The text among `tokens`.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.text.decode(&Vec::from_iter(tokens.iter().copied().filter(|&id| id < self.end)))
    }

    /// The steps from a window's start that `token` stands for, if it is a timestamp.
    pub(super) fn step_of(&self, token: u32) -> Option<u32> {
        token.checked_sub(self.first_timestamp)
    }
}
