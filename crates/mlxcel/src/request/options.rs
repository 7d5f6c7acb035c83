//! The settings of one answer.

use std::collections::{BTreeMap, BTreeSet};

use mlxcel_core::generate::{self, DraftSource, EndThinkBoost};
use mlxcel_core::{Error, Result, Sampling};
use mlxcel_text::footprint;
use mlxcel_text::formats::Tool;
use mlxcel_text::grammar::InputGrammar;
use mlxcel_text::reply::{ReplyOptions, StopOptions};
use serde_json::Value;

use super::Adapter;
use crate::{DiffusionOptions, Prompt, Tokenizer, ToolChoice};

/// The most stop tokens or logit biases over all samples, since each sample has its own copy.
const MAX_LISTED_TOKENS: usize = 1 << 20;

/// How to generate. The default is greedy, until an end token or a full context.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate. A diffusion model's default is 256.
    pub max_tokens: Option<usize>,
    /// No end token or stop string ends the answer before it has this many tokens.
    pub min_tokens: usize,
    /// Closes a chat's reasoning after this many tokens.
    pub max_reasoning_tokens: Option<usize>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Strings that end the answer, and are left out of it. A chat's reasoning and calls may hold them.
    pub stop: Vec<String>,
    /// Keeps the stop string or the stop token that ended the answer in its text.
    pub include_stop: bool,
    /// Leaves the tokenizer's special tokens out of the text, except those that mark a chat's
    /// reasoning and calls.
    pub skip_special_tokens: bool,
    /// Token ids that end the answer, as the model's own end tokens do.
    pub stop_tokens: Vec<u32>,
    /// Goes on past the model's end tokens. No logit changes.
    pub ignore_eos: bool,
    /// Reports each generated token's log-probability.
    pub logprobs: bool,
    /// Reports each prompt token's log-probability, which sends every row through the head.
    pub prompt_logprobs: bool,
    /// How many of the likeliest tokens to report beside each log-probability, up to 20.
    pub top_logprobs: usize,
    /// Replaces `top_logprobs` for the prompt, and has each of its tokens ranked.
    pub prompt_top_logprobs: Option<usize>,
    /// Makes the answer match this regular expression as a whole, as `json_schema` makes it JSON.
    pub regex: Option<String>,
    /// Makes the answer JSON that fits this schema, unless it runs out of tokens first. A chat with
    /// tools may call one instead, and one whose variables ask for thinking reasons first.
    pub json_schema: Option<Value>,
    /// Accepts keywords of `json_schema` that cannot be enforced. The finished answer is checked
    /// against them, and is an error if it breaks one.
    pub best_effort_schema: bool,
    /// Whether a chat must call one of its tools.
    pub tool_choice: ToolChoice,
    /// The names of the tools that may be called, if not all of them. The model still sees the others.
    pub allowed_tools: Option<Vec<String>>,
    /// For a tool that takes free text in its argument `input`, the grammar of that text, by the
    /// tool's name.
    pub input_grammars: BTreeMap<String, InputGrammar>,
    /// `false` ends the answer after one call. A required call is only one unless this is `true`.
    pub parallel_tool_calls: Option<bool>,
    /// Decodes one token a pass. By default likely tokens are drafted, and verified together. The
    /// answer is the same either way.
    pub no_speculation: bool,
    /// Drafts only from text that is known already, and never from a network.
    pub prompt_lookup: bool,
    /// Drafts up to this many tokens in each pass, as far as they are likely, whatever they cost.
    /// By default a draft is as long as repays its rows on this machine.
    pub num_draft_tokens: Option<usize>,
    /// With MLX's operations, drafts only from this request and by a rule with no clock in it, so
    /// that every run computes the same bits. A seed does this too.
    pub repeatable_drafts: bool,
    /// Text that the answer is expected to resemble, such as a file before a small edit. Tokens are
    /// drafted from it, so it changes only the speed.
    pub prediction: Option<String>,
    /// Added to the logit of `</think>` when the whole budget is spent, and less of it before.
    pub end_think_boost: f64,
    /// The boost grows with this power of the share of the budget that is spent; 2 by default.
    pub end_think_power: Option<f64>,
    /// Settings for a diffusion model. Any other model refuses them.
    pub diffusion: DiffusionOptions,
    /// Gives a [`Prompt::Text`](crate::Prompt::Text) no start token.
    pub no_start_token: bool,
    /// Keeps only this many tokens of the prompt's end, and no more than leave room for `max_tokens`.
    /// An [`Infill`](crate::Infill) loses the text that is farthest from its gap instead.
    pub truncate_prompt_tokens: Option<usize>,
    /// The most prompt tokens in one forward pass, if not the device's default.
    pub prefill_step_size: Option<usize>,
    /// An adapter that this model has loaded. `None` is the [loader's](crate::Loader::adapter), if it
    /// has one.
    pub adapter: Option<Adapter>,
    /// Requests share cached prefixes, in memory and on disk, only if their salts are equal.
    pub cache_salt: Option<String>,
}

