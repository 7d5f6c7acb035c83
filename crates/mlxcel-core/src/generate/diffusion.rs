//! Masked diffusion: blocks of masks are filled left to right, the most confident positions first.

use std::ops::Range;

use mlx_rs::{Array, Dtype, ops};

use super::{DiffusionOptions, Request};
use crate::backend::Kernels;
use crate::backend::ops::{cast, overwrite, scale, split, token_row};
use crate::backend::sharing;
use crate::sampling::{EndThinkBoost, apply_end_think_logit_boost, broken_logits, draw};
use crate::{
    Batch, Cache, Diffusion, Digest, Error, LanguageModel, Result, Sampling, SequenceId, forward,
};

/// The tokens of output, if the request does not say.
pub(super) const DEFAULT_BUDGET: usize = 256;
const DEFAULT_BLOCK_LENGTH: usize = 32;

pub(super) struct Denoiser {
    options: DiffusionOptions,
    fixed_canvas: bool,
    mask: u32,
    block_length: usize,
    temperature: f32,
    keys: fastrand::Rng,
    boost: Option<EndThinkBoost>,
    prompt_len: usize,
    budget: usize,
    /// The block that is being filled, and the steps that it has had.
    block: Vec<u32>,
    steps_taken: usize,
    adapter: Option<Digest>,
}

impl Denoiser {
    pub fn new(
        kind: Diffusion,
        request: &Request,
        seed: Option<u64>,
        budget: usize,
        speculates: bool,
    ) -> Result<Self> {
        let options = &request.options;
        let block_length = options.diffusion.block_length.unwrap_or(DEFAULT_BLOCK_LENGTH);
        refuse_unusable(request, speculates)?;
        check_schedule(&options.diffusion, block_length)?;
        let mask = kind.mask_token.or(options.mask_token).ok_or_else(|| {
            Error::model(
                "the config has no mask_token_id, and the tokenizer has no mask token <[MASK]>",
            )
        })?;
        Ok(Self {
            options: options.diffusion,
            fixed_canvas: kind.fixed_canvas,
            mask,
            block_length,
            temperature: options.sampling.temperature,
            keys: seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            boost: options.end_think.clone(),
            prompt_len: request.tokens.len(),
            budget,
            block: Vec::new(),
            steps_taken: 0,
            adapter: request.adapter,
        })
    }

    /// One forward pass after `tokens`, and one wait for the device. Returns the block once it is full.
    pub fn step(
        &mut self,
        model: &dyn LanguageModel,
        kernels: &dyn Kernels,
        cache: &mut Cache,
        id: SequenceId,
        tokens: &[u32],
        max_len: usize,
    ) -> Result<Vec<u32>> {
        let start = tokens.len();
        if self.block.is_empty() {
            self.block = vec![self.mask; self.block_length.min(max_len - start)];
            self.steps_taken = 0;
        }
        let mut canvas = [tokens, &self.block].concat();
        if self.fixed_canvas {
            canvas.resize(max_len, self.mask);
        }
        let mut logits =
            self.block_logits(model, cache, id, &canvas, start..start + self.block.len())?;
        self.boost.take_if(|boost| boost.is_spent(&canvas[self.prompt_len..]));
        if let Some(boost) = &self.boost {
            let generated = self.prompt_len..self.prompt_len + self.budget;
            logits = apply_end_think_logit_boost(
                &logits,
                &token_row(&canvas),
                self.mask,
                start,
                generated,
                boost,
            )?;
        }
        let [proposals, confidence] = self.propose(&cast(&logits, Dtype::Float32)?, kernels)?;
        sharing::eval([&proposals, &confidence].into_iter().chain(cache.arrays(id)), canvas.len())?;
        let confidence: Vec<f32> = confidence.to_vec_exact()?;
        if confidence.iter().any(|share| share.is_nan()) {
            return Err(broken_logits());
        }
        self.commit(&proposals.to_vec_exact()?, &confidence);
        if self.block.contains(&self.mask) {
            return Ok(Vec::new());
        }
        cache.remove(id);
        Ok(std::mem::take(&mut self.block))
    }

    /// The logits of the block, `[1, block, V]`. No other row goes through the head.
    fn block_logits(
        &self,
        model: &dyn LanguageModel,
        cache: &mut Cache,
        id: SequenceId,
        canvas: &[u32],
        block: Range<usize>,
    ) -> Result<Array> {
        if !cache.rewind(id, block.start) {
            cache.remove(id);
        }
        let cached = cache.len(id);
        let mut ids = canvas[cached..].to_vec();
        let guided = self.options.guidance > 0.0;
        if guided {
            let unprompted = |position: usize| {
                if position < self.prompt_len { self.mask } else { canvas[position] }
            };
            ids.extend((cached..canvas.len()).map(unprompted));
        }
        let ids = Array::from_slice(&ids, &[1 + i32::from(guided), (canvas.len() - cached) as i32]);
        let wanted = block.start - cached..block.end - cached;
        let batch = Batch::single(cache, id, &ids, wanted, self.adapter)?;
        let logits = forward(model, &batch, cache)?.logits()?;
        if !self.options.prefix_cache {
            // Each layer's keys and values can then be freed as soon as it has run.
            cache.remove(id);
        }
        if !guided {
            return Ok(logits);
        }
        let [prompted, unprompted] = split(&cast(&logits, Dtype::Float32)?, 0, [1, 1])?;
        Ok(unprompted.add(scale(&prompted.subtract(&unprompted)?, self.options.guidance + 1.0)?)?)
    }

