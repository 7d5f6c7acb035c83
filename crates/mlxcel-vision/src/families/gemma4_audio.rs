//! Audio for Gemma 4: log-mel frames through a Conformer. The unified models have no tower, and project
//! the samples themselves.

use mlx_rs::Array;
use mlxcel_audio::{MelBank, MelScale, MelSpec, SAMPLE_RATE};
use mlxcel_core::{Config, Result, Weights};
use mlxcel_media::{AudioProcessor, AudioSpan, FeatureExtractor};
use serde_json::json;

use super::config::{TokenNames, token};
use super::gemma4::{Embedder, UNIFIED, beside};
use crate::encoder::AudioEncoder;
use crate::towers::Conformer;

/// transformers takes these from the tokenizer, and configs differ in whether they have their ids.
const TAGS: [&str; 2] = ["<|audio>", "<audio|>"];
/// The longest recording that the models were trained on, where transformers cuts one off.
const MAX_SECONDS: f64 = 30.0;
/// transformers cuts nothing off for the unified models. This bounds the memory of their samples.
const MAX_UNIFIED_SECONDS: f64 = 1200.0;

fn audio_config(config: &Config) -> Result<Config> {
    let audio =
        config.section("audio_config")?.with_alias("audio_embed_dim", "audio_samples_per_token");
    Ok(audio.with_defaults(json!({
        "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8, "hidden_act": "silu",
        "subsampling_conv_channels": [128, 32], "conv_kernel_size": 5, "residual_weight": 0.5,
        "attention_chunk_size": 12, "attention_context_left": 13, "attention_context_right": 0,
        "attention_logit_cap": 50.0, "use_clipped_linears": true, "rms_norm_eps": 1e-6,
        "gradient_clipping": 1e10, "output_proj_dims": 1536, "audio_embed_dim": 640,
    })))
}

pub(super) fn processor(
    config: &Config,
    settings: &Config,
    token_name: TokenNames,
) -> Result<AudioProcessor> {
    let audio = audio_config(config)?;
    let extractor: Box<dyn FeatureExtractor> = if config.model_type()? == UNIFIED {
        let samples = audio.count("audio_embed_dim")?;
        settings.only("audio_samples_per_token", samples)?;
        Box::new(Waveform { samples: samples as usize })
    } else {
        Box::new(LogMel::read(&audio, settings)?)
    };
    let placeholder = token(config, "audio_token_id", token_name)?;
    Ok(AudioProcessor {
        marker: placeholder.clone(),
        placeholder,
        tags: TAGS.map(String::from),
        extractor,
    })
}

/// Gives each token so many `samples`.
struct Waveform {
    samples: usize,
}

impl FeatureExtractor for Waveform {
    fn max_seconds(&self) -> f64 {
        MAX_UNIFIED_SECONDS
    }

    fn extract(&self, mut samples: Vec<f32>) -> Result<Vec<AudioSpan>> {
        /// Tokens are projected one by one, so a span's length only bounds the memory of a pass.
        const SPAN_TOKENS: usize = 750;
        samples.resize(samples.len().next_multiple_of(self.samples), 0.0);
        let span =
            |piece: &[f32]| AudioSpan::new(piece.into(), self.samples, piece.len() / self.samples);
        Ok(samples.chunks(SPAN_TOKENS * self.samples).map(span).collect())
    }
}

/// The natural logarithms of mel bands. Four frames make a token.
struct LogMel {
    spec: MelSpec,
    hop: usize,
    gain: f32,
    floor: f32,
    /// The mean and the deviation of each band.
    standard: Vec<(f32, f32)>,
}

