//! Loads a mixture's experts as one stack, from any of the layouts that checkpoints have.

use mlx_rs::{Array, ops};

use super::{Mlp, MlpSpec};
use crate::backend::Matrix;
use crate::layers::basic::{FusedLinear, UnloadedLinear};
use crate::lora::{Origin, TargetKind};
use crate::streaming::StoredMatrix;
use crate::weights::has_transposed_experts;
use crate::{Result, Weights};

pub(super) fn load(count: i32, expert: &MlpSpec, weights: &Weights) -> Result<Mlp> {
    let experts = weights.at("experts");
    if expert.gated && (experts.has("gate_up_proj") || experts.has("gate_up_proj_blocks")) {
        // Only gpt-oss has biases here.
        return load_joined(count, expert, &experts, expert.bias);
    }
    if experts.has("w13_weight") {
        let names = [("gate_up_proj", "w13_weight"), ("down_proj", "w2_weight")];
        return load_joined(count, expert, &experts.renamed(&names), true);
    }
    // Granite's names, and mlx-vlm's for Laguna.
    for modules in
        [["input_linear", "output_linear"], ["switch_mlp.gate_up_proj", "switch_mlp.down_proj"]]
    {
        if weights.at(modules[0]).has("weight") {
            return load_two_modules(count, expert, weights, modules);
        }
    }
    Mlp::assemble(expert, weights, |name, inputs, outputs| {
        let (matrix, bias) = load_projection(weights, name, [count, outputs, inputs], expert.bias)?;
        Ok(UnloadedLinear { matrix, bias, origin: origin(count, expert, &experts, name) })
    })
}

/// The name by which adapters know a projection, whichever layout the checkpoint has.
fn origin(count: i32, expert: &MlpSpec, experts: &Weights, projection: &str) -> Origin {
    let MlpSpec { width, hidden, bias, .. } = *expert;
    let (inputs, outputs) =
        if projection == "down_proj" { (hidden, width) } else { (width, hidden) };
    let kind = TargetKind::Experts { count: count as usize, alternate: bias };
    Origin::new(&format!("{}.{projection}", experts.path()), kind, inputs, outputs)
}

/// The layouts of transformers, in which one tensor holds every expert's gate and up. Their rows may
/// `alternate`.
fn load_joined(count: i32, expert: &MlpSpec, experts: &Weights, alternate: bool) -> Result<Mlp> {
    let MlpSpec { width, hidden, .. } = *expert;
    let shapes = experts.shape_of("gate_up_proj").zip(experts.shape_of("down_proj"));
    let is_transposed =
        shapes.is_some_and(|(gate_up, down)| has_transposed_experts(&gate_up, &down));
    let floats = |name: &str, shape: [i32; 3]| {
        experts.locate(|| experts.lazy_floats(name, &shape).map(Matrix::dense))
    };
    let load = |name: &str, inputs: i32, outputs: i32, origin| -> Result<UnloadedLinear> {
        let matrix = if experts.has(&format!("{name}_blocks")) {
            experts.locate(|| experts.mxfp4_blocks(name, [count, outputs, inputs]))?
        } else if is_transposed {
            floats(name, [count, inputs, outputs])?.transposed()?
        } else {
            floats(name, [count, outputs, inputs])?
        };
        let bias = expert.bias.then(|| experts.tensor(&format!("{name}_bias"), &[count, outputs]));
        Ok(UnloadedLinear { matrix, bias: bias.transpose()?, origin })
    };
    let [of_gate, of_up, of_down] =
        ["gate_proj", "up_proj", "down_proj"].map(|name| origin(count, expert, experts, name));
    let gate_up = load("gate_up_proj", width, 2 * hidden, Origin::joined([&of_gate, &of_up]))?;
    let gate_up = if alternate {
        let [mut gate, mut up] = gate_up.deinterleave(hidden, [1, 1])?;
        (gate.origin, up.origin) = (of_gate, of_up);
        FusedLinear::join([gate, up], experts)?
    } else {
        FusedLinear::split(gate_up.load(experts)?, [hidden; 2])?
    };
    let down = load("down_proj", hidden, width, of_down)?.load(experts)?;
    Ok(Mlp::gated(expert, gate_up, down, experts))
}

/// The layout with one module for gate and up, and one for down.
fn load_two_modules(
    count: i32,
    expert: &MlpSpec,
    weights: &Weights,
    [gate_up, down]: [&str; 2],
) -> Result<Mlp> {
    let MlpSpec { width, hidden, .. } = *expert;
    let load = |name: &str, inputs, outputs, origin| {
        let matrix = weights.locate(|| weights.at(name).matrix(&[count, outputs, inputs]))?;
        UnloadedLinear { matrix, bias: None, origin }.load(weights)
    };
    let [of_gate, of_up, of_down] = ["gate_proj", "up_proj", "down_proj"]
        .map(|name| origin(count, expert, &weights.at("experts"), name));
    let gate_up = load(gate_up, width, 2 * hidden, Origin::joined([&of_gate, &of_up]))?;
    let down = load(down, hidden, width, of_down)?;
    Ok(Mlp::gated(expert, FusedLinear::split(gate_up, [hidden; 2])?, down, weights))
}

/// One projection of every expert with its biases, under any of the names that checkpoints give it.
fn load_projection(
    weights: &Weights,
    projection: &str,
    shape: [i32; 3],
    bias: bool,
) -> Result<(StoredMatrix, Option<Array>)> {
    let names: &[&str] = match projection {
        "gate_proj" => &["gate_proj", "w1"],
        "up_proj" => &["up_proj", "w3", "fc1"],
        _ => &["down_proj", "w2", "fc2"],
    };
    let find =
        |module: &Weights| names.iter().copied().find(|name| module.has(&format!("{name}.weight")));
    let experts = weights.at("experts");
    for module in [weights.at("switch_mlp"), experts.clone()] {
        if let Some(name) = find(&module).or(weights.is_blueprint().then_some(projection)) {
            let stack = module.at(name);
            let bias = bias.then(|| stack.tensor("bias", &shape[..2])).transpose()?;
            return Ok((stack.locate(|| stack.matrix(&shape))?, bias));
        }
    }
    let name = find(&experts.at(0)).unwrap_or(projection);
    let each = || (0..shape[0]).map(|expert| experts.at(expert).at(name));
    let matrices =
        each().map(|one| one.locate(|| one.matrix(&shape[1..]))).collect::<Result<Vec<_>>>()?;
    let stacked = StoredMatrix::stacked(&matrices)?.ok_or_else(|| {
        experts.invalid(&format!("*.{name}"), "is not stored in the same way for every expert")
    })?;
    let mut biases = None;
    if bias {
        let each_bias = each().map(|one| one.tensor("bias", &shape[1..2]));
        biases = Some(ops::stack(&each_bias.collect::<Result<Vec<_>>>()?, 0)?);
    }
    Ok((stacked, biases))
}