    /// A token for each position, and its probability without temperature.
    fn propose(&mut self, logits: &Array, kernels: &dyn Kernels) -> Result<[Array; 2]> {
        let impossible =
            ops::broadcast_to(Array::from_f32(f32::NEG_INFINITY), &[1, logits.dim(1), 1])?;
        let candidates = overwrite(logits, 2, self.mask as i32, &impossible)?;
        let proposals = if self.temperature < f32::MIN_POSITIVE {
            kernels.argmax(&candidates)?
        } else {
            let tempered = candidates
                .subtract(candidates.max_axis(-1, true)?)?
                .divide(Array::from_f32(self.temperature))?;
            let keys: Vec<u64> = (0..logits.dim(1)).map(|_| self.keys.u64(..)).collect();
            draw(&tempered.squeeze_axes(&[0])?, &keys, kernels)?.expand_dims(0)?
        };
        let confidence = kernels.logprobs_of(logits, &proposals)?.exp()?;
        Ok([proposals, confidence])
    }

    /// Fills the most confident masks of the block with their proposals.
    fn commit(&mut self, proposals: &[u32], confidence: &[f32]) {
        let length = self.block.len();
        let mut masked: Vec<usize> =
            (0..length).filter(|&at| self.block[at] == self.mask).collect();
        // The sort is stable, so the leftmost wins a tie.
        masked.sort_by(|&a, &b| confidence[b].total_cmp(&confidence[a]));
        let count = match self.options.threshold {
            Some(threshold) => masked.iter().filter(|&&at| confidence[at] >= threshold).count(),
            None => {
                let steps = self.options.steps_per_block.unwrap_or(length).min(length);
                length / steps + usize::from(self.steps_taken < length % steps)
            }
        };
        for &at in masked.iter().take(count.max(1)) {
            // Logits that rule out every other token can propose the mask, and the block would
            // never fill.
            self.block[at] =
                if proposals[at] == self.mask { u32::from(self.mask == 0) } else { proposals[at] };
        }
        self.steps_taken += 1;
    }
}

fn refuse_unusable(request: &Request, speculates: bool) -> Result<()> {
    let options = &request.options;
    let sampling = &options.sampling;
    let plain = Sampling::default();
    let unusable = [
        ("top-p", sampling.top_p != plain.top_p),
        ("top-k", sampling.top_k != plain.top_k),
        ("min-p", sampling.min_p != plain.min_p),
        ("repetition-penalty", sampling.repetition_penalty != plain.repetition_penalty),
        ("presence-penalty", sampling.presence_penalty != plain.presence_penalty),
        ("frequency-penalty", sampling.frequency_penalty != plain.frequency_penalty),
        ("a logit bias", !sampling.logit_bias.is_empty()),
        ("logprobs", options.logprobs),
        ("prompt-logprobs", options.prompt_logprobs),
        ("a prefill step size", options.prefill_step_size.is_some()),
        ("a JSON schema", request.constraint.is_some()),
        ("speculative decoding", speculates),
        ("an image", !request.images.is_empty()),
    ];
    match unusable.into_iter().find(|(_, is_set)| *is_set) {
        Some((name, _)) => Err(Error::input(format!("a diffusion model cannot honour {name}"))),
        None => Ok(()),
    }
}

fn check_schedule(options: &DiffusionOptions, block_length: usize) -> Result<()> {
    let DiffusionOptions { steps_per_block, guidance, threshold, .. } = *options;
    Err(Error::input(match (steps_per_block, threshold) {
        _ if block_length == 0 => "the block length is 0, but must be at least 1".into(),
        _ if !(guidance >= 0.0 && guidance.is_finite()) => {
            format!("guidance is {guidance}, but must be a number that is 0 or more")
        }
        (Some(steps), _) if !(1..=block_length).contains(&steps) => {
            format!(
                "the steps per block are {steps}, but must be from 1 to the block length of {block_length}"
            )
        }
        (_, Some(threshold)) if !(0.0..=1.0).contains(&threshold) => {
            format!("the threshold is {threshold}, but must be a number from 0 to 1")
        }
        (Some(_), Some(_)) => {
            "a threshold decides the steps per block itself; set only one of the two".into()
        }
        _ => return Ok(()),
    }))
}
