//! Qwen3-ASR: Whisper's log-mel frames, encoded window by window, before Qwen3.

use mlx_rs::Array;
use mlxcel_audio::SpectrogramWriter;
use mlxcel_core::{Config, Result, Weights};
use mlxcel_media::{AudioProcessor, AudioSpan, FeatureExtractor};
use serde_json::json;

use super::config::{TokenNames, token};
use crate::encoder::AudioEncoder;
use crate::towers::AsrTower;

/// This bounds the memory of a recording's frames, and comes to 15,600 tokens.
const MAX_SECONDS: f64 = 1200.0;

pub(super) fn defaults(config: &Config) -> Result<Config> {
    // Qwen's own checkpoints, and conversions of them, have everything one level down.
    let config = config.maybe("thinker_config", Config::section)?.unwrap_or_else(|| config.clone());
    let config = config.with_defaults(json!({"audio_token_id": 151676, "audio_config": {}}));
    let mut text = config.section("text_config")?.with_fields(json!({"model_type": "qwen3"}));
    let is_tied = config.optional("tie_word_embeddings")?.or(text.optional("tie_word_embeddings")?);
    text = text.with_fields(json!({"tie_word_embeddings": is_tied.unwrap_or(true)}));
    // Those also ask for positions on three axes, which never differ here.
    if text.raw("rope_scaling").is_some_and(|rope| rope.get("mrope_section").is_some()) {
        text = text.with_fields(json!({"rope_scaling": null}));
    }
    Ok(config.with_fields(json!({"text_config": text.fields()})))
}

/// The name by which the layers ask for a tensor of Qwen's layout, of transformers' or of mlx-audio's.
pub(super) fn tensor_name(stored: &str) -> String {
    let name = stored.strip_prefix("thinker.").unwrap_or(stored);
    let name = name.replace("multi_modal_projector.linear_", "audio_tower.proj");
    match name.split_once("audio_tower.") {
        Some((_, rest)) => format!("audio_tower.{}", rest.replace(".fc", ".mlp.fc")),
        None => name,
    }
}

fn audio_config(config: &Config) -> Result<Config> {
    let audio = config.section("audio_config")?.with_defaults(json!({
        "num_mel_bins": 128, "encoder_layers": 24, "encoder_attention_heads": 16, "encoder_ffn_dim": 4096,
        "d_model": 1024, "activation_function": "gelu", "n_window": 50, "n_window_infer": 800,
        "output_dim": 3584, "downsample_hidden_size": 480,
    }));
    Ok(audio
        .with_alias("hidden_size", "d_model")
        .with_alias("num_attention_heads", "encoder_attention_heads")
        .with_alias("intermediate_size", "encoder_ffn_dim"))
}

pub(super) fn processor(
    config: &Config,
    settings: &Config,
    token_name: TokenNames,
) -> Result<AudioProcessor> {
    let audio = audio_config(config)?;
    let (bands, chunk) = (audio.count("num_mel_bins")?, AsrTower::chunk_frames(&audio)?);
    for (key, value) in [("feature_size", bands), ("n_fft", 400), ("hop_length", 160)] {
        settings.only(key, value)?;
    }
    let chunks = audio.length("n_window_infer")? / chunk;
    if chunks == 0 {
        return Err(
            audio.invalid("n_window_infer", format!("is less than a chunk of {chunk} frames"))
        );
    }
    let extractor = Windows {
        bands: bands as usize,
        chunk: chunk as usize,
        window: (chunks * chunk) as usize,
        least_samples: settings.optional::<u16>("min_length")?.map_or(8000, usize::from),
    };
    let placeholder = token(config, "audio_token_id", token_name)?;
    // The template writes the tags around the placeholder.
    let tags = Default::default();
    Ok(AudioProcessor {
        marker: placeholder.clone(),
        placeholder,
        tags,
        extractor: Box::new(extractor),
    })
}

/// Makes a span of each `window` of frames, since no token sees beyond its own.
struct Windows {
    bands: usize,
    chunk: usize,
    window: usize,
    least_samples: usize,
}

impl FeatureExtractor for Windows {
    fn max_seconds(&self) -> f64 {
        MAX_SECONDS
    }

    fn extract(&self, samples: Vec<f32>) -> Result<Vec<AudioSpan>> {
        let mut writer = SpectrogramWriter::new(self.bands);
        writer.push(&samples)?;
        drop(samples);
        let mut spectrogram = writer.finish(self.least_samples)?;
        let length = spectrogram.frames();
        let tokens_of = |frames: usize| AsrTower::subsampled(frames as i32) as usize;
        let span = |start: usize| {
            let frames = self.window.min(length - start);
            let tokens =
                frames / self.chunk * tokens_of(self.chunk) + tokens_of(frames % self.chunk);
            Ok(AudioSpan::new(spectrogram.read(start..start + frames)?, self.bands, tokens))
        };
        (0..length).step_by(self.window).map(span).collect()
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Option<Box<dyn AudioEncoder>>> {
    Ok(Some(Box::new(AsrTower::load(&audio_config(config)?, &weights.at("audio_tower"))?)))
}

impl AudioEncoder for AsrTower {
    fn encode(&self, frames: &Array) -> Result<Array> {
        self.forward(frames)
    }
}
