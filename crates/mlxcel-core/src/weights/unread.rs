//! Whether a tensor that no layer took could have changed the answers.

use std::collections::HashSet;

/// What publishers and converters put around a model's parts.
const WRAPPERS: [&str; 7] =
    ["model", "language_model", "text_model", "backbone", "transformer", "bert", "roberta"];
/// What follows the layers: a head, and an embedder's projections where mlx-embeddings puts them.
const OUTPUT_PARTS: [&str; 2] = ["lm_head", "dense"];
/// The parts that text can do without.
const OPTIONAL_PARTS: [&str; 12] = [
    "audio_tower",
    "connector",
    "embed_audio",
    "embed_vision",
    "image_newline",
    "mm_projector",
    "mtp",
    "multi_modal_projector",
    "vision_embedder",
    "vision_model",
    "vision_tower",
    "visual",
];
/// Buffers that follow from the config or that only training reads, and the scales and ranges with which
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
pub(super) enum Unread {
    /// Known to change nothing.
    Harmless,
    /// Outside the model, as a trainer's value head is.
    Beside,
    /// In the model, which may have been trained to compute with it.
    Within,
}

impl Unread {
    /// `read_parts` has the [`part_of`] each tensor that was taken.
    pub fn of(name: &str, read_parts: &HashSet<String>) -> Self {
        let part = part_of(name);
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_optional = OPTIONAL_PARTS.contains(&part);
        // A tower's `head` pools or classifies its features, which no language model asks for.
        if BUFFERS.contains(&last)
            || is_optional && (!read_parts.contains(part) || name.contains(".head."))
        {
            return Self::Harmless;
        }
        let is_wrapped_parameter = !name.starts_with(part) && matches!(last, "weight" | "bias");
        if read_parts.contains(part) || OUTPUT_PARTS.contains(&part) || is_wrapped_parameter {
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
