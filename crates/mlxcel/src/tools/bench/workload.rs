//! The model under test, and the requests that a benchmark sends it.

use mlxcel_core::generate::{DraftSource, Limits, Options, Request, SchedulerConfig};
use mlxcel_core::{Digest, KernelChoice, LanguageModel};

pub(super) struct Workload<'a> {
    pub model: &'a dyn LanguageModel,
    pub adapter: Option<Digest>,
    pub drafts: DraftSource,
    pub kernels: KernelChoice,
    pub context_length: Option<usize>,
    pub prefill_step_size: Option<usize>,
}

impl Workload<'_> {
    /// A scheduler's settings for `batch_size` sequences, with no memory budget and no prefix cache.
    pub fn config(&self, batch_size: usize) -> SchedulerConfig {
        SchedulerConfig {
            limits: Limits { batch_size, ..Limits::default() },
            kernels: self.kernels,
            context_length: self.context_length,
            ..SchedulerConfig::default()
        }
    }

    /// A greedy request with no stop token.
    pub fn request(&self, prompt: &[u32], max_tokens: Option<usize>) -> Request {
        let mut options = Options::default();
        options.max_tokens = max_tokens;
        options.drafts = self.drafts;
        options.prefill_step_size = self.prefill_step_size;
        // There is no tokenizer to name a diffusion model's mask, and any token costs the same.
        options.mask_token = Some(0);
        Request { adapter: self.adapter, ..Request::new(prompt, &options) }
    }
}
