//! One window of a recording, from its frames to the output that is kept.

use std::rc::Rc;
use std::sync::Arc;

use mlxcel_core::generate::{Constraint, Options, Request, Token};
use mlxcel_core::{CrossKv, LogprobsMode, Result};
use mlxcel_models::speech::Whisper;
use mlxcel_text::speech::{Language, SpeechVocabulary, Task, TimestampRules, WindowOutput};

/// An output that loops is decoded again, at each of these that is above the temperature that was asked for.
const RETRY_TEMPERATURES: [f32; 5] = [0.2, 0.4, 0.6, 0.8, 1.0];

/// How each window of a recording is decoded.
#[derive(Clone)]
pub(crate) struct WindowSettings {
    pub vocabulary: Arc<SpeechVocabulary>,
    /// `None` has it detected.
    pub language: Option<Language>,
    pub task: Task,
    /// The tokens of the user's prompt.
    pub context: Arc<[u32]>,
    pub temperature: f32,
    pub times_words: bool,
}

/// A window that waits to be heard. It holds no MLX array, so any thread can make one.
pub(crate) struct Window {
    pub frames: Vec<f32>,
    /// How many of its steps lie within the recording.
    pub steps: usize,
    pub settings: WindowSettings,
}

/// A window that is encoded, and the attempts at decoding it.
pub(super) struct Decoding {
    pub cross_kv: Rc<CrossKv>,
    steps: usize,
    settings: WindowSettings,
    prompt: Vec<u32>,
    /// What every attempt starts as.
    blank: WindowOutput,
    /// The last is under way.
    attempts: Vec<WindowOutput>,
    logprobs: Vec<f32>,
}

impl Decoding {
    /// Encodes the window. One row of logits then tells its language, and whether anybody speaks.
    pub fn start(Window { frames, steps, settings }: Window, model: &Whisper) -> Result<Self> {
        let WindowSettings { vocabulary, language, task, context, temperature, .. } = &settings;
        let cross_kv = model.encode(frames)?;
        let logits = model.logits_after(vocabulary.start, &cross_kv)?;
        let language = language.as_ref().unwrap_or_else(|| vocabulary.detect_language(&logits));
        let no_speech = logits[vocabulary.no_speech as usize];
        let blank = WindowOutput {
            language: language.clone(),
            tokens: Vec::new(),
            has_ended: false,
            temperature: *temperature,
            avg_logprob: 0.0,
            no_speech_prob: logits
                .iter()
                .map(|logit| (logit - no_speech).exp())
                .sum::<f32>()
                .recip(),
            token_ends: None,
        };
        let prompt = vocabulary.prompt(context, language, *task);
        let (attempts, logprobs) = Default::default();
        Ok(Self { cross_kv, steps, settings, prompt, blank, attempts, logprobs })
    }

    /// Adds a token to the attempt that is under way.
    pub fn take(&mut self, token: &Token) {
        let attempt = self.attempts.last_mut().expect("tokens come only for an attempt");
        attempt.has_ended = token.id == self.settings.vocabulary.end;
        attempt.tokens.extend((!attempt.has_ended).then_some(token.id));
        self.logprobs.extend(token.logprob);
        attempt.avg_logprob = self.logprobs.iter().sum::<f32>() / self.logprobs.len() as f32;
    }

    /// The request of the next attempt, or `None` if no more is needed or left.
    pub fn next_attempt(&mut self) -> Result<Option<Request>> {
        let temperature = match self.attempts.last() {
            None => Some(self.blank.temperature),
            Some(last) if self.is_good(last)? => None,
            Some(last) => RETRY_TEMPERATURES.into_iter().find(|&next| next > last.temperature),
        };
        let Some(temperature) = temperature else { return Ok(None) };
        let mut options = Options::default();
        options.stop_tokens = vec![self.settings.vocabulary.end];
        options.logprobs = true;
        options.sampling.temperature = temperature;
        // A recording always gets the same transcript, unless the caller asks for chance.
        options.sampling.seed =
            (self.blank.temperature == 0.0).then_some(self.attempts.len() as u64);
        // A temperature would distort the scores by which attempts are compared.
        options.sampling.logprobs_mode =
            if temperature == 0.0 { LogprobsMode::Processed } else { LogprobsMode::Raw };
        let mut request = Request::new(&self.prompt, &options);
        request.constraint = Some(Box::new(Rules(TimestampRules::new(&self.settings.vocabulary))));
        self.attempts.push(WindowOutput { temperature, ..self.blank.clone() });
        self.logprobs.clear();
        Ok(Some(request))
    }

    /// Whether an attempt needs no other after it. A retry must also be sure of its words, since a
    /// temperature can end a loop with nonsense.
    fn is_good(&self, attempt: &WindowOutput) -> Result<bool> {
        let is_first = attempt.temperature == self.blank.temperature;
        let loops = attempt.loops(&self.settings.vocabulary)?;
        Ok(if is_first { attempt.is_silent() || !loops } else { !attempt.is_unsure() && !loops })
    }

    /// The attempt that is kept, with the times of its tokens if words are timed.
    pub fn finish(self, model: &Whisper) -> Result<WindowOutput> {
        let mut output = self.best()?.clone();
        if self.settings.times_words && !output.is_silent() {
            let tokens = [&self.prompt[..], &output.tokens];
            output.token_ends = Some(model.align(tokens, &self.cross_kv, self.steps)?);
        }
        Ok(output)
    }

    fn best(&self) -> Result<&WindowOutput> {
        let [first, .., last] = &self.attempts[..] else { return Ok(&self.attempts[0]) };
        if self.is_good(last)? {
            return Ok(last);
        }
        // Words that repeat at every sound temperature, and then end, were really said so often.
        if first.has_ended {
            return Ok(first);
        }
        let ended = self.attempts.iter().filter(|attempt| attempt.has_ended);
        Ok(ended.max_by(|a, b| a.avg_logprob.total_cmp(&b.avg_logprob)).unwrap_or(first))
    }
}

struct Rules(TimestampRules);

impl Constraint for Rules {
    fn allowed(&mut self) -> Result<Vec<bool>> {
        Ok(self.0.allowed())
    }

    fn accept(&mut self, token: u32) -> Result<bool> {
        Ok(self.0.accept(token))
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self(self.0.clone()))
    }

    fn pooled_from(&self) -> Option<u32> {
        Some(self.0.first_timestamp())
    }
}
