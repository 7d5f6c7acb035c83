//! From `model_type` to a family.

use mlxcel_core::{Config, Error, ErrorKind, LanguageModel, Result, Weights};

type Loader = fn(&Config, &Weights) -> Result<Box<dyn LanguageModel>>;

/// Exports each family, lists it under its model types, and makes it a `LanguageModel` that
/// forwards to the `Decoder` in its one field.
macro_rules! families {
    ($($($module:ident).+ => $family:ident: $($model_type:literal),+;)+) => {
        $(pub use crate::families::$($module)::+::$family;)+

        const FAMILIES: &[(&str, Loader)] = &[
            $($(($model_type, |config, weights| Ok(Box::new($family::load(config, weights)?))),)+)+
        ];

        $(impl mlxcel_core::LanguageModel for $family {
            fn layout(&self) -> &mlxcel_core::Layout {
                self.0.layout()
            }

            fn embed(&self, ids: &mlx_rs::Array) -> mlxcel_core::Result<mlx_rs::Array> {
                self.0.embed(ids)
            }

            fn hidden_states(
                &self,
                embeddings: &mlx_rs::Array,
                step: &mut mlxcel_core::Step,
            ) -> mlxcel_core::Result<mlx_rs::Array> {
                self.0.hidden_states(embeddings, step)
            }

            fn head(&self, hidden: &mlx_rs::Array) -> mlxcel_core::Result<mlx_rs::Array> {
                self.0.head(hidden)
            }

            fn shares_prompt_ends(&self) -> bool {
                true
            }
        })+
    };
}

families! {
    cohere2 => Cohere2Model: "cohere2";
    deepseek_v3 => DeepSeekV3Model: "deepseek_v3";
    gemma.gemma3 => Gemma2Model: "gemma2";
    gemma.gemma3 => Gemma3TextModel: "gemma3_text";
    gemma.gemma4 => Gemma4TextModel: "gemma4_text", "gemma4_unified_text";
    glm4_moe => Glm4MoeModel: "glm4_moe";
    glm4_moe => Glm4MoeLiteModel: "glm4_moe_lite";
    gpt_oss => GptOssModel: "gpt_oss";
    granite => GraniteModel: "granite", "granitemoe", "granitemoehybrid";
    jamba => JambaModel: "jamba";
    lfm2 => Lfm2Model: "lfm2", "lfm2_moe";
    llada => ILladaModel: "illada";
    llada => LladaModel: "llada";
    llama.llama3 => Llama3Model: "llama", "mistral", "qwen2";
    llama.llama4 => Llama4TextModel: "llama4_text";
    minimax_m2 => MiniMaxM2Model: "minimax_m2";
    mistral.ministral3 => Ministral3Model: "ministral3";
    mistral.mixtral => MixtralModel: "mixtral";
    nemotron_h => NemotronHModel: "nemotron_h";
    phi3 => Phi3Model: "phi3";
    qwen.qwen3 => Qwen3Model: "qwen3";
    qwen.qwen3_5 => Qwen35Model: "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next";
    qwen.qwen3_moe => Qwen3MoeModel: "qwen3_moe";
    qwen.qwen3_vl => Qwen3VlTextModel: "qwen3_vl_moe_text", "qwen3_vl_text";
}

/// Every `model_type` that [`load`] knows.
pub fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|(model_type, _)| *model_type)
}

/// Loads the family that `config` names.
///
/// ```no_run
/// use mlxcel_core::{Cache, Config, KernelChoice, Precision, Weights};
///
/// let config = Config::read("model/config.json")?;
/// let weights = Weights::open("model", &config, Precision::Auto, KernelChoice::from_env()?)?;
/// let model = mlxcel_models::load(&config, &weights)?;
/// let ids = mlx_rs::Array::from_slice(&[1_u32, 2, 3], &[1, 3]);
/// let logits = model.forward_last_logits(&ids, &mut Cache::new(), 2)?;
/// # Ok::<(), mlxcel_core::Error>(())
/// ```
pub fn load(config: &Config, weights: &Weights) -> Result<Box<dyn LanguageModel>> {
    let wanted = config.model_type()?;
    let Some((_, load)) = FAMILIES.iter().find(|(model_type, _)| *model_type == wanted) else {
        let known = model_types().collect::<Vec<_>>().join(", ");
        let message = format!(
            "the architecture `{wanted}` (model_type in config.json) is not supported\nsupported: {known}"
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    };
    load(config, weights)
}
