//! From `model_type` to a family.

use mlxcel_core::layers::Decoder;
use mlxcel_core::{Config, Error, ErrorKind, LanguageModel, Result, Weights};

use crate::drafters::DrafterKind;
use crate::families::gemma::{gemma3, gemma4};
use crate::families::llama::{llama3, llama4, smollm3};
use crate::families::mistral::{ministral3, mistral4, mixtral};
use crate::families::qwen::{qwen2_vl, qwen3, qwen3_5, qwen3_moe, qwen3_vl, qwen4};
use crate::families::{
    bailing_hybrid, cohere2, deepseek_v3, deepseek_v4, flint, glm_ocr, glm4_moe, glm5, gpt_oss,
    granite, inkling2, jamba, laguna, lfm2, lfm3, llada, minimax_m2, muse_glimmer, nemotron_h,
    phi3,
};

type Family = fn(&Config, &Weights) -> Result<Decoder>;

const FAMILIES: &[(&str, Family)] = &[
    ("bailing_hybrid", bailing_hybrid::load),
    ("cohere2", cohere2::load),
    ("cohere2_moe", cohere2::load_moe),
    ("deepseek_v3", deepseek_v3::load),
    ("deepseek_v4", deepseek_v4::load),
    ("flint", flint::load),
    ("gemma2", gemma3::load_gemma2),
    ("gemma3_text", gemma3::load),
    ("gemma4_text", gemma4::load),
    ("gemma4_unified_text", gemma4::load),
    ("glm4_moe", glm4_moe::load),
    ("glm4_moe_lite", glm4_moe::load_lite),
    ("glm5_next_text", glm5::load_next),
    ("glm_moe_dsa", glm5::load),
    ("glm_ocr_text", glm_ocr::load),
    ("gpt_oss", gpt_oss::load),
    ("granite", granite::load),
    ("granitemoe", granite::load),
    ("granitemoehybrid", granite::load),
    ("inkling2_loop_text", inkling2::load),
    ("jamba", jamba::load),
    ("kimi_k2", deepseek_v3::load),
    ("laguna", laguna::load),
    ("lfm2", lfm2::load),
    ("lfm2_moe", lfm2::load),
    ("lfm3", lfm3::load),
    ("illada", llada::load_illada),
    ("llada", llada::load),
    ("llama", llama3::load),
    ("mistral", llama3::load),
    ("qwen2", llama3::load),
    ("llama4_text", llama4::load),
    ("minimax_m2", minimax_m2::load),
    ("ministral3", ministral3::load),
    ("mistral4", mistral4::load),
    ("mixtral", mixtral::load),
    ("muse_glimmer_text", muse_glimmer::load),
    ("nemotron_h", nemotron_h::load),
    ("phi3", phi3::load),
    ("qwen2_5_vl_text", qwen2_vl::load),
    ("qwen2_vl_text", qwen2_vl::load),
    ("qwen3", qwen3::load),
    ("qwen3_5_moe_text", qwen3_5::load),
    ("qwen3_5_text", qwen3_5::load),
    ("qwen3_next", qwen3_5::load),
    ("qwen3_moe", qwen3_moe::load),
    ("qwen3_vl_moe_text", qwen3_vl::load),
    ("qwen3_vl_text", qwen3_vl::load),
    ("qwen4_exp_text", qwen4::load),
    ("qwen4_moe_text", qwen4::load),
    ("qwen4_text", qwen4::load),
    ("smollm3", smollm3::load),
];

/// Every `model_type` that [`load`] knows.
pub fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|(model_type, _)| *model_type)
}

/// Loads the family that `config` names, with the [drafter](Weights::with_drafter) of `weights` if they
/// have one.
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
    // mlx-vlm wraps even the models that have no tower.
    let mut model = load(config, &weights.text_model())?;
    if let Some((drafter, drafter_weights)) = weights.drafter() {
        let kind = DrafterKind::of(drafter)
            .ok_or_else(|| Error::input("this drafter cannot become a part of a model"))?;
        model = kind.attach(drafter, &drafter_weights, model, config)?;
    }
    Ok(Box::new(model))
}
