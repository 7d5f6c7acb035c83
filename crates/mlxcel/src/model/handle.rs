//! The handle to a loaded model.

use std::sync::Arc;

use mlxcel_core::{Error, Result, Sampling};
use mlxcel_text::tokenizer::Bounds;

use super::generation_config::GenerationConfig;
use super::truncation::{self, MAX_COUNTED_TOKENS};
use crate::engine::{Engine, Status, Submission};
use crate::request::Expectation;
use crate::{Answer, Canceller, GenerateOptions, Message, Prompt, Tokenizer};

const MAX_SAMPLES: usize = 128;

/// A loaded model. Clones share it and work from any thread, and their requests run as one batch.
///
/// The model keeps the states of recent requests, so the next turn of a conversation, or another
/// prompt with the same start, reads only what is new.
#[derive(Clone)]
pub struct Model {
    pub(super) engine: Arc<Engine>,
    tokenizer: Arc<Tokenizer>,
    generation_config: Arc<GenerationConfig>,
}

impl Model {
    pub(crate) fn new(engine: Engine, tokenizer: Tokenizer, config: GenerationConfig) -> Self {
        Self {
            engine: Arc::new(engine),
            tokenizer: Arc::new(tokenizer),
            generation_config: Arc::new(config),
        }
    }

    /// This model's tokenizer and settings, over other weights.
    pub(super) fn with_engine(&self, engine: Engine) -> Self {
        Self { engine: Arc::new(engine), ..self.clone() }
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The same, for a holder that must not keep the weights in memory.
    #[doc(hidden)]
    pub fn shared_tokenizer(&self) -> Arc<Tokenizer> {
        self.tokenizer.clone()
    }

    /// The most tokens that a prompt and its answer can have together.
    pub fn context_length(&self) -> usize {
        self.engine.context_length
    }

    /// `fallback`, with the temperature, filters and repetition penalty that the checkpoint's
    /// `generation_config.json` states. `do_sample: false` there is a temperature of 0.
    ///
    /// ```no_run
    /// # let model = mlxcel::Model::load("Qwen/Qwen3-0.6B")?;
    /// let mut options = mlxcel::GenerateOptions::default();
    /// options.sampling = model.recommended_sampling(options.sampling);
    /// # Ok::<(), mlxcel::Error>(())
    /// ```
    pub fn recommended_sampling(&self, fallback: Sampling) -> Sampling {
        self.generation_config.apply(fallback)
    }

    /// Starts an answer to `prompt`. This prepares the prompt, and does not wait for the model; what
    /// only the model can refuse arrives as the answer's first item.
    pub fn generate(&self, prompt: impl Into<Prompt>, options: &GenerateOptions) -> Result<Answer> {
        Ok(self.sample(prompt, 1, options)?.remove(0))
    }

    /// Starts `count` answers, up to 128, that share one reading of `prompt`. Answer `j` draws with
    /// the seed plus `j`.
    pub fn sample(
        &self,
        prompt: impl Into<Prompt>,
        count: usize,
        options: &GenerateOptions,
    ) -> Result<Vec<Answer>> {
        self.sample_unless(&prompt.into(), count, options, &|| false)
    }

    /// The same, giving up between two images if the request `is_abandoned`.
    #[doc(hidden)]
    pub fn sample_unless(
        &self,
        prompt: &Prompt,
        count: usize,
        options: &GenerateOptions,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<Vec<Answer>> {
        let (submission, answers) = self.prepare(prompt, count, options, is_abandoned)?;
        self.engine.submit(vec![submission])?;
        Ok(answers)
    }

    /// The answers begin once the engine has the submission.
    pub(super) fn prepare(
        &self,
        prompt: &Prompt,
        count: usize,
        options: &GenerateOptions,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<(Submission, Vec<Answer>)> {
        if !(1..=MAX_SAMPLES).contains(&count) {
            return Err(Error::input(format!("n is {count}, but must be from 1 to {MAX_SAMPLES}")));
        }
        let is_diffusion = self.generation_config.is_diffusion;
        let hidden = is_diffusion.then(|| options.hiding_barred_tools(prompt)).flatten();
        let (prompt, options) =
            hidden.as_ref().map_or((prompt, options), |(prompt, options)| (prompt, options));
        let mut resolved = options.resolve(&self.tokenizer, count)?;
        let prompt = &*prompt.for_adapter(options.adapter.as_ref());
        let bounds = Bounds { context: self.context_length(), is_abandoned };
        let encoded = truncation::encode(&self.tokenizer, prompt, options, bounds)?;
        let Expectation { reading, rules } =
            Expectation::new(prompt, &encoded, options, &self.tokenizer, &mut resolved)?;
        // SentencePiece drops the space that starts a text, which a continuation must keep.
        let lead_in = if encoded.is_chat {
            Vec::new()
        } else {
            self.tokenizer.plain_ids("a").unwrap_or_default()
        };
        let mut submission = Submission {
            resolved: resolved.into(),
            reading,
            rules,
            prompt: encoded.into(),
            // The grammar stands for these now.
            options: GenerateOptions {
                json_schema: None,
                regex: None,
                allowed_tools: None,
                input_grammars: Default::default(),
                ..options.clone()
            },
            tokenizer: self.tokenizer.clone(),
            lead_in,
            listeners: Vec::new(),
        };
        let answers = (0..count).map(|_| {
            let (sender, events) = flume::unbounded();
            let canceller = Canceller::new();
            submission.listeners.push((sender, canceller.clone()));
            Answer::new(events, submission.prompt.clone(), canceller, self.engine.clone())
        });
        let answers = answers.collect();
        Ok((submission, answers))
    }

    /// The tokens of `prompt`, which may well be beyond the context. A text gets a start token only
    /// if it `is_framed`. Gives up between two images if the request `is_abandoned`.
    #[doc(hidden)]
    pub fn tokenize(
        &self,
        prompt: &Prompt,
        is_framed: bool,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<Vec<u32>> {
        let context = match prompt {
            Prompt::Text(text) if !is_framed => {
                return self.tokenizer.vocabulary().plain_ids_within(text, MAX_COUNTED_TOKENS);
            }
            // Their tiles take memory.
            Prompt::Chat(chat) if chat.messages.iter().any(Message::has_images) => {
                self.context_length().saturating_mul(2)
            }
            _ => MAX_COUNTED_TOKENS,
        };
        Ok(self.tokenizer.encode_within(prompt, Bounds { context, is_abandoned })?.token_ids)
    }

    /// The most sequences that run at once.
    #[doc(hidden)]
    pub fn batch_size(&self) -> usize {
        self.engine.batch_size
    }

    /// `None` if the engine has stopped.
    #[doc(hidden)]
    pub fn status(&self) -> Option<Status> {
        self.engine.status().ok()
    }
}
