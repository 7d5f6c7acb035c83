//! A loaded speech model.

use std::sync::Arc;

use mlxcel_audio::Recording;
use mlxcel_core::{Error, Result};
use mlxcel_models::speech::WhisperConfig;
use mlxcel_text::speech::{SpeechVocabulary, Task, Transcript};

use super::transcription::Transcription;
use crate::engine::{Engine, SpeechWorker, WindowSettings};
use crate::load::{Fetched, SpeechSpec};

/// How to transcribe a recording.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TranscribeOptions {
    /// The language that is spoken, as a code such as `de` or a name such as `German`. By default it is
    /// detected from the first speech.
    pub language: Option<String>,
    /// Whether to write in English, whatever is spoken.
    pub translate: bool,
    /// Text that the model takes for what was said before each window. It can show a style, or the spelling
    /// of names. Only its last 223 tokens are used.
    pub prompt: Option<String>,
    /// Whether to time each word too.
    pub word_timestamps: bool,
    /// From 0 to 1. The default, 0, takes the likeliest tokens.
    pub temperature: f32,
}

/// A loaded speech model. Clones share it, and the recordings of all threads run as one batch.
#[derive(Clone)]
pub struct Transcriber {
    pub(crate) engine: Arc<Engine<SpeechWorker>>,
    vocabulary: Arc<SpeechVocabulary>,
    config: Arc<WhisperConfig>,
}

impl Transcriber {
    pub(crate) fn load(fetched: &Fetched<SpeechSpec>) -> Result<Self> {
        let (engine, vocabulary) = Engine::start(
            fetched,
            |fetched, account, _| SpeechWorker::load(fetched, account),
            || fetched.spec.load_vocabulary(),
        )?;
        let config = fetched.spec.config.clone().into();
        Ok(Self { engine: engine.into(), vocabulary: vocabulary?.into(), config })
    }

    /// The codes of the languages that the model knows.
    pub fn languages(&self) -> impl Iterator<Item = &str> {
        self.vocabulary.languages().iter().map(|language| language.code.as_str())
    }

    /// Transcribes all of `recording`. This blocks.
    pub fn transcribe(
        &self,
        recording: &Recording,
        options: &TranscribeOptions,
    ) -> Result<Transcript> {
        self.start(recording, options)?.finish()
    }

    /// Decodes and checks `recording`, and returns its transcription, which proceeds a window at a time.
    /// This blocks.
    pub fn start(
        &self,
        recording: &Recording,
        options: &TranscribeOptions,
    ) -> Result<Transcription> {
        start_transcription(self, recording, options, || false)
    }

    /// Refuses options that this model cannot follow, as [`Self::start`] would.
    pub fn check(&self, options: &TranscribeOptions) -> Result<()> {
        self.settings(options).map(drop)
    }

    fn settings(&self, options: &TranscribeOptions) -> Result<WindowSettings> {
        let &TranscribeOptions { translate, word_timestamps, temperature, .. } = options;
        if !(0.0..=1.0).contains(&temperature) {
            return Err(Error::input(format!(
                "temperature is {temperature}, but must be from 0 to 1"
            )));
        }
        let task = if translate { Task::Translate } else { Task::Transcribe };
        let prompt = options.prompt.as_deref().unwrap_or_default();
        Ok(WindowSettings {
            vocabulary: self.vocabulary.clone(),
            language: self.vocabulary.choose_language(options.language.as_deref(), task)?,
            task,
            context: self.vocabulary.context(prompt, self.config.context_length / 2)?.into(),
            temperature,
            times_words: word_timestamps,
        })
    }
}

/// Like [`Transcriber::start`], but the work ends with an error soon after it `is_abandoned`.
pub fn start_transcription(
    transcriber: &Transcriber,
    recording: &Recording,
    options: &TranscribeOptions,
    is_abandoned: impl Fn() -> bool + Send + 'static,
) -> Result<Transcription> {
    let Transcriber { engine, config, .. } = transcriber;
    Transcription::new(
        engine.clone(),
        config,
        transcriber.settings(options)?,
        recording,
        is_abandoned,
    )
}
