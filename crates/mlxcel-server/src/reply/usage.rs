//! The tokens of a request, counted for its client, the metrics and the log.

use std::sync::Arc;
use std::time::Instant;

use mlxcel::Event;

use crate::error::ApiError;
use crate::log::LogLine;
use crate::metrics::Metrics;

/// The token counts of a request. A prompt counts once, however many samples it has.
#[derive(Default)]
pub(crate) struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    pub reasoning: usize,
    pub accepted_draft_tokens: usize,
    pub rejected_draft_tokens: usize,
}

pub(super) struct UsageTracker {
    pub usage: Usage,
    /// When the request arrived. Taken at the first token, to measure the time to it.
    pub arrived: Option<Instant>,
    /// How the request ended, for the log.
    pub ending: &'static str,
    pub log_line: Option<Arc<LogLine>>,
}

impl UsageTracker {
    pub fn fail(&mut self, error: &ApiError) {
        self.ending = "failed";
        self.log_line.iter().for_each(|line| line.set_cause(error));
    }

    pub fn count(&mut self, event: &Event, is_first_sample: bool, metrics: &Metrics) {
        let usage = &mut self.usage;
        match event {
            Event::Token(_) => {
                usage.generated += 1;
                metrics.generated_tokens.inc();
                if let Some(arrived) = self.arrived.take() {
                    metrics.first_token.observe(arrived.elapsed().as_secs_f64());
                }
            }
            Event::Done(completion) => {
                usage.reasoning += completion.reasoning_tokens;
                usage.accepted_draft_tokens += completion.accepted_draft_tokens;
                usage.rejected_draft_tokens +=
                    completion.draft_tokens - completion.accepted_draft_tokens;
                metrics.draft_tokens.inc_by(completion.draft_tokens as u64);
                metrics.accepted_draft_tokens.inc_by(completion.accepted_draft_tokens as u64);
                if is_first_sample {
                    usage.cached += completion.cached_tokens;
                    metrics.prompt_tokens.inc_by(completion.prompt_token_ids.len() as u64);
                    metrics.cached_tokens.inc_by(completion.cached_tokens as u64);
                }
            }
            _ => {}
        }
    }
}

impl Drop for UsageTracker {
    fn drop(&mut self) {
        let Usage { prompt, cached, generated, .. } = self.usage;
        if let Some(line) = &self.log_line {
            let ending = self.ending;
            line.set_outcome(format!(
                "{prompt} prompt tokens ({cached} cached), {generated} generated, {ending}"
            ));
        }
    }
}
