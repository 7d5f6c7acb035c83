//! Fuses an adapter into a checkpoint's tensors.

use std::collections::HashMap;
use std::path::Path;

use crate::Result;
use crate::lora::{AdapterFile, Merged, Merger, Origins};
use crate::weights::writer::Tensors;

/// Fuses the adapter in `folder` into `tensors`, which are in `f32` with their experts stacked.
/// Returns whether that untied the LM head from the embedding.
pub(super) fn fuse(
    tensors: &mut Tensors,
    folder: &Path,
    origins: &Origins,
    new_names: &HashMap<String, String>,
) -> Result<bool> {
    let file = AdapterFile::load(folder)?;
    let mut merger = Merger::new(&file, origins);
    let mut modules = tensors.keys().filter_map(|name| name.strip_suffix(".weight"));
    let untied = modules.find_map(|embedding| {
        let table = &tensors[&format!("{embedding}.weight")];
        Some((merger.head_to_untie(embedding)?, table.with(table.array.clone())))
    });
    let is_untied = untied.is_some();
    if let Some((head, table)) = untied {
        tensors.insert(format!("{head}.weight"), table);
    }
    for name in Vec::from_iter(tensors.keys().cloned()) {
        let Some(module) = new_names.get(&name).unwrap_or(&name).strip_suffix(".weight") else {
            continue;
        };
        let names = [name.clone(), format!("{}.bias", name.trim_end_matches(".weight"))];
        let stored = Merged {
            weight: tensors[&names[0]].array.clone(),
            bias: tensors.get(&names[1]).map(|bias| bias.array.clone()),
        };
        let Some(Merged { weight, bias }) = merger.merge(module, &stored)? else { continue };
        for (name, array) in names.iter().zip([Some(weight), bias]) {
            if let Some((tensor, array)) = tensors.get_mut(name).zip(array) {
                tensor.array = array;
            }
        }
    }
    merger.finish()?;
    Ok(is_untied)
}