impl LogMel {
    fn read(audio: &Config, settings: &Config) -> Result<Self> {
        settings.only("preemphasis", 0.0)?;
        let settings = settings.with_defaults(json!({
            "feature_size": 128, "frame_length_ms": 20, "hop_length_ms": 10, "min_frequency": 0.0,
            "max_frequency": 8000.0, "input_scale_factor": 1.0, "mel_floor": 1e-3,
        }));
        let bands = settings.count("feature_size")? as usize;
        let taken = Conformer::channels(audio)?[0] as usize;
        if bands.div_ceil(4) != taken / 4 {
            let complaint = format!("is {bands}, but the audio tower takes {taken} bands");
            return Err(settings.invalid("feature_size", complaint));
        }
        let samples = |key| settings.count(key).map(|ms| ms as usize * SAMPLE_RATE / 1000);
        let frame = samples("frame_length_ms")?;
        let per_band = |key, default| match settings.optional::<Vec<f32>>(key)? {
            Some(values) if values.len() != bands => {
                Err(settings.invalid(key, format!("must have {bands} values")))
            }
            values => Ok(values.unwrap_or(vec![default; bands])),
        };
        let (means, deviations) =
            (per_band("per_bin_mean", 0.0)?, per_band("per_bin_stddev", 1.0)?);
        Ok(Self {
            spec: MelSpec {
                frame,
                transform: frame.next_power_of_two() << u8::from(settings.flag("fft_overdrive")?),
                bands,
                range: [settings.get("min_frequency")?, settings.get("max_frequency")?],
                scale: MelScale::Htk,
                sums_power: false,
            },
            hop: samples("hop_length_ms")?,
            gain: settings.positive("input_scale_factor")?,
            floor: settings.positive("mel_floor")?,
            standard: means.into_iter().zip(deviations).collect(),
        })
    }
}

impl FeatureExtractor for LogMel {
    fn max_seconds(&self) -> f64 {
        MAX_SECONDS
    }

    fn extract(&self, samples: Vec<f32>) -> Result<Vec<AudioSpan>> {
        let MelSpec { frame, bands, .. } = self.spec;
        // The first frame is centred on the first sample.
        let padded = [vec![0.0; frame / 2], samples].concat();
        let (mut bank, mut values) = (MelBank::new(self.spec), Vec::new());
        // A frame counts only if one more sample follows it, which pre-emphasis would read.
        for window in padded.windows(frame + 1).step_by(self.hop) {
            let bands = bank.energies(&window[..frame]).zip(&self.standard);
            values.extend(bands.map(|(energy, (mean, deviation))| {
                ((energy * self.gain + self.floor).ln() - mean) / deviation
            }));
        }
        let tokens = (values.len() / bands).div_ceil(4);
        Ok(Vec::from_iter((tokens > 0).then(|| AudioSpan::new(values, bands, tokens))))
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Option<Box<dyn AudioEncoder>>> {
    let is_unified = config.model_type()? == UNIFIED;
    let weights = beside(weights, "embed_audio");
    let (tower, embedder) = (weights.at("audio_tower"), weights.at("embed_audio"));
    // Some conversions keep `audio_config`, and drop the tower or all that hears.
    let is_stored = Embedder::is_in(&embedder) && (is_unified || tower.has("output_proj.weight"));
    if config.raw("audio_config").is_none() || !(is_stored || weights.is_blueprint()) {
        return Ok(None);
    }
    let audio = audio_config(config)?;
    let width = audio.size(if is_unified { "audio_embed_dim" } else { "output_proj_dims" })?;
    Ok(Some(Box::new(Gemma4Audio {
        tower: (!is_unified).then(|| Conformer::load(&audio, &tower)).transpose()?,
        embedder: Embedder::load(config, &audio, &embedder, width)?,
    })))
}

struct Gemma4Audio {
    tower: Option<Conformer>,
    embedder: Embedder,
}

impl AudioEncoder for Gemma4Audio {
    fn encode(&self, frames: &Array) -> Result<Array> {
        match &self.tower {
            Some(tower) => self.embedder.forward(&tower.forward(frames)?),
            None => self.embedder.forward(frames),
        }
    }
}
