//! The handle to a loaded language model.

use std::path::Path;
use std::sync::Arc;

use mlxcel_core::generate::{DraftHints, DraftSource, PromptImage, Request};
use mlxcel_core::{Digest, Error, Removal, Result, Sampling};
use mlxcel_text::tokenizer::Bounds;

use super::answer::Answer;
use super::batch::{BatchRequest, run_batch};
use super::prepared::PreparedRequest;
use crate::engine::{Engine, LanguageWorker};
use crate::hosts::Ring;
use crate::load::{
    self, Fetched, LanguageSpec, LoadOptions, ModelSpec, Sources, no_adapters_over_hosts, split,
};
use crate::memory::{Ledger, trim_heap};
use crate::request::{GenerationConfig, ReplyPlan, Session, truncation};
use crate::threads::{catch_panic, stopped};
use crate::{Adapter, Completion, GenerateOptions, Prompt, Tokenizer};

const MAX_SAMPLES: usize = 128;

/// A loaded model. Clones share it and work from any thread, and their requests run as one batch.
///
/// The model keeps the states of recent requests in a prefix cache, so the next turn of a
/// conversation, or another prompt with the same start, prefills only what is new.
#[derive(Clone)]
pub struct Model {
    pub(crate) engine: Arc<Engine<LanguageWorker>>,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) generation_config: Arc<GenerationConfig>,
    context_length: usize,
    pub(crate) vocab_size: usize,
    /// The most sequences that run at once.
    batch_size: usize,
    has_other_hosts: bool,
    may_speculate: bool,
}

