//! Fuses an adapter into the matrices of a checkpoint, in `f32`.

use std::collections::HashMap;
use std::ops::Range;

use mlx_rs::{Array, Dtype, ops};

use super::file::AdapterFile;
use super::fit::{Fitter, Origins, PendingUpdate};
use super::origin::{Origin, TargetKind, canonical};
use crate::backend::ops::{cast, join, split};
use crate::{Error, Result};

/// Fuses one adapter into a checkpoint, a module at a time.
pub(crate) struct Merger<'a> {
    fitter: Fitter<'a>,
    /// For each module of the model, a LoRA target that the module is a part of.
    origins: HashMap<&'a str, &'a Origin>,
}

/// A module's tensors. A stack is `[count, out, in]`.
pub(crate) struct Merged {
    pub weight: Array,
    pub bias: Option<Array>,
}

impl<'a> Merger<'a> {
    pub fn new(file: &'a AdapterFile, origins: &'a Origins) -> Self {
        let modules = origins.0.iter().flat_map(|origin| {
            origin.pieces.iter().map(move |piece| (piece.module.as_str(), origin))
        });
        Self { fitter: Fitter::new(file), origins: modules.collect() }
    }

    /// The name under which to store a separate head, if `module` is an embedding with a tied head
    /// and the adapter changes either of them.
    pub fn head_to_untie(&self, module: &str) -> Option<String> {
        let embedding = canonical(module);
        let mut heads = self.origins.iter();
        let (&head, _) = heads.find(|(_, origin)| origin.tied_to.as_ref() == Some(&embedding))?;
        let wrappers = module.strip_suffix(&embedding)?;
        let wrappers = match head {
            "lm_head" if wrappers.starts_with("language_model.") => "language_model.",
            "lm_head" => "",
            _ => wrappers,
        };
        let changes = |name| self.fitter.file.modules.contains_key(name);
        (changes(head) || changes(&embedding)).then(|| format!("{wrappers}{head}"))
    }

    /// The tensors of `module` with the adapter fused in, or `None` if the adapter leaves it alone.
    pub fn merge(&mut self, module: &str, stored: &Merged) -> Result<Option<Merged>> {
        let (Some(whole), &[.., outputs, inputs]) =
            (self.origins.get(canonical(module).as_str()), stored.weight.shape())
        else {
            return Ok(None);
        };
        // A head may be stored with more rows than the vocabulary has tokens.
        if let (TargetKind::Linear, [piece], None) = (whole.kind, &whole.pieces[..], &stored.bias)
            && let used = piece.outputs as i32
            && used < outputs
        {
            let [weight, padding] = split(&stored.weight, 0, [used, outputs - used])?;
            let merged = self.merge(module, &Merged { weight, bias: None })?;
            let padded =
                |Merged { weight, bias }| Ok(Merged { weight: join(&[weight, padding], 0)?, bias });
            return merged.map(padded).transpose();
        }
        let kind = match whole.kind {
            TargetKind::LatentKeys { .. } | TargetKind::LatentValues { .. } => TargetKind::Linear,
            kind => kind,
        };
        let tied_to = whole.tied_to.clone();
        let origin = Origin { tied_to, ..Origin::new(module, kind, inputs, outputs) };
        let pending = self.fitter.fit(&origin)?;
        pending.map(|pending| apply(module, stored, &pending)).transpose()
    }

    /// Checks that every tensor of the adapter was used.
    pub fn finish(self) -> Result<()> {
        self.fitter.refuse_unused()
    }
}

fn apply(module: &str, stored: &Merged, pending: &PendingUpdate) -> Result<Merged> {
    let mut weight = match &pending.weight {
        Some(replacement) => cast(&replacement.to_array(), Dtype::Float32)?,
        None => stored.weight.clone(),
    };
    if let Some(factors) = &pending.factors {
        let stack = &weight.shape()[..weight.ndim() - 2];
        let shape = |width| [stack, &[factors.rank as i32, width]].concat();
        let down = Array::from_slice(&factors.down, &shape(weight.dim(-1)));
        let up = Array::from_slice(&factors.up, &shape(weight.dim(-2)));
        weight = weight.add(up.swap_axes(-1, -2)?.matmul(down)?)?;
    }
    if !pending.magnitudes.is_empty() {
        let lengths = weight.square()?.sum_axis(-1, false)?.sqrt()?;
        let lengths = ops::maximum(lengths, Array::from_f32(1e-30))?;
        let gains = overwritten(&lengths, &pending.magnitudes)?.divide(lengths)?;
        weight = weight.multiply(gains.expand_dims(1)?)?;
    }
    let mut bias = stored.bias.clone();
    if pending.biases.is_empty() && pending.added_biases.is_empty() {
        return Ok(Merged { weight, bias });
    }
    let Some(sum) = &mut bias else {
        return Err(Error::input(format!(
            "the adapter gives {module} a bias, which this model has no place for; load it with \
             --adapter-path instead"
        )));
    };
    let added = overwritten(&ops::zeros_like(&*sum)?, &pending.added_biases)?;
    *sum = overwritten(sum, &pending.biases)?.add(added)?;
    Ok(Merged { weight, bias })
}

/// `vector`, with other values for some of its outputs.
fn overwritten(vector: &Array, parts: &[(Range<usize>, Vec<f32>)]) -> Result<Array> {
    parts.iter().try_fold(vector.clone(), |vector, (outputs, values)| {
        let shape = [values.len() as i32];
        let places = Array::from_iter(outputs.clone().map(|output| output as u32), &shape);
        Ok(vector.put_along_axis(places, Array::from_slice(values, &shape), 0)?)
    })
}
