//! The kind of tokenizer that a checkpoint says it has.

use mlxcel_base::{Config, Result};
use serde_json::{Value, json};

/// The families whose `tokenizer_class` transformers disregards, as it is often wrong.
const TAKEN_AS_WRITTEN: [&str; 7] =
    ["jamba", "llava", "llava_next", "mistral", "mixtral", "phi3", "smolvlm"];

/// The tokenizer classes of transformers that add behaviour beyond `tokenizer.json`.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum TokenizerClass {
    Bert,
    Gpt2,
    Kimi,
    Llama,
    Qwen2,
    Other,
}

impl TokenizerClass {
    pub fn of(tokenizer_config: &Config, config: &Config) -> Result<Self> {
        let declared: Option<String> =
            tokenizer_config.optional("tokenizer_class")?.or(config.optional("tokenizer_class")?);
        let model_type: String = config.optional("model_type")?.unwrap_or_default();
        Ok(match (declared.as_deref().map(|name| name.trim_end_matches("Fast")), &*model_type) {
            (_, name) if TAKEN_AS_WRITTEN.contains(&name) => Self::Other,
            (Some("BertTokenizer"), _) | (None, "bert") => Self::Bert,
            (Some("GPT2Tokenizer"), _) => Self::Gpt2,
            // Other families' code has a class of this name too, which cuts words in another way.
            (Some("TikTokenTokenizer") | None, "kimi_k2" | "kimi_k25")
            | (Some("TikTokenTokenizer"), "deepseek_v3") => Self::Kimi,
            (Some("LlamaTokenizer"), _) => Self::Llama,
            (Some("Qwen2Tokenizer"), _) | (None, "qwen2" | "llava_qwen2") => Self::Qwen2,
            _ => Self::Other,
        })
    }

    pub fn default_tokens(self) -> Value {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Bert => json!({"unk_token": "[UNK]", "sep_token": "[SEP]", "pad_token": "[PAD]",
                "cls_token": "[CLS]", "mask_token": "[MASK]"}),
            Self::Gpt2 => json!({"unk_token": END, "bos_token": END, "eos_token": END}),
            Self::Llama => json!({"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}),
            Self::Qwen2 => json!({"unk_token": END, "eos_token": END, "pad_token": END}),
            Self::Kimi | Self::Other => Value::Null,
        }
    }
}
