//! Lays tensors out as mlx-lm does. mlx-lm rearranges float tensors as it loads them, but not
//! quantised ones.

use mlx_rs::{Array, ops};

use super::packing::PARTS;
use crate::backend::ops::{every_other, scalar, split};
use crate::weights::stacks::{has_transposed_experts, mxfp4_values};
use crate::weights::writer::{Planned, Tensors};
use crate::{Config, Error, Result};

pub(super) fn rearrange(tensors: &mut Tensors, config: &Config) -> Result<()> {
    let text = config.maybe("text_config", Config::section)?;
    let text_type = text.and_then(|text| text.model_type().ok());
    let model_type = text_type.unwrap_or(config.model_type()?);
    let is_inkling = tensors.keys().any(|name| name.ends_with(".experts.w13_weight"));
    if is_inkling {
        let usual = |name: String| {
            name.replace(".w13_weight", ".gate_up_proj").replace(".w2_weight", ".down_proj")
        };
        *tensors = std::mem::take(tensors)
            .into_iter()
            .map(|(name, tensor)| (usual(name), tensor))
            .collect();
    }
    for name in Vec::from_iter(tensors.keys().cloned()) {
        if let Some((module, ending)) = name.split_once(".experts.gate_up_proj") {
            divide_stacks(
                tensors,
                module,
                ending,
                &model_type,
                is_inkling || model_type == "gpt_oss",
            )?;
        } else if let Some((module, rest)) = name.split_once(".experts.0.")
            && let Some((part, tensor)) = rest.rsplit_once('.')
            && PARTS.contains(&tensor)
        {
            stack_experts(tensors, module, part, tensor)?;
        }
    }
    match model_type.as_str() {
        "qwen3_next" => rearrange_qwen3_next(tensors)?,
        "lfm2_moe" => rename_dense_projections(tensors),
        "granitemoe" | "granitemoehybrid" => rearrange_granite(tensors)?,
        _ => {}
    }
    Ok(())
}

/// The names under which mlx-lm and mlx-vlm may look up the format of `module`. They rename the text
/// model of a vision model as they load it, and not the keys of its config.
pub(super) fn names_in_mlx(module: &str, config: &Config) -> Vec<String> {
    const RENAMED: [(&str, &str); 3] = [
        ("model.language_model.", "language_model.model."),
        ("model.text_model.", "language_model."),
        ("lm_head", "language_model.lm_head"),
    ];
    let renamed = (RENAMED.iter().filter(|_| config.raw("text_config").is_some()))
        .find_map(|(stored, in_mlx)| Some(format!("{in_mlx}{}", module.strip_prefix(stored)?)));
    // DeepSeek's own names have no `model.`.
    let prefixed = module.starts_with("layers.").then(|| format!("language_model.model.{module}"));
    [module.to_owned()].into_iter().chain(renamed).chain(prefixed).collect()
}

/// Turns transformers' two stacks, or their biases, blocks or scales, into mlx-lm's three. The rows
/// of gate and up may `alternate`.
fn divide_stacks(
    tensors: &mut Tensors,
    module: &str,
    ending: &str,
    model_type: &str,
    alternate: bool,
) -> Result<()> {
    let part = match ending {
        "" | "_blocks" => "weight",
        "_scales" => "scales",
        "_bias" => "bias",
        _ => return Ok(()),
    };
    let mut take = |stack: &str| {
        let name = format!("{module}.experts.{stack}{ending}");
        let stack = tensors.remove(&name).filter(|stack| stack.array.ndim() >= 2);
        stack.ok_or_else(|| Error::model(format!("tensor {name} is missing, or is not a stack")))
    };
    let mut stacks = [take("gate_up_proj")?, take("down_proj")?];
    let is_transposed = ending.is_empty()
        && has_transposed_experts(stacks[0].array.shape(), stacks[1].array.shape());
    for Planned { array, .. } in &mut stacks {
        if is_transposed {
            *array = array.swap_axes(1, 2)?;
        } else if ending == "_blocks" {
            *array = mxfp4_values(array)?;
        }
    }

    let [joined, down] = stacks;
    let rows = joined.array.dim(1);
    let halves = if alternate {
        [every_other(&joined.array, 1, 0..rows)?, every_other(&joined.array, 1, 1..rows)?]
    } else {
        split(&joined.array, 1, [rows / 2; 2])?
    };
    let [gate, up] = halves.map(|half| joined.with(half));
    let experts = match model_type {
        "gpt_oss" | "llama4" | "llama4_text" => "experts",
        _ if model_type.starts_with("gemma4") => "experts.switch_glu",
        _ => "switch_mlp",
    };
    for (projection, stack) in [("gate", gate), ("up", up), ("down", down)] {
        tensors.insert(format!("{module}.{experts}.{projection}_proj.{part}"), stack);
    }
    Ok(())
}

