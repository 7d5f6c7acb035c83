//! A record's fingerprint: digests of all that made it, so that `--resume` can refuse another batch.

use std::fs::File;

use anyhow::{Result, bail, ensure};
use mlxcel::MediaKind;
use mlxcel::{GenerateOptions, Sampling};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::request::{fields_of, take_media_files};
use crate::args::MediaFile;

const VERSION: &str = "2";
const DIGITS: usize = 16;
/// A number with more digits than this may be rounded when it is parsed.
const EXACT_DIGITS: usize = 15;

/// Digests of the flags. A fingerprint joins its version, a digest of its request, these and a digest
/// of the model with dots.
pub struct FlagDigests {
    generation: String,
    prompt: String,
    /// The one digest of flags that a fingerprint of version 1 has.
    of_version_1: String,
}

impl FlagDigests {
    /// `end_tokens` are the values of `--extra-eos-token`. `prompt` describes the flags for the template, and `media` are
    /// the files of `--image`, `--video` and `--audio`.
    pub fn new(
        defaults: &GenerateOptions,
        end_tokens: &[String],
        prompt: Value,
        media: &[MediaFile],
    ) -> Self {
        let sampling = &defaults.sampling;
        let common = json!([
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
        let diffusion = &defaults.diffusion;
        let generation = json!([
            common,
            end_tokens,
            defaults.end_think_boost,
            defaults.end_think_power,
            diffusion.block_length,
            diffusion.steps_per_block,
            diffusion.guidance,
            diffusion.threshold,
            diffusion.prefix_cache,
        ]);
        Self {
            generation: digest(&generation),
            prompt: digest(&json!([prompt, digest_files(media)])),
            of_version_1: digest(&common),
        }
    }

    /// All of the fingerprint but the model's part. `request` is `None` for a line that is not JSON.
    pub fn begin_fingerprint(&self, request: Option<&RawValue>) -> String {
        format!("{VERSION}.{}.{}.{}", digest_request(request), self.generation, self.prompt)
    }

    /// Fails if the `recorded` fingerprint is not that of `request` with these flags. Otherwise returns
    /// its digest of the model, which version 1 lacks.
    pub fn check<'a>(
        &self,
        recorded: &'a str,
        request: Option<&RawValue>,
    ) -> Result<Option<&'a str>> {
        let (requests, generation, model) = match Vec::from_iter(recorded.split('.'))[..] {
            ["1", of_request, generation] => (
                [of_request.into(), digest(&tree_of(request))],
                [generation, &self.of_version_1],
                None,
            ),
            [VERSION, of_request, generation, prompt, model] => {
                ensure!(
                    prompt == self.prompt,
                    "it was made with other flags for the prompt, such as --system-prompt, the \
                     chat template, --image, --video or --audio"
                );
                (
                    [of_request.into(), digest_request(request)],
                    [generation, &self.generation],
                    Some(model),
                )
            }
            _ => bail!("its fingerprint is of a version that this mlxcel does not know"),
        };
        ensure!(
            requests[0] == requests[1],
            "it answers another request than the batch has there, or other images, videos or recordings"
        );
        ensure!(
            generation[0] == generation[1],
            "it was made with other flags for sampling, stopping or scores"
        );
        Ok(model)
    }
}

/// A digest as a fingerprint holds it.
pub fn shorten(digest: [u8; 32]) -> String {
    blake3::Hash::from(digest).to_hex()[..DIGITS].into()
}

/// Whether two JSON texts have the same value, to the last digit.
pub fn is_same_json(one: &str, other: &str) -> bool {
    let tree = |json| serde_json::from_str::<Value>(json).ok();
    tree(one) == tree(other) && long_numbers(one).eq(long_numbers(other))
}

fn digest_request(request: Option<&RawValue>) -> String {
    let numbers = Vec::from_iter(request.iter().flat_map(|json| long_numbers(json.get())));
    let media = request.and_then(|line| take_media_files(&mut fields_of(line).ok()?).ok());
    digest(&json!([tree_of(request), numbers, digest_files(&media.unwrap_or_default())]))
}

fn tree_of(request: Option<&RawValue>) -> Value {
    request.and_then(|json| serde_json::from_str(json.get()).ok()).unwrap_or_default()
}

fn long_numbers(json: &str) -> impl Iterator<Item = &str> {
    json.split(|character: char| !character.is_ascii_digit()).filter(|run| run.len() > EXACT_DIGITS)
}

/// The digest of each file. It is `None` for an unreadable file, and for a pipe, which can be read
/// only once.
fn digest_files(files: &[MediaFile]) -> Vec<Option<String>> {
    let of_file = |(kind, path): &MediaFile| {
        let file = path.is_file().then(|| File::open(path))?.ok()?;
        let digest = shorten(blake3::Hasher::new().update_reader(file).ok()?.finalize().into());
        // One file may serve as a video or as its sound. Stored records have bare digests for images.
        Some(if *kind == MediaKind::Image { digest } else { format!("{} {digest}", kind.name()) })
    };
    files.iter().map(of_file).collect()
}

fn digest(value: &Value) -> String {
    shorten(blake3::hash(value.to_string().as_bytes()).into())
}