impl GenerateOptions {
    /// About the memory that these options hold.
    pub fn bytes(&self) -> usize {
        let texts = self.regex.iter().chain(&self.prediction);
        let texts = texts.chain(self.allowed_tools.iter().flatten());
        let texts = texts.chain(self.input_grammars.values().map(|grammar| &grammar.definition));
        texts.map(|text| footprint::of_string(text)).sum::<usize>()
            + self.json_schema.as_ref().map_or(0, footprint::of_value)
            + self.bytes_per_sample()
    }

    /// The part of [`Self::bytes`] that each sample copies. All samples share the rest.
    pub(crate) fn bytes_per_sample(&self) -> usize {
        let texts = self.stop.iter().chain(&self.cache_salt);
        texts.map(|text| footprint::of_string(text)).sum::<usize>()
            + size_of_val(&self.stop_tokens[..])
            + self.sampling.logit_bias.len() * size_of::<(u64, f64)>()
    }

    /// The options that shape the reply.
    pub(crate) fn for_reply(&self) -> ReplyOptions<'_> {
        ReplyOptions {
            json_schema: self.json_schema.as_ref(),
            best_effort_schema: self.best_effort_schema,
            regex: self.regex.as_deref(),
            tool_choice: &self.tool_choice,
            allowed_tools: self.allowed_tools.as_deref(),
            input_grammars: &self.input_grammars,
            parallel_tool_calls: self.parallel_tool_calls,
        }
    }

    /// The options that end the reply early.
    pub(crate) fn for_stops(&self) -> StopOptions<'_> {
        StopOptions {
            strings: &self.stop,
            min_tokens: self.min_tokens,
            includes_stop: self.include_stop,
            ends_after_call: self.parallel_tool_calls == Some(false),
        }
    }

    /// A diffusion model follows no grammar, so it is not shown the tools that it may not call.
    /// Returns `prompt` and these options without those tools, or `None` if every tool is allowed.
    pub(crate) fn hiding_barred_tools(&self, prompt: &Prompt) -> Option<(Prompt, Self)> {
        let Prompt::Chat(chat) = prompt else { return None };
        let allowed = match self.tool_choice {
            ToolChoice::None => &[][..],
            _ => self.allowed_tools.as_ref()?,
        };
        let is_allowed =
            |tool: &&Value| Tool::read(tool).is_some_and(|tool| allowed.contains(&tool.name));
        let tools = Vec::from_iter(chat.tools.iter().flatten().filter(is_allowed).cloned());
        let mut chat = chat.clone();
        chat.tools = (!tools.is_empty()).then_some(tools);
        Some((chat.into(), Self { allowed_tools: None, ..self.clone() }))
    }

    /// Checks these options, and turns them into the scheduler's. `may_speculate` is false for a
    /// model that was loaded with speculation off.
    pub(crate) fn resolve(
        &self,
        tokenizer: &Tokenizer,
        samples: usize,
        may_speculate: bool,
    ) -> Result<generate::Options> {
        if self.stop.iter().any(String::is_empty) {
            return Err(Error::input("a stop string is empty"));
        }
        if let Some(most) = self.max_tokens.filter(|&most| most < self.min_tokens) {
            let least = self.min_tokens;
            return Err(Error::input(format!("min_tokens is {least}, but max_tokens is {most}")));
        }
        let stop_tokens = BTreeSet::from_iter(self.stop_tokens.iter().copied());
        for (name, count) in
            [("stop tokens", stop_tokens.len()), ("logit biases", self.sampling.logit_bias.len())]
        {
            if count.saturating_mul(samples) > MAX_LISTED_TOKENS {
                return Err(Error::input(format!(
                    "there are {count} {name} for each of {samples} samples; the limit is \
                     {MAX_LISTED_TOKENS} in all"
                )));
            }
        }
        let mut options = generate::Options::default();
        options.max_tokens = self.max_tokens;
        options.sampling = self.sampling.clone();
        options.logprobs = self.logprobs;
        options.prompt_logprobs = self.prompt_logprobs;
        options.top_logprobs = self.top_logprobs;
        options.prompt_top_logprobs = self.prompt_top_logprobs;
        options.prefill_step_size = self.prefill_step_size;
        options.drafts = match (may_speculate && !self.no_speculation, self.prompt_lookup) {
            (true, false) => DraftSource::Auto,
            (true, true) => DraftSource::Text,
            (false, false) => DraftSource::Off,
            (false, true) => {
                return Err(Error::input("prompt lookup is set, but speculation is switched off"));
            }
        };
        options.repeatable_drafts = self.repeatable_drafts;
        options.num_draft_tokens = self.num_draft_tokens;
        options.diffusion = self.diffusion;
        options.mask_token = tokenizer.vocabulary().mask_token();
        options.stop_tokens = stop_tokens.into_iter().collect();
        if self.end_think_boost != 0.0 || self.end_think_power.is_some() {
            let boost = EndThinkBoost::new(
                tokenizer.plain_ids("</think>")?,
                self.end_think_boost,
                self.end_think_power.unwrap_or(2.0),
            )?;
            options.end_think = (self.end_think_boost > 0.0).then_some(boost);
        }
        Ok(options)
    }
}