/// Stacks the `tensor` of the projection `part`, where each expert has its own.
fn stack_experts(tensors: &mut Tensors, module: &str, part: &str, tensor: &str) -> Result<()> {
    let experts: Vec<Planned> = (0..)
        .map_while(|expert| tensors.remove(&format!("{module}.experts.{expert}.{part}.{tensor}")))
        .collect();
    let part = match (part, module.ends_with("mixer")) {
        ("up_proj", true) => "fc1",
        ("down_proj", true) => "fc2",
        (part, _) => usual_projection(part),
    };
    let arrays: Vec<&Array> = experts.iter().map(|expert| &expert.array).collect();
    let array = ops::stack(&arrays, 0)?;
    let format = experts[0].format;
    let sources = experts.into_iter().flat_map(|expert| expert.sources).collect();
    tensors
        .insert(format!("{module}.switch_mlp.{part}.{tensor}"), Planned { array, sources, format });
    Ok(())
}

fn usual_projection(name: &str) -> &str {
    match name {
        "w1" => "gate_proj",
        "w2" => "down_proj",
        "w3" => "up_proj",
        _ => name,
    }
}

fn rename_dense_projections(tensors: &mut Tensors) {
    let rename = |name: String| name.split('.').map(usual_projection).collect::<Vec<_>>().join(".");
    *tensors =
        std::mem::take(tensors).into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
}

/// Splits Granite's joined gate and up projections, as mlx-lm does everywhere but in the shared
/// MLP of a model with experts.
fn rearrange_granite(tensors: &mut Tensors) -> Result<()> {
    let has_experts = tensors.keys().any(|name| name.contains(".block_sparse_moe."));
    let [stored, wanted] = match has_experts {
        true => ["block_sparse_moe", "block_sparse_moe.switch_mlp"],
        false => ["shared_mlp", "mlp"],
    };
    let [gate_up, down] = ["input", "output"].map(|end| format!("{stored}.{end}_linear"));
    for (name, tensor) in std::mem::take(tensors) {
        let (module, part) = name.rsplit_once('.').unwrap_or_default();
        if let Some(layer) = module.strip_suffix(&gate_up).filter(|_| PARTS.contains(&part)) {
            let [gate, up] = match part {
                "global_scale" => [tensor.array.clone(), tensor.array.clone()],
                _ => split(&tensor.array, -2, [tensor.array.dim(-2) / 2; 2])?,
            };
            tensors.insert(format!("{layer}{wanted}.gate_proj.{part}"), tensor.with(gate));
            tensors.insert(format!("{layer}{wanted}.up_proj.{part}"), tensor.with(up));
        } else if let Some(layer) = module.strip_suffix(&down).filter(|_| PARTS.contains(&part)) {
            tensors.insert(format!("{layer}{wanted}.down_proj.{part}"), tensor);
        } else {
            tensors.insert(name.replace(".router.weight", ".router.layer.weight"), tensor);
        }
    }
    Ok(())
}

/// Transposes the convolutions and adds 1 to the norm weights. mlx-lm would do that as it loads, but
/// not once the experts are stacked.
fn rearrange_qwen3_next(tensors: &mut Tensors) -> Result<()> {
    const STORED_LESS_ONE: [&str; 5] =
        [".input_layernorm", ".post_attention_layernorm", "model.norm", ".q_norm", ".k_norm"];
    let is_original_conv = |name: &str, array: &Array| {
        name.ends_with("conv1d.weight") && matches!(array.shape(), &[_, 1, taps] if taps > 1)
    };
    tensors.retain(|name, _| !name.starts_with("mtp."));
    if !tensors.iter().any(|(name, tensor)| is_original_conv(name, &tensor.array)) {
        return Ok(());
    }
    for (name, Planned { array, .. }) in tensors {
        let module = name.strip_suffix(".weight").unwrap_or_default();
        if is_original_conv(name, array) {
            *array = array.swap_axes(1, 2)?;
        } else if STORED_LESS_ONE.iter().any(|norm| module.ends_with(norm)) {
            *array = array.add(scalar(1.0, array)?)?;
        }
    }
    Ok(())
}