impl Model {
    /// Loads a folder or a Hub id with the default settings. [`Loader`](crate::Loader) offers others.
    pub fn load(source: impl AsRef<Path>) -> Result<Self> {
        let options = LoadOptions { source: source.as_ref().into(), ..LoadOptions::default() };
        Self::load_within(&options, &Ledger::of_process())
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The most tokens that a prompt and its answer can have together.
    pub fn context_length(&self) -> usize {
        self.context_length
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
        self.generation_config.sampling().apply_to(fallback)
    }

    /// Starts an answer to `prompt`. This prepares the prompt, and does not wait for the model; what
    /// only the model can refuse arrives as the answer's first item.
    pub fn generate(&self, prompt: impl Into<Prompt>, options: &GenerateOptions) -> Result<Answer> {
        Ok(self.sample(prompt, 1, options)?.remove(0))
    }

    /// Starts `count` answers, up to 128, that share one prefill of `prompt`. Answer `j` draws with
    /// the seed plus `j`.
    pub fn sample(
        &self,
        prompt: impl Into<Prompt>,
        count: usize,
        options: &GenerateOptions,
    ) -> Result<Vec<Answer>> {
        self.prepare(&prompt.into(), count, options, &|| false)?.submit()
    }

    /// Runs `requests` together, and yields the samples of each, in order. One that fails leaves
    /// the rest alone. Only a bounded number are taken ahead, so there can be any number.
    pub fn generate_batch(
        &self,
        requests: impl IntoIterator<Item = BatchRequest>,
    ) -> impl Iterator<Item = Result<Vec<Completion>>> {
        self.try_generate_batch(requests.into_iter().map(Ok))
    }

    /// Like [`Self::generate_batch`], for requests that can fail to be made, such as the lines of a
    /// file. Such an error takes the place of the request's samples.
    pub fn try_generate_batch<E: From<Error>>(
        &self,
        requests: impl IntoIterator<Item = Result<BatchRequest, E>>,
    ) -> impl Iterator<Item = Result<Vec<Completion>, E>> {
        let prepare = |request: Result<BatchRequest, E>| {
            let BatchRequest { prompt, options, samples } = request?;
            Ok(self.prepare(&prompt, samples, &options, &|| false)?)
        };
        run_batch(self.batch_size, requests.into_iter().map(prepare))
    }

    /// Loads the LoRA or DoRA adapter that PEFT or mlx-lm saved in `folder`, for requests to name in
    /// [`GenerateOptions::adapter`]. One that does not fit this model is refused. If the folder holds
    /// a chat template, the adapter's requests are rendered with it.
    ///
    /// This blocks, while running answers go on. Once it returns, the folder is no longer needed.
    pub fn load_adapter(&self, folder: impl AsRef<Path>) -> Result<Adapter> {
        let templates = self.tokenizer.templates_for_adapter(folder.as_ref())?;
        if self.has_other_hosts {
            return Err(no_adapters_over_hosts());
        }
        let mut adapter = install_adapter(&self.engine, folder.as_ref(), false)?;
        adapter.templates = Some(templates);
        Ok(adapter)
    }

    /// Forgets every cached prefix, and removes this model's files from the prefix cache on disk.
    /// Running answers go on, and no later request starts from their states.
    pub fn reset_prefix_cache(&self) -> Result<()> {
        self.forget_prefixes(None)
    }

    pub(crate) fn load_within(options: &LoadOptions, ledger: &Arc<Ledger>) -> Result<Self> {
        Self::start(load::fetch(Sources::new(options), options, ledger)?)
    }

    pub(crate) fn start(fetched: Fetched<LanguageSpec>) -> Result<Self> {
        match fetched.options.hosts {
            Some(_) => split::load_as_first_host(fetched, |part, ring| Self::new(part, Some(ring))),
            None => Self::new(&fetched, None),
        }
    }

    fn new(fetched: &Fetched<LanguageSpec>, ring: Option<Arc<Ring>>) -> Result<Self> {
        let Fetched { spec, options, .. } = fetched;
        let has_other_hosts = ring.is_some();
        let load = |fetched, account, wake| LanguageWorker::load(fetched, ring, account, wake);
        let (engine, (tokenizer, generation_config)) = Engine::start(fetched, load, || {
            let folder = &spec.target.checkpoint.folder;
            (spec.load_tokenizer(options), GenerationConfig::read(folder, &spec.target.layout))
        })?;
        if let Some(folder) = &options.adapter {
            install_adapter(&engine, folder, true)?;
        }
        // Parsing a large tokenizer leaves much of the heap unused.
        trim_heap();
        Ok(Self {
            engine: engine.into(),
            tokenizer: tokenizer?.into(),
            generation_config: generation_config?.into(),
            context_length: spec.context_length(),
            vocab_size: spec.target.layout.vocab_size(),
            batch_size: options.batch_size(),
            has_other_hosts,
            may_speculate: !options.no_speculation,
        })
    }

    /// A model with the weights of `fetched`, and with this model's tokenizer, context length and
    /// sampling settings. This model stays as it is.
    pub(crate) fn with_weights(&self, mut fetched: Fetched<LanguageSpec>) -> Result<Self> {
        fetched.spec.target.settings.context_length = Some(self.context_length);
        let load = |fetched, account, wake| LanguageWorker::load(fetched, None, account, wake);
        let (engine, ()) = Engine::start(&fetched, load, || ())?;
        Ok(Self { engine: engine.into(), ..self.clone() })
    }

    /// The logits after each of `tokens`, a few rows at a time. The model does nothing else until the
    /// iterator has ended or is dropped.
    pub(crate) fn logits(
        &self,
        tokens: Vec<u32>,
        prefill_step_size: Option<usize>,
    ) -> Result<impl Iterator<Item = Result<Vec<f32>>> + use<>> {
        if self.has_other_hosts {
            return Err(Error::input("a model that is split over hosts cannot be compared"));
        }
        let (sender, rows) = flume::bounded(0);
        self.engine.send(move |worker| {
            let send = |rows| sender.send(Ok(rows)).map_err(|_| stopped());
            let run = || worker?.stream_logits(&tokens, prefill_step_size, send);
            // Ending without an error would look like the end of the rows.
            if let Err(error) = catch_panic(run).flatten() {
                _ = sender.send(Err(error));
            }
        })?;
        Ok(rows.into_iter())
    }

    /// Forgets the cached prefixes of one adapter, or all prefixes for `None`.
    pub(crate) fn forget_prefixes(&self, adapter: Option<Digest>) -> Result<()> {
        let removal = self.engine.ask(move |worker| worker.forget_prefixes(adapter))?;
        removal.map_or(Ok(()), Removal::wait)
    }

    /// Does all the work on a request that needs no weights. Gives up on decoding media if the
    /// request `is_abandoned`.
    pub(crate) fn prepare(
        &self,
        prompt: &Prompt,
        count: usize,
        options: &GenerateOptions,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<PreparedRequest> {
        if !(1..=MAX_SAMPLES).contains(&count) {
            return Err(Error::input(format!("n is {count}, but must be from 1 to {MAX_SAMPLES}")));
        }
        let is_diffusion = self.generation_config.is_diffusion;
        let hidden = is_diffusion.then(|| options.hiding_barred_tools(prompt)).flatten();
        let (prompt, options) =
            hidden.as_ref().map_or((prompt, options), |(prompt, options)| (prompt, options));
        let tokenizer = &self.tokenizer;
        let resolved = options.resolve(tokenizer, count, self.may_speculate)?;
        let prompt = &*prompt.for_adapter(options.adapter.as_ref());
        let bounds = Bounds { context: self.context_length, is_abandoned };
        let encoded = Arc::new(truncation::encode(tokenizer, prompt, options, bounds)?);
        let images = (encoded.spans().into_iter())
            .map(|(start, span)| PromptImage { start, input: Arc::new(span) });
        let mut request = Request {
            tokens: encoded.token_ids.clone(),
            generation_prompt_len: encoded.generation_prompt_len,
            snapshot_points: encoded.snapshot_points.clone(),
            images: images.collect(),
            // The engine sets this, since it knows its default adapter and which ones are installed.
            adapter: None,
            cache_salt: options.cache_salt.clone(),
            options: resolved,
            constraint: None,
            hints: DraftHints::default(),
        };
        let plan =
            ReplyPlan::new(prompt, &encoded, options, tokenizer, self.vocab_size, &mut request)?;
        if request.options.drafts != DraftSource::Off {
            request.hints = plan.draft_hints(options, tokenizer, self.context_length)?;
        }

        let sample = |_| {
            let (session, events, canceller) = Session::new(&encoded, options, &plan, tokenizer);
            (session, Answer::new(events, encoded.clone(), canceller, self.engine.clone()))
        };
        let (sessions, answers) = (0..count).map(sample).unzip();
        let sample_bytes = size_of_val(&request.tokens[..]) + options.bytes_per_sample();
        let bytes = encoded.bytes() + plan.bytes + request.hints.bytes() + count * sample_bytes;
        Ok(PreparedRequest {
            engine: self.engine.clone(),
            request,
            adapter: options.adapter.clone(),
            sessions,
            answers,
            bytes,
        })
    }
}

/// Reads and checks the adapter's files on this thread. Only its arrays are made on the engine's.
fn install_adapter(
    engine: &Engine<LanguageWorker>,
    folder: &Path,
    is_default: bool,
) -> Result<Adapter> {
    let fitted = engine.ask(|worker| worker.origins())?.fit(folder)?;
    let installed = engine.ask(move |worker| worker.install(fitted, is_default))?;
    installed.recv().map_err(|_| stopped())?
}
