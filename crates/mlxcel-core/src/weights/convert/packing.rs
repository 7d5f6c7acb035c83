//! Quantises and dequantises a checkpoint's matrices.

use std::collections::BTreeMap;

use mlx_rs::{Array, Dtype};

use crate::backend::ops::cast;
use crate::backend::{Format, Hadamard, Matrix, Mode, Packing, ffi, row_scales};
use crate::weights::files::FLOATS;
use crate::weights::quantization::Quantization;
use crate::weights::writer::{Named, Planned, Tensors};
use crate::{Error, Result};

/// The format of each module that a conversion quantises.
pub(super) type Formats = BTreeMap<String, Format>;

/// A tensor with one of these in its name belongs to a tower, which stays unquantised.
pub(super) const TOWERS: [&str; 3] = ["vision", "visual", "audio_tower"];
/// Name fragments of the other modules that stay unquantised. Most are small and sensitive, and
/// latent attention splits `kv_b_proj` as it loads.
const KEPT_WHOLE: [&str; 11] = [
    "projector",
    "connector",
    "audio",
    "conv1d",
    "encoder.conv",
    "embed_positions",
    ".conv.conv.",
    "kv_b_proj",
    ".gate.",
    ".router.",
    "shared_expert_gate",
];
/// The tensors of a quantised module.
pub(super) const PARTS: [&str; 4] = ["weight", "scales", "biases", "global_scale"];

/// The modules that can be quantised, each with the format that is nearest to `wanted`.
pub(super) fn choose_formats(tensors: &Tensors, wanted: Format) -> Result<Formats> {
    let formats = Formats::from_iter(tensors.iter().filter_map(|(name, tensor)| {
        Some((name.strip_suffix(".weight")?.to_owned(), format_for(name, &tensor.array, wanted)?))
    }));
    if formats.is_empty() {
        return Err(Error::input(format!(
            "no matrix of this model divides into groups of {}, or into smaller ones of this mode",
            wanted.group
        )));
    }
    Ok(formats)
}

/// Returns all the tensors, with those of `formats` that are still floats rounded to the nearest code.
pub(super) fn quantize(tensors: Tensors, formats: &Formats) -> Result<Named> {
    let mut converted = Vec::new();
    for (name, tensor) in tensors {
        let module = name.strip_suffix(".weight").filter(|_| tensor.array.dtype().is_float());
        match module.and_then(|module| formats.get_key_value(module)) {
            Some((module, &format)) => {
                for (part, array) in PARTS.into_iter().zip(ffi::quantize(&tensor.array, format)?) {
                    converted.push((format!("{module}.{part}"), tensor.with(array)));
                }
            }
            None => converted.push((name, tensor)),
        }
    }
    Ok(converted)
}

fn format_for(name: &str, tensor: &Array, wanted: Format) -> Option<Format> {
    let is_quantisable = tensor.ndim() >= 2
        && FLOATS.contains(&tensor.dtype())
        && !TOWERS.iter().chain(&KEPT_WHOLE).any(|kept| name.contains(kept));
    is_quantisable.then(|| wanted.fitted_to(tensor.dim(-1)))?
}

pub(super) fn dequantize(
    tensors: &mut Tensors,
    quantization: &Quantization,
    dtype: Option<Dtype>,
) -> Result<()> {
    let modules: Vec<String> =
        tensors.keys().filter_map(|name| Some(name.strip_suffix(".scales")?.into())).collect();
    for module in modules {
        let damaged = || {
            Error::model(format!("tensor {module}.weight does not match its scales in any format"))
        };
        let parts = PARTS.map(|part| tensors.remove(&format!("{module}.{part}")));
        let sources = parts.iter().flatten().flat_map(|part| part.sources.clone()).collect();
        let [values, scales, biases, global_scale] = parts.map(|part| Some(part?.array));
        let (values, scales) = values
            .zip(scales)
            .filter(|(values, scales)| values.ndim() > 1 && scales.ndim() > 1)
            .ok_or_else(damaged)?;
        let fits = |format: &Format| {
            format.widths(scales.dim(-1).saturating_mul(format.group))
                == Some([values.dim(-1), scales.dim(-1)])
                && (format.mode == Mode::Affine) == biases.is_some()
        };
        let format = quantization.candidates(&module).into_iter().find(fits).ok_or_else(damaged)?;
        let dtype =
            dtype.unwrap_or(if biases.is_some() { scales.dtype() } else { Dtype::Bfloat16 });
        let row_scales = global_scale.map(|scale| row_scales(&scale, &values)).transpose()?;
        let hadamard =
            take_hadamard(tensors, &module, quantization, scales.dim(-1) * format.group)?;
        let packing = Packing { scales, biases, row_scales, hadamard, format };
        let matrix = Matrix { values, packing: Some(packing) };
        let array = matrix.to_floats(dtype)?;
        tensors.insert(format!("{module}.weight"), Planned::new(array, sources));
    }
    Ok(())
}

/// Takes the rotation of `module`, which has so many `inputs`, if it has one.
fn take_hadamard(
    tensors: &mut Tensors,
    module: &str,
    quantization: &Quantization,
    inputs: i32,
) -> Result<Option<Hadamard>> {
    let Some(block) = quantization.hadamard_block(module) else {
        return Ok(None);
    };
    let name = format!("{module}.signs");
    let signs = tensors.remove(&name).filter(|signs| signs.array.shape() == [inputs]);
    let signs = signs.ok_or_else(|| {
        Error::model(format!("tensor {name} is missing, or has not {inputs} values"))
    })?;
    let hadamard = Hadamard { signs: cast(&signs.load_sources()?, Dtype::Float32)?, block };
    match hadamard.complaint()? {
        Some(complaint) => Err(Error::model(format!("tensor {name} {complaint}"))),
        None => Ok(Some(hadamard)),
    }
}
