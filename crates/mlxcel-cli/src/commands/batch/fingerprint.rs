//! What a record in an output file says of its request, so that `--resume` can tell another batch.

use std::fmt::{self, Display};

use anyhow::{Result, bail, ensure};
use mlxcel::{GenerateOptions, Sampling};
use serde_json::{Value, json};

const VERSION: &str = "1";
const DIGITS: usize = 16;

/// Written as the version and two digests, joined by dots.
pub struct Fingerprint {
    request: String,
    flags: String,
}

impl Fingerprint {
    /// `request` is `None` for a line that is not JSON.
    pub fn new(request: Option<&Value>, defaults: &GenerateOptions) -> Self {
        let sampling = &defaults.sampling;
        let flags = json!([
            sampling.seed,
            sampling.temperature,
            sampling.top_p,
            sampling.top_k,
            sampling.min_p,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            defaults.max_tokens,
            defaults.stop,
            defaults.ignore_eos,
            defaults.json_schema,
            defaults.logprobs,
            sampling.logprobs_mode == Sampling::default().logprobs_mode,
            defaults.top_logprobs,
            defaults.prompt_logprobs,
        ]);
        Self { request: digest(request.unwrap_or(&Value::Null)), flags: digest(&flags) }
    }

    /// Says how a record's fingerprint differs from this one.
    pub fn check(&self, recorded: &str) -> Result<()> {
        let [VERSION, request, flags] = Vec::from_iter(recorded.split('.'))[..] else {
            bail!("its fingerprint is of a version that this mlxcel does not know");
        };
        ensure!(request == self.request, "it answers another request than the batch has there");
        ensure!(
            flags == self.flags,
            "it was made with other flags for sampling, stopping or scores"
        );
        Ok(())
    }
}

impl Display for Fingerprint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{VERSION}.{}.{}", self.request, self.flags)
    }
}

fn digest(value: &Value) -> String {
    blake3::hash(value.to_string().as_bytes()).to_hex()[..DIGITS].into()
}
