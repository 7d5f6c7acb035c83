//! What to generate, and what to report.

use crate::backend::Device;
use crate::sampling::EndThinkBoost;
use crate::{Error, Layout, Result, Sampling};

/// The most alternatives that a token can be reported with.
const MAX_TOP_LOGPROBS: usize = 20;

/// What to generate, and what to report.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The most tokens to generate. `None` goes on until a stop token or a full context; with a
    /// diffusion model it is 256.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Tokens that end the output. The stop token itself is yielded too.
    pub stop_tokens: Vec<u32>,
    /// Whether to report each generated token's log-probability.
    pub logprobs: bool,
    /// Whether to score the prompt, which sends all of its rows through the head.
    pub prompt_logprobs: bool,
    /// How many of the likeliest tokens to report beside each log-probability.
    pub top_logprobs: usize,
    /// Replaces `top_logprobs` for the prompt, and has each of its tokens ranked.
    pub prompt_top_logprobs: Option<usize>,
    /// The most prompt tokens in one forward pass: by default 2048 on Metal and 256 on a CPU.
    pub prefill_step_size: Option<usize>,
    /// Where the draft tokens of speculative decoding come from.
    pub drafts: DraftSource,
    /// Drafts up to this many tokens in each pass, as far as they are likely, whatever they cost.
    /// By default a draft is as long as repays its rows on this machine.
    pub num_draft_tokens: Option<usize>,
    /// With MLX's operations, drafts only from the request itself and by a rule with no clock in it,
    /// so that every run makes the same passes. A seed does this too.
    pub repeatable_drafts: bool,
    /// Urges a reasoning model to stop thinking as its budget runs out.
    pub end_think: Option<EndThinkBoost>,
    /// Settings for a diffusion model. Any other model refuses them.
    pub diffusion: DiffusionOptions,
    /// The mask token of a diffusion model whose config names none.
    pub mask_token: Option<u32>,
}

/// Where a request's draft tokens come from.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum DraftSource {
    /// Nowhere: the request decodes one token a pass.
    #[default]
    Off,
    /// Known text and the network, whichever promises more in each pass.
    Auto,
    /// Known text: what a grammar forces, the request's hints, its prompt, its output so
    /// far, and earlier outputs.
    Text,
    /// The scheduler's draft model, or else the model's own prediction layers.
    Network,
}

/// How a masked-diffusion model fills its blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DiffusionOptions {
    /// Positions in a block; 32 by default.
    pub block_length: Option<usize>,
    /// Forward passes for a block; by default one for each position.
    pub steps_per_block: Option<usize>,
    /// The weight of classifier-free guidance, which doubles the work. 0 is off.
    pub guidance: f32,
    /// Inexact: each step commits its best position and every other with this much confidence.
    pub threshold: Option<f32>,
    /// Inexact: a block's later steps reuse the keys and values of what precedes it.
    pub prefix_cache: bool,
}

impl Options {
    pub(super) fn step_size(&self, layout: &Layout) -> usize {
        self.prefill_step_size.unwrap_or(if layout.wants_long_chunks(Device::CURRENT) {
            2048
        } else {
            256
        })
    }

    pub(super) fn validate(&self, layout: &Layout) -> Result<()> {
        self.sampling.validate()?;
        let biased = self.sampling.logit_bias.iter().map(|(id, _)| id);
        let boosted = self.end_think.iter().flat_map(|boost| boost.sequence());
        (biased.chain(boosted).chain(&self.stop_tokens).chain(&self.mask_token))
            .try_for_each(|&id| layout.check_token(id.into()))?;
        let complaint: String = if self.step_size(layout) == 0 {
            "the prefill step size is 0, but must be at least 1".into()
        } else if self.top_logprobs > MAX_TOP_LOGPROBS {
            format!("top_logprobs is {}, but can be at most {MAX_TOP_LOGPROBS}", self.top_logprobs)
        } else if let Some(count) =
            self.prompt_top_logprobs.filter(|&count| count > MAX_TOP_LOGPROBS)
        {
            format!(
                "prompt_logprobs asks for {count} alternatives, but can have at most {MAX_TOP_LOGPROBS}"
            )
        } else if self.prompt_top_logprobs.is_some() && !self.prompt_logprobs {
            "prompt_top_logprobs needs prompt_logprobs".into()
        } else if self.top_logprobs > 0 && !self.logprobs && !self.prompt_logprobs {
            "top_logprobs needs logprobs or prompt_logprobs".into()
        } else if layout.diffusion().is_none() && self.diffusion != DiffusionOptions::default() {
            "block length, steps per block, guidance, threshold and the diffusion prefix cache \
             apply to diffusion models only"
                .into()
        } else {
            return Ok(());
        };
        Err(Error::input(complaint))
    }
}
