//! Whether a tensor that no layer took could have changed the answers.

use std::collections::HashSet;

/// The prefixes that publishers and converters put before the names of a model's parts.
const WRAPPERS: [&str; 9] = [
    "model",
    "language_model",
    "text_model",
    "backbone",
    "transformer",
    "bert",
    "mpnet",
    "nomic_bert",
    "roberta",
];
/// The parts after the layers: the LM head, and mlx-embeddings' name for the `Dense` modules.
const OUTPUT_PARTS: [&str; 2] = ["lm_head", "dense"];
/// The parts that plain text generation does not need.
const OPTIONAL_PARTS: [&str; 14] = [
    "audio_tower",
    "connector",
    "embed_audio",
    "embed_vision",
    "image_newline",
    "mm_projector",
    "mtp",
    "multi_modal_projector",
    "vision_adapter",
    "vision_embedder",
    "vision_model",
    "vision_projection",
    "vision_tower",
    "visual",
];
/// Buffers that follow from the config or that only training uses, and the scales and ranges with which
/// other engines round activations.
const BUFFERS: [&str; 20] = [
    "_extra_state",
    "activation_scale",
    "cos_cached",
    "input_max",
    "input_min",
    "input_scale",
    "inv_freq",
    "k_scale",
    "kv_scale",
    "num_batches_tracked",
    "original_inv_freq",
    "output_max",
    "output_min",
    "position_ids",
    "prob_scale",
    "q_scale",
    "sin_cached",
    "token_type_ids",
    "tokens_per_expert",
    "v_scale",
];

#[derive(Debug, Eq, PartialEq)]
pub(super) enum Unused {
    /// Known to change nothing.
    Harmless,
    /// Outside the model, as a trainer's value head is.
    Beside,
    /// Inside the model, so the answers may be wrong without it.
    Within,
}

impl Unused {
    /// Classifies the tensor `name`. `used_parts` has [`part_of`] for each tensor that was taken.
    pub fn of(name: &str, used_parts: &HashSet<String>) -> Self {
        let part = part_of(name);
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_optional = OPTIONAL_PARTS.contains(&part);
        // A tower's `head` pools or classifies its features, which no language model asks for.
        if BUFFERS.contains(&last)
            || is_optional && (!used_parts.contains(part) || name.contains(".head."))
        {
            return Self::Harmless;
        }
        let is_wrapped_parameter = !name.starts_with(part) && matches!(last, "weight" | "bias");
        if used_parts.contains(part) || OUTPUT_PARTS.contains(&part) || is_wrapped_parameter {
            Self::Within
        } else {
            Self::Beside
        }
    }
}

/// The largest part of a model that holds the tensor `name`, such as `layers` or `vision_tower`.
pub(super) fn part_of(name: &str) -> &str {
    name.split('.').find(|module| !WRAPPERS.contains(module)).unwrap_or(name)
}
