//! Whisper's sizes, in transformers' spelling or in OpenAI's.

use mlxcel_core::layers::{AttentionSpec, MlpSpec, named_activation};
use mlxcel_core::{Config, Result};
use serde_json::json;

/// Transformers' name of each size, and OpenAI's.
const ALIASES: [(&str, &str); 9] = [
    ("num_mel_bins", "n_mels"),
    ("max_source_positions", "n_audio_ctx"),
    ("d_model", "n_audio_state"),
    ("encoder_attention_heads", "n_audio_head"),
    ("encoder_layers", "n_audio_layer"),
    ("vocab_size", "n_vocab"),
    ("max_target_positions", "n_text_ctx"),
    ("decoder_attention_heads", "n_text_head"),
    ("decoder_layers", "n_text_layer"),
];

/// The sizes of a Whisper model.
#[derive(Clone)]
pub struct WhisperConfig {
    /// With transformers' names.
    pub(super) config: Config,
    /// The mel bands of a frame.
    pub bands: usize,
    /// The encoder's outputs for a window. Each is of two frames.
    pub steps: usize,
    /// The number of token ids.
    pub vocab_size: usize,
    /// The most tokens of a window's prompt and output together.
    pub context_length: usize,
    pub(super) width: i32,
}

/// The shape of the encoder's layers, or of the decoder's.
pub(super) struct StackSpec {
    pub layers: i32,
    pub attention: AttentionSpec,
    pub mlp: MlpSpec,
}

impl WhisperConfig {
    /// Reads the sizes, and refuses a model that differs from Whisper in more than those.
    pub fn read(config: &Config) -> Result<Self> {
        let config = ALIASES
            .iter()
            .fold(config.clone(), |config, (key, alias)| config.with_alias(key, alias));
        let width = config.size("d_model")?;
        config.only("n_text_state", width)?;
        config.only("scale_embedding", false)?;
        let config = config.with_fields(json!({"hidden_size": width})).with_defaults(json!({
            "activation_function": "gelu", "tie_word_embeddings": true,
            "encoder_ffn_dim": 4 * width, "decoder_ffn_dim": 4 * width,
            "num_mel_bins": 80, "max_source_positions": 1500, "max_target_positions": 448,
        }));
        Ok(Self {
            bands: config.count("num_mel_bins")? as usize,
            steps: config.count("max_source_positions")? as usize,
            vocab_size: config.size("vocab_size")? as usize,
            context_length: config.count("max_target_positions")? as usize,
            width,
            config,
        })
    }

    /// `side` is `encoder` or `decoder`.
    pub(super) fn stack(&self, side: &str) -> Result<StackSpec> {
        let Self { config, width, .. } = self;
        let heads_key = format!("{side}_attention_heads");
        let heads = config.count(&heads_key)?;
        if width % heads != 0 {
            return Err(
                config.invalid(&heads_key, format!("is {heads}, which does not divide {width}"))
            );
        }
        let plain = Config::from_value(json!({"hidden_size": width, "num_attention_heads": heads}));
        Ok(StackSpec {
            layers: config.count(&format!("{side}_layers"))?,
            attention: AttentionSpec {
                unbiased_keys: true,
                ..AttentionSpec::read(&plain)?.with_bias(true)
            },
            mlp: MlpSpec {
                width: *width,
                hidden: config.size(&format!("{side}_ffn_dim"))?,
                activation: named_activation(config, "activation_function")?,
                gated: false,
                bias: true,
            },
        })
    }
}
